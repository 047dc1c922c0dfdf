"""What a call must get before it is claimed: no pause, then its resource and slots, then its rates.

A limit that holds a whole lane alike blocks the lane, and its calls stay where they are. Anything
narrower puts off only the calls that it concerns, so that the rest of their lane can pass them.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

from toolfleet_workers.ledger import backlog, holds
from toolfleet_workers.observer import Observer
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.rates import Rate, Rates
from toolfleet_workers.scheduling.slots import Candidate, Pair, SlotReservation
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.tools.limit import Limit

#: A release wakes whoever waits for it. These cover a wake-up that is missed, or is another worker's.
_SLOT_BACKSTOP = 0.25
_HOLD_BACKSTOP = 1.0
_HOLD_SPACING = 0.05


class Limits:
    def __init__(self, lanes: Lanes, rates: Rates | None, observer: Observer) -> None:
        self._lanes = lanes
        self._rates = rates
        self._observer = observer
        #: For each thing waited for, when the last call that this worker put off is due.
        self._tails: dict[str, float] = {}
        #: The same for rates and pauses, within one round.
        self._ends: dict[str, float] = {}

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        if not candidates:
            return candidates
        self._ends = {}
        limited = {name for candidate in candidates for _, name in candidate.claim.limits}
        if limited:
            candidates = self._unpaused(transaction, candidates, limited)
        reservation = SlotReservation(transaction, candidates)
        passed = [candidate for candidate in candidates if self._holds(transaction, candidate)]
        if limited:
            passed = self._within_rates(transaction, passed)
        reservation.keep_only(passed)
        return passed

    def tidy(self, now: float) -> None:
        self._tails = {name: at for name, at in self._tails.items() if at > now}

    def _unpaused(self, transaction: Transaction, candidates: list[Candidate], names: set[str]) -> list[Candidate]:
        paused = {name: transaction.now + left for name, left in holds.paused_for(transaction.tx, names).items()}
        paused |= {name: max(until, paused.get(name, 0)) for name, until in transaction.pauses.items()}
        free = []
        for candidate in candidates:
            if stops := [(limit, name) for limit, name in candidate.claim.limits if name in paused]:
                limit, name = stops[0]
                self._hold_up(transaction, candidate, limit, name, paused[name], limit.interval)
            else:
                free.append(candidate)
        return free

    def _holds(self, transaction: Transaction, candidate: Candidate) -> bool:
        if len(candidate.calls) == 1 and len(candidate.got) == len(candidate.wanted):
            return True
        for limit, name in candidate.claim.limits:
            if limit.concurrency and name not in candidate.got:
                wait = _HOLD_BACKSTOP if limit.narrow else _SLOT_BACKSTOP
                self._hold_up(transaction, candidate, limit, name, transaction.now + wait, _HOLD_SPACING, woken=True)
                return False
        free, seen = [], set()
        for pair in candidate.calls:
            resource = candidate.resource_of(pair[1])
            if resource is None or (resource in candidate.got and (candidate.whole or resource not in seen)):
                free.append(pair)
                seen.add(resource)
            else:
                waiting = candidate.calls if candidate.whole else [pair]
                self._put_off(
                    transaction, waiting, resource, transaction.now + _HOLD_BACKSTOP, _HOLD_SPACING, woken=True
                )
                if candidate.whole:
                    return False
        candidate.narrow_to(free)
        return bool(free)

    def _within_rates(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        by_rates: dict[tuple[Rate, ...], list[Candidate]] = defaultdict(list)
        for candidate in candidates:
            by_rates[candidate.claim.rates].append(candidate)
        passed = by_rates.pop((), [])
        for rates, group in by_rates.items():
            assert self._rates is not None
            grants, slowest, retry_in = self._rates.reserve(rates, len(group))
            for candidate, grant in zip(group, grants, strict=False):
                candidate.claim.grant = grant
                passed.append(candidate)
            until = transaction.now + time.monotonic() - transaction.began + retry_in
            for index, candidate in enumerate(group[len(grants) :]):
                limit = next(limit for limit, name in candidate.claim.limits if name == slowest)
                at = until + index * limit.interval if limit.narrow else until
                self._hold_up(transaction, candidate, limit, slowest, at, limit.interval)
        return passed

    def _hold_up(
        self,
        transaction: Transaction,
        candidate: Candidate,
        limit: Limit,
        name: str,
        until: float,
        spacing: float,
        woken: bool = False,
    ) -> None:
        self._observer.throttled(limit.name)
        if limit.narrow:
            self._put_off(transaction, candidate.calls, name, until, spacing, woken)
        else:
            self._lanes.blocked[name] = until

    def _put_off(
        self, transaction: Transaction, calls: Sequence[Pair], name: str, until: float, spacing: float, woken: bool
    ) -> None:
        """Newcomers queue behind those already put off, so a long queue is not looked at over and over.

        One that has waited for a rate keeps its place. One that waits to be woken keeps it anyway.
        """
        if woken:
            until = self._tails[name] = max(until, self._tails.get(name, 0) + spacing)
        elif calls[0][1].waits_for != name:
            # Nothing would wake it early, so the queue's end is the ledger's, where cancelled calls have left it.
            if name not in self._ends:
                self._ends[name] = backlog.last_due(transaction.tx, name)
            until = self._ends[name] = max(until, self._ends[name] + spacing)
        for turn, call in calls:
            assert call.step is not None
            turn.plan(call, call.step, until, waits_for=name)
