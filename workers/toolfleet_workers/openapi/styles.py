"""OpenAPI's `style` and `explode`: how a value is written in a path, a query, a header or a form."""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import quote

#: The styles of each location, with its default first.
STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}


def escaped(text: str) -> str:
    return quote(text, safe="")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_text(value: Any) -> str:
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")  # few servers read an exponent
    return value if isinstance(value, str) else "" if value is None else as_json(value)


def joined(name: str, value: Any, style: str, explode: bool, escape: Callable[[str], str] = escaped) -> str:
    """A value in one of the styles of a path or a header."""
    if isinstance(value, dict):
        items = [f"{escape(key)}{'=' if explode else ','}{escape(as_text(each))}" for key, each in value.items()]
    else:
        items = [escape(as_text(each)) for each in (value if isinstance(value, list) else [value])]
    if style == "label":
        return "." + ("." if explode else ",").join(items)
    if style != "matrix":
        return ",".join(items)
    if explode and isinstance(value, dict):
        return "".join(f";{item}" for item in items)
    return "".join(f";{escape(name)}={item}" for item in (items if explode else [",".join(items)]))


def pairs(name: str, value: Any, style: str, explode: bool) -> list[tuple[str, str]]:
    """A value in one of the styles of a query or a form: names as they are, and values escaped."""
    if value is None:
        return []
    if style == "deepObject":
        return list(_deep(name, value))
    if not isinstance(value, dict | list):
        return [(name, escaped(as_text(value)))]
    if explode:
        named = value.items() if isinstance(value, dict) else ((name, each) for each in value)
        listed = ((key, item) for key, each in named for item in (each if isinstance(each, list) else [each]))
        return [(key, escaped(as_text(item))) for key, item in listed if item is not None]
    items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
    return [(name, _DELIMITERS.get(style, ",").join(escaped(as_text(each)) for each in items))] if items else []


def encoded(named: list[tuple[str, str]], separator: str = "&") -> str:
    return separator.join(f"{escaped(name)}={value}" for name, value in named)


def _deep(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """OpenAPI defines one level. Below that, this writes what PHP, Rails and the `qs` library read."""
    if isinstance(value, dict):
        for key, each in value.items():
            if "]" in key:
                raise ValueError(f"a key of {name!r} has a ']', which would end it")
            yield from _deep(f"{name}[{key}]", each)
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from _deep(f"{name}[{index if isinstance(each, dict | list) else ''}]", each)
    else:
        yield name, escaped(as_text(value))
