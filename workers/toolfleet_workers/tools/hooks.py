"""A hook or a listener as it was attached, with what has to be done to call it."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any, Literal

from pydantic import BaseModel

from toolfleet_workers.tools import functions
from toolfleet_workers.tools.dependencies import needs_of

HookName = Literal["authorize", "check", "preview", "read_back", "undo", "poll", "cancel"]
#: A tool may have several of these, and a call must pass them all.
STACKING = ("authorize", "check")
#: What the hooks take after `ctx` and `args`.
_THIRD_PARAMETER = {"undo": ("output",), "poll": ("job",), "cancel": ("job",)}


class Hook:
    """shape: the names of its positional parameters."""

    def __init__(self, function: Callable[..., Any], shape: tuple[str, ...]) -> None:
        self.function = function
        self.shape = shape
        self.needs = needs_of(function)
        self.is_async = inspect.iscoroutinefunction(function)
        self.fits = functions.takes(function, *shape, follow_wrapped=True, named=[need.name for need in self.needs])
        #: The dataclass or pydantic model with which its parameter `args` is annotated.
        self.args_type = _args_type(function) if self.fits and "args" in shape else None

    @classmethod
    def named(cls, name: HookName, function: Callable[..., Any], owner: str) -> "Hook":
        hook = cls(function, ("ctx", "args", *_THIRD_PARAMETER.get(name, ())))
        if not hook.fits:
            raise ValueError(f"The {name} hook of {owner!r} must take ({', '.join(hook.shape)}).")
        return hook

    @property
    def needs_tool_loop(self) -> bool:
        return self.is_async or bool(self.needs)

    def missing_from(self, arguments: Collection[str]) -> list[str]:
        """Returns the fields without a default that its type of `args` has, and a tool with these arguments lacks."""
        if not self.args_type:
            return []
        fields = inspect.signature(self.args_type).parameters
        return [
            name
            for name, each in fields.items()
            if each.default is each.empty and each.kind is not each.VAR_KEYWORD and name not in arguments
        ]

    def typed(self, args: Any) -> Any:
        """Returns a call's arguments as the type that the hook has declared. They are not validated again."""
        kind = self.args_type
        if kind is None or isinstance(args, kind):
            return args
        values = args if isinstance(args, dict) else vars(args)
        if issubclass(kind, BaseModel):
            # A JSON Schema tool's values are plain JSON, so they have yet to be given their types.
            known = {name: values[name] for name in inspect.signature(kind).parameters if name in values}
            return kind.model_validate(known) if values is args else kind.model_construct(**known)
        return kind(**{name: values[name] for name in inspect.signature(kind).parameters if name in values})


def _args_type(function: Callable[..., Any]) -> type | None:
    try:
        annotation = functions.annotation_of(function, list(inspect.signature(function).parameters.values())[1])
    except (ValueError, IndexError):
        return None
    is_record = isinstance(annotation, type) and (
        dataclasses.is_dataclass(annotation) or issubclass(annotation, BaseModel)
    )
    return annotation if is_record else None
