"""Advances a turn after any change: applies deadlines, the merge rule, call order and undo, then reports results."""

from toolfleet_contracts import Code, Effect, Outcome, State
from toolfleet_contracts.merge import Merge, Tally
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle import duplicates, order, problems
from toolfleet_workers.lifecycle.records import CALLED_OFF, CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step

_RESULTS = FINAL | {State.PENDING_APPROVAL, State.UNKNOWN}


def advance(turn: TurnRecord, now: float) -> None:
    """Bring the turn up to date with the states of its calls. Doing this twice is the same as doing it once."""
    merge = Merge.parse(turn.merge)
    if turn.wake_at is not None and turn.wake_at <= now:
        _expire(turn, now)
    held: set[int] = set()
    repeats = [call for call in turn.calls if call.duplicate_of]
    again = True
    while again:
        if repeats:
            duplicates.follow_within(turn, now)
        if merge.name != "collect" and not turn.stop and (reason := merge.reason_to_stop(tally(turn))):
            stop(turn, reason, now)
        if turn.stop:
            _cancel_waiting(turn, turn.stop, now)
            if repeats:
                duplicates.follow_within(turn, now)
        all_held = merge.atomic and any(
            call.state is State.PENDING_APPROVAL and not turn.repeats_own(call) for call in turn.calls
        )
        held, again = order.release(turn, now, all_held)
    if merge.atomic and turn.stop:
        _undo_next(turn, now)
    _report(turn, held)
    for call in repeats:
        after = call.policy.get("after", ())
        if call.step and any(earlier.position in after for earlier in turn.new_results):
            turn.plan(call, Step.FOLLOW, now)  # it may have waited only for that dependency
    if not turn.ready or (counts := tally(turn)).open:
        turn.outcome = Outcome.PENDING
        _set_timers(turn, now)
        return
    turn.outcome = merge.outcome(counts)
    turn.wake_at = turn.deadline_at = turn.time_left = None
    if not counts.unknown and turn.closed_at is None:
        turn.closed_at = now


def cancel(turn: TurnRecord, now: float) -> None:
    if turn.outcome is Outcome.PENDING:
        stop(turn, Code.CANCELLED, now)


def stop(turn: TurnRecord, reason: Code, now: float) -> None:
    """Mark the turn so that no more calls start. Bulk calls and duplicates that are waiting are woken to see this."""
    turn.stop = reason
    for call in turn.calls:
        if call.step in (Step.ADMIT_PAGES, Step.FOLLOW) and call.due_at:
            turn.plan(call, call.step, now)


def tally(turn: TurnRecord) -> Tally:
    counts = Tally()
    for call in turn.calls:
        if call.in_doubt:
            counts.unknown += 1
        elif call.state not in FINAL or call.step is Step.UNDO:
            counts.open += 1
        elif not call.went_well:
            counts.failed += 1
        elif call.undo == "done":
            counts.undone += 1
        elif call.undo or call.mixed:
            counts.mixed += 1
        else:
            counts.succeeded += 1
    return counts


def _expire(turn: TurnRecord, now: float) -> None:
    """Reject the calls whose approval has expired, and stop the turn if its deadline has passed."""
    for call in turn.calls:
        if (expiry := _expiry(call)) is not None and expiry <= now:
            turn.end(call, State.REJECTED, problems.EXPIRED, now)
    if turn.deadline_at is not None and turn.deadline_at <= now:
        turn.deadline_at = None
        if turn.stop != Code.CANCELLED:
            stop(turn, Code.DEADLINE_PASSED, now)


def _expiry(call: CallRecord) -> float | None:
    return call.approval_expires_at if call.state is State.PENDING_APPROVAL else None


def _cancel_waiting(turn: TurnRecord, reason: str, now: float) -> None:
    """End those calls of a stopped turn that can be ended now. A write that is running is left to finish."""
    for call in turn.calls:
        if call.state in FINAL or call.state is State.UNKNOWN or call.step is Step.FOLLOW:
            continue
        if call.state is State.RUNNING:
            harmless = call.step in (Step.LIST_ITEMS, Step.DRY_RUN) or (call.step is Step.RUN and not call.writes)
            if harmless and reason in (Code.CANCELLED, Code.QUORUM_ENDED):
                turn.end(call, State.CANCELLED, problems.cancelled(reason), now)
        elif not call.uncertain_attempts:
            turn.end(call, State.CANCELLED, problems.cancelled(reason), now)
        elif reason in CALLED_OFF and not call.batch:
            # An earlier attempt may have taken effect, so the call cannot be reported as cancelled. A call in a batch
            # with an uncertain attempt is left alone, because that batch is retried whole.
            end_unknown(turn, call, reason, now)


def end_unknown(turn: TurnRecord, call: CallRecord, cause: str, now: float, **detail: object) -> None:
    """End a call that may have changed something as `unknown`, and plan a read-back if its tool has one."""
    turn.end(call, State.UNKNOWN, problems.UNKNOWN, now, cause=cause, **detail)
    if call.policy.get("read_back"):
        turn.plan(call, Step.READ_BACK, now)


def _undo_next(turn: TurnRecord, now: float) -> None:
    """Plan the undo of the most recent successful write, once no call is open and unless all of them succeeded."""
    counts = tally(turn)
    if counts.open or counts.succeeded == len(turn.calls):
        return
    done = [
        call
        for call in turn.calls
        if call.state is State.SUCCEEDED and call.effect is not Effect.READ and not (call.undo or call.duplicate_of)
    ]
    if done:
        newest = max(done, key=lambda call: (call.settled_at or 0, call.position))
        newest.retries = newest.uncertain_attempts = newest.worker_losses = 0
        turn.plan(newest, Step.UNDO, now)


def _report(turn: TurnRecord, held: set[int]) -> None:
    """Update each call's reported status, and whether the turn has a result for every call."""
    ready = True
    for call in turn.calls:
        status: State | None = None
        if call.state in _RESULTS and not (call.step and call.verifying):
            status = call.state
        elif call.position in held:
            status = State.PENDING_APPROVAL
        if status is not call.reported:
            call.reported = status
            turn.touch(call)
            (turn.new_results if status else turn.to_follow).append(call)
        if status is None or call.step is Step.UNDO:
            ready = False
    turn.ready = ready


def _set_timers(turn: TurnRecord, now: float) -> None:
    """Set the turn's next wake-up. The deadline is paused while every call has a result, as when awaiting approval."""
    if turn.ready and turn.deadline_at is not None:
        turn.time_left, turn.deadline_at = turn.deadline_at - now, None
    elif not turn.ready and turn.time_left is not None:
        turn.deadline_at, turn.time_left = now + turn.time_left, None
    turn.wake_at = turn.deadline_at
    for call in turn.calls:
        if call.approval_expires_at is not None and (expiry := _expiry(call)) is not None:
            turn.wake_at = expiry if turn.wake_at is None else min(expiry, turn.wake_at)
