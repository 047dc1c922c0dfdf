"""Finding in the ledger what no message told of: work that is due, and claims that nobody is acting on."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger import backlog, leases, notices
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle.records import Step
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.operations import Recover
from toolfleet_workers.scheduling.transaction import Transaction

LOOK_EVERY = 0.5
#: How long calls wait for a tool that no live worker has, in case its worker is only restarting.
REFUSE_AFTER = 30.0
#: The same for these steps, where giving up leaves an effect in doubt or in place.
_FINISH_WITHIN = 600.0
_FOLLOW_UPS = (Step.UNDO, Step.READ_BACK)
_INTERRUPT_EVERY = 0.5


class Swept(NamedTuple):
    #: The tokens of harmless steps that run here, and that the ledger no longer wants.
    unwanted: list[str]
    recover: Recover | None


class Poller:
    """It has no thread: the recorder calls `look` and `sweep` between rounds, when their times have come."""

    def __init__(self, fleet: Fleet, database: Database, lease: Lease, lanes: Lanes) -> None:
        self._fleet = fleet
        self._database = database
        self._lease = lease
        self._lanes = lanes
        self._notice_kinds = (notices.RESULT, *fleet.listeners)
        self._cursor: str | None = None
        self._sweep_holds = True
        self._lacking_since: dict[str, float] = {}
        #: On the monotonic clock.
        self.look_at = self.sweep_at = 0.0
        #: The lanes that no worker serves, each with the queue that its tool has now; None if the tool has gone.
        self.strays: dict[str, str | None] = {}

    def look_soon(self, seconds: float = 0.0) -> None:
        self.look_at = min(self.look_at, time.monotonic() + seconds)

    def sweep_all(self) -> None:
        self.sweep_at, self._sweep_holds = 0.0, True

    def after(self, transaction: Transaction, started: Iterable[Claim]) -> None:
        if self._lanes.claims and any(turn.stop and turn.new_results for turn in transaction.turns.values()):
            self.sweep_at = 0.0  # a read that runs here may just have been cancelled
        elif self.sweep_at == math.inf and any(claim.interruptible for claim in started):
            self.sweep_at = time.monotonic() + _INTERRUPT_EVERY

    def look(self) -> backlog.Outlook:
        """Bring the lanes up to date."""
        self.look_at = time.monotonic() + LOOK_EVERY
        with self._database.direct() as tx:
            outlook = backlog.look(tx, self._fleet.name, self._cursor, self._notice_kinds)
        lanes, more = self._lanes, len(outlook.lanes) == backlog.LANES_A_LOOK
        if more or self._cursor:
            lanes.due |= outlook.lanes
        else:
            lanes.due = outlook.lanes
        self._cursor = max(outlook.lanes, key=str.encode) if more else None
        if more:
            self.look_soon(LOOK_EVERY / 10)
        lanes.tidy(outlook.now)
        self._lease.held_lanes = lanes.held(outlook.now)
        self._find_strays(outlook.now)
        return outlook

    def sweep(self) -> Swept:
        """Compare the ledger's claims with those that this worker is acting on."""
        me, mine = self._lease.id, self._lanes.claims
        with_holds, self._sweep_holds = self._sweep_holds, False
        self.sweep_at = math.inf
        with self._database.direct() as tx:
            claims = leases.claims_to_check(tx, self._fleet.name, me)
            holds = leases.holds_to_check(tx, self._fleet.name, me) if with_holds else []
        if interruptible := {token for token, claim in mine.items() if claim.interruptible}:
            self.sweep_at = min(self.sweep_at, time.monotonic() + _INTERRUPT_EVERY)
        unwanted = list(interruptible - {claim.token for claim in claims})
        claims = [claim for claim in claims if claim.worker != me or claim.token not in mine]
        stale = [hold for hold, worker in holds if worker != me or hold.token not in mine]
        return Swept(unwanted, Recover(claims, stale, me) if claims or stale else None)

    def _find_strays(self, now: float) -> None:
        peers, lacking = self._lease.peers, {}
        self.strays = {}
        for lane, at in self._lanes.due.items():
            route = self._lanes.route(lane)
            if at > now or route.step is Step.JOIN:
                continue
            if route.tool is None:
                if not any(route.tool_name in peer.tools for peer in peers):
                    lacking[lane] = since = self._lacking_since.get(lane, now)
                    if now - since > (_FINISH_WITHIN if route.step in _FOLLOW_UPS else REFUSE_AFTER):
                        self.strays[lane] = None
            elif (queue := route.tool.options.queue) != route.queue and not any(
                peer.runs(route.tool_name, route.queue) for peer in peers
            ):
                self.strays[lane] = queue
        self._lacking_since = lacking
