"""Locking, loading and saving turns with their calls and audit events."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from sqlalchemy import bindparam, select, update

from toolfleet_contracts import Effect, NotFound, Outcome, State
from toolfleet_contracts.identity import split_ref
from toolfleet_workers.ledger.schema import calls, events, outputs, turns
from toolfleet_workers.ledger.sql import among, given, insert_rows
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord
from toolfleet_workers.tools.outputs import Whole

_TURN = [field.name for field in fields(TurnRecord) if field.name in turns.c]
_CALL = [field.name for field in fields(CallRecord) if field.name in calls.c]
_NEW_TURN = [name for name in _TURN if name != "id"]
_TURN_CHANGES = [*_TURN[_TURN.index("id") : _TURN.index("purged")], "fingerprint"]
_CALL_AMENDMENTS = ["position", "queue", "digest", "key", "policy", "arguments", "masked"]
_CALL_CHANGES = ["position", "effect", *_CALL[_CALL.index("state") :]]

_new_turn_row = attrgetter(*_NEW_TURN)
_turn_changes = attrgetter(*_TURN_CHANGES)
_new_call_row = attrgetter(*_CALL)
_call_amendments = attrgetter(*_CALL_AMENDMENTS)
_call_changes = attrgetter(*_CALL_CHANGES)

TURN_COLUMNS = [turns.c[name] for name in _TURN]
CALL_COLUMNS = [calls.c[name] for name in _CALL]


def _update(table: Any, keys: Sequence[str], names: Sequence[str]) -> Any:
    new = given(*(table.c[name] for name in names))
    where = [table.c[key] == new.pop(key) for key in keys]
    return update(table).where(*where).values(new)


_INSERT_TURNS = insert_rows(turns, _NEW_TURN).on_conflict_do_nothing().returning(turns.c.identity, turns.c.id)
_INSERT_CALLS = insert_rows(calls, ["turn_id", *_CALL])
_INSERT_EVENTS = insert_rows(events, ["turn_id", "revision", "at", "entries"])
_INSERT_OUTPUTS = insert_rows(outputs, ["turn_id", "position", "body", "cut"]).on_conflict_do_nothing()
_UPDATE_TURNS = _update(turns, ["id"], _TURN_CHANGES)
_UPDATE_CALLS = _update(calls, ["turn_id", "position"], ["turn_id", *_CALL_CHANGES])
_AMEND_CALLS = _update(calls, ["turn_id", "position"], ["turn_id", *_CALL_AMENDMENTS])
_NAMED = among(turns.c.identity) & (turns.c.fleet.concat("") == bindparam("of_fleet"))
_LOCK = select(turns.c.identity, turns.c.revision).where(_NAMED).order_by(turns.c.identity).with_for_update()
_LOAD_TURNS = select(*TURN_COLUMNS).where(_NAMED)
_LOAD_CALLS = (
    select(calls.c.turn_id, *CALL_COLUMNS).where(among(calls.c.turn_id)).order_by(calls.c.turn_id, calls.c.position)
)
_WAKING = (
    select(turns.c.identity, turns.c.revision)
    .where(turns.c.fleet == bindparam("of_fleet"), turns.c.wake_at <= bindparam("now"))
    .order_by(turns.c.wake_at)
    .limit(100)
    .with_for_update(skip_locked=True)
)
WITH_TURNS = select(*TURN_COLUMNS, *CALL_COLUMNS).join_from(calls, turns, calls.c.turn_id == turns.c.id)
_ONE_CALL = WITH_TURNS.where(turns.c.identity == bindparam("identity"), calls.c.position == bindparam("position"))
_WHOLE_OUTPUT = select(outputs.c.body, outputs.c.cut).where(
    outputs.c.turn_id == select(turns.c.id).where(turns.c.identity == bindparam("identity")).scalar_subquery(),
    outputs.c.position == bindparam("position"),
)


def create(tx: Tx, new: Iterable[TurnRecord]) -> set[str]:
    """Insert and lock the turns that the ledger lacks, without their calls. Returns their identities."""
    by_identity = {turn.identity: turn for turn in new}
    rows = [_new_turn_row(by_identity[identity]) for identity in sorted(by_identity)]
    created = set()
    for identity, turn_id in tx.bulk(_INSERT_TURNS, rows):
        by_identity[identity].id = turn_id
        created.add(identity)
    return created


def lock(tx: Tx, fleet: str, identities: Iterable[str]) -> dict[str, int]:
    """The revisions of those turns that exist."""
    return dict(tx.bulk(_LOCK, [(identity,) for identity in identities], of_fleet=fleet))


def lock_waking(tx: Tx, fleet: str) -> dict[str, int]:
    """Like `lock`, for turns whose timers have run out."""
    return {identity: revision for identity, revision in tx.run(_WAKING, of_fleet=fleet, now=tx.now)}


def load(tx: Tx, fleet: str, identities: Iterable[str]) -> list[TurnRecord]:
    rows = tx.bulk(_LOAD_TURNS, [(identity,) for identity in identities], of_fleet=fleet)
    by_id = {turn.id: turn for turn in map(_turn, rows)}
    for turn_id, *call in tx.bulk(_LOAD_CALLS, [(turn_id,) for turn_id in by_id]):
        by_id[turn_id].calls.append(_call(call))
    return list(by_id.values())


def load_call(tx: Tx, fleet: str, ref: str) -> tuple[TurnRecord, CallRecord]:
    """One call, and its turn without the other calls."""
    identity, position = split_ref(ref)
    for turn, call in map(pair, tx.run(_ONE_CALL, identity=identity, position=position).all()):
        if turn.fleet == fleet:
            return turn, call
    raise no_such_call(ref)


def no_such_call(ref: str) -> NotFound:
    return NotFound(f"There is no call {ref}.")


def whole_output(tx: Tx, ref: str) -> Whole | None:
    identity, position = split_ref(ref)
    row = tx.run(_WHOLE_OUTPUT, identity=identity, position=position).first()
    return Whole(*row) if row else None


def mutable_state(turn: TurnRecord) -> Any:
    """Equal before and after a transaction if the turn's own row need not be written."""
    return _turn_changes(turn)


def save(tx: Tx, created: Sequence[TurnRecord], changed: Sequence[TurnRecord], rewritten: Sequence[TurnRecord]) -> None:
    """`rewritten` are the turns whose own rows have changed since they were inserted or locked."""
    both = [*created, *changed]
    tx.write(_INSERT_CALLS, [(turn.id, *_new_call_row(call)) for turn in created for call in turn.calls])
    tx.write(_UPDATE_CALLS, [(turn.id, *_call_changes(call)) for turn in changed for call in turn.changed.values()])
    tx.write(_UPDATE_TURNS, [_turn_changes(turn) for turn in rewritten])
    tx.write(_INSERT_EVENTS, [(t.id, t.revision, tx.now, t.events) for t in both if t.events])
    tx.bulk(_AMEND_CALLS, [(turn.id, *_call_amendments(call)) for turn in changed for call in turn.amended.values()])
    for turn in both:
        for position, whole in turn.whole_outputs.items():
            tx.bulk(_INSERT_OUTPUTS, [(turn.id, position, *whole)])


def pair(row: Sequence[Any]) -> tuple[TurnRecord, CallRecord]:
    """The records in a row of `WITH_TURNS`."""
    return _turn(row[: len(_TURN)]), _call(row[len(_TURN) :])


def _turn(row: Sequence[Any]) -> TurnRecord:
    turn = TurnRecord(*row)
    turn.outcome = Outcome(turn.outcome)
    return turn


def _call(row: Sequence[Any]) -> CallRecord:
    call = CallRecord(*row)
    call.effect, call.state = Effect(call.effect), State(call.state)
    call.reported = call.reported and State(call.reported)
    call.step = call.step and Step(call.step)
    return call
