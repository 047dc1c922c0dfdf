"""The check that keeps a new call from passing those that already wait for one of its limits."""

from toolfleet_workers.ledger import parked
from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.transaction import Transaction


class LineCheck(LimitCheck):
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        new = [
            candidate
            for candidate in candidates
            if candidate.claim.limits and not (candidate.whole or any(call.in_line for _, call in candidate.calls))
        ]
        names = {name for candidate in new for limit, name in candidate.claim.limits if limit.per}
        if not (lines := set(parked.lines(transaction.tx, names))):
            return candidates
        behind = set()
        for candidate in new:
            for limit, name in candidate.claim.limits:
                if (name, candidate.claim.tool_name) in lines:
                    self._waiting.behind_others(transaction, candidate, limit.name, name)
                    behind.add(candidate)
                    break
        return [candidate for candidate in candidates if candidate not in behind]
