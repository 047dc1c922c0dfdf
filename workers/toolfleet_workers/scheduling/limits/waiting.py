"""Making calls wait when a check has turned them away. They wait in the ledger, and hold no slot.

A limit that applies to a whole lane blocks that lane on this worker, and its calls stay as they are. A narrower
limit postpones only the calls that it concerns, so that the rest of their lane can pass them.
"""

from collections.abc import Sequence

from toolfleet_workers.ledger import backlog
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.limits.base import Candidate, TurnAndCall
from toolfleet_workers.scheduling.transaction import Transaction

#: Releasing a slot wakes the calls that wait for it. These timers cover a wake-up that this worker misses.
_LANE_RECHECK = 0.25
_CALL_RECHECK = 1.0
_RECHECK_SPACING = 0.05
_TIDY_EVERY = 1.0


class Waiting:
    """Calls that wait for the same thing get due times one after another, so a long queue is not scanned repeatedly."""

    def __init__(self, lanes: Lanes, observers: Observers) -> None:
        self._lanes = lanes
        self._observers = observers
        #: By the name of a slot or resource: the latest due time that this worker has given out.
        self._last_recheck: dict[str, float] = {}
        #: The same by the name of a rate or pause, within the current transaction.
        self._last_due: dict[str, float] = {}
        self._tidy_at = 0.0

    def begin(self, now: float) -> None:
        """Prepares for a new transaction."""
        self._last_due = {}
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_EVERY
            self._last_recheck = {name: at for name, at in self._last_recheck.items() if at > now}

    def until(
        self, transaction: Transaction, candidate: Candidate, limit: str, name: str, at: float, spacing: float = 0.0
    ) -> None:
        """Makes a candidate wait until the time `at`, or later if others are ahead of it.

        limit: the limit's name, for metrics.
        name: the name of the count that is used up. Calls that wait for one name are due `spacing` seconds apart.
        """
        self._observers.throttled(limit)
        if self._holds_whole_lane(candidate, name):
            self._lanes.blocked[name] = at
            return
        # A call that was already waiting keeps its place. A new one goes behind the last that the ledger has.
        if candidate.calls[0][1].waits_for != name:
            if name not in self._last_due:
                self._last_due[name] = backlog.last_due(transaction.tx, name)
            at = self._last_due[name] = max(at, self._last_due[name] + spacing)
        _postpone(candidate.calls, name, at)

    def for_slot(self, transaction: Transaction, candidate: Candidate, limit: str, name: str) -> None:
        """Makes a candidate wait until a slot of the count `name` is released."""
        self._observers.throttled(limit)
        if self._holds_whole_lane(candidate, name):
            self._lanes.blocked[name] = transaction.now + _LANE_RECHECK
        else:
            self.for_release(transaction, candidate.calls, name)

    def for_release(self, transaction: Transaction, calls: Sequence[TurnAndCall], name: str) -> None:
        """Makes calls wait until the slot or resource `name` is released."""
        at = max(transaction.now + _CALL_RECHECK, self._last_recheck.get(name, 0) + _RECHECK_SPACING)
        self._last_recheck[name] = at
        _postpone(calls, name, at)

    def _holds_whole_lane(self, candidate: Candidate, name: str) -> bool:
        return any(name == count for _, count in self._lanes.route(candidate.claim.lane).wide)


def _postpone(calls: Sequence[TurnAndCall], name: str, at: float) -> None:
    for turn, call in calls:
        assert call.step is not None
        turn.plan(call, call.step, at, waits_for=name)
