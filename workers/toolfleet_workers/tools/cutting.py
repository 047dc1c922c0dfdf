"""Cutting an output that is too long. The cut value keeps its shape, and no item, member or number is split."""

import re
from typing import Any, NamedTuple

import jiter
from pydantic_core import to_json

#: An object with up to this many members is a record, and each member gets a share. A larger one is cut like a list.
_RECORD = 50
_DEEPEST = 8
_LEAST_ROOM = 16
_MOST_NOTES = 5
_TRAILING_NUMBER = re.compile(rb"[-+.0-9eE]{1,400}\Z")


class Cut(NamedTuple):
    #: JSON text.
    text: str
    #: A sentence that says what was left out.
    left_out: str


def cut(data: bytes, room: int, most_read: int | None = None) -> Cut:
    """Cuts JSON to at most `room` bytes. Of very long JSON, only the first `most_read` bytes are looked at."""
    is_text = data.startswith(b'"')
    read = min(len(data), room + 8 if is_text else max(most_read or len(data), room))
    if read == len(data) or not is_text:
        part = data if read == len(data) else _whole_characters(data[:read], drop_number=True)
        try:
            value = jiter.from_json(part, partial_mode="trailing-strings", cache_mode="keys")
        except ValueError:  # too deeply nested
            value, read = data[:room].decode(errors="ignore"), room
    else:
        value = jiter.from_json(_whole_characters(data[:read]), partial_mode="trailing-strings", cache_mode="none")
    text, left_out = cut_value(value, room)
    if read < len(data):  # so the counts would be wrong
        left_out = f"Left out: about {len(data) - len(text.encode()):,} of its {len(data):,} bytes."
    return Cut(text, left_out)


def cut_value(value: Any, room: int, pointer: str = "") -> Cut:
    """`pointer` says where the value is in a larger one."""
    notes: list[str] = []
    text = to_json(_fitted(value, room, pointer, notes, _DEEPEST)).decode()
    more = ["more"] if len(notes) > _MOST_NOTES else []
    return Cut(text, f"Left out: {'; '.join([*notes[:_MOST_NOTES], *more])}." if notes else "")


def pointer_to(parent: str, step: str | int) -> str:
    return f"{parent}/{str(step).replace('~', '~0').replace('/', '~1')}"


def fitting_length(text: str, room: int) -> int:
    """Returns how many of the text's first characters fit in a JSON string of `room` bytes."""
    length = min(len(text), room)
    while (size := len(to_json(text[:length]))) > room and length:
        length = min(length - 1, length * room // size)
    return length


def _whole_characters(data: bytes, drop_number: bool = False) -> bytes:
    data = data.decode(errors="ignore").encode()
    number = _TRAILING_NUMBER.search(data, max(len(data) - 400, 0)) if drop_number else None
    return data[: number.start()] if number else data


def _fitted(value: Any, room: int, pointer: str, notes: list[str], depth: int) -> Any:
    where = f" of {pointer[:200]}" if pointer else ""
    if isinstance(value, str):
        if (length := fitting_length(value, room)) < len(value):
            notes.append(f"the last {len(value) - length:,} of the {len(value):,} characters{where}")
        return value[:length]
    if not isinstance(value, list | dict):
        if len(to_json(value)) <= room:
            return value
        notes.append(f"the digits{where}")
        return None
    if isinstance(value, dict) and len(value) <= _RECORD and depth:
        return _record(value, room, pointer, notes, depth)
    kept, left = dict[Any, Any](), room - 1
    for step, item in value.items() if isinstance(value, dict) else enumerate(value):
        name_size = len(to_json(step)) + 1 if isinstance(value, dict) else 0
        if (size := name_size + len(to_json(item)) + 1) > left:
            if not kept and depth and left - name_size > _LEAST_ROOM:
                kept[step] = _fitted(item, left - name_size - 1, pointer_to(pointer, step), notes, depth - 1)
            break
        kept[step], left = item, left - size
    if len(kept) < len(value):
        what = "members" if isinstance(value, dict) else "items"
        notes.append(f"the last {len(value) - len(kept):,} of the {len(value):,} {what}{where}")
    return kept if isinstance(value, dict) else list(kept.values())


def _record(value: dict[str, Any], room: int, pointer: str, notes: list[str], depth: int) -> dict[str, Any]:
    """Small members, such as a total or a cursor, stay whole. The large ones share what is left."""
    sizes, kept, left = {name: len(to_json(item)) for name, item in value.items()}, {}, room - 1
    for place, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        name_size = len(to_json(name)) + 2
        if sizes[name] <= (share := max(left // (len(sizes) - place), min(left, 2 * _LEAST_ROOM)) - name_size):
            kept[name], size = value[name], sizes[name]
        elif share >= _LEAST_ROOM:
            kept[name] = _fitted(value[name], share, pointer_to(pointer, name), notes, depth - 1)
            size = len(to_json(kept[name]))
        else:
            notes.append(f"all of {pointer_to(pointer, name)[:200]}")
            continue
        left -= name_size + size
    return {name: kept[name] for name in value if name in kept}
