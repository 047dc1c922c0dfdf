"""Converting between records and rows, and which columns each kind of write sets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, fields
from operator import attrgetter
from typing import Any, cast

import orjson

from toolfleet_contracts import Effect, Outcome, State
from toolfleet_contracts.identity import make_ref
from toolfleet_workers.ledger.payloads import CALL_TEXTS, MARK, PLAIN, POLICY_PAYLOADS, WORDS, Codec
from toolfleet_workers.ledger.schema import calls, turns
from toolfleet_workers.lifecycle import digests
from toolfleet_workers.lifecycle.call_fields import Approval, Attempts, BulkItems, Deferring, Policy, Result, Scheduling
from toolfleet_workers.lifecycle.records import CallRecord, Event, TurnRecord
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


#: The columns that most calls leave as they were made, with those values. The usual statements leave them out.
USUAL: dict[str, Any] = {
    field.name: field.default
    for field in fields(CallRecord)
    if field.name in CALL
    and field.default is not MISSING
    and field.name
    not in (
        "queue", "key", "arguments", "effect", "state", "step", "lane", "due_at", "token", "worker", "attempts",
        "started_at", "stopped_at", "last_token", "reported", "settled_at", "output",
    )
}  # fmt: skip


class CallColumns:
    """Makes rows of a turn's id and some columns of a call, with the payloads among them encoded."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = ["turn_id", *names]
        self._values = attrgetter(*names)
        self._texts = [(index, name) for index, name in enumerate(self.names) if name in CALL_TEXTS]
        self._images, self._policy = (self.names.index(name) if name in names else 0 for name in ("images", "policy"))

    def rows(self, codec: Codec, found: Iterable[tuple[TurnRecord, CallRecord]]) -> Sequence[Sequence[Any]]:
        if codec is PLAIN:
            values = self._values
            return [(turn.id,) + values(call) for turn, call in found]  # noqa: RUF005
        return [self._encoded(codec, turn, call) for turn, call in found]

    def _encoded(self, codec: Codec, turn: TurnRecord, call: CallRecord) -> list[Any]:
        row: list[Any] = [turn.id, *self._values(call)]
        ref = turn.ref(call)
        for index, name in self._texts:
            if row[index] is not None:
                row[index] = codec.encode(row[index], f"{name} of {ref}")
        if self._images and call.images is not None:  # a JSON column, which then holds one JSON string
            row[self._images] = _json(codec.encode(_json(call.images), f"images of {ref}"))
        if self._policy and not POLICY_PAYLOADS.isdisjoint(call.policy):
            row[self._policy] = {
                name: codec.encode(_json(value), f"{name} of {ref}") if name in POLICY_PAYLOADS else value
                for name, value in call.policy.items()
            }
        return row


def to_turn(codec: Codec, row: Sequence[Any]) -> TurnRecord:
    turn = TurnRecord(*row)
    turn.outcome = Outcome(turn.outcome)
    if turn.metadata:
        turn.metadata = codec.decode(turn.metadata, f"metadata of {turn.identity}")
    if codec is not PLAIN:
        turn.fingerprint = codec.keyed(turn.fingerprint)
    return turn


def to_call(codec: Codec, turn: TurnRecord, row: Sequence[Any]) -> CallRecord:
    call = CallRecord(*row)
    call.effect, call.state = Effect(call.effect), State(call.state)
    call.reported = call.reported and State(call.reported)
    call.step = call.step and Step(call.step)
    # A process without keys must not take ciphertext for text.
    if codec is not PLAIN or (call.arguments or call.message or "").startswith(MARK):
        _decode(codec, turn.ref(call), call)
    return call


def to_policy(codec: Codec, ref: str, stored: Any) -> Policy:
    for name in POLICY_PAYLOADS.intersection(stored):
        if isinstance(stored[name], str):
            stored[name] = orjson.loads(codec.decode(stored[name], f"{name} of {ref}"))
    return cast("Policy", stored)


def with_words(change: Callable[[str, str], str], identity: str, events: Sequence[Event]) -> list[Event]:
    """Returns audit events with what people wrote in them passed through a codec's `encode` or `decode`."""
    changed = []
    for position, what, detail in events:
        if detail and "by" in detail:
            ref = make_ref(identity, position)
            detail = detail | {name: change(detail[name], f"{name} on {ref}") for name in WORDS if name in detail}
        changed.append((position, what, detail))
    return changed


def _decode(codec: Codec, ref: str, call: CallRecord) -> None:
    for name in CALL_TEXTS:
        if (stored := getattr(call, name)) is not None:
            setattr(call, name, codec.decode(stored, f"{name} of {ref}"))
    if call.images is not None:
        images = call.images if isinstance(call.images, str) else _json(call.images)
        call.images = orjson.loads(codec.decode(images, f"images of {ref}"))
    call.policy = to_policy(codec, ref, call.policy)
    digests.key_all(call, codec.keyed)  # it may be from before the ledger was encrypted


def _json(value: Any) -> str:
    return orjson.dumps(value).decode()
