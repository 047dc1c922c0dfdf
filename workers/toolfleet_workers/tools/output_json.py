"""Writes any value as JSON. A part that cannot be written becomes a note of its type, and costs only itself."""

import contextlib
import dataclasses
import json
import re
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from toolfleet_contracts.arguments import SECRET_TYPES
from toolfleet_workers.tools.lazy import is_iterator
from toolfleet_workers.tools.plain_data import data_in, distinct

_MAX_DEPTH = 100
#: Python refuses to read a JSON integer of about twice this many digits.
_DIGITS = 2000
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOTE_END = " that cannot be shown]"
_NOTE_AS_KEY = f'{_NOTE_END}":'.encode()
_ENDS_IN_A_NOTE = re.compile(rb'shown]"[]}]*\Z')


def write(value: Any) -> bytes:
    try:
        data = _dump(value)
        if len(data) > _DIGITS and any(data[at : at + _DIGITS].isdigit() for at in range(0, len(data), _DIGITS)):
            json.loads(data)
        # pydantic writes any bytes that are valid UTF-8 as text. A control character may mean that they were not.
        # Keys that became the same note would replace each other.
        if _NOTE_AS_KEY not in data and (b"\\u00" not in data or not _may_hold_bytes(value)):
            return data
    except Exception:
        pass
    try:
        return _dump(_repaired(value, (), reveal=False))
    except Exception:
        return _dump(_note(value))


def write_with_secrets(value: Any) -> bytes:
    """Like `write`, with the values of pydantic's secret types. It may raise."""
    return _dump(_repaired(value, (), reveal=True))


def unwritten_type(data: bytes) -> str | None:
    """The type that was lost, if the JSON has no other value than notes."""
    if not _ENDS_IN_A_NOTE.search(data[-2 * _MAX_DEPTH :]):
        return None
    notes = list(_leaves(json.loads(data)))
    if all(isinstance(note, str) and note.startswith("[a ") and note.endswith(_NOTE_END) for note in notes):
        return str(notes[0][3 : -len(_NOTE_END)])[:100]
    return None


def _leaves(value: object) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple) and value:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _may_hold_bytes(value: object) -> bool:
    for leaf in _leaves(value):
        if dataclasses.is_dataclass(leaf):
            if _may_hold_bytes(_opened(leaf, reveal=False)):
                return True
        elif isinstance(leaf, Sized) and not isinstance(leaf, str | dict | list | tuple):
            return True
    return False


def _note(value: object) -> str:
    # The repr is not used, because it could contain secrets.
    return f"[a {type(value).__name__}{_NOTE_END}"


def _data_or_note(value: object) -> Any:
    try:
        return data_in(value)
    except Exception:
        return _note(value)


def _dump(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="strings", fallback=_data_or_note)


def _repaired(value: Any, parents: tuple[int, ...], reveal: bool) -> Any:
    """Return a copy of the value that pydantic is certain to write.

    It replaces lone surrogates, binary data, cycles, very deep nesting, huge integers, iterators and whatever raises.
    """
    if value is None or type(value) in (bool, float):
        return value
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, int):
        return _dump(value).decode() if value.bit_length() > 4 * _DIGITS else value
    if id(value) in parents or len(parents) > _MAX_DEPTH or is_iterator(value):
        return _note(value)
    parents = (*parents, id(value))
    try:
        if isinstance(value, dict):
            items = [_repaired(item, parents, reveal) for item in value.values()]
            return dict(zip(distinct(map(_key, value)), items, strict=True))
        if isinstance(value, list | tuple | set | frozenset):
            return [_repaired(item, parents, reveal) for item in value]
        return _repaired(_opened(value, reveal), parents, reveal)
    except Exception:
        return _note(value)


def _opened(value: Any, reveal: bool) -> Any:
    """What an object holds, one level deep."""
    if reveal and isinstance(value, SECRET_TYPES):
        return value.get_secret_value()
    if isinstance(value, BaseModel):
        if not reveal:  # its own JSON comes first, since serializers that only apply to JSON may hide something
            with contextlib.suppress(Exception):
                return json.loads(_dump(value))
        return _fields_of(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, bytes | bytearray | deque):
        with contextlib.suppress(Exception):
            return json.loads(to_json(value, inf_nan_mode="strings"))
    return data_in(value)


def _fields_of(model: BaseModel) -> Any:
    """Each field is dumped by the model itself, so that one which it excludes stays out."""
    with contextlib.suppress(Exception):
        return model.model_dump(by_alias=True, warnings=False)
    fields: dict[str, Any] = {}
    for name in (*type(model).model_fields, *(model.model_extra or ()), *type(model).model_computed_fields):
        try:
            fields |= model.model_dump(by_alias=True, warnings=False, include={name})
        except Exception:
            fields[name] = f"[a value{_NOTE_END}"
    return fields


def _key(name: Any) -> str:
    if isinstance(name, str):
        return _SURROGATE.sub("\ufffd", name)
    try:
        return str(next(iter(json.loads(_dump({name: None})))))
    except Exception:
        plain = _repaired(name, (), reveal=False)
        return plain if isinstance(plain, str) else _dump(plain).decode()
