"""Converting between records and rows, and which columns each kind of write sets."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

import orjson

from toolfleet_contracts import Effect, Outcome, State
from toolfleet_workers.ledger.payloads import CALL_TEXTS, PLAIN, Codec
from toolfleet_workers.ledger.schema import calls, turns
from toolfleet_workers.lifecycle.call_fields import Approval, Attempts, BulkItems, Deferring, Result, Scheduling
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step


def _names(*groups: Any) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


#: Every stored field, in the order in which the record's constructor takes them.
TURN = [name for name in _names(TurnRecord) if name in turns.c]
CALL = [name for name in _names(CallRecord) if name in calls.c]

#: The columns of a turn that a transaction may change.
TURN_CHANGES = [
    "revision", "outcome", "ready", "stop", "deadline_at", "time_left", "wake_at", "watchers", "closed_at",
    "fingerprint", "admitting",
]  # fmt: skip
#: The columns that are written whenever a call changes.
CALL_CHANGES = _names(Scheduling, Attempts, Result, Approval, BulkItems, Deferring)
#: The columns that are written only for `TurnRecord.amend`, since arguments may be large.
CALL_AMENDMENTS = ["queue", "digest", "key", "policy", "arguments", "masked"]


class CallColumns:
    """Makes rows of a turn's id and some columns of a call, with the payloads among them encoded."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = ["turn_id", *names]
        self._values = attrgetter(*names)

    def rows(self, codec: Codec, calls_by_turn: Iterable[tuple[int, Iterable[CallRecord]]]) -> Sequence[Sequence[Any]]:
        values = self._values
        rows = [(turn_id, *values(call)) for turn_id, its_calls in calls_by_turn for call in its_calls]
        if codec is PLAIN:
            return rows
        return [[_encode(codec, name, value) for name, value in zip(self.names, row, strict=True)] for row in rows]


def _encode(codec: Codec, name: str, value: Any) -> Any:
    if value is not None and name == "images":  # a JSON column, which then holds one JSON string
        return orjson.dumps(codec.encode(orjson.dumps(value).decode())).decode()
    return codec.encode(value) if value is not None and name in CALL_TEXTS else value


def to_turn(codec: Codec, row: Sequence[Any]) -> TurnRecord:
    turn = TurnRecord(*row)
    turn.outcome, turn.metadata = Outcome(turn.outcome), turn.metadata and codec.decode(turn.metadata)
    return turn


def to_call(codec: Codec, row: Sequence[Any]) -> CallRecord:
    call = CallRecord(*row)
    call.effect, call.state = Effect(call.effect), State(call.state)
    call.reported = call.reported and State(call.reported)
    call.step = call.step and Step(call.step)
    if codec is not PLAIN:
        for name in CALL_TEXTS:
            if (stored := getattr(call, name)) is not None:
                setattr(call, name, codec.decode(stored))
        if call.images is not None:
            call.images = orjson.loads(codec.decode(str(call.images)))
    return call
