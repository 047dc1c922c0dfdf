"""Counting the calls that have not ended, in the indexes of live work, and only up to a bound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, func, select, text

from toolfleet_contracts import State
from toolfleet_contracts.identity import make_ref
from toolfleet_workers.ledger.audit import FOR_PEOPLE, PENDING
from toolfleet_workers.ledger.schema import calls, turns
from toolfleet_workers.ledger.sql import Clock, among
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.steps import Lane

#: The most calls that one query counts, and how many all of them count before each is held to `_FEW`.
MOST, _IN_ALL, _FEW = 20_000, 100_000, 200
_MOST_BACKLOGS = 500
#: More than any position, so that a turn's id and a position make one number.
_POSITIONS = 2**24
_LISTED_BY_STATE = (State.PENDING_APPROVAL, State.UNKNOWN, State.PENDING)
_IDENTITIES = select(turns.c.id, turns.c.identity).where(among(turns.c.id))
_ALIKE = (
    *(calls.c[name] for name in ("tool", "state", "step", "lane", "waits_for")),
    calls.c.parked_in.is_not(None).label("parked"),
    calls.c.duplicate_of.is_not(None).label("duplicate"),
)


class Group(NamedTuple):
    """Calls that wait alike."""

    tool: str
    state: str
    step: str | None
    lane: str | None
    waits_for: str | None
    parked: bool
    duplicate: bool
    calls: int
    #: The oldest of them, as `refs` takes it.
    first: int


class Counted(NamedTuple):
    groups: list[Group]
    #: Whether there may be more than were counted.
    is_cut: bool


def scheduled(tx: Tx, fleet: str, tenants: Sequence[str] | None) -> Counted:
    """Counts the calls that are due or parked. Each tool's backlog is read by itself, so a long one hides no other."""
    has_step = calls.c.due_at.is_not(None)
    lanes = select(calls.c.lane).where(has_step, calls.c.lane < f"{fleet}}}").order_by(calls.c.lane).limit(1)
    groups: list[Group] = []
    after, left, is_cut = f"{fleet}|", _IN_ALL, False
    for _ in range(_MOST_BACKLOGS):
        if not (lane := tx.run(lanes.where(calls.c.lane > after)).scalar()):
            return Counted(groups, is_cut)
        backlog = Lane.parse(lane).backlog
        after = backlog.removesuffix("|") + "}"
        theirs: Any = (calls.c.lane >= backlog) & (calls.c.lane < after)
        if tenants is not None:
            theirs = calls.c.lane.in_([backlog + tenant for tenant in tenants])
        most = max(min(MOST, left), _FEW)
        found = _grouped(tx, _calls().where(has_step, theirs).order_by(calls.c.lane).limit(most).subquery())
        count = sum(group.calls for group in found)
        groups += [group for group in found if group.state not in _LISTED_BY_STATE]
        left, is_cut = left - count, is_cut or count == most
    return Counted(groups, True)


def by_state(tx: Tx, fleet: str, tenants: Sequence[str] | None) -> Counted:
    """Counts the calls that await approval, are unknown or are pending. Those that only follow others are left out."""
    groups, is_cut = [], False
    for in_states in (FOR_PEOPLE, PENDING):
        newest = _calls(calls.c.frozen).where(in_states).order_by(calls.c.turn_id.desc()).limit(MOST).subquery()
        leads = ~newest.c.duplicate & ((newest.c.state == State.PENDING_APPROVAL) | newest.c.frozen.is_(None))
        groups += _grouped(tx, newest, leads, _is_theirs(newest, fleet, tenants))
        is_cut |= tx.run(select(func.count()).select_from(newest)).scalar() == MOST
    return Counted(groups, is_cut)


def running(tx: Tx, fleet: str, tenants: Sequence[str] | None) -> list[Any]:
    """Returns rows of a worker's id, a tool, and how many calls and claims. Workers' slots bound their number."""
    claimed = select(calls.c.worker, calls.c.tool, func.count(), func.count(calls.c.token.distinct())).where(
        text("worker IS NOT NULL"), calls.c.worker > f"{fleet}|", calls.c.worker < f"{fleet}}}"
    )
    return list(tx.run(claimed.where(_is_theirs(calls, fleet, tenants)).group_by(calls.c.worker, calls.c.tool)))


def refs(tx: Tx, firsts: Sequence[int]) -> dict[int, str]:
    """Returns the ref for each `first` of a group, unless its turn is gone."""
    ids = [(first // _POSITIONS,) for first in firsts]
    identities = dict(tx.run_rows(_IDENTITIES, ids))
    places = {first: divmod(first, _POSITIONS) for first in firsts}
    return {first: make_ref(identities[id], position) for first, (id, position) in places.items() if id in identities}


def now(tx: Tx) -> float:
    return float(tx.run(select(Clock())).scalar_one())


def _calls(*more: Any) -> Any:
    return select(calls.c.turn_id, calls.c.position, *_ALIKE, *more)


def _grouped(tx: Tx, found: Any, *where: Any) -> list[Group]:
    alike = [found.c[column.key] for column in _ALIKE]
    first = func.min(found.c.turn_id * _POSITIONS + found.c.position, type_=BigInteger)
    counted = select(*alike, func.count(), first).where(*where).group_by(*alike)
    return [Group(*row) for row in tx.run(counted)]


def _is_theirs(found: Any, fleet: str, tenants: Sequence[str] | None) -> Any:
    # A correlated subquery instead of a join keeps the query planner from starting with a scan of the turns.
    tenant = select(turns.c.tenant).where(turns.c.id == found.c.turn_id, turns.c.fleet.concat("") == fleet)
    return tenant.scalar_subquery().is_not(None) if tenants is None else tenant.scalar_subquery().in_(tenants)
