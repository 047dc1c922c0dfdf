"""What looking for an unknown call's effect, upstream or in its receipt, means for that call."""

from toolfleet_contracts import State
from toolfleet_workers.lifecycle import deferrals, problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.results import contradict, succeed
from toolfleet_workers.lifecycle.steps import Step

MAX_READ_BACKS = 12


def settle(
    turn: TurnRecord, call: CallRecord, claimed_at: float, result: AttemptResult, now: float, backoff: float
) -> None:
    """Applies the result of a read-back that was claimed at `claimed_at`."""
    if result.outcome is AttemptOutcome.NOT_ENTERED:
        turn.plan(call, Step.READ_BACK, now)
        return
    if result.outcome is AttemptOutcome.SUCCEEDED:
        succeed(turn, call, result, now, by="read_back")
        return
    call.read_backs += 1
    if result.started and not call.deferral:  # a receipt says that the handler deferred the call
        turn.unplan(call)
        deferrals.begin(turn, call, result.started, now, backoff)
        return
    absent, landed_by = result.outcome is AttemptOutcome.NOT_FOUND, _landed_by(call)
    turn.note(call, "read_back", found=False if absent else None, error=result.error)
    if absent and result.proven and deferrals.awaits_receipt(call):
        succeed(turn, call, AttemptResult(AttemptOutcome.SUCCEEDED), now, by="completion")
        contradict(turn, call, by="read_back")
    elif absent and (
        (result.proven and "receipt" in call.policy) or (landed_by is not None and claimed_at >= landed_by)
    ):
        turn.end(call, State.FAILED, problems.NOT_APPLIED, now, by="read_back")
    elif call.read_backs < MAX_READ_BACKS:
        at = now + backoff * 2**call.read_backs
        turn.plan(call, Step.READ_BACK, min(at, max(now, landed_by)) if absent and landed_by else at)
    elif absent and landed_by is not None:
        turn.plan(call, Step.READ_BACK, landed_by)
    else:
        turn.unplan(call)


def _landed_by(call: CallRecord) -> float | None:
    """Returns the time by which the write must be visible upstream if it happened, or None if there is none.

    A lost worker may be only paused, and a thread outlives its timeout, so there is such a time only when
    every attempt in doubt is known to have stopped.
    """
    if call.stopped_at is None or call.maybe_running or "lands_within" not in call.policy:
        return None
    return call.stopped_at + call.policy["lands_within"]
