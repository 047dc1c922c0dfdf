"""Running the checks in order."""

from collections.abc import Sequence

from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.limits.breakers import BreakerCheck
from toolfleet_workers.scheduling.limits.lines import LineCheck
from toolfleet_workers.scheduling.limits.pauses import PauseCheck
from toolfleet_workers.scheduling.limits.queue_turns import QueueTurnCheck
from toolfleet_workers.scheduling.limits.rate_stores import Rates
from toolfleet_workers.scheduling.limits.rates import RateCheck
from toolfleet_workers.scheduling.limits.slots import SlotCheck
from toolfleet_workers.scheduling.limits.switches import SwitchCheck
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.transaction import Transaction


class Limits:
    def __init__(self, checks: Sequence[LimitCheck], waiting: Waiting) -> None:
        self.checks = checks
        self._waiting = waiting

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        """Returns the candidates that pass every check. The others have been made to wait."""
        if not candidates:
            return candidates
        self._waiting.begin()
        for check in self.checks:
            candidates = check.admit(transaction, candidates)
        for check in self.checks:
            check.finish(transaction, candidates)
        self._waiting.finish(transaction)
        return candidates


def default_limits(waiting: Waiting, rates: Rates | None) -> Limits:
    """The rate comes last, because a slot can be given back and a place under a rate cannot."""
    checks: list[LimitCheck] = [
        SwitchCheck(),
        BreakerCheck(waiting),
        PauseCheck(waiting),
        LineCheck(waiting),
        QueueTurnCheck(waiting),
        SlotCheck(waiting),
    ]
    return Limits([*checks, RateCheck(waiting, rates)] if rates else checks, waiting)
