"""Reading a file of turns, a turn at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TextIO

from pydantic import BaseModel, ConfigDict, StrictBool, StrictInt, StrictStr, ValidationError

from toolfleet_contracts import Actor, Call, FleetError, formats
from toolfleet_workers.cli.batch_apis import as_turn
from toolfleet_workers.cli.json_records import read_records
from toolfleet_workers.server import exact_json

#: A file's turns give way to those for which someone is waiting.
BATCH_PRIORITY = -1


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
    priority: StrictInt = BATCH_PRIORITY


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
    """Yield each turn of the file, or the reason why it is invalid. `actor` is used for turns that name none."""
    for record in read_records(file, longest):
        if record.fault:
            yield TurnLine(record.number, record.size, record.end, fault=record.fault)
        for value in record.values:
            line = TurnLine(record.number, record.size // len(record.values), record.end)
            try:
                _fill(line, value, actor)
            except (ValueError, FleetError) as error:
                line.fault = str(error)
            except RecursionError:
                line.fault = "nested too deeply"
            yield line


def _explained(place: tuple[int | str, ...], message: str) -> str:
    if place[0] in ("conversation", "turn") and len(place) > 1:  # one branch of the union
        return f"{place[0]}: must be a string, or a whole number without a point"
    return f"{'.'.join(map(str, place))}: {message}"


def _with_exact_numbers(call: Call) -> Call:
    return call if isinstance(call.arguments, str) else replace(call, arguments=exact_json.dumps(call.arguments))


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
    sent = formats.read(calls if parsed.response is None else parsed.response)
    line.response = replace(sent, calls=list(map(_with_exact_numbers, sent.calls)))
    line.options = {name: value for name, value in parsed if name not in ("response", "calls")}
