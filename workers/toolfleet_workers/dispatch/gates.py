"""What a call must get before it is claimed: no pause, then its resource and slots, then its rates.

A limit that holds a whole lane alike blocks the lane, and its calls stay where they are. Anything
narrower puts off only the calls that it concerns, so that the rest of their lane can pass them.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

from toolfleet_workers.dispatch.lanes import Lanes
from toolfleet_workers.dispatch.rates import Rate, Rates
from toolfleet_workers.dispatch.round import Round
from toolfleet_workers.dispatch.taking import Choice, Pair, Taking
from toolfleet_workers.ledger import backlog, holds
from toolfleet_workers.telemetry.observer import Observer
from toolfleet_workers.tools.limit import Limit

#: A release wakes whoever waits for it. These cover a wake-up that is missed, or is another worker's.
_SLOT_BACKSTOP = 0.25
_HOLD_BACKSTOP = 1.0
_HOLD_SPACING = 0.05


class Gates:
    def __init__(self, lanes: Lanes, rates: Rates | None, observer: Observer) -> None:
        self._lanes = lanes
        self._rates = rates
        self._observer = observer
        #: For each thing waited for, when the last call that this worker put off is due.
        self._tails: dict[str, float] = {}
        #: The same for rates and pauses, within one round.
        self._ends: dict[str, float] = {}

    def let_through(self, round: Round, chosen: list[Choice]) -> list[Choice]:
        if not chosen:
            return chosen
        self._ends = {}
        limited = {name for choice in chosen for _, name in choice.claim.limits}
        if limited:
            chosen = self._unpaused(round, chosen, limited)
        taking = Taking(round, chosen)
        passed = [choice for choice in chosen if self._holds(round, choice)]
        if limited:
            passed = self._within_rates(round, passed)
        taking.keep_only(passed)
        return passed

    def tidy(self, now: float) -> None:
        self._tails = {name: at for name, at in self._tails.items() if at > now}

    def _unpaused(self, round: Round, chosen: list[Choice], names: set[str]) -> list[Choice]:
        paused = {name: round.now + left for name, left in holds.paused_for(round.tx, names).items()}
        paused |= {name: max(until, paused.get(name, 0)) for name, until in round.pauses.items()}
        free = []
        for choice in chosen:
            if stops := [(limit, name) for limit, name in choice.claim.limits if name in paused]:
                limit, name = stops[0]
                self._hold_up(round, choice, limit, name, paused[name], limit.interval)
            else:
                free.append(choice)
        return free

    def _holds(self, round: Round, choice: Choice) -> bool:
        if len(choice.members) == 1 and len(choice.got) == len(choice.wanted):
            return True
        for limit, name in choice.claim.limits:
            if limit.concurrency and name not in choice.got:
                wait = _HOLD_BACKSTOP if limit.narrow else _SLOT_BACKSTOP
                self._hold_up(round, choice, limit, name, round.now + wait, _HOLD_SPACING, woken=True)
                return False
        free, seen = [], set()
        for pair in choice.members:
            resource = choice.resource_of(pair[1])
            if resource is None or (resource in choice.got and (choice.whole or resource not in seen)):
                free.append(pair)
                seen.add(resource)
            else:
                waiting = choice.members if choice.whole else [pair]
                self._put_off(round, waiting, resource, round.now + _HOLD_BACKSTOP, _HOLD_SPACING, woken=True)
                if choice.whole:
                    return False
        choice.narrow_to(free)
        return bool(free)

    def _within_rates(self, round: Round, chosen: list[Choice]) -> list[Choice]:
        by_rates: dict[tuple[Rate, ...], list[Choice]] = defaultdict(list)
        for choice in chosen:
            by_rates[choice.claim.rates].append(choice)
        passed = by_rates.pop((), [])
        for rates, group in by_rates.items():
            assert self._rates is not None
            grants, slowest, retry_in = self._rates.reserve(rates, len(group))
            for choice, grant in zip(group, grants, strict=False):
                choice.claim.grant = grant
                passed.append(choice)
            until = round.now + time.monotonic() - round.began + retry_in
            for index, choice in enumerate(group[len(grants) :]):
                limit = next(limit for limit, name in choice.claim.limits if name == slowest)
                at = until + index * limit.interval if limit.narrow else until
                self._hold_up(round, choice, limit, slowest, at, limit.interval)
        return passed

    def _hold_up(
        self,
        round: Round,
        choice: Choice,
        limit: Limit,
        name: str,
        until: float,
        spacing: float,
        woken: bool = False,
    ) -> None:
        self._observer.throttled(limit.name)
        if limit.narrow:
            self._put_off(round, choice.members, name, until, spacing, woken)
        else:
            self._lanes.blocked[name] = until

    def _put_off(
        self, round: Round, members: Sequence[Pair], name: str, until: float, spacing: float, woken: bool
    ) -> None:
        """Newcomers queue behind those already put off, so a long queue is not looked at over and over.

        One that has waited for a rate keeps its place. One that waits to be woken keeps it anyway.
        """
        if woken:
            until = self._tails[name] = max(until, self._tails.get(name, 0) + spacing)
        elif members[0][1].waits_for != name:
            # Nothing would wake it early, so the queue's end is the ledger's, where cancelled calls have left it.
            if name not in self._ends:
                self._ends[name] = backlog.last_due(round.tx, name)
            until = self._ends[name] = max(until, self._ends[name] + spacing)
        for turn, call in members:
            assert call.step is not None
            turn.plan(call, call.step, until, waits_for=name)
