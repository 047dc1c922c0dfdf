"""The check for operators' pauses."""

from toolfleet_workers.lifecycle import pausing
from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.transaction import Transaction


class SwitchCheck(LimitCheck):
    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        if not (controls := transaction.registry.controls).in_force:
            return candidates
        for candidate in candidates:
            pauses = [pausing.pause_of(controls, *each) for each in candidate.calls]
            if candidate.whole:
                pauses = [next(filter(None, pauses), None)] * len(pauses)
            for (turn, call), pause in zip(candidate.calls, pauses, strict=True):
                if pause:
                    pausing.hold(turn, call, pause, transaction.now)
            candidate.calls = [each for each, pause in zip(candidate.calls, pauses, strict=True) if not pause]
        return [candidate for candidate in candidates if candidate.calls]
