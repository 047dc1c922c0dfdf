"""One spelling for each value, so that keys and digests of equal arguments are equal."""

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from toolfleet_contracts.arguments import SECRET_TYPES
from toolfleet_contracts.text import sorted_encoder

_PLAIN = frozenset({str, int, bool, type(None)})


def normalize(value: Any) -> Any:
    """Returns JSON data that is equal for equal values, however the model spelled them: 10, 10.0 or "10.00"."""
    if type(value) in _PLAIN:
        return value
    if type(value) is float:
        return int(value) if value.is_integer() else value
    if type(value) is dict:
        return {str(name): item if type(item) in _PLAIN else normalize(item) for name, item in value.items()}
    if type(value) is list:
        return [item if type(item) in _PLAIN else normalize(item) for item in value]
    if _is_plain_model(type(value)):  # type: ignore[arg-type]
        fields = {name: item for name, item in value.__dict__.items() if name[:1] != "_"}
        return normalize(fields | (value.__pydantic_extra__ or {}))
    match value:
        case Enum():
            return normalize(value.value)
        case float():
            return normalize(float(value))
        case Decimal():
            sign, digits, exponent = value.as_tuple()
            kept = "".join(map(str, digits)).rstrip("0")
            if not kept or not isinstance(exponent, int) or abs(exponent) > 100:
                return str(value) if kept or not value.is_finite() else "0"
            return format(Decimal(f"{'-' * sign}{kept}e{exponent + len(digits) - len(kept)}"), "f")
        case datetime() if value.tzinfo:
            return value.astimezone(UTC).isoformat()
        case list() | tuple():
            return [normalize(item) for item in value]
        case set() | frozenset():
            return sorted(map(canonical, value))
        case BaseModel() | Mapping():
            return normalize(dict(value))
    if isinstance(value, SECRET_TYPES):
        return normalize(value.get_secret_value())
    if hasattr(value, "__dataclass_fields__"):
        return {name: normalize(getattr(value, name)) for name in value.__dataclass_fields__}
    return to_jsonable_python(value, bytes_mode="hex")


@lru_cache(maxsize=1024)
def _is_plain_model(kind: type) -> bool:
    """Whether `dict(instance)` gives its fields, which can then be read several times faster."""
    if not issubclass(kind, BaseModel) or hasattr(kind, "keys") or "keys" in kind.model_fields:
        return False
    return kind.__iter__ is BaseModel.__iter__


_encode = sorted_encoder(allow_nan=True)


def canonical(value: Any) -> str:
    return _encode(normalize(value))
