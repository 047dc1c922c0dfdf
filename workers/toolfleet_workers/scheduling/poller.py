"""Finding due calls in the ledger that no message told this worker of."""

import math
import time

from toolfleet_workers.ledger import backlog
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle import deploys, notices
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.control_watch import ControlWatch
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.tools.registry import Registry

POLL_EVERY = 0.5


class Poller:
    """It has no thread: the scheduler calls `poll` between transactions, once `due_at` has come."""

    def __init__(self, registry: Registry, database: Database, lease: Lease, lanes: Lanes) -> None:
        self._registry = registry
        self._database = database
        self._lease = lease
        self._lanes = lanes
        self._notice_kinds = notices.kinds(notices.for_team(kind, registry.known.team) for kind in registry.listeners)
        self._controls = ControlWatch(registry, lanes)
        #: The last backlog of the last poll, if there were more than one poll reads.
        self._cursor: str | None = None
        #: Since when each backlog has been due while the fleet has not had its tool.
        self._toolless_since: dict[str, float] = {}
        #: When to poll next, on the monotonic clock.
        self.due_at = 0.0
        #: The backlogs that no worker serves, each with the queue that its tool has now, or None if the tool is gone.
        self.stranded: dict[str, str | None] = {}

    def poll_soon(self, seconds: float = 0.0) -> None:
        self.due_at = min(self.due_at, time.monotonic() + seconds)

    def poll(self) -> backlog.Outlook:
        """Reads which backlogs have due calls, and brings `Lanes` up to date."""
        self.due_at = time.monotonic() + POLL_EVERY
        with self._database.direct() as tx:
            found = backlog.look(tx, self._registry.name, self._cursor, self._notice_kinds)
            if self._controls.catch_up(tx, found.controls_version, found.now):
                self.poll_soon(POLL_EVERY / 25)
        self._lanes.has_priorities = found.has_priorities
        lanes, more = self._lanes, len(found.backlogs) == backlog.BACKLOGS_A_LOOK
        lanes.polled(found.backlogs, not (more or self._cursor), found.now)
        lanes.parked_due_at = math.inf if found.next_parked is None else found.next_parked
        self._cursor = max(found.backlogs) if more else None
        if more:
            self.poll_soon(POLL_EVERY / 10)
        self._lease.held_lanes = lanes.held(found.now)
        self._find_stranded(found.backlogs, found.now)
        return found

    def _find_stranded(self, backlogs: list[str], now: float) -> None:
        peers, due = self._lease.peers, self._lanes.backlogs
        self._toolless_since = {name: since for name, since in self._toolless_since.items() if name in due}
        self.stranded = {}
        for name in backlogs:
            route = self._lanes.route(name)
            if route.step is Step.FOLLOW:
                continue
            if route.tool is None and (
                route.tool_name in self._registry.catalog.tools or any(route.tool_name in peer.tools for peer in peers)
            ):
                self._toolless_since.pop(name, None)
            elif route.tool is None:
                if now - self._toolless_since.setdefault(name, now) > deploys.patience(route.step):
                    self.stranded[name] = None
            elif (queue := route.tool.options.queue) != route.queue and not any(
                peer.runs(route.tool_name, route.queue) for peer in peers
            ):
                self.stranded[name] = queue
