"""Locking, loading and saving turns with their calls and audit events."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Text, bindparam, cast, select
from sqlalchemy.dialects.postgresql import insert

from toolfleet_contracts import NotFound
from toolfleet_contracts.identity import make_ref, split_ref
from toolfleet_workers.ledger import rows
from toolfleet_workers.ledger.payloads import PLAIN
from toolfleet_workers.ledger.schema import calls, events, forgotten, outputs, progress, turns
from toolfleet_workers.ledger.sql import PROVISIONAL, PerRow, among, given, insert_rows, update_rows
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.records import CallRecord, Event, TurnRecord
from toolfleet_workers.tools.outputs import Whole

TURN_COLUMNS = [turns.c[name] for name in rows.TURN]
CALL_COLUMNS = [calls.c[name] for name in rows.CALL]

_NEW_TURN = [name for name in rows.TURN if name not in ("id", "metadata")] + ["metadata"]
_new_turn_row = attrgetter(*_NEW_TURN)
_turn_changes = attrgetter("id", *rows.TURN_CHANGES)
#: Returns a value that changes whenever a turn's own row needs to be written. It starts with the revision.
mutable_state = attrgetter(*rows.TURN_CHANGES)
_NEW_CALL = rows.CallColumns(rows.CALL)
_CHANGED_CALL = rows.CallColumns(["position", *rows.CALL_CHANGES])
_NEW_USUAL_CALL = rows.CallColumns([name for name in rows.CALL if name not in rows.USUAL])
_CHANGED_USUAL_CALL = rows.CallColumns([name for name in _CHANGED_CALL.names[1:] if name not in rows.USUAL])
_seldom_set, _USUAL = attrgetter(*rows.USUAL), tuple(rows.USUAL.values())
_AMENDED_CALL = rows.CallColumns(["position", *rows.CALL_AMENDMENTS])


class Locked(NamedTuple):
    identity: str
    revision: int
    weight: int


def _was_sent(identity: ColumnElement[str]) -> ColumnElement[bool]:
    """Both tables are read in one snapshot, so a turn that is being forgotten just now is found in one of them."""
    kept = select(turns.c.id).where(turns.c.identity == identity)
    gone = select(forgotten.c.identity).where(forgotten.c.identity == cast(identity, forgotten.c.identity.type))
    return kept.scalar_subquery().is_not(None) | gone.scalar_subquery().is_not(None)


_new = given(*(turns.c[name] for name in _NEW_TURN))
_INSERT_TURNS = (
    insert(turns)
    .from_select(_NEW_TURN, select(*_new.values()).where(~_was_sent(_new["identity"])))
    .on_conflict_do_nothing()
    .returning(turns.c.identity, turns.c.id)
)
_ADD_TURNS = insert_rows(turns, _NEW_TURN).returning(turns.c.id)
_asked = given(turns.c.identity)["identity"]
_KNOWN = select(_asked).where(_was_sent(_asked))
_expected = given(turns.c.identity, turns.c.revision)
_OUTDATED = select(_expected["identity"]).where(
    select(turns.c.revision)
    .where(turns.c.identity == _expected["identity"])
    .scalar_subquery()
    .is_distinct_from(_expected["revision"])
)
_INSERT_CALLS = insert_rows(calls, _NEW_CALL.names)
_INSERT_USUAL_CALLS = insert_rows(calls, _NEW_USUAL_CALL.names, rows.USUAL)
_INSERT_EVENTS = insert_rows(events, ["turn_id", "revision", "at", "entries"])
_INSERT_OUTPUTS = insert_rows(outputs, ["turn_id", "position", "body", "cut"]).on_conflict_do_nothing()
_new_progress = insert_rows(progress, [column.name for column in progress.c])
_SAVE_PROGRESS = _new_progress.on_conflict_do_update(
    index_elements=list(progress.primary_key),
    set_={name: _new_progress.excluded[name] for name in ("revision", "at", "body")},
)
_UPDATE_TURNS = update_rows(turns, ["id"], ["id", *rows.TURN_CHANGES])
_UPDATE_CALLS = update_rows(calls, ["turn_id", "position"], _CHANGED_CALL.names)
_UPDATE_USUAL_CALLS = update_rows(
    calls,
    ["turn_id", "position"],
    _CHANGED_USUAL_CALL.names,
    {name: value for name, value in rows.USUAL.items() if name in rows.CALL_CHANGES},
)
_AMEND_CALLS = update_rows(calls, ["turn_id", "position"], _AMENDED_CALL.names)
# Appending "" keeps the planner from choosing an index on the fleet over the one on the identity.
_NAMED = among(turns.c.identity) & (turns.c.fleet.concat("") == bindparam("of_fleet"))
_LOCKED = select(turns.c.identity, turns.c.revision, turns.c.weight)
_LOCK = _LOCKED.where(_NAMED).order_by(turns.c.identity).with_for_update()
_HOLD_STILL = select(turns.c.identity).where(among(turns.c.identity)).with_for_update(read=True, skip_locked=True)
_LOAD_TURNS = select(*TURN_COLUMNS).where(_NAMED)
_LOAD_CALLS = (
    select(calls.c.turn_id, *CALL_COLUMNS).where(among(calls.c.turn_id)).order_by(calls.c.turn_id, calls.c.position)
)
#: The parameter `avoid` is a list of identities, joined by spaces.
NOT_AVOIDED = ~bindparam("avoid", type_=Text).contains(turns.c.identity)
_WAKING = (
    _LOCKED.where(turns.c.fleet == bindparam("of_fleet"), turns.c.wake_at <= bindparam("now"), NOT_AVOIDED)
    .order_by(turns.c.wake_at)
    .limit(bindparam("count"))
    .with_for_update(skip_locked=True)
)
WITH_TURNS = select(*TURN_COLUMNS, *CALL_COLUMNS).join_from(calls, turns, calls.c.turn_id == turns.c.id)
_ONE_CALL = WITH_TURNS.where(turns.c.identity == bindparam("identity"), calls.c.position == bindparam("position"))
_SOME_CALLS = PerRow(
    {"identity": turns.c.identity, "position": calls.c.position},
    lambda identity, position: WITH_TURNS.where(turns.c.identity == identity, calls.c.position == position).limit(1),
)
_WHOLE_OUTPUT = select(outputs.c.body, outputs.c.cut).where(
    outputs.c.turn_id == select(turns.c.id).where(turns.c.identity == bindparam("identity")).scalar_subquery(),
    outputs.c.position == bindparam("position"),
)


def create(tx: Tx, new: Iterable[TurnRecord]) -> set[str]:
    """Insert and lock the turns that the ledger has never had, without their calls. Returns their identities."""
    if not (by_identity := {turn.identity: turn for turn in new}):
        return set()
    ordered = [by_identity[identity] for identity in sorted(by_identity)]
    if tx.guesses:
        for turn in ordered:
            tx.guesses.insert_turn(_ADD_TURNS, turn, _row_of(tx, turn))
        return never_sent(tx, by_identity)
    created = set()
    for identity, turn_id in tx.run_rows(_INSERT_TURNS, [_row_of(tx, turn) for turn in ordered]):
        by_identity[identity].id = turn_id
        created.add(identity)
    return created


def never_sent(tx: Tx, identities: Collection[str]) -> set[str]:
    """Returns those of the turns that the ledger has never had. It locks nothing."""
    asked = [(identity,) for identity in identities]
    if tx.guesses:
        tx.guesses.finds_nothing(_KNOWN, asked)
        return set(identities)
    return set(identities) - {identity for (identity,) in tx.run_rows(_KNOWN, asked)}


def _row_of(tx: Tx, turn: TurnRecord) -> Sequence[Any]:
    row: Sequence[Any] = _new_turn_row(turn)
    return (*row[:-1], tx.codec.encode(turn.metadata, f"metadata of {turn.identity}")) if turn.metadata else row


def lock(tx: Tx, fleet: str, identities: Collection[str], expected: Sequence[Locked] = ()) -> Sequence[Locked]:
    """Locks those of the turns that exist. `expected` is how this worker last left those that it remembers."""
    named = [(identity,) for identity in identities]
    if tx.guesses and named and len(expected) == len(named):
        tx.guesses.lock(_LOCK, named, of_fleet=fleet)
        tx.guesses.finds_nothing(_OUTDATED, [each[:2] for each in expected])
        return expected
    return [Locked(*row) for row in tx.run_rows(_LOCK, named, of_fleet=fleet)]


def hold_still(tx: Tx, identities: Iterable[str]) -> set[str]:
    """Keeps turns from changing until this transaction ends. Returns those that were not being changed already."""
    return {identity for (identity,) in tx.run_rows(_HOLD_STILL, [(identity,) for identity in identities])}


def lock_waking(tx: Tx, fleet: str, count: int, avoid: str) -> list[Locked]:
    """Locks up to `count` turns whose deadline or approval has run out."""
    return [Locked(*row) for row in tx.run(_WAKING, of_fleet=fleet, now=tx.now, count=count, avoid=avoid)]


def load(tx: Tx, fleet: str, identities: Iterable[str]) -> list[TurnRecord]:
    found = tx.run_rows(_LOAD_TURNS, [(identity,) for identity in identities], of_fleet=fleet)
    by_id = {turn.id: turn for turn in (rows.to_turn(tx.codec, row) for row in found)}
    for turn_id, *call in tx.run_rows(_LOAD_CALLS, [(turn_id,) for turn_id in by_id]):
        by_id[turn_id].calls.append(rows.to_call(tx.codec, by_id[turn_id], call))
    return list(by_id.values())


def load_call(tx: Tx, fleet: str, ref: str) -> tuple[TurnRecord, CallRecord]:
    """Loads one call, and its turn without the other calls."""
    identity, position = split_ref(ref)
    for turn, call in pairs(tx, tx.run(_ONE_CALL, identity=identity, position=position)):
        if turn.fleet == fleet:
            return turn, call
    raise no_such_call(ref)


def load_calls(tx: Tx, refs: Collection[str]) -> dict[str, tuple[TurnRecord, CallRecord]]:
    """Loads calls by their refs, each with its turn but without that turn's other calls."""
    found = pairs(tx, tx.run_each(_SOME_CALLS, [split_ref(ref) for ref in refs]))
    return {turn.ref(call): (turn, call) for turn, call in found}


def no_such_call(ref: str) -> NotFound:
    return NotFound(f"There is no call {ref}.")


def whole_output(tx: Tx, ref: str) -> Whole | None:
    identity, position = split_ref(ref)
    row = tx.run(_WHOLE_OUTPUT, identity=identity, position=position).first()
    return Whole(tx.codec.decode(row.body, f"whole output of {ref}"), row.cut) if row else None


def save(tx: Tx, created: Sequence[TurnRecord], changed: Sequence[TurnRecord], rewritten: Sequence[TurnRecord]) -> None:
    """Writes the calls and events of new and changed turns, and the own rows of the `rewritten` ones."""
    both, codec = [*created, *changed], tx.codec
    for turn in both:
        for call in turn.changed.values():
            call.parked_in = turn.fleet if call.due_at is not None and call.due_at > tx.now else None
    if new := [(turn, call) for turn in created for call in turn.calls]:
        statement, columns = (_INSERT_USUAL_CALLS, _NEW_USUAL_CALL) if _are_usual(new) else (_INSERT_CALLS, _NEW_CALL)
        tx.write(statement, columns.rows(codec, new))
    if old := [(turn, call) for turn in changed for call in turn.changed.values()]:
        update, columns = (
            (_UPDATE_USUAL_CALLS, _CHANGED_USUAL_CALL) if _are_usual(old) else (_UPDATE_CALLS, _CHANGED_CALL)
        )
        tx.write(update, columns.rows(codec, old))
    tx.write(_UPDATE_TURNS, [_turn_changes(turn) for turn in rewritten if turn.id < PROVISIONAL])
    if tx.guesses:
        for turn in rewritten:
            if turn.id > PROVISIONAL:
                tx.guesses.insert_turn(_ADD_TURNS, turn, _row_of(tx, turn))
    if codec is PLAIN:
        tx.write(_INSERT_EVENTS, [(t.id, t.revision, tx.now, t.events) for t in both if t.events])
    else:
        encoded = [(t, rows.with_words(codec.encode, t.identity, t.events)) for t in both if t.events]
        tx.write(_INSERT_EVENTS, [(t.id, t.revision, tx.now, entries) for t, entries in encoded])
    for turn in [turn for turn in both if turn.whole_outputs or turn.progress]:
        for position, (body, is_cut) in turn.whole_outputs.items():
            stored = codec.encode(body, f"whole output of {make_ref(turn.identity, position)}")
            tx.write(_INSERT_OUTPUTS, [(turn.id, position, stored, is_cut)])
        for position, body in turn.progress.items():
            stored = codec.encode(body, f"progress of {make_ref(turn.identity, position)}")
            tx.write(_SAVE_PROGRESS, [(turn.id, position, turn.revision, tx.now, stored)])
    tx.run_rows(_AMEND_CALLS, _AMENDED_CALL.rows(codec, [(t, call) for t in changed for call in t.amended.values()]))


def _are_usual(found: Iterable[tuple[TurnRecord, CallRecord]]) -> bool:
    return all(_seldom_set(call) == _USUAL for _, call in found)


def add_first_events(tx: Tx, turn: TurnRecord, entries: Sequence[Event]) -> None:
    """Writes what happened to a turn when it was made, for one that is first saved in a later revision."""
    tx.write(_INSERT_EVENTS, [(turn.id, 1, turn.created_at, entries)])


def pairs(tx: Tx, found: Iterable[Sequence[Any]]) -> list[tuple[TurnRecord, CallRecord]]:
    """Converts rows of `WITH_TURNS` to records. Each turn comes without its other calls."""
    split = len(rows.TURN)
    return [(turn := rows.to_turn(tx.codec, row[:split]), rows.to_call(tx.codec, turn, row[split:])) for row in found]
