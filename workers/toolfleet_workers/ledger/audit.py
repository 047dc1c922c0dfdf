"""Reading the ledger for people: searches, the approval inbox, and a call's history."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Select, func, insert, select, text, tuple_

from toolfleet_contracts import State
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.text import storable
from toolfleet_workers.ledger.rows import with_words
from toolfleet_workers.ledger.schema import bad_messages, calls, events, turns
from toolfleet_workers.ledger.sql import Clock, among
from toolfleet_workers.ledger.turns import WITH_TURNS, pairs
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.records import CallRecord, Event, TurnRecord
from toolfleet_workers.lifecycle.reports import moment

Found = tuple[TurnRecord, CallRecord]

#: The conditions of partial indexes. SQLite uses such an index only for a query that repeats it word for word.
FOR_PEOPLE = text("state IN ('pending_approval', 'unknown')")
PENDING = text("state = 'pending'")
_PAYLOAD = re.compile("arguments|metadata|output_json|token|reason|note|failure|refusal|query")
_PAGE = 200
_KEPT_OF_A_BAD_MESSAGE = 16 * 1024


@dataclass(frozen=True, slots=True)
class Filter:
    tenant: str | None = None
    actor: str | None = None
    conversation: str | None = None
    turn: str | None = None
    tool: str | None = None
    state: State | None = None
    code: str | None = None
    since: datetime | None = None
    #: Only these tenants, whatever `tenant` says.
    within: Sequence[str] | None = None
    #: Only bulk calls whose lists are frozen.
    bulk: bool = False


class Entry(NamedTuple):
    at: datetime
    position: int
    what: str
    detail: dict[str, Any]


def search(tx: Tx, fleet: str, wanted: Filter, after: str | None = None, oldest_first: bool = False) -> Iterator[Found]:
    """Yields the matching calls, newest first by default. `after` is the ref of the last call already seen."""
    found = WITH_TURNS.where(turns.c.fleet.concat("") == fleet, *_conditions(wanted))
    place = tuple_(calls.c.turn_id, calls.c.position)
    order: Any = (
        (calls.c.turn_id, calls.c.position) if oldest_first else (calls.c.turn_id.desc(), calls.c.position.desc())
    )
    last = _place_of(tx, after) if after else None
    while True:
        rest: Select[Any] = found if last is None else found.where(place > last if oldest_first else place < last)
        page = pairs(tx, tx.run(rest.order_by(*order).limit(_PAGE)))
        yield from page
        if len(page) < _PAGE:
            return
        last = (page[-1][0].id, page[-1][1].position)


def history(tx: Tx, turn: TurnRecord) -> list[Entry]:
    # If the turn has been deleted since it was loaded, SQLite may have given its id to another.
    own = events.c.turn_id == select(turns.c.id).where(turns.c.identity == turn.identity).scalar_subquery()
    found = tx.run(select(events.c.at, events.c.entries).where(own).order_by(events.c.revision))
    return [
        Entry(moment(at), position, what, detail or {})
        for at, entries in found
        for position, what, detail in with_words(tx.codec.decode, turn.identity, entries)
    ]


def events_of(tx: Tx, turn: TurnRecord, revision: int) -> tuple[float, list[Event]]:
    """Returns when the turn's revision was written, and the events that it added."""
    found = select(events.c.at, events.c.entries).where(events.c.turn_id == turn.id, events.c.revision == revision)
    at, entries = tx.run(found).one()
    return at, with_words(tx.codec.decode, turn.identity, entries)


_REVISIONS = select(turns.c.id, turns.c.revision).where(among(turns.c.id))


def revisions(tx: Tx, ids: Collection[int]) -> dict[int, int]:
    """Each turn's newest revision, by its id: a cheap way to see which have changed since they were loaded."""
    return dict(tx.run_rows(_REVISIONS, [(id,) for id in ids]))


def dead_letter(tx: Tx, fleet: str, reason: str, body: str) -> None:
    """Stores the start of an unusable message, up to any payload or token, since those may be secret."""
    kept = storable(_PAYLOAD.split(body[:_KEPT_OF_A_BAD_MESSAGE], maxsplit=1)[0])
    tx.run(insert(bad_messages).values(fleet=fleet, at=Clock(), reason=reason, body=kept))


def count_dead_letters(tx: Tx, fleet: str) -> dict[str, int]:
    counted = select(bad_messages.c.reason, func.count()).where(bad_messages.c.fleet == fleet)
    return {reason: count for reason, count in tx.run(counted.group_by(bad_messages.c.reason))}


def _conditions(wanted: Filter) -> Iterator[Any]:
    equal = {
        turns.c.tenant: wanted.tenant,
        turns.c.actor_id: wanted.actor,
        turns.c.conversation: wanted.conversation,
        turns.c.turn: wanted.turn,
        calls.c.tool: wanted.tool,
        calls.c.state: wanted.state,
        calls.c.code: wanted.code,
    }
    yield from (column == storable(value) for column, value in equal.items() if value is not None)
    if wanted.state in (State.PENDING_APPROVAL, State.UNKNOWN):
        yield FOR_PEOPLE
    if wanted.state is State.PENDING:
        yield PENDING
    if wanted.within is not None:
        yield turns.c.tenant.in_(wanted.within)
    if wanted.bulk:
        yield calls.c.frozen.is_not(None)
    if wanted.since:
        yield turns.c.created_at >= wanted.since.timestamp()


def _place_of(tx: Tx, ref: str) -> tuple[int, int]:
    identity, position = split_ref(ref)
    return tx.run(select(turns.c.id).where(turns.c.identity == identity)).scalar() or 0, position
