"""Reading a file of turns, a line at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from pydantic import BaseModel, ConfigDict, StrictBool, StrictInt, StrictStr, ValidationError

from toolfleet_contracts import Actor, Call


class _PlainCall(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    arguments: Any = None
    id: str | None = None


class _Line(BaseModel):
    # A misspelled `dry_run` or `merge` must not be passed over.
    model_config = ConfigDict(extra="forbid")

    conversation: StrictStr | StrictInt
    turn: StrictStr | StrictInt
    actor: Actor
    response: Any = None
    calls: list[_PlainCall] | None = None
    merge: str = "collect"
    deadline: float | None = None
    dry_run: StrictBool = False


@dataclass(slots=True)
class TurnLine:
    number: int
    #: In characters.
    size: int
    #: Why it cannot be run.
    fault: str | None = None
    response: Any = None
    #: The keyword arguments of `AsyncClient.run`.
    options: dict[str, Any] = field(default_factory=dict)


def read_turns(file: TextIO, longest: int) -> Iterator[TurnLine]:
    """`file` is opened with errors="surrogateescape", so that a bad byte spoils only its own line."""
    number = 0
    while text := file.readline(longest + 1):
        number += 1
        line = TurnLine(number, len(text))
        if len(text) > longest:
            while not text.endswith("\n") and (text := file.readline(longest)):
                line.size += len(text)
            line.fault = f"longer than {longest:,} characters (4 times max_turn_bytes)"
        elif text := text.removeprefix("\ufeff").strip():  # joined files have a byte order mark each
            try:
                _fill(line, _parse(text))
            except ValueError as error:
                line.fault = str(error)
        else:
            continue
        yield line


def _parse(text: str) -> Any:
    try:
        if b"\x00" in text.encode():
            raise UnicodeError
        return json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not one whole JSON object: {error.msg} at column {error.colno}") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        repeated = next(name for name, _ in pairs if name in seen or seen.add(name))  # type: ignore[func-returns-value]
        raise ValueError(f"the key {repeated[:80]!r} appears twice in one object")
    return members


def _fill(line: TurnLine, value: Any) -> None:
    if not isinstance(value, dict):
        raise ValueError("not a JSON object; put one turn on each line")
    try:
        parsed = _Line.model_validate(value)
    except ValidationError as error:
        faults = {str(fault["loc"][0]): fault for fault in error.errors()}.values()
        raise ValueError("; ".join(f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in faults)) from None
    if (parsed.response is None) == (parsed.calls is None):
        raise ValueError("needs either `response` or `calls`")
    calls = [Call(call.name, call.arguments, call.id) for call in parsed.calls or ()]
    line.response = calls if parsed.response is None else parsed.response
    line.options = {name: value for name, value in parsed if name not in ("response", "calls")}
