"""Reading the ledger for people: searches, the approval inbox, and a call's history."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Select, and_, func, insert, literal, select, text, true, tuple_

from toolfleet_contracts import State
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.text import storable
from toolfleet_workers.ledger.rows import with_words
from toolfleet_workers.ledger.schema import bad_messages, calls, events, turns
from toolfleet_workers.ledger.sql import Clock, Folded, among, unindexed
from toolfleet_workers.ledger.turns import WITH_TURNS, pairs
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.records import CallRecord, Event, TurnRecord
from toolfleet_workers.lifecycle.reports import moment

Found = tuple[TurnRecord, CallRecord]

#: The conditions of partial indexes. SQLite uses such an index only for a query that repeats it word for word.
FOR_PEOPLE = text("state IN ('pending_approval', 'unknown')")
PENDING = text("state = 'pending'")
_PAYLOAD = re.compile("arguments|metadata|output_json|token|reason|note|failure|refusal|query")
BULK = calls.c.frozen.is_not(None)
#: Between them, these two indexes have all of a fleet's turns in the order of their age.
EITHER_PURGED = (text("NOT purged"), text("purged"))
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
    #: The first moment that is too late.
    until: datetime | None = None
    #: Whether a bulk call's items are shown under it, and not as calls of their own.
    grouped: bool = False

    @property
    def tenants(self) -> Sequence[str] | None:
        """The tenants that both `tenant` and `within` allow, or None for all."""
        if self.tenant is None:
            return self.within
        return [storable(self.tenant)] if self.within is None or self.tenant in self.within else []

    @property
    def takes_items(self) -> bool:
        """Whether passing this filter is reason enough to show an item."""
        return not self.grouped or bool(self.tool or self.state or self.code or self.turn)


class Entry(NamedTuple):
    at: datetime
    position: int
    what: str
    detail: dict[str, Any]


def search(tx: Tx, fleet: str, wanted: Filter, after: str | None = None, oldest_first: bool = False) -> Iterator[Found]:
    """Yields the matching calls, newest first by default. `after` is the ref of the last call already seen."""
    found = WITH_TURNS.where(turns.c.fleet.concat("") == fleet, conditions(wanted))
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


def conditions(wanted: Filter, *more: Any) -> Any:
    """Returns the whole filter as a condition on `WITH_TURNS`."""
    equal = {
        turns.c.actor_id: wanted.actor,
        turns.c.conversation: wanted.conversation,
        turns.c.turn: wanted.turn,
        calls.c.tool: wanted.tool,
        calls.c.state: wanted.state,
        calls.c.code: wanted.code,
    }
    where: list[Any] = [column == storable(value) for column, value in equal.items() if value is not None]
    for column in (turns.c.actor_id, turns.c.conversation):
        if value := equal[column]:  # the form that the column's index has
            where.append(Folded(column) == Folded(literal(storable(value))))
    if wanted.state in (State.PENDING_APPROVAL, State.UNKNOWN):
        where.append(FOR_PEOPLE)
    if wanted.state is State.PENDING:
        where.append(PENDING)
    if wanted.tenants is not None:
        # The tenant's index would read its whole history to find the few calls that wait.
        where.append(unindexed(turns.c.tenant.in_(wanted.tenants)))
    if wanted.bulk:
        where.append(BULK)
    return and_(true(), *where, *in_period(wanted), *more)


def in_period(wanted: Filter) -> Iterator[Any]:
    if wanted.since:
        yield turns.c.created_at >= wanted.since.timestamp()
    if wanted.until:
        yield turns.c.created_at < wanted.until.timestamp()


def _place_of(tx: Tx, ref: str) -> tuple[int, int]:
    identity, position = split_ref(ref)
    return tx.run(select(turns.c.id).where(turns.c.identity == identity)).scalar() or 0, position
