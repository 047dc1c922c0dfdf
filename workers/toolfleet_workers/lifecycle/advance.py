"""Advances a turn after any change: applies deadlines, the merge rule, call order and undo, then reports results."""

from toolfleet_contracts import Code, Outcome, State
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.states import FINAL, UNDECIDED
from toolfleet_workers.lifecycle import deferrals, duplicates, order, plain_turns, problems
from toolfleet_workers.lifecycle.records import CALLED_OFF, CallRecord, TurnRecord
from toolfleet_workers.lifecycle.results import end_unknown
from toolfleet_workers.lifecycle.standing import Standing, standing_of
from toolfleet_workers.lifecycle.steps import Step

_RESULTS = FINAL | UNDECIDED | {State.UNKNOWN}


def advance(turn: TurnRecord, now: float) -> None:
    """Bring the turn up to date with the states of its calls. Doing this twice is the same as doing it once."""
    if turn.standing is None and plain_turns.advance(turn, now):
        return
    merge = Merge.parse(turn.merge)
    if turn.wake_at is not None and turn.wake_at <= now:
        _expire(turn, now)
    again = True
    while again:
        duplicates.follow_within(turn, now)
        standing = standing_of(turn)
        if merge.name != "collect" and not turn.stop and (reason := merge.reason_to_stop(standing.tally)):
            stop(turn, reason, now)
        if turn.stop:
            _cancel_waiting(turn, turn.stop, now)
            duplicates.follow_within(turn, now)
            standing = standing_of(turn)
        all_held = merge.atomic and any(
            call.state is State.PENDING_APPROVAL and not turn.repeats_own(call) for call in standing.undecided.values()
        )
        again = not turn.admitting and order.release(turn, standing, now, all_held)
    if merge.atomic and turn.stop and turn.closed_at is None:  # a closed turn has lost the secrets that an undo needs
        _undo_next(turn, now)
    _report(turn, standing_of(turn))
    if standing.barriers.dependents:
        _wake_dependent_duplicates(turn, standing, now)
    if not turn.ready or (counts := standing.tally).open:
        turn.outcome = Outcome.PENDING
        _set_timers(turn, standing, now)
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


def _expire(turn: TurnRecord, now: float) -> None:
    """End the waits for approvals and deferred work that have run out, and stop the turn at its deadline."""
    for call in turn.calls:
        if (expiry := _expiry(call)) is None or expiry > now:
            continue
        if call.state is State.PENDING:
            deferrals.expire(turn, call, now)
        else:
            turn.end(call, State.REJECTED, problems.EXPIRED, now)
    if turn.deadline_at is not None and turn.deadline_at <= now:
        turn.deadline_at = None
        if turn.stop != Code.CANCELLED:
            stop(turn, Code.DEADLINE_PASSED, now)


def _expiry(call: CallRecord) -> float | None:
    if call.state is State.PENDING and call.deferral:
        return call.deferral["until"]
    return call.approval_expires_at if call.state is State.PENDING_APPROVAL else None


def _cancel_waiting(turn: TurnRecord, reason: str, now: float) -> None:
    """End those calls of a stopped turn that can be ended now. A write that is running is left to finish."""
    standing = standing_of(turn)
    for _, call in sorted(standing.unfinished.items()):
        if call.state is State.UNKNOWN or call.step is Step.FOLLOW:
            standing.follow_later(call)
            continue
        if call.state is State.PENDING:
            deferrals.stop(turn, call, reason, now)
        elif call.state is State.RUNNING:
            harmless = call.step in (Step.LIST_ITEMS, Step.DRY_RUN) or (call.step is Step.RUN and not call.writes)
            if harmless and reason in (Code.CANCELLED, Code.QUORUM_ENDED):
                turn.end(call, State.CANCELLED, problems.cancelled(reason), now)
        elif deferrals.awaits_receipt(call):
            continue  # its work upstream has happened, so it still commits its own changes
        elif not call.uncertain_attempts:
            turn.end(call, State.CANCELLED, problems.cancelled(reason), now)
        elif reason in CALLED_OFF and not call.batch:
            # An earlier attempt may have taken effect, so the call cannot be reported as cancelled. A call in a batch
            # with an uncertain attempt is left alone, because that batch is retried whole.
            end_unknown(turn, call, reason, now)


def _undo_next(turn: TurnRecord, now: float) -> None:
    """Plan the undo of the most recent successful write, once no call is open and unless all of them succeeded."""
    standing = standing_of(turn)
    counts = standing.tally
    if standing.undoable and not counts.open and counts.succeeded < len(turn.calls):
        newest = turn.calls[max(standing.undoable.values())[1]]
        newest.retries = newest.uncertain_attempts = newest.worker_losses = 0
        turn.plan(newest, Step.UNDO, now)


def _report(turn: TurnRecord, standing: Standing) -> None:
    """Update each call's reported status, and whether the turn has a result for every call."""
    for position, call in sorted(standing.to_report.items()):
        status: State | None
        if call.state in _RESULTS and not (call.step and call.verifying):
            status = call.state
        else:
            status = standing.held.get(position)
        if status is not call.reported:
            if status and status is not call.state:
                turn.note(call, "held", status=status.value)
            call.reported = status
            turn.changed[position] = call
            (turn.new_results if status else turn.to_follow).append(call)
        if status is None or call.step in (Step.UNDO, Step.CANCEL):
            standing.unready.add(position)
        else:
            standing.unready.discard(position)
    standing.to_report.clear()
    turn.ready = not standing.unready


def _wake_dependent_duplicates(turn: TurnRecord, standing: Standing, now: float) -> None:
    """A duplicate may have waited only for a dependency that now has a result."""
    for earlier in turn.new_results:
        for position in standing.barriers.dependents.get(earlier.position, ()):
            if (call := turn.calls[position]).duplicate_of and call.step:
                turn.plan(call, Step.FOLLOW, now)


def _set_timers(turn: TurnRecord, standing: Standing, now: float) -> None:
    """Set the turn's next wake-up. The deadline is paused while every call has a result, as when awaiting approval."""
    if turn.ready and turn.deadline_at is not None:
        turn.time_left, turn.deadline_at = turn.deadline_at - now, None
    elif not turn.ready and turn.time_left is not None:
        turn.deadline_at, turn.time_left = now + turn.time_left, None
    turn.wake_at = turn.deadline_at
    for call in standing.undecided.values():
        if (expiry := _expiry(call)) is not None:
            turn.wake_at = expiry if turn.wake_at is None else min(expiry, turn.wake_at)
