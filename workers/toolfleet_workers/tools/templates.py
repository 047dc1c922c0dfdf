"""Names made from a call's arguments, such as `order:{order_id}`."""

import inspect
from collections.abc import Callable, Mapping
from operator import attrgetter
from string import Formatter
from typing import Any, Protocol

from toolfleet_contracts import Actor
from toolfleet_workers.tools.canonical import canonical, normalize
from toolfleet_workers.tools.rules import takes_context

_OF_ACTOR: dict[str, Callable[[Actor], str]] = {"actor.id": attrgetter("id"), "actor.tenant": attrgetter("tenant")}


class HasActor(Protocol):
    """The part of a `Context` that a template reads."""

    actor: Actor


class Template:
    """A string with fields such as `{order_id}` and `{actor.id}`, or a function of `(args)` or `(ctx, args)`."""

    def __init__(self, source: str | Callable[..., object]) -> None:
        self.function = source if callable(source) else None
        if inspect.iscoroutinefunction(source):
            raise ValueError("a key or resource function cannot be async")
        self._takes_context = callable(source) and takes_context(source, "a key or resource function")
        parts = [] if callable(source) else list(Formatter().parse(source))
        if any(spec or conversion for _, _, spec, conversion in parts):
            raise ValueError(f"{source!r}: a template holds argument names only; for more, pass a function.")
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.fields = [name for _, name in self._parts if name is not None]
        self.arguments = [name for name in self.fields if name not in _OF_ACTOR]

    def render(self, ctx: HasActor, values: Mapping[str, Any], args: object) -> str:
        """Fills the template in. Tools that name the same thing get the same text, whatever their arguments' names."""
        if self.function:
            return _text(self.function(ctx, args) if self._takes_context else self.function(args))
        rendered = ""
        for text, name in self._parts:
            rendered += text if name is None else text + _field(name, ctx.actor, values)
        return rendered

    def identify(self, ctx: HasActor, values: Mapping[str, Any], args: object) -> str:
        """Returns text that differs whenever a field does. Unlike `render`, `{a}{b}` tells 1, 23 from 12, 3."""
        if not self.function:
            return self.identify_fields(ctx.actor, values)
        if (value := self.function(ctx, args) if self._takes_context else self.function(args)) is None:
            raise ValueError("The key function returned None.")
        return canonical(value)

    def identify_fields(self, actor: Actor, values: Mapping[str, Any]) -> str:
        return canonical([_field(name, actor, values) for name in self.fields])


def _field(name: str, actor: Actor, values: Mapping[str, Any]) -> str:
    return _OF_ACTOR[name](actor) if name in _OF_ACTOR else _text(values.get(name))


def _text(value: object) -> str:
    if type(value) is str:
        return value
    value = normalize(value)
    return value if isinstance(value, str) else canonical(value)
