"""Finding the calls that are due, at a cost that grows neither with their number nor with that of their tenants.

A call with a step to take has a place in one index: in its lane if it is due, and else among its fleet's parked calls.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Text, bindparam, func, literal, literal_column, null, select, text, union_all

from toolfleet_workers.ledger.controls import VERSION
from toolfleet_workers.ledger.schema import calls, notices, turns
from toolfleet_workers.ledger.sql import Clock, PerRow, among, given
from toolfleet_workers.ledger.turns import NOT_AVOIDED, Locked
from toolfleet_workers.ledger.tx import Tx

BACKLOGS_A_LOOK = 512

PLACE = func.coalesce(calls.c.parked_in, calls.c.lane)
_DUE = calls.c.due_at.is_not(None)


class Outlook(NamedTuple):
    """The database's time, the backlogs with due calls, and when the next parked call, timer and notice are due."""

    now: float
    backlogs: list[str]
    next_parked: float | None
    next_timer: float | None
    next_notice: float | None
    #: The id of operators' newest change, or 0.
    controls_version: int
    #: Whether any waiting call has another priority than the default.
    has_priorities: bool


class Picked(NamedTuple):
    lane: str
    position: int
    turn: Locked


def _first_due(place: Any) -> Any:
    return select(calls.c.due_at).where(place == PLACE, _DUE).order_by(calls.c.due_at).limit(1).scalar_subquery()


def _first_between(after: Any, last: Any, column: Any = PLACE) -> Any:
    return select(column).where(_DUE, after < PLACE, last >= PLACE).order_by(PLACE).limit(1).scalar_subquery()


@cache
def _outlook(kinds: tuple[str, ...]) -> Any:
    # Hops from each backlog to the next in the index. A lane's name is "<stem>|<tenant>", and "}" follows "|".
    tenant = select(func.length(turns.c.tenant)).where(turns.c.id == calls.c.turn_id).scalar_subquery()
    stem = func.substr(calls.c.lane, 1, func.length(calls.c.lane) - tenant - 1, type_=Text)
    first = _first_between(bindparam("after"), bindparam("last"), stem)
    hops = select(first.label("stem"), literal(1).label("n")).cte(recursive=True)
    hops = hops.union_all(
        select(_first_between(hops.c.stem.concat("}"), bindparam("last"), stem), hops.c.n + 1).where(
            hops.c.stem.is_not(None), hops.c.n < BACKLOGS_A_LOOK
        )
    )
    fleet = bindparam("of_fleet", type_=Text)
    timer = select(func.min(turns.c.wake_at)).where(turns.c.fleet == fleet, turns.c.wake_at.is_not(None))
    owed = [select(func.min(notices.c.due_at)).where(notices.c.fleet == fleet, notices.c.kind == k) for k in kinds]
    in_fleet = (calls.c.lane > fleet.concat("|"), calls.c.lane < bindparam("last"))
    with_priority = select(calls.c.due_at).where(_DUE, text("priority <> 0"), *in_fleet).order_by(calls.c.lane)
    return union_all(
        select(literal("now"), null().cast(Text), Clock()),
        select(literal("backlog"), hops.c.stem, null()).where(hops.c.stem.is_not(None)),
        select(literal("parked"), null(), _first_due(fleet)),
        select(literal("timer"), null(), timer.scalar_subquery()),
        select(literal("controls"), null(), VERSION.scalar_subquery()),
        select(literal("priorities"), null(), with_priority.limit(1).scalar_subquery()),
        *(select(literal("notice"), null(), first.scalar_subquery()) for first in owed),
    )


def _lanes() -> Any:
    start = given(calls.c.lane.label("after"), calls.c.lane.label("last"), calls.c.position.label("count"))
    first = _first_between(start["after"], start["last"]).correlate_except(calls)
    hops = select(first.label("lane"), start["last"].label("last"), start["count"].label("n")).cte(recursive=True)
    hops = hops.union_all(
        select(_first_between(hops.c.lane, hops.c.last), hops.c.last, hops.c.n - 1).where(
            hops.c.lane.is_not(None), hops.c.n > 1
        )
    )
    return select(hops.c.lane).where(hops.c.lane.is_not(None))


def _picking(where: Any, order: Sequence[Any], count: Any) -> Any:
    return (
        select(calls.c.lane, calls.c.position, turns.c.identity, turns.c.revision, turns.c.weight)
        # Adding 0 keeps the planner from starting with the turns.
        .join_from(calls, turns, calls.c.turn_id + 0 == turns.c.id)
        .where(where, NOT_AVOIDED)
        .order_by(*order, calls.c.turn_id, calls.c.position)
        .limit(count)
        .with_for_update(skip_locked=True)
    )


_LANES = _lanes()
_PICK = PerRow(
    {"lane": calls.c.lane, "count": calls.c.position},
    lambda lane, count: _picking((lane == PLACE) & (calls.c.due_at <= bindparam("now")), [calls.c.due_at], count),
)
_PICK_FILLING = PerRow(
    {"lane": calls.c.lane, "count": calls.c.position},
    lambda lane, count: _picking(calls.c.waits_for == lane, [calls.c.tool], count),
)
_PICK_ABOVE = PerRow(
    {"lane": calls.c.lane, "name": calls.c.waits_for, "above": calls.c.priority, "count": calls.c.position},
    lambda lane, name, above, count: _picking(
        (calls.c.lane == lane)
        & (func.coalesce(calls.c.waits_for, literal_column("''")) == name)
        & (calls.c.priority > above)
        & _DUE
        & ((name != "") | (calls.c.due_at + 0 <= bindparam("now"))),
        [calls.c.priority.desc()],
        count,
    ),
)
_given_place = given(calls.c.lane)["lane"]
_NEXT_DUE = select(_given_place, _first_due(_given_place).correlate_except(calls))
_BATCH_SIZES = select(calls.c.batch, func.count()).where(among(calls.c.batch)).group_by(calls.c.batch)


def look(tx: Tx, fleet: str, after: str | None, notice_kinds: tuple[str, ...]) -> Outlook:
    """Finds out in one query when work is next due. It reads up to `BACKLOGS_A_LOOK` backlogs that follow `after`."""
    found: dict[str, float] = {}
    backlogs = []
    start = _end_of(after) if after else f"{fleet}|"
    for what, stem, at in tx.run(_outlook(notice_kinds), of_fleet=fleet, after=start, last=f"{fleet}}}"):
        if stem is not None:
            backlogs.append(f"{stem}|")
        elif at is not None:
            found[what] = min(at, found.get(what, at))
    times = [found.get(what) for what in ("parked", "timer", "notice")]
    return Outlook(
        found["now"], backlogs, times[0], times[1], times[2], int(found.get("controls", 0)), "priorities" in found
    )


def lanes_after(tx: Tx, cursors: Mapping[str, str], count: int) -> dict[str, list[str]]:
    """Returns up to `count` lanes with due calls for each backlog: those after its cursor, and then its first ones."""
    ranges = [(cursor, _end_of(backlog), count) for backlog, cursor in cursors.items()]
    ranges += [(backlog, cursor, count) for backlog, cursor in cursors.items() if cursor != backlog]
    found: dict[str, list[str]] = {backlog: [] for backlog in cursors}
    for (lane,) in tx.run_rows(_LANES, ranges):
        found[lane.removesuffix(lane.split("|", 4)[4])].append(lane)
    return {
        backlog: sorted(lanes, key=lambda lane: (lane <= cursors[backlog], lane))[:count]
        for backlog, lanes in found.items()
    }


def pick(tx: Tx, counts: Mapping[str, int], avoid: str, filling: bool = False) -> list[Picked]:
    """Locks the first due calls of each lane, and their turns. It passes over those that are locked already.

    filling: pick the calls that wait for their batch to fill instead.
    """
    found = tx.run_each(_PICK_FILLING if filling else _PICK, list(counts.items()), now=tx.now, avoid=avoid)
    return [Picked(lane, position, Locked(*turn)) for lane, position, *turn in found]


def pick_above(tx: Tx, wanted: Sequence[tuple[str, str, int, int]], avoid: str) -> list[Picked]:
    """Like `pick`, but for the calls of highest priority.

    wanted: a lane, the name of the line or else nothing for its due calls, the priority to exceed, and how many.
    """
    found = tx.run_each(_PICK_ABOVE, wanted, now=tx.now, avoid=avoid)
    return [Picked(lane, position, Locked(*turn)) for lane, position, *turn in found]


def next_due(tx: Tx, places: Collection[str]) -> dict[str, float | None]:
    """Returns when the first call is due in each of these lanes or, for a fleet's name, among its parked calls."""
    return dict(tx.run_rows(_NEXT_DUE, [(place,) for place in places]))


def batch_sizes(tx: Tx, batches: Collection[str]) -> dict[str, int]:
    return dict(tx.run_rows(_BATCH_SIZES, [(batch,) for batch in batches]))


def _end_of(backlog: str) -> str:
    return backlog[:-1] + "}"
