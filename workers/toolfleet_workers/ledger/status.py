"""Queries for a fleet's current status. They use the indexes of live work, so history does not slow them."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import TextClause, func, select, union

from toolfleet_contracts import State
from toolfleet_workers.ledger.audit import FOR_PEOPLE, PENDING
from toolfleet_workers.ledger.schema import breakers, calls, holds, notices, pauses, turns, workers
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.steps import Lane


class Worker(NamedTuple):
    name: str
    queues: list[str]
    #: "up", "draining", or "lost" once its lease has run out.
    state: str
    running: int
    concurrency: int
    age: float


@dataclass(slots=True)
class Load:
    """Counts of one queue's calls. Calls that wait for approval or for earlier calls in their turn are not counted."""

    #: Calls that are due and only need a free slot on a worker.
    ready: int = 0
    #: The seconds for which the oldest ready call has been due.
    age: float = 0.0
    #: Calls that are held back by a limit, a resource or another call.
    held: int = 0
    later: int = 0
    running: int = 0
    workers: int = 0


class Waiting(NamedTuple):
    calls: int
    #: Seconds since the oldest was admitted.
    age: float


class Status(NamedTuple):
    workers: list[Worker]
    queues: dict[str, Load]
    #: `held`, `approvals`, `unknown` and `pending` are keyed by tool.
    held: dict[str, int]
    approvals: dict[str, Waiting]
    unknown: dict[str, Waiting]
    pending: dict[str, Waiting]

    def queue(self, name: str) -> Load:
        return self.queues.get(name) or Load()


class LimitUse(NamedTuple):
    #: The slots in use, summed over all of the limit's scopes, such as tenants or actors.
    slots: int
    paused_for: float


def read(tx: Tx, fleet: str) -> Status:
    now = tx.run(select(Clock())).scalar_one()
    queues: dict[str, Load] = defaultdict(Load)
    slots: Counter[str] = Counter()
    claimed = select(calls.c.worker, calls.c.queue, func.count(), func.count(calls.c.token.distinct())).where(
        calls.c.worker > f"{fleet}|", calls.c.worker < f"{fleet}}}"
    )
    for worker, queue, count, claims in tx.run(claimed.group_by(calls.c.worker, calls.c.queue)):
        queues[queue].running += count
        slots[worker] += claims

    listed = []
    blocked: set[tuple[str, str]] = set()
    for row in tx.run(select(workers).where(workers.c.fleet == fleet).order_by(workers.c.name)):
        state = "lost" if row.expires_at <= now else "draining" if row.draining else "up"
        listed.append(Worker(row.name, row.queues, state, slots[row.id], row.concurrency, now - row.started_at))
        if state != "lost":
            blocked.update((lane.queue, lane.tool) for lane in map(Lane.parse, row.held_lanes))
        for queue in row.queues:
            queues[queue].workers += state == "up"

    held: Counter[str] = Counter()
    due = calls.c.due_at <= now
    # A call that waits for its batch to fill has its own lane in `waits_for`, and counts as `later`.
    waits = ~due & (calls.c.waits_for != calls.c.lane)
    waiting = select(
        calls.c.queue,
        calls.c.tool,
        func.count().filter(due),
        func.min(calls.c.due_at).filter(due),
        func.count().filter(waits),
        func.count(),
    ).where(calls.c.due_at.is_not(None), calls.c.lane > f"{fleet}|", calls.c.lane < f"{fleet}}}")
    for queue, tool, ready, since, deferred, count in tx.run(waiting.group_by(calls.c.queue, calls.c.tool)):
        load = queues[queue]
        load.later += count - ready - deferred
        if (queue, tool) in blocked:
            deferred += ready
        elif ready:
            load.ready, load.age = load.ready + ready, max(load.age, now - since)
        load.held += deferred
        held[tool] += deferred

    people, pending = _by_state(tx, fleet, now, FOR_PEOPLE), _by_state(tx, fleet, now, PENDING)[State.PENDING]
    return Status(listed, dict(queues), dict(+held), people[State.PENDING_APPROVAL], people[State.UNKNOWN], pending)


def _by_state(tx: Tx, fleet: str, now: float, in_states: TextClause) -> dict[str, dict[str, Waiting]]:
    """Count the calls that are in some states, by state and tool."""
    # A correlated subquery instead of a join keeps the query planner from starting with a scan of the turns.
    admitted = select(turns.c.created_at).where(turns.c.id == calls.c.turn_id, turns.c.fleet.concat("") == fleet)
    found = (
        select(calls.c.state, calls.c.tool, admitted.scalar_subquery().label("at"))
        .where(in_states, calls.c.duplicate_of.is_(None))
        .where((calls.c.state == State.PENDING_APPROVAL) | calls.c.frozen.is_(None))  # else a bulk call's items count
        .subquery()
    )
    counted = select(found.c.state, found.c.tool, func.count(found.c.at), func.min(found.c.at))
    people: dict[str, dict[str, Waiting]] = defaultdict(dict)
    for state, tool, count, since in tx.run(counted.group_by(found.c.state, found.c.tool)):
        if count:
            people[state][tool] = Waiting(count, now - since)
    return people


def limit_use(tx: Tx, fleet: str, limit: str) -> LimitUse:
    first, last = f"{fleet}:{limit}:", f"{fleet}:{limit};"
    slots = select(func.count()).where(holds.c.name >= first, holds.c.name < last)
    paused = select(func.max(pauses.c.until) - Clock()).where(pauses.c.name >= first, pauses.c.name < last)
    return LimitUse(tx.run(slots).scalar_one(), max(tx.run(paused).scalar() or 0.0, 0.0))


def open_breakers(tx: Tx, fleet: str) -> Counter[str]:
    """Counts, by limit, the breakers that are open."""
    found = select(breakers.c.name).where(breakers.c.name > f"{fleet}:", breakers.c.name < f"{fleet};")
    return Counter(name.split(":")[1] for (name,) in tx.run(found.where(breakers.c.until.is_not(None))))


def open_turns(tx: Tx, fleet: str, tenant: str | None, actor: str | None, conversation: str | None) -> dict[str, int]:
    """Returns the turns in which a call may be waiting, each with its weight."""
    ids = union(
        *(
            select(calls.c.turn_id).where(is_open)
            for is_open in (calls.c.due_at.is_not(None), calls.c.worker.is_not(None), FOR_PEOPLE, PENDING)
        )
    )
    wanted = {turns.c.tenant: tenant, turns.c.actor_id: actor, turns.c.conversation: conversation}
    found = select(turns.c.identity, turns.c.weight).where(turns.c.id.in_(ids), turns.c.fleet.concat("") == fleet)
    found = found.where(*(column == value for column, value in wanted.items() if value))
    return {row.identity: row.weight for row in tx.run(found.order_by(turns.c.id.desc()))}


def undelivered(tx: Tx, fleet: str) -> dict[str, int]:
    """Count, by kind, the outbox notices whose delivery has been tried more than once."""
    owed = select(notices.c.kind, func.count()).where(notices.c.fleet == fleet, notices.c.tries > 1)
    return {kind: count for kind, count in tx.run(owed.group_by(notices.c.kind))}
