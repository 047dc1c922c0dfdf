"""What a tool gets from itself, from each toolset that holds it, and from its fleet."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.hooks import Hook, HookName
from toolfleet_workers.tools.options import Options, ToolOptions


@dataclass(frozen=True, slots=True)
class WrappedCall:
    """The call that a middleware wraps."""

    #: The tool's name, as models see it.
    tool: str
    #: A copy of the arguments that the handler gets, by name. Changing it changes nothing.
    arguments: dict[str, Any]
    ctx: Context[Any]


Proceed = Callable[[], Awaitable[Any]]
Middleware = Callable[[WrappedCall, Proceed], Awaitable[Any]]


@dataclass(eq=False)
class Layer:
    options: ToolOptions = field(default_factory=ToolOptions)
    hooks: dict[HookName, list[Hook]] = field(default_factory=dict)
    middleware: list[Middleware] = field(default_factory=list)
    #: For each tool that has this layer: a function that checks a new hook, and one that takes it in.
    users: list[tuple[Callable[[HookName, Hook], None], Callable[[], None]]] = field(default_factory=list)

    def add_hook(self, name: HookName, hook: Hook) -> None:
        for check, _ in self.users:
            check(name, hook)
        self.hooks.setdefault(name, []).append(hook)
        self._changed()

    def add_middleware(self, middleware: Middleware) -> None:
        self.middleware.append(middleware)
        self._changed()

    def _changed(self) -> None:
        for _, refresh in self.users:
            refresh()


def merged_options(layers: Sequence[Layer]) -> Options:
    """An inner layer's option replaces an outer one's. `Tool` has the roles.

    Limits, secrets and tags add up instead, and the shortest retention holds.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        given: dict[str, Any] = dict(layer.options)
        for name in ("limits", "secret", "tags"):
            if merged.get(name) and isinstance(given.get(name), list | tuple | set | frozenset):
                given[name] = [*merged[name], *(each for each in given[name] if each not in merged[name])]
        if isinstance(outer := merged.get("retention_days"), int | float) and isinstance(
            inner := given.get("retention_days") or outer, int | float
        ):
            given["retention_days"] = min(outer, inner)
        merged |= {name: value for name, value in given.items() if value is not None or name != "roles"}
    return Options.model_validate(merged)
