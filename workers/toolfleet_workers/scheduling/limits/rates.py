"""The check for rate limits. The counting itself is in `rate_stores`."""

import time
from collections import defaultdict

from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.claims import Rate
from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.limits.rate_stores import HORIZON, Rates
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.transaction import Transaction


class RateCheck(LimitCheck):
    """It asks Redis while the transaction holds its row locks, once for all of its candidates.

    Only that transaction knows which calls want a place, so asking outside it would take a second one to claim them.
    Measured on loopback, asking takes 0.6 ms and a transaction 2.7 ms. If Redis stops answering, one transaction waits
    half a second for it, and later ones do not ask until it is back.
    """

    def __init__(self, waiting: Waiting, rates: Rates) -> None:
        self._waiting = waiting
        self._rates = rates

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        by_rates: dict[tuple[tuple[Rate, ...], int], list[Candidate]] = defaultdict(list)
        for place, candidate in enumerate(candidates):
            if is_weighted := any(limit.cost for limit, _ in candidate.claim.limits):
                candidate.claim.costs = _costs(candidate)
            # Calls with costs are asked for one by one, or those of equal cost would pass the ones between them.
            by_rates[candidate.claim.rates, place if is_weighted else -1].append(candidate)
        passed = by_rates.pop(((), -1), [])
        if not by_rates:
            return passed
        wanted = [(rates, len(group)) for (rates, _), group in by_rates.items()]
        reservations = self._rates.reserve(wanted, HORIZON, transaction.tx)
        now = transaction.now + time.monotonic() - transaction.tx.began
        for group, (grants, slowest, retry_in) in zip(by_rates.values(), reservations, strict=True):
            limits = {name: limit for limit, name in group[0].claim.limits if limit.interval}
            # Half a horizon of places opens between two looks. A burst is used up by asking for ever more.
            cost = max((group[0].claim.costs or {}).get(limits[slowest].name, 1), 1)
            claims = (
                int(HORIZON / 2 / limits[slowest].interval / cost) + 1 + (len(grants) if retry_in < HORIZON / 4 else 0)
            )
            for candidate, grant in zip(group, grants, strict=False):
                candidate.claim.grant = grant
                passed.append(candidate)
                for name, limit in limits.items():
                    if limit.per:
                        self._waiting.opens(candidate, name, now + retry_in, claims)
            for candidate in group[len(grants) :]:
                self._waiting.until(transaction, candidate, limits[slowest].name, slowest, now + retry_in, claims)
        return passed


def _costs(candidate: Candidate) -> dict[str, float]:
    """A call that was admitted before its limit had a cost counts as 1, as do a poll and a cancel."""
    if candidate.claim.step in (Step.POLL, Step.CANCEL):
        return {}
    names = [limit.name for limit, _ in candidate.claim.limits if limit.cost]
    return {name: sum(call.policy.get("costs", {}).get(name, 1) for _, call in candidate.calls) for name in names}
