"""Making parked calls due: when their time has come, or early because what they wait for has changed.

These are the only changes to a call that are made without its turn's lock. That is safe, because they can only make a
worker look at the call sooner.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Text, bindparam, case, null, select, update

from toolfleet_workers.ledger.backlog import PLACE
from toolfleet_workers.ledger.schema import calls
from toolfleet_workers.ledger.sql import PerRow, among, given
from toolfleet_workers.ledger.tx import Tx


class Line(NamedTuple):
    """The calls of one tool that wait for one name, in the order in which they were admitted."""

    name: str
    tool: str


class Wake(NamedTuple):
    """When how many of a line's first calls are to be due."""

    at: float
    calls: int


_FLEET = bindparam("of_fleet", type_=Text)
_NOT_YET_DUE = calls.c.due_at > bindparam("now")


def _updating(found: Any, **values: Any) -> Any:
    same = (calls.c.turn_id == found.c.turn_id, calls.c.position == found.c.position)
    return update(calls).where(*same).values(values).returning(calls.c.lane, calls.c.due_at)


def _tool_after(name: Any, tool: Any) -> Any:
    waiting = select(calls.c.tool).where(calls.c.waits_for == name, calls.c.tool > tool, _NOT_YET_DUE)
    return waiting.order_by(calls.c.tool).limit(1).scalar_subquery().correlate_except(calls)


def _lines() -> Any:
    name = given(calls.c.waits_for)["waits_for"]
    hops = select(name.label("name"), _tool_after(name, "").label("tool")).cte(recursive=True)
    hops = hops.union_all(select(hops.c.name, _tool_after(hops.c.name, hops.c.tool)).where(hops.c.tool.is_not(None)))
    return select(hops).where(hops.c.tool.is_not(None))


_LINES = _lines()
_WAITING = select(calls.c.tool).where(among(calls.c.waits_for))
_RELEASE = PerRow(
    {"count": calls.c.position},
    lambda count: (
        select(calls.c.turn_id, calls.c.position)
        .where(PLACE == _FLEET, calls.c.due_at <= bindparam("now"))
        .order_by(calls.c.due_at)
        .limit(count)
        .with_for_update(skip_locked=True)
    ),
    lambda found: _updating(found, parked_in=null()),
)
_LINES_OF_DUE = PerRow(
    {"lane": calls.c.lane, "count": calls.c.position},
    lambda lane, count: (
        select(calls.c.waits_for, calls.c.tool)
        .where(lane == PLACE, calls.c.due_at <= bindparam("now"))
        .order_by(calls.c.due_at)
        .limit(count)
    ),
)
_WAKE = PerRow(
    {"name": calls.c.waits_for, "tool": calls.c.tool, "at": calls.c.due_at, "count": calls.c.position},
    lambda name, tool, at, count: (
        select(calls.c.turn_id, calls.c.position, at.label("at"))
        .where(calls.c.waits_for == name, calls.c.tool == tool, _NOT_YET_DUE)
        .order_by(calls.c.turn_id, calls.c.position)
        .limit(count)
        .with_for_update(skip_locked=True)
    ),
    lambda found: _updating(
        found,
        due_at=case((found.c.at < calls.c.due_at, found.c.at), else_=calls.c.due_at),
        parked_in=case((found.c.at > bindparam("now"), _FLEET)),
    ),
)


def release_due(tx: Tx, fleet: str, count: int) -> list[str]:
    """Moves parked calls that are due to their lanes. Returns the lane of each."""
    return [lane for lane, _ in tx.run_each(_RELEASE, [(count,)], of_fleet=fleet, now=tx.now)]


def lines(tx: Tx, names: Collection[str], unlikely: bool = False) -> list[Line]:
    """Returns the lines in which calls wait for these names.

    unlikely: there are seldom any, and the transaction itself has put no call in one.
    """
    if tx.guesses and unlikely:
        tx.guesses.finds_nothing(_WAITING, [(name,) for name in names])
        return []
    return [Line(*row) for row in tx.run_rows(_LINES, [(name,) for name in names], now=tx.now)]


def lines_starting(tx: Tx, prefix: str) -> list[Line]:
    """Returns the lines whose names start so. It reads all of their calls, so it is only for an operator's change."""
    found = select(calls.c.waits_for, calls.c.tool).where(calls.c.waits_for >= prefix, calls.c.waits_for < f"{prefix}~")
    return [Line(*row) for row in tx.run(found.distinct())]


def unpause(tx: Tx, name: str, count: int) -> int:
    """Moves up to `count` calls that wait for a pause to their lanes, and returns how many."""
    found = select(calls.c.turn_id, calls.c.position).where(calls.c.waits_for == name)
    first = found.order_by(calls.c.tool, calls.c.turn_id, calls.c.position).limit(count)
    locked = first.with_for_update(skip_locked=True).subquery("found")
    return len(tx.run(_updating(locked, due_at=tx.now, parked_in=null(), waits_for=null())).all())


def lines_of_due(tx: Tx, lanes: Collection[str], most: int) -> Counter[Line]:
    """Counts the first due calls of these lanes by the line from which they were woken. It locks none."""
    found = tx.run_each(_LINES_OF_DUE, [(lane, most) for lane in lanes], now=tx.now)
    return Counter(Line(name, tool) for name, tool in found if name)


def wake(tx: Tx, fleet: str, wakes: Mapping[Line, Wake]) -> list[tuple[str, float]]:
    """Brings the first calls of these lines forward. Returns the lane of each, and when it is now due."""
    rows = [(*line, *wake) for line, wake in wakes.items()]
    return list(map(tuple, tx.run_each(_WAKE, rows, of_fleet=fleet, now=tx.now)))
