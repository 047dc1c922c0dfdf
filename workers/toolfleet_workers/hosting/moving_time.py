"""Moving a test's time on. The clock stops at each timer on the way, so that things happen in their real order.

Only the ledger's clock moves. Timeouts and a worker's own view of its lease are on the monotonic clock, which does not.
"""

import math
import threading
import time
from datetime import timedelta

from toolfleet_contracts import ConfigurationError
from toolfleet_workers.ledger.movable_clock import MovableLedger
from toolfleet_workers.maintenance.cleaner import clean
from toolfleet_workers.observing.status import WorkerState
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.worker import Worker

#: The real seconds for which a handler or a listener is waited for. It may itself be waiting for the test.
PATIENCE = 1.0
#: After this many stops, the rest of the way is covered in at most as many again.
_EXACT_STOPS = 500
#: The clock stops this far past a timer, since the ledger's times are rounded.
_MARGIN = 0.001
_MOST_AHEAD = 1000 * 365 * 86400


class MovingTime:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._listeners_busy_since = math.inf

    def advance(self, by: float | timedelta) -> None:
        worker, ledger = self._worker, self._worker.database
        seconds = by.total_seconds() if isinstance(by, timedelta) else by
        if not isinstance(ledger, MovableLedger) or worker.settings.rate_store_url:
            raise ConfigurationError("Time moves only on a test's own ledger and rates: give fleet.testing() no URL.")
        if not 0 <= seconds <= _MOST_AHEAD - ledger.ahead:
            raise ValueError(f"Time moves only forwards, by at most 1,000 years in all; got {by!r}.")
        with self._lock:
            left, stops = seconds, 0
            while True:
                next_due = self._settle(ledger)
                if left <= 0:
                    break
                shortest = _MARGIN if (stops := stops + 1) <= _EXACT_STOPS else seconds / _EXACT_STOPS
                step = min(max(next_due - ledger.now() + _MARGIN, shortest), left)
                ledger.move(step)
                left -= step
            self._purge(ledger)

    def _settle(self, ledger: MovableLedger) -> float:
        """Waits until the worker has done all that is due, and returns when more will be."""
        worker, before = self._worker, None
        while True:
            if worker.state is not WorkerState.RUNNING:
                raise ConfigurationError("Time can be moved only inside `with fleet.testing()`.")
            # Read first, so that a timer which runs out during the pass is not missed.
            timer = ledger.next_timer() or math.inf
            worker.scheduler.poll_now()
            one_pass = Change((), lambda _: None, lambda _: worker.lanes.next_due())
            worker.scheduler.submit(one_pass)
            in_lanes = one_pass.outcome.result(worker.settings.patience_seconds)
            changes = None if self._is_busy() else ledger.changes()
            if changes is None:
                time.sleep(0.001)
            elif changes == before:
                return min(timer, in_lanes)
            before = changes

    def _is_busy(self) -> bool:
        worker, now = self._worker, time.monotonic()
        self._listeners_busy_since = math.inf if worker.outbox.idle else min(self._listeners_busy_since, now)
        began = [self._listeners_busy_since, *(claim.made_at for claim in list(worker.lanes.claims.values()))]
        return worker.scheduler.has_operations or any(now - PATIENCE < at <= now + PATIENCE for at in began)

    def _purge(self, ledger: MovableLedger) -> None:
        """The worker's own cleaning is on a real timer, so a test could not rely on it."""
        settings = self._worker.settings
        for _ in clean(ledger, self._worker.registry.name, settings.retention_days, settings.audit_days):
            pass
