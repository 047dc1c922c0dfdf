"""Finding due calls in the ledger that no message told this worker of."""

import time

from toolfleet_workers.ledger import backlog
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle import deploys, notices
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.tools.registry import Registry

POLL_EVERY = 0.5


class Poller:
    """It has no thread: the scheduler calls `poll` between transactions, once `due_at` has come."""

    def __init__(self, registry: Registry, database: Database, lease: Lease, lanes: Lanes) -> None:
        self._fleet = registry.name
        self._database = database
        self._lease = lease
        self._lanes = lanes
        self._notice_kinds = notices.kinds(registry.listeners)
        #: The last lane of the last poll, if there were more lanes than one poll reads.
        self._cursor: str | None = None
        #: Since when each lane has been due with no live worker that has its tool.
        self._toolless_since: dict[str, float] = {}
        #: When to poll next, on the monotonic clock.
        self.due_at = 0.0
        #: The lanes that no worker serves, each with the queue that its tool has now, or None if the tool is gone.
        self.stranded: dict[str, str | None] = {}

    def poll_soon(self, seconds: float = 0.0) -> None:
        self.due_at = min(self.due_at, time.monotonic() + seconds)

    def poll(self) -> backlog.Outlook:
        """Reads when each lane is next due, and brings `Lanes` up to date."""
        self.due_at = time.monotonic() + POLL_EVERY
        with self._database.direct() as tx:
            found = backlog.look(tx, self._fleet, self._cursor, self._notice_kinds)
        lanes, more = self._lanes, len(found.lanes) == backlog.LANES_A_LOOK
        if more or self._cursor:
            lanes.due |= found.lanes
        else:
            lanes.due = found.lanes
        self._cursor = max(found.lanes, key=str.encode) if more else None
        if more:
            self.poll_soon(POLL_EVERY / 10)
        lanes.tidy(found.now)
        self._lease.held_lanes = lanes.held(found.now)
        self._find_stranded(found.now)
        return found

    def _find_stranded(self, now: float) -> None:
        peers, toolless = self._lease.peers, {}
        self.stranded = {}
        for lane, at in self._lanes.due.items():
            route = self._lanes.route(lane)
            if at > now or route.step is Step.FOLLOW:
                continue
            if route.tool is None:
                if not any(route.tool_name in peer.tools for peer in peers):
                    toolless[lane] = since = self._toolless_since.get(lane, now)
                    if now - since > deploys.patience(route.step):
                        self.stranded[lane] = None
            elif (queue := route.tool.options.queue) != route.queue and not any(
                peer.runs(route.tool_name, route.queue) for peer in peers
            ):
                self.stranded[lane] = queue
        self._toolless_since = toolless
