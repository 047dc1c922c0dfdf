"""Walking a fleet's calls from the newest to the oldest, a bounded stretch at a time.

A walk follows one or more indexes of turns in the order of their `created_at`. It reads a window of turns, then those
of their calls that pass the filter, and goes on with a larger window until its caller has enough or its budget is
spent. Payloads may be encrypted, so nothing here looks inside one.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, and_, bindparam, false, literal, null, or_, select, true, union

from toolfleet_contracts import NotFound, State
from toolfleet_contracts.identity import make_ref, split_ref
from toolfleet_contracts.text import storable
from toolfleet_workers.ledger import audit
from toolfleet_workers.ledger.audit import BULK, FOR_PEOPLE, PENDING, Filter, Found
from toolfleet_workers.ledger.payloads import CALL_TEXTS
from toolfleet_workers.ledger.schema import calls, turns
from toolfleet_workers.ledger.sql import Folded, unindexed
from toolfleet_workers.ledger.turns import CALL_COLUMNS, TURN_COLUMNS, pairs
from toolfleet_workers.ledger.tx import Tx

#: The weight of the first window and of the largest. See `weight.py` for the unit.
_FIRST_WINDOW, _LARGEST_WINDOW = 64, 4096
#: With more tenants than this, the database chooses how to find their turns.
_MERGED_TENANTS = 50
#: The ids of a window's turns. They are written into the statement, since thousands of parameters are slow.
_WINDOW = bindparam("window", type_=BigInteger, expanding=True, literal_execute=True)
_INDEXED_STATES = {State.PENDING_APPROVAL: FOR_PEOPLE, State.UNKNOWN: FOR_PEOPLE, State.PENDING: PENDING}
#: A walk reads no payload but those that a text is matched against.
_UNREAD = {*CALL_TEXTS, "images", "metadata"} - {"arguments", "masked", "versions"}
_COLUMNS = [null() if column.key in _UNREAD else column for column in (*TURN_COLUMNS, *CALL_COLUMNS)]


class Place(NamedTuple):
    """Where a call stands in the order of a search. A place stays valid when its turn has been deleted."""

    created_at: float
    identity: str
    position: int

    @classmethod
    def of(cls, found: Found) -> "Place":
        return cls(found[0].created_at, found[0].identity, found[1].position)

    @property
    def ref(self) -> str:
        return make_ref(self.identity, self.position)


class Stretch(NamedTuple):
    #: The calls that were found, newest first. Their records lack outputs and messages.
    found: list[Found]
    #: The last place that was looked at, or None if no older call is left.
    reached: Place | None


def by_id(tx: Tx, fleet: str, wanted: Filter, text: str, after: Place | None, count: int, budget: int) -> Stretch:
    """Finds up to `count` calls that have `text` as a ref, a turn's id, a conversation, an actor or a request id."""
    with_request_id = select(calls.c.turn_id).where(_is_request_id(text))
    sources = [turns.c.identity == _as_ref(text)[0], turns.c.id.in_(with_request_id)]
    sources += [_is(turns.c.conversation, text), _is(turns.c.actor_id, text)]
    where = _has_id(wanted, text)
    return _walk(tx, fleet, wanted, sources, where, lambda _: True, after, count, budget)


def scan(
    tx: Tx,
    fleet: str,
    wanted: Filter,
    text: str,
    keep: Callable[[Found], bool],
    after: Place | None,
    count: int,
    budget: int,
) -> Stretch:
    """Finds up to `count` calls that pass the filter and `keep`, apart from those that `by_id` finds for `text`."""
    where = _has_id(wanted, text).is_not(true()) if text else true()
    if not (text or wanted.takes_items):
        where = turns.c.parent.is_(None)
    return _walk(tx, fleet, wanted, None, where, keep, after, count, budget)


def newest_turns(
    tx: Tx, fleet: str, wanted: Filter, count: int, after: Place | None = None, sources: Sequence[Any] | None = None
) -> Any:
    """Builds a query for the newest turns that meet one of `sources`, each a condition that an index serves.

    By default the sources are the narrowest for the filter. It does not apply the filter's other conditions.
    """
    sources = sources or _narrowest(wanted)
    where, tenants, in_fleet = list(audit.in_period(wanted)), wanted.tenants, turns.c.fleet == fleet
    # No condition is given twice, since the planner would then expect too few rows, and sort them all.
    if sources or tenants is not None:
        where.append(unindexed(in_fleet))
    if not sources:
        sources = [and_(in_fleet, each) for each in audit.EITHER_PURGED] if tenants is None else _of_tenants(tenants)
    elif tenants is not None:
        # Only PostgreSQL knows whether the tenant's index is narrower than the source's.
        theirs = turns.c.tenant.in_(tenants)
        where.append(unindexed(theirs) if tx.connection.dialect.name == "sqlite" else theirs)
    if after:
        is_older = (turns.c.created_at != after.created_at) | (turns.c.identity <= after.identity)
        where += [turns.c.created_at <= after.created_at, unindexed(is_older)]
    listed = select(turns.c.id, turns.c.created_at, turns.c.identity, turns.c.weight).where(*where)
    parts = [select(_newest(listed.where(source), turns, count).subquery()) for source in sources]
    merged = union(*parts).subquery()
    return _newest(select(merged), merged, count)


def _newest(query: Any, table: Any, count: int) -> Any:
    return query.order_by(table.c.created_at.desc(), table.c.identity.desc()).limit(count)


def _narrowest(wanted: Filter) -> list[Any]:
    """Returns no source if only the fleet and the tenants narrow the search."""
    if wanted.conversation:
        return [_is(turns.c.conversation, wanted.conversation)]
    if wanted.state in _INDEXED_STATES:
        in_state = select(calls.c.turn_id).where(_INDEXED_STATES[wanted.state], calls.c.state == wanted.state)
        return [turns.c.id.in_(in_state)]
    if wanted.bulk:
        return [turns.c.id.in_(select(calls.c.turn_id).where(BULK))]
    return [_is(turns.c.actor_id, wanted.actor)] if wanted.actor else []


def _of_tenants(tenants: Sequence[str]) -> list[Any]:
    if len(tenants) > _MERGED_TENANTS:
        return [turns.c.tenant.in_(tenants)]
    return [turns.c.tenant == tenant for tenant in tenants] or [false()]


def _walk(
    tx: Tx,
    fleet: str,
    wanted: Filter,
    sources: Sequence[Any] | None,
    where: Any,
    keep: Callable[[Found], bool],
    after: Place | None,
    count: int,
    budget: int,
) -> Stretch:
    of_turns = select(*_COLUMNS).join_from(calls, turns, calls.c.turn_id == turns.c.id)
    in_window = (column.in_(_WINDOW) for column in (turns.c.id, calls.c.turn_id))
    of_turns = of_turns.where(*in_window, unindexed(audit.conditions(wanted, where)))
    found: list[Found] = []
    for window, is_last in _windows(tx, fleet, wanted, sources, after, budget):
        ids = [turn.id for turn in window]
        read = pairs(tx, tx.run(of_turns, window=ids).all()) if ids else []
        for each in sorted(read, key=Place.of, reverse=True):
            if (after is None or Place.of(each) < after) and keep(each):
                found.append(each)
                if len(found) == count:
                    return Stretch(found, Place.of(each))
        if is_last:
            return Stretch(found, None)
        after = Place(window[-1].created_at, window[-1].identity, 0)
    return Stretch(found, after)


def _windows(
    tx: Tx, fleet: str, wanted: Filter, sources: Sequence[Any] | None, after: Place | None, budget: int
) -> Iterator[tuple[list[Any], bool]]:
    """Yields lists of turns, each with whether it is the last that exists, until they weigh `budget` in all."""
    size = _FIRST_WINDOW
    while budget > 0:
        listed = list(tx.run(newest_turns(tx, fleet, wanted, size + 2, after, sources)).all())
        if listed and after and (listed[0].identity, 0) == after[1:]:  # none of this turn's calls is left
            del listed[0]
        window, weight = [], 0
        for turn in listed[:size]:
            window.append(turn)
            if (weight := weight + turn.weight) >= min(size, budget):
                break
        yield window, len(window) == len(listed)
        after, budget = Place(window[-1].created_at, window[-1].identity, 0), budget - max(weight, 1)
        size = min(4 * size, _LARGEST_WINDOW)


def _has_id(wanted: Filter, text: str) -> Any:
    identity, position = _as_ref(text)
    is_ref = (turns.c.identity == identity) & (true() if position is None else calls.c.position == position)
    shared = _is(turns.c.conversation, text) | _is(turns.c.actor_id, text)
    # An item has the conversation and the actor of its bulk call, which is found for them in its place.
    return or_(is_ref, _is_request_id(text), shared if wanted.takes_items else shared & turns.c.parent.is_(None))


def _is_request_id(text: str) -> Any:
    return calls.c.request_id.is_not(None) & _is(calls.c.request_id, text)


def _is(column: Any, text: str) -> Any:
    return Folded(column) == Folded(literal(storable(text)))


def _as_ref(text: str) -> tuple[str, int | None]:
    try:
        return split_ref(text.lower())
    except NotFound:
        return storable(text.lower()), None
