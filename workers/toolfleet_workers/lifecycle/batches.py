"""The rules for calls that share one entry of a batch handler.

A batch that is in doubt may only be sent again as it was: the same calls under the same key.
"""

from collections.abc import Sequence

from toolfleet_contracts import Effect
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult


def refusal_of_all(refusals: Sequence[AttemptResult], in_doubt: bool) -> AttemptResult | None:
    """Returns the result for every call if these pre-check refusals stop the whole batch, and else None."""
    if not (refusals and in_doubt):
        return None
    return next((result for result in refusals if result.outcome is AttemptOutcome.REFUSED), refusals[0])


def answers_count(ended: AttemptResult, effect: Effect, in_doubt: bool) -> bool:
    """Whether the answers that a handler gave to single items stand, given how the handler itself ended.

    They do not if the batch is to be sent again whole, since then no call may leave it.
    """
    sent_again = ended.outcome in (AttemptOutcome.RAISED, AttemptOutcome.TIMED_OUT) or (
        ended.outcome is AttemptOutcome.RETRY and in_doubt
    )
    return not (sent_again and effect is Effect.IDEMPOTENT)


def share_longest_pause(results: Sequence[AttemptResult]) -> None:
    """The items share an upstream, so none is retried before the longest pause that any of them was asked for."""
    if longest := max(result.after or 0 for result in results):
        for result in results:
            if result.outcome is AttemptOutcome.RETRY:
                result.after = longest
