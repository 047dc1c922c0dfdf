"""When a limit's breaker opens and closes."""

from collections.abc import Collection
from dataclasses import dataclass

from toolfleet_workers.lifecycle.attempts import AttemptOutcome
from toolfleet_workers.tools.limit import Breaker

_IN_DOUBT = frozenset({AttemptOutcome.TIMED_OUT, AttemptOutcome.RAISED, AttemptOutcome.UNANSWERED})
_ANSWERED = frozenset(
    {
        AttemptOutcome.SUCCEEDED,
        AttemptOutcome.FAILED,
        AttemptOutcome.DEFERRED,
        AttemptOutcome.FROZEN,
        AttemptOutcome.NOT_FOUND,
    }
)


@dataclass(slots=True)
class BreakerState:
    name: str
    #: How many attempts in a row have failed.
    failures: int
    #: Set while it is open: when the next call may probe.
    until: float | None
    #: The token of the claim that probes.
    probe: str | None
    changed_at: float


def is_failure(outcomes: Collection[AttemptOutcome]) -> bool:
    """Whether an attempt, of one call or a batch, got no answer from the upstream at all."""
    return _ANSWERED.isdisjoint(outcomes) and not _IN_DOUBT.isdisjoint(outcomes)


def record(state: BreakerState, breaker: Breaker, token: str, outcomes: Collection[AttemptOutcome], now: float) -> None:
    """Takes in an attempt's outcomes. While it is open only its probe counts, and not attempts from before."""
    if state.until is not None and state.probe != token:
        return
    if not _ANSWERED.isdisjoint(outcomes):
        state.failures, state.until = 0, None
    elif is_failure(outcomes):
        state.failures += 1
        if state.probe or state.failures >= breaker.failures:
            state.until = now + breaker.reset
    elif state.probe:  # the upstream has asked for a retry, or was not reached since a check refused the call
        state.until = now + breaker.reset if AttemptOutcome.RETRY in outcomes else now
    state.probe, state.changed_at = None, now
