"""Reading a call's arguments. JSON is never repaired, and what is ambiguous is refused."""

import contextlib
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import jiter
from pydantic import Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from toolfleet_contracts.codes import Code, Refused
from toolfleet_contracts.input_limits import InputLimits, size_of
from toolfleet_contracts.text import sorted_encoder

SECRET_TYPES = (Secret, SecretStr, SecretBytes)
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)\b", re.IGNORECASE)


def _jsonable(value: object) -> Any:
    return value.get_secret_value() if isinstance(value, SECRET_TYPES) else to_jsonable_python(value)


_encode_in_order = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=_jsonable).encode
_encode_sorted = sorted_encoder(allow_nan=False)


def to_text(arguments: object) -> str:
    """Arguments as JSON text.

    NaN is kept, and a lone surrogate becomes a raw NUL. Neither is valid JSON, so `parse` refuses them later.
    """
    text = arguments if isinstance(arguments, str) else _encode_in_order(arguments)
    return text if text.isascii() else _SURROGATE.sub("\x00", text)


def parse(text: str, limits: InputLimits) -> dict[str, Any]:
    """The arguments as an object, even if the whole of it came in quotes.

    Raises `Refused` if they are too large, not valid JSON or not an object.
    """
    if (size := size_of(text)) > limits.max_argument_bytes:
        raise Refused(
            Code.ARGUMENTS_TOO_LARGE,
            f"The arguments take {size} bytes; max_argument_bytes is {limits.max_argument_bytes}.",
        )
    if not text or text.isspace():
        return {}
    try:
        value = _from_json(text)
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise too_deep(limits) from None
        raise Refused(Code.INVALID_JSON, f"The arguments are not valid JSON: {_why(text, error)}.") from None
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            text, value = value, _from_json(value)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise Refused(Code.INVALID_ARGUMENTS, "The arguments must be a JSON object.")
    depth = limits.max_argument_depth
    if text.count("{") + text.count("[") > depth and any(islice(levels(value), depth, None)):
        raise too_deep(limits)
    return value


def without_quotes(text: str) -> str:
    """The text of arguments that `parse` has accepted, without the quotes that may be around the whole of them."""
    return json.loads(text) if text.lstrip().startswith('"') else text


def json_value(text: str) -> Any:
    """Any one JSON value, read as strictly as arguments are. Raises `ValueError`."""
    value = _from_json(text)
    if type(value) is not int:
        _encode_sorted(value)  # raises for 1e999
    return value


def _from_json(text: str) -> Any:
    return jiter.from_json(text.encode(), allow_inf_nan=False, catch_duplicate_keys=True)


def _why(text: str, error: ValueError) -> str:
    """The parser's reason, unless the first thing wrong is NaN or Infinity, which it does not name."""

    def refuse(name: str) -> None:
        raise LookupError(name)

    try:
        json.loads(text, parse_constant=refuse)
    except LookupError as constant:
        return f"{constant.args[0]} is not a JSON number; send a finite one, or leave the field out"
    except json.JSONDecodeError as other:
        if spelled := _NOT_FINITE.match(text, other.pos):
            return f"{spelled[0]} is not a JSON number; send a finite one, or leave the field out"
    except (ValueError, RecursionError):
        pass
    return str(error)[:200]


def canonical(arguments: dict[str, Any]) -> str:
    """Text that is equal for equal arguments. Raises `Refused` for 1e999, which parses as infinity."""
    try:
        return _encode_sorted(arguments)
    except ValueError:
        raise Refused(Code.INVALID_JSON, "The arguments are not valid JSON: a number is too large.") from None


def levels(value: object) -> Iterator[list[Any]]:
    """The objects and arrays of parsed JSON, one level of nesting at a time."""
    level: list[Any] = [value]
    while level:
        yield level
        children = chain.from_iterable(node.values() if type(node) is dict else node for node in level if node)
        level = [child for child in children if type(child) is dict or type(child) is list]


def too_deep(limits: InputLimits) -> Refused:
    return Refused(
        Code.ARGUMENTS_TOO_LARGE,
        f"The arguments are nested too deeply; max_argument_depth is {limits.max_argument_depth}.",
    )
