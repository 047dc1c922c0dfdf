"""The check for rate limits. The counting itself is in `rate_stores`."""

import time
from collections import defaultdict

from toolfleet_workers.scheduling.claims import Rate
from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.limits.rate_stores import Rates
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.transaction import Transaction


class RateCheck(LimitCheck):
    """It asks Redis while the transaction holds its row locks, once for each distinct set of rates.

    Only that transaction knows which calls want a place, so asking outside it would take a second one to claim them.
    Measured on loopback, asking takes 0.6 ms and a transaction 2.7 ms. If Redis stops answering, one transaction waits
    half a second for it, and later ones do not ask until it is back.
    """

    def __init__(self, waiting: Waiting, rates: Rates) -> None:
        self._waiting = waiting
        self._rates = rates

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        by_rates: dict[tuple[Rate, ...], list[Candidate]] = defaultdict(list)
        for candidate in candidates:
            by_rates[candidate.claim.rates].append(candidate)
        passed = by_rates.pop((), [])
        for rates, group in by_rates.items():
            grants, slowest, retry_in = self._rates.reserve(rates, len(group))
            for candidate, grant in zip(group, grants, strict=False):
                candidate.claim.grant = grant
                passed.append(candidate)
            until = transaction.now + time.monotonic() - transaction.began + retry_in
            for index, candidate in enumerate(group[len(grants) :]):
                limit = next(limit for limit, name in candidate.claim.limits if name == slowest)
                at = until + index * limit.interval if limit.narrow else until
                self._waiting.until(transaction, candidate, limit.name, slowest, at, limit.interval)
        return passed
