"""Reads and writes JSON without rounding its numbers, and refuses JSON that is ambiguous."""

import base64
import json
import re
from collections import Counter
from itertools import accumulate
from typing import Any, NoReturn, Self

#: This exceeds the deepest arguments that a fleet can allow, with room for a provider's response around them.
MAX_DEPTH = 200

_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}
# Bytes are written as base64. They occur only in images for Bedrock.
_scalar = json.JSONEncoder(ensure_ascii=False, default=lambda image: base64.b64encode(image).decode()).encode


class _Number(float):
    """A float that keeps its original text, because a float alone would round a long amount."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def loads(text: str) -> Any:
    """Parse JSON. Raises `ValueError` if it is invalid or too deep, or if two parsers could read it differently."""
    depths = accumulate(map(_STEPS.__getitem__, _ALL_BUT_BRACKETS.sub("", text)))
    if any(map(MAX_DEPTH.__lt__, depths)):
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return json.loads(text, object_pairs_hook=without_repeats, parse_float=_Number, parse_constant=_constant)


def dumps(value: Any, indent: str | None = None) -> str:
    """Serialise a value from `loads`, with each number as it was written. Pass `indent=""` for one member per line."""
    if isinstance(value, _Number):
        return value.text
    if not value or not isinstance(value, dict | list):
        return _scalar(value)
    inner, colon = (None, ":") if indent is None else (f"{indent}  ", ": ")
    if isinstance(value, dict):
        ends, members = "{}", [f"{_scalar(name)}{colon}{dumps(item, inner)}" for name, item in value.items()]
    else:
        ends, members = "[]", [dumps(item, inner) for item in value]
    first, last = ("", "") if indent is None else (f"\n{inner}", f"\n{indent}")
    return f"{ends[0]}{first}{f',{first}'.join(members)}{last}{ends[1]}"


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((repeated, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated[:80]!r} appears twice in one object")
    return members


def _constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")
