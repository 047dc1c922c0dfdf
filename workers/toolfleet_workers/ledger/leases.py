"""Workers' leases, and the queries that find claims and holds whose worker has lost its lease."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import delete, exists, func, insert, select, text, update

from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.ledger.schema import calls, holds, turns, workers
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.tx import Tx


class Peer(NamedTuple):
    """What a worker advertises to the rest of the fleet."""

    id: str
    queues: list[str]
    tools: list[str]
    #: Maps each tool to a list that starts with its queue. None for an older worker that records no catalog.
    catalog: dict[str, list[str]] | None = None
    #: The digest of its release. None for an older worker that publishes none.
    release: str | None = None

    def runs(self, tool: str, queue: str) -> bool:
        """Whether the worker takes this tool's calls from this queue."""
        return queue in self.queues and tool in self.tools and (not self.catalog or self.catalog[tool][0] == queue)


class OpenClaim(NamedTuple):
    identity: str
    position: int
    token: str
    worker: str


def register(
    tx: Tx,
    fleet: str,
    worker: Peer,
    name: str,
    concurrency: int,
    seconds: float,
    draining: bool,
    first_key: str | None = None,
) -> None:
    tx.run(
        insert(workers).values(
            **worker._asdict(),
            fleet=fleet,
            name=name,
            concurrency=concurrency,
            started_at=Clock(),
            expires_at=Clock() + seconds,
            draining=draining,
            held_lanes=[],
            first_key=first_key,
        )
    )


def renew(tx: Tx, worker: str, seconds: float, draining: bool, held_lanes: Collection[str]) -> bool:
    """Extend a worker's lease, and return False if it has been reaped.

    A lease that has expired but has not been reaped is renewed, since no other worker has acted on its expiry.
    """
    changes = {"expires_at": Clock() + seconds, "draining": draining, "held_lanes": sorted(held_lanes)}
    return bool(tx.run(update(workers).where(workers.c.id == worker).values(changes)).rowcount)


def resign(tx: Tx, worker: str) -> None:
    tx.run(delete(workers).where(workers.c.id == worker))


def reap(tx: Tx, fleet: str) -> int:
    """Delete the expired leases, which voids their claims and holds. Returns how many there were."""
    expired = select(workers.c.id).where(workers.c.fleet == fleet, workers.c.expires_at < Clock())
    unlocked = expired.with_for_update(skip_locked=True).correlate(None)
    return tx.run(delete(workers).where(workers.c.id.in_(unlocked))).rowcount


def peers(tx: Tx, fleet: str) -> list[Peer]:
    """The live workers that still take calls."""
    live = select(workers.c.id, workers.c.queues, workers.c.tools, workers.c.catalog, workers.c.release).where(
        workers.c.fleet == fleet, workers.c.expires_at > Clock(), ~workers.c.draining
    )
    return [Peer(*row) for row in tx.run(live)]


def load_of(tx: Tx, fleet: str) -> tuple[float, set[str], bool]:
    """Returns the time, the backlogs that workers have found held by a limit, and whether any has room to spare."""
    claims = select(func.count(calls.c.token.distinct())).where(calls.c.worker == workers.c.id).scalar_subquery()
    live = select(workers.c.held_lanes, 2 * claims < workers.c.concurrency)
    found = tx.run(live.where(workers.c.fleet == fleet, workers.c.expires_at > Clock())).all()
    now = tx.run(select(Clock())).scalar_one()
    return now, {backlog for held, _ in found for backlog in held}, any(is_free for _, is_free in found)


def claims_to_check(tx: Tx, fleet: str, me: str) -> list[OpenClaim]:
    """Return the claims of the worker `me`, and those of workers that no longer have a lease."""
    leased = exists().where(workers.c.id == calls.c.worker)
    identity = select(turns.c.identity).where(turns.c.id == calls.c.turn_id).scalar_subquery()
    found = select(identity, calls.c.position, calls.c.token, calls.c.worker).where(
        calls.c.worker > f"{fleet}|", calls.c.worker < f"{fleet}}}", (calls.c.worker == me) | ~leased
    )
    return [OpenClaim(*row) for row in tx.run(found)]


def holds_to_check(tx: Tx, fleet: str, me: str) -> list[tuple[Hold, str]]:
    """Return the holds of the worker `me` and of workers that no longer have a lease, each with its worker."""
    leased = exists().where(workers.c.id == holds.c.worker)
    found = select(holds).where(
        text("worker <> ''"),  # SQLite uses a partial index only for a query that repeats its condition
        holds.c.worker > f"{fleet}|",
        holds.c.worker < f"{fleet}}}",
        (holds.c.worker == me) | ~leased,
    )
    return [(Hold(name, slot, token), worker) for name, slot, token, worker in tx.run(found)]
