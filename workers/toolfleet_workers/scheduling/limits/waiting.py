"""Making calls wait when a check has turned them away. They wait in the ledger, and hold no slot.

A count that all tenants share blocks its backlogs on this worker, and their calls stay as they are. For any other
count, and for a resource, the calls are parked in a line. Only the first calls of a line have a timer that is near.
When they leave it, the next ones get one, so no call has a fixed place that a cancellation could leave empty.
"""

import math
from collections.abc import Sequence

from toolfleet_contracts.views import Reason
from toolfleet_workers.ledger.parked import Line, Wake
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.limits.base import Candidate, TurnAndCall
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.tools.limit import limit_of_count

#: Releasing a slot wakes the calls that wait for it. These timers cover a wake-up that is missed.
_BACKLOG_RECHECK = 0.25
_LINE_RECHECK = 1.0
#: How soon a worker that has given way to another queue tries again.
_GIVE_WAY = 0.05
#: Every call in a line is looked at after this long, or after its age if that is more, whatever became of the first.
_BACKSTOP = 300.0


class Waiting:
    def __init__(self, lanes: Lanes, observers: Observers, lease: Lease) -> None:
        self.lanes = lanes
        self._observers = observers
        self._lease = lease
        # What the current transaction has learnt of each line. Each kind of finding overrides those before it.
        self._rechecks: dict[Line, Wake] = {}
        self._openings: dict[Line, Wake] = {}
        self._refusals: dict[Line, Wake] = {}
        #: The names for lack of whose slots a candidate was turned away.
        self._lacked: set[str] = set()

    def begin(self) -> None:
        self._rechecks, self._openings, self._refusals, self._lacked = {}, {}, {}, set()

    def finish(self, transaction: Transaction) -> None:
        transaction.wakes = self._rechecks | self._openings | self._refusals

    def until(
        self,
        transaction: Transaction,
        candidate: Candidate,
        limit: str,
        name: str,
        at: float,
        claims: int = 1,
        reason: Reason = "limit",
    ) -> None:
        """Makes a candidate wait for the count `name`, which allows about so many `claims` at the time `at`.

        limit: the limit's name, for metrics.
        """
        self._observers.throttled(limit)
        if self._block(candidate, name, at):
            self.lanes.blocked_for[name] = reason
        else:
            self._turn_away(transaction, candidate, candidate.calls, name, Wake(at, claims), reason)

    def aside(
        self, transaction: Transaction, candidate: Candidate, limit: str, name: str, at: float, reason: Reason
    ) -> None:
        """Like `until`, but it holds up no other call, even if all tenants share the count."""
        self._observers.throttled(limit)
        if candidate.whole:
            self.lanes.block(self.lanes.route(candidate.claim.lane), candidate.claim.lane, at)
        else:
            self._turn_away(transaction, candidate, candidate.calls, name, Wake(at, 1), reason)

    def for_slot(self, transaction: Transaction, candidate: Candidate, limit: str, name: str) -> None:
        """Makes a candidate wait until a slot of the count `name` is released."""
        self._observers.throttled(limit)
        self.for_release(transaction, candidate, candidate.calls, name)

    def for_release(
        self, transaction: Transaction, candidate: Candidate, calls: Sequence[TurnAndCall], name: str
    ) -> None:
        """Makes some of a candidate's calls wait until the slot or resource `name` is released."""
        self._lacked.add(name)
        if not self._block(candidate, name, transaction.now + _BACKLOG_RECHECK, may_open=True):
            self.lanes.contended[name] = transaction.now
            self._turn_away(transaction, candidate, calls, name, Wake(transaction.now + _LINE_RECHECK, 1))

    def left_free(self, names: set[str], now: float) -> None:
        """Ends the wait for slots that went to a candidate which another check then turned away."""
        for name in (names := names & self._lacked):
            self.lanes.unblock(name)
        self._refusals |= {line: Wake(now, 1) for line in self._refusals if line.name in names}

    def give_way(self, transaction: Transaction, candidate: Candidate, name: str) -> None:
        """Makes a candidate wait a moment, so that another queue's worker can take the count `name`."""
        if not self._block(candidate, name, transaction.now + _GIVE_WAY, may_open=True):
            self._turn_away(transaction, candidate, candidate.calls, name, Wake(transaction.now + _GIVE_WAY, 1))

    def tries_again_at(self, candidate: Candidate, name: str) -> float:
        """Returns when a candidate that the count `name` has turned away is next looked at. If it has not, 0."""
        wake = self._refusals.get(Line(name, candidate.claim.tool_name))
        return wake.at if wake else self.lanes.blocked_until(name)

    def behind_others(self, transaction: Transaction, candidate: Candidate, limit: str, name: str) -> None:
        """Puts a candidate at the end of a line that already exists."""
        self._observers.throttled(limit)
        self._rechecks[Line(name, candidate.claim.tool_name)] = Wake(transaction.now + _LINE_RECHECK, 1)
        self._park(transaction, candidate.calls, name, transaction.now)

    def opens(self, candidate: Candidate, name: str, at: float, claims: int) -> None:
        """Notes, for a candidate that has waited and now passes, when the count `name` allows how many more claims."""
        if any(call.waits_for for _, call in candidate.calls):
            line, wake = Line(name, candidate.claim.tool_name), Wake(at if claims else math.inf, claims)
            self._openings[line] = max(wake, self._openings.get(line, wake))

    def _block(self, candidate: Candidate, name: str, until: float, may_open: bool = False) -> bool:
        """Blocks the candidate's backlog if all of it waits for that count, and returns whether it did."""
        route = self.lanes.route(candidate.claim.lane)
        if whole := candidate.whole or any(name == shared for _, shared in route.shared):
            self.lanes.block(route, name, until, may_open)
        return whole

    def _turn_away(
        self,
        transaction: Transaction,
        candidate: Candidate,
        calls: Sequence[TurnAndCall],
        name: str,
        wake: Wake,
        reason: Reason = "limit",
    ) -> None:
        line = Line(name, candidate.claim.tool_name)
        self._refusals[line] = min(wake, self._refusals.get(line, wake))
        for _, call in calls:
            # The rest of its old line would only be turned away too, and might then move back and forth as a whole.
            if call.waits_for not in (None, name) and call.in_line and _covers(candidate, name, call.waits_for):
                self._rechecks[Line(call.waits_for, call.tool)] = Wake(transaction.now + _LINE_RECHECK, 1)
        self._park(transaction, calls, name, wake.at, reason)

    def _park(
        self, transaction: Transaction, calls: Sequence[TurnAndCall], name: str, at: float, reason: Reason = "limit"
    ) -> None:
        # A worker of the previous release, which has no catalog, takes a line's first call without waking the next.
        least = _BACKSTOP if all(peer.catalog is not None for peer in self._lease.peers) else _LINE_RECHECK
        for turn, call in calls:
            assert call.step is not None
            if call.waits_for != name:
                limit = limit_of_count(name)
                turn.note(call, "waiting", reason=reason if limit else "resource", name=limit)
            turn.plan(call, call.step, at + max(least, transaction.now - turn.created_at), waits_for=name)


def _covers(candidate: Candidate, name: str, other: str) -> bool:
    """Whether the calls that wait for `other` are likely to come under the count `name` too."""
    limits = {count: limit for limit, count in candidate.claim.limits}
    if name not in limits:
        return False
    # A resource belongs to one tenant, and so does an actor.
    per, others = set(limits[name].per), set(limits[other].per) if other in limits else {"tenant"}
    return per <= others or (per == {"tenant"} and not others.isdisjoint(["actor", "conversation"]))
