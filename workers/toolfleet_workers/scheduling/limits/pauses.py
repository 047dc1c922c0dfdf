"""The check for pauses: a handler that raises `Retry(after=)` pauses a limit on every worker."""

from toolfleet_workers.ledger import holds
from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.transaction import Transaction


class PauseCheck(LimitCheck):
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        names = {name for candidate in candidates for _, name in candidate.claim.limits}
        if not names:
            return candidates
        paused = {name: transaction.now + left for name, left in holds.paused_for(transaction.tx, names).items()}
        paused |= {name: max(until, paused.get(name, 0)) for name, until in transaction.pauses.items()}
        free = []
        for candidate in candidates:
            if stops := [(limit, name) for limit, name in candidate.claim.limits if name in paused]:
                limit, name = stops[0]
                self._waiting.until(transaction, candidate, limit.name, name, paused[name], reason="backoff")
            else:
                free.append(candidate)
        return free
