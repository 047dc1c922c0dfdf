"""The keywords of an OpenAPI schema that hold no subschema, as JSON Schema 2020-12 writes them.

A keyword that is malformed is left out. That only allows more, and the upstream still checks what it gets.
"""

import datetime
import json
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from toolfleet_contracts.schemas import Schema
from toolfleet_workers.openapi.document import Json, sequence, text

LONGEST_DESCRIPTION = 600
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_MOST_VALUES = 10_000


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31 - 1  # generators write that number for "no limit"


_KEPT: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _is_count),
    **dict.fromkeys(("uniqueItems", "deprecated", "writeOnly"), lambda value: value is True),
    **dict.fromkeys(("format", "pattern", "contentMediaType", "contentEncoding"), lambda value: type(value) is str),
    "multipleOf": lambda value: _is_number(value) and value > 0,
}


def own_keywords(raw: Json) -> dict[str, Any]:
    made = {name: value for name, value in raw.items() if name in _KEPT and _KEPT[name](value)}
    named = raw.get("type")
    if types := [kind for kind in _TYPES if kind == named or kind in sequence(named)]:
        made = {"type": types[0] if len(types) == 1 else types, **made}
    elif named == "file":
        made |= {"type": "string", "format": "binary"}
    if description := text(raw.get("description"), LONGEST_DESCRIPTION):
        made["description"] = description
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if raw.get(exclusive) is True and bound in made:  # as 3.0 writes it
            made[exclusive] = made.pop(bound)
    for name in ("enum", "const", "default"):
        if name in raw and (name != "enum" or sequence(raw[name])):
            try:
                made[name] = _plain(raw[name], iter(range(_MOST_VALUES)))
            except (ValueError, RecursionError):
                continue
    if "string" in types and set(types) <= {"string", "null"} and "enum" in made:  # YAML authors forget the quotes
        made["enum"] = [json.dumps(each) if isinstance(each, int | float) else each for each in made["enum"]]
    return made


def allow_null(keywords: dict[str, Any]) -> None:
    """Applies `nullable` to the keywords that would refuse a null."""
    if "type" in keywords and "null" not in (types := types_of(keywords)):
        keywords["type"] = [*types, "null"]
    if "const" in keywords:
        keywords["enum"] = [keywords.pop("const")]
    if None not in keywords.get("enum", [None]):
        keywords["enum"] = [*keywords["enum"], None]


def types_of(keywords: Json) -> list[str]:
    named = keywords.get("type", [])
    return [named] if isinstance(named, str) else list(named)


@lru_cache(maxsize=4096)
def is_usable_pattern(pattern: str) -> bool:
    """Documents have patterns in the dialects of Java, Ruby and Python, and JavaScript's between slashes."""
    if pattern.startswith("/^"):
        return False
    try:
        Schema({"pattern": pattern})
    except ValueError:
        return False
    return True


def _plain(value: Any, allowance: Any) -> Any:
    """A copy as JSON. YAML's aliases can make a small file into a huge value, so each part uses up some allowance."""
    if next(allowance, None) is None:
        raise ValueError("The value is too large.")
    if isinstance(value, Mapping):
        return {str(key): _plain(each, allowance) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, allowance) for each in value]
    if isinstance(value, datetime.date):  # from a dict that PyYAML has loaded
        return value.isoformat()
    if isinstance(value, str):
        return value.encode().decode()
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError("The value is not JSON.")
