"""Reading a file of turns, a line at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from pydantic import BaseModel, ConfigDict, StrictBool, StrictInt, StrictStr, ValidationError

from toolfleet_contracts import Actor, Call
from toolfleet_workers.cli.batch_apis import as_turn
from toolfleet_workers.server.exact_json import without_repeats


class _PlainCall(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    arguments: Any = None
    id: str | None = None


class _Line(BaseModel):
    # Unknown fields are refused, so that a misspelled `dry_run` or `merge` is not silently ignored.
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
    #: The line's length in bytes. `end` is the byte offset in the file at which it ends.
    size: int
    end: int = 0
    #: A Batch API's name for the request that this line answers.
    custom_id: str | None = None
    #: Why the line cannot be run, if it is invalid.
    fault: str | None = None
    response: Any = None
    #: The keyword arguments of `AsyncClient.run`.
    options: dict[str, Any] = field(default_factory=dict)


def read_turns(file: TextIO, longest: int, actor: Actor | None = None) -> Iterator[TurnLine]:
    """Yield each line that is not blank, as a turn or with the reason why it is invalid.

    `file` must be opened with errors="surrogateescape", so that a bad byte spoils only its own line. `actor` is used
    for lines that name none.
    """
    number = end = 0
    while text := file.readline(longest + 1):
        number += 1
        line = TurnLine(number, _size(text))
        if len(text) > longest:
            while not text.endswith("\n") and (text := file.readline(longest)):
                line.size += _size(text)
            line.fault = f"longer than {longest:,} characters (4 times max_turn_bytes)"
        elif text := text.removeprefix("\ufeff").strip():  # each of several concatenated files may have a BOM
            try:
                _fill(line, _parse(text), actor)
            except ValueError as error:
                line.fault = str(error)
        line.end = end = end + line.size
        if line.fault or line.options:
            yield line


def _size(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))


def _parse(text: str) -> Any:
    try:
        if b"\x00" in text.encode():
            raise UnicodeError
        return json.loads(text, object_pairs_hook=without_repeats)
    except UnicodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not one whole JSON object ({error.msg} at column {error.colno}); put one turn on each line"
        ) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _explained(place: tuple[int | str, ...], message: str) -> str:
    if place[0] in ("conversation", "turn") and len(place) > 1:  # one branch of the union
        return f"{place[0]}: must be a string, or a whole number without a point"
    return f"{'.'.join(map(str, place))}: {message}"


def _fill(line: TurnLine, value: Any, actor: Actor | None) -> None:
    if not isinstance(value, dict):
        raise ValueError("not a JSON object; put one turn on each line")
    if "custom_id" in value:
        line.custom_id = value["custom_id"] if isinstance(value["custom_id"], str) else None
        value = as_turn(value)
        if actor is None:
            raise ValueError("a Batch API's output names no actor; give --tenant and --actor")
    try:
        parsed = _Line.model_validate({"actor": actor} | value if actor else value)
    except ValidationError as error:
        faults = {str(fault["loc"][0]): fault for fault in error.errors()}.values()
        raise ValueError("; ".join(_explained(fault["loc"], fault["msg"]) for fault in faults)) from None
    if (parsed.response is None) == (parsed.calls is None):
        raise ValueError("needs either `response` or `calls`")
    if parsed.response == []:
        raise ValueError("the response is a stream with no events")
    calls = [Call(call.name, call.arguments, call.id) for call in parsed.calls or ()]
    line.response = calls if parsed.response is None else parsed.response
    line.options = {name: value for name, value in parsed if name not in ("response", "calls")}
