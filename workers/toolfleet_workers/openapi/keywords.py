"""The keywords of an OpenAPI schema that hold no subschema, as JSON Schema 2020-12 writes them.

A keyword that is malformed is left out. That only allows more, and the upstream still checks what it gets.
"""

import datetime
import json
import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from toolfleet_contracts.schemas import Schema
from toolfleet_contracts.schemas.graph import type_of
from toolfleet_workers.openapi.document import Json, flag, sequence, text

LONGEST_DESCRIPTION = 600
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_MOST_VALUES = 10_000
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?")


def _number(value: Any) -> int | float | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = json.loads(value)
    return value if type(value) in (int, float) and abs(value) < 1e308 else None


def _count(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and 0 <= number < 2**31 - 1 else None  # that bound stands for "no limit"


#: Each gives the keyword's value, or None if it is malformed.
_KEPT: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _number),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _count),
    **dict.fromkeys(("uniqueItems", "deprecated", "writeOnly"), lambda value: flag(value) or None),
    **dict.fromkeys(("format", "contentMediaType", "contentEncoding"), lambda value: text(value) or None),
    "pattern": lambda value: value if isinstance(value, str) else None,
    "multipleOf": lambda value: abs(_number(value) or 0) or None,
}


def own_keywords(raw: Json) -> dict[str, Any]:
    made = {name: kept for name, value in raw.items() if name in _KEPT and (kept := _KEPT[name](value)) is not None}
    named = raw.get("type")
    listed = sequence(named) or [named]
    if types := [kind for kind in _TYPES if kind in listed]:
        made = {"type": types[0] if len(types) == 1 else types, **made}
    elif named == "file":
        made |= {"type": "string", "format": "binary"}
    if description := text(raw.get("description"), LONGEST_DESCRIPTION):
        made["description"] = description
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if flag(raw.get(exclusive)) and bound in made:  # as 3.0 writes it
            made[exclusive] = made.pop(bound)
    for name in ("enum", "const", "default"):
        if name in raw and (name != "enum" or sequence(raw[name])):
            try:
                made[name] = _plain(raw[name], iter(range(_MOST_VALUES)))
            except (ValueError, RecursionError):
                continue
    if types and "enum" in made and (options := _of_types(made.pop("enum"), types)):
        made["enum"] = options
    return made


def _of_types(options: list[Any], types: list[str]) -> list[Any]:
    """Authors forget quotes, add them, and list an array's items as its own values. No value could then fit."""
    if set(types) <= {"string", "null"}:
        options = [json.dumps(each) if isinstance(each, int | float) else each for each in options]
    elif set(types) <= {"integer", "number", "null"}:
        options = [_number(each) if isinstance(each, str) else each for each in options]
    allowed = {*types, "integer"} if "number" in types else types
    return [each for each in options if type_of(each) in allowed]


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
