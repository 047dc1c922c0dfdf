"""Names made from a call's arguments, such as `order:{order_id}`."""

import contextlib
import inspect
import json
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from operator import attrgetter
from string import Formatter
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from toolfleet_contracts import Actor
from toolfleet_contracts.arguments import SECRET_TYPES

if TYPE_CHECKING:
    from toolfleet_workers.tools.context import Context

_OF_ACTOR: dict[str, Callable[[Actor], str]] = {"actor.id": attrgetter("id"), "actor.tenant": attrgetter("tenant")}
_PLAIN = frozenset({str, int, bool, type(None)})


def _normal(value: Any) -> Any:
    """Equal values come out equal, however the model spelled them: 10, 10.0 and "10.00"."""
    if type(value) in _PLAIN:
        return value
    if type(value) is float:
        return int(value) if value.is_integer() else value
    if type(value) is dict:
        return {str(name): item if type(item) in _PLAIN else _normal(item) for name, item in value.items()}
    match value:
        case Enum():
            return _normal(value.value)
        case float():
            return _normal(float(value))
        case Decimal():
            sign, digits, exponent = value.as_tuple()
            kept = "".join(map(str, digits)).rstrip("0")
            if not kept or not isinstance(exponent, int) or abs(exponent) > 100:
                return str(value) if kept or not value.is_finite() else "0"
            return format(Decimal(f"{'-' * sign}{kept}e{exponent + len(digits) - len(kept)}"), "f")
        case datetime() if value.tzinfo:
            return value.astimezone(UTC).isoformat()
        case list() | tuple():
            return [_normal(item) for item in value]
        case set() | frozenset():
            return sorted(map(canonical, value))
        case BaseModel() | Mapping():
            return _normal(dict(value))
    if isinstance(value, SECRET_TYPES):
        return _normal(value.get_secret_value())
    if hasattr(value, "__dataclass_fields__"):
        return {name: _normal(getattr(value, name)) for name in value.__dataclass_fields__}
    return to_jsonable_python(value, bytes_mode="hex")


_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def canonical(value: Any) -> str:
    return _encode(_normal(value))


class Template:
    """A string with fields such as `{order_id}` and `{actor.id}`, or a function of `(args)` or `(ctx, args)`."""

    def __init__(self, source: str | Callable[..., object]) -> None:
        self.function = source if callable(source) else None
        self._takes_context = callable(source) and _takes_context(source)
        parts = [] if callable(source) else list(Formatter().parse(source))
        if any(spec or conversion for _, _, spec, conversion in parts):
            raise ValueError(f"{source!r}: a template holds argument names only; for more, pass a function.")
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.fields = [name for _, name in self._parts if name is not None]
        self.arguments = [name for name in self.fields if name not in _OF_ACTOR]

    def render(self, ctx: "Context", values: Mapping[str, Any], args: object) -> str:
        """Equal across tools that name the same thing, whatever they call their arguments."""
        if self.function:
            return _text(self.function(ctx, args) if self._takes_context else self.function(args))
        rendered = ""
        for text, name in self._parts:
            rendered += text if name is None else text + _field(name, ctx.actor, values)
        return rendered

    def identify(self, ctx: "Context", values: Mapping[str, Any], args: object) -> str:
        """Like `render`, and different whenever a field differs: `{a}{b}` tells 1, 23 from 12, 3."""
        if not self.function:
            return self.identify_fields(ctx.actor, values)
        if (value := self.function(ctx, args) if self._takes_context else self.function(args)) is None:
            raise ValueError("The key function returned None.")
        return canonical(value)

    def identify_fields(self, actor: Actor, values: Mapping[str, Any]) -> str:
        return _encode([_field(name, actor, values) for name in self.fields])


def _takes_context(function: Callable[..., object]) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # built in, such as `str` or an `attrgetter`
        return False
    for shape in (["args"], ["ctx", "args"]):
        with contextlib.suppress(TypeError):
            signature.bind(*shape)
            return len(shape) == 2
    raise ValueError("a key or resource function takes (args) or (ctx, args)")


def _field(name: str, actor: Actor, values: Mapping[str, Any]) -> str:
    return _OF_ACTOR[name](actor) if name in _OF_ACTOR else _text(values.get(name))


def _text(value: object) -> str:
    value = _normal(value)
    return value if isinstance(value, str) else _encode(value)
