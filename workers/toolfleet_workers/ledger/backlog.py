"""Finding the calls that are due, lane by lane, at a cost that does not grow with the backlog."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Text, bindparam, exists, func, literal, null, select, tuple_, union_all, update

from toolfleet_workers.ledger.schema import calls, notices, turns
from toolfleet_workers.ledger.sql import Clock, given
from toolfleet_workers.ledger.tx import Tx

LANES_A_LOOK = 512

_DUE = calls.c.due_at.is_not(None)


class Outlook(NamedTuple):
    """The database's time, and when the next call, turn timer and outbox notice are due."""

    now: float
    #: When each lane's first call is due.
    lanes: dict[str, float]
    next_timer: float | None
    next_notice: float | None


class Picked(NamedTuple):
    identity: str
    revision: int
    position: int


def _first_due(lane: Any) -> Any:
    return select(calls.c.due_at).where(calls.c.lane == lane, _DUE).order_by(calls.c.due_at).limit(1).scalar_subquery()


def _lane_after(lane: Any) -> Any:
    later = select(calls.c.lane).where(_DUE, calls.c.lane > lane, calls.c.lane < bindparam("last"))
    return later.order_by(calls.c.lane).limit(1).scalar_subquery()


@cache
def _outlook(kinds: tuple[str, ...]) -> Any:
    # Hops from each lane to the next in the index, without reading the calls between.
    lanes = select(_lane_after(bindparam("after")).label("lane"), literal(1).label("n")).cte(recursive=True)
    lanes = lanes.union_all(
        select(_lane_after(lanes.c.lane), lanes.c.n + 1).where(lanes.c.lane.is_not(None), lanes.c.n < LANES_A_LOOK)
    )
    fleet = bindparam("of_fleet", type_=Text)
    timer = select(func.min(turns.c.wake_at)).where(turns.c.fleet == fleet, turns.c.wake_at.is_not(None))
    owed = [select(func.min(notices.c.due_at)).where(notices.c.fleet == fleet, notices.c.kind == k) for k in kinds]
    return union_all(
        select(literal("lane"), lanes.c.lane, _first_due(lanes.c.lane)).where(lanes.c.lane.is_not(None)),
        select(literal("now"), null().cast(Text), Clock()),
        select(literal("timer"), null().cast(Text), timer.scalar_subquery()),
        *(select(literal("notice"), null().cast(Text), first.scalar_subquery()) for first in owed),
    )


_PICK = (
    select(turns.c.identity, turns.c.revision, calls.c.position)
    .join_from(calls, turns, calls.c.turn_id == turns.c.id)
    .where(calls.c.lane == bindparam("lane"), calls.c.due_at <= bindparam("now"))
    .order_by(calls.c.due_at, calls.c.turn_id, calls.c.position)
    .limit(bindparam("count"))
    .with_for_update(of=turns, skip_locked=True)
)
_given_lane = given(calls.c.lane)["lane"]
_NEXT_DUE = select(_given_lane, _first_due(_given_lane).correlate_except(calls))
_given_name = given(calls.c.waits_for)["waits_for"]
_AWAITED = select(_given_name).where(exists().where(calls.c.waits_for == _given_name).correlate_except(calls))
_waiter = calls.alias("waiter")
_WAKE = (
    update(calls)
    .where(
        tuple_(calls.c.turn_id, calls.c.position).in_(
            select(_waiter.c.turn_id, _waiter.c.position)
            .where(_waiter.c.waits_for == bindparam("name"), _waiter.c.due_at > bindparam("now"))
            .order_by(_waiter.c.turn_id, _waiter.c.position)
            .limit(bindparam("count"))
            .with_for_update(skip_locked=True)
        )
    )
    .values(due_at=bindparam("now"))
    .returning(calls.c.lane)
)
_LAST_DUE = (
    select(calls.c.due_at)
    .where(calls.c.waits_for == bindparam("name"))
    .order_by(calls.c.turn_id.desc(), calls.c.position.desc())
    .limit(1)
)
_BATCH_SIZE = select(func.count()).where(calls.c.batch == bindparam("batch"))


def look(tx: Tx, fleet: str, after: str | None, notice_kinds: tuple[str, ...]) -> Outlook:
    """Find out in one query when work is next due. It reads up to `LANES_A_LOOK` lanes, starting after `after`."""
    found: dict[str, float] = {}
    lanes: dict[str, float] = {}
    rows = tx.run(_outlook(notice_kinds), of_fleet=fleet, after=after or f"{fleet}|", last=f"{fleet}}}")
    for what, lane, at in rows:
        if at is not None and lane is not None:
            lanes[lane] = at
        elif at is not None:
            found[what] = min(at, found.get(what, at))
    return Outlook(found["now"], lanes, found.get("timer"), found.get("notice"))


def pick(tx: Tx, lane: str, count: int) -> list[Picked]:
    """Lock the turns of a lane's first due calls, passing over those that another worker has locked."""
    return [Picked(*row) for row in tx.run(_PICK, lane=lane, now=tx.now, count=count)]


def next_due(tx: Tx, lanes: Collection[str]) -> dict[str, float | None]:
    return dict(tx.run_rows(_NEXT_DUE, [(lane,) for lane in lanes]))


def wake(tx: Tx, names: Mapping[str, int]) -> Sequence[str]:
    """Wake calls that wait for a hold, a key or another call, and return their lanes.

    `names` maps each awaited name to the most calls to make due. This is the only change to a call that is made without
    its turn's lock. That is safe, because it can only make a worker look at the call sooner.
    """
    awaited = tx.run_rows(_AWAITED, [(name,) for name in names])
    return [lane for (name,) in awaited for (lane,) in tx.run(_WAKE, name=name, now=tx.now, count=names[name])]


def last_due(tx: Tx, name: str) -> float:
    """Return when the newest call that waits for `name` is due, or 0 if there is none."""
    return tx.run(_LAST_DUE, name=name).scalar() or 0.0


def batch_size(tx: Tx, batch: str) -> int:
    return int(tx.run(_BATCH_SIZE, batch=batch).scalar_one())
