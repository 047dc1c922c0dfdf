"""Comparing the ledger's claims with those that this worker is acting on.

A claim that is only in the ledger belongs to a dead worker, or to a commit of this worker's that seemed to fail: it
is closed. A claim that is only here has been cancelled: its step is interrupted, if that is harmless.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from toolfleet_workers.ledger import leases
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.operations import Recover
from toolfleet_workers.scheduling.transaction import Transaction

#: How often to look for cancellations while an interruptible step runs.
_CHECK_EVERY = 0.5


class Findings(NamedTuple):
    #: The tokens of interruptible steps that run here and have been cancelled.
    cancelled: list[str]
    #: The operations that close abandoned claims and holds.
    recover: list[Recover]


class Rescuer:
    """It has no thread: the scheduler calls `check` between transactions, once `due_at` has come."""

    def __init__(self, fleet: str, database: Database, lease: Lease, lanes: Lanes) -> None:
        self._fleet = fleet
        self._database = database
        self._lease = lease
        self._lanes = lanes
        self._check_holds = True
        #: When to check next, on the monotonic clock.
        self.due_at = 0.0

    def check_everything(self) -> None:
        """Makes a check due now, and has it cover holds as well as claims."""
        self.due_at, self._check_holds = 0.0, True

    def committed(self, transaction: Transaction, started: Iterable[Claim]) -> None:
        if self._lanes.claims and any(turn.stop and turn.new_results for turn in transaction.turns.values()):
            self.due_at = 0.0  # a read that runs here may just have been cancelled
        elif self.due_at == math.inf and any(claim.interruptible for claim in started):
            self.due_at = time.monotonic() + _CHECK_EVERY

    def check(self) -> Findings:
        me, running = self._lease.id, self._lanes.claims
        with_holds, self._check_holds = self._check_holds, False
        self.due_at = math.inf
        with self._database.direct() as tx:
            claims = leases.claims_to_check(tx, self._fleet, me)
            holds = leases.holds_to_check(tx, self._fleet, me) if with_holds else []
        if interruptible := {token for token, claim in running.items() if claim.interruptible}:
            self.due_at = min(self.due_at, time.monotonic() + _CHECK_EVERY)
        in_ledger = {claim.token for claim in claims}
        cancelled = [token for token in interruptible - in_ledger if running[token].is_recorded]
        claims = [claim for claim in claims if claim.worker != me or claim.token not in running]
        stale = [hold for hold, worker in holds if worker != me or hold.token not in running]
        by_turn = defaultdict(list)
        for claim in claims:
            by_turn[claim.identity].append(claim)
        recover = [Recover(its_claims, (), me) for its_claims in by_turn.values()]
        return Findings(cancelled, [*recover, Recover((), stale, me)] if stale else recover)
