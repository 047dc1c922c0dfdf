"""Decides which of a turn's calls may start. `barriers.py` says what holds a call back."""

from toolfleet_contracts import Code, State
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.barriers import APPROVAL, BUSY, CLEAR, PENDING, UNKNOWN, Barriers
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.standing import Standing
from toolfleet_workers.lifecycle.steps import Step

#: The audit trail notes a wait for earlier calls if it is longer than this, in seconds.
_NOTED_WAIT = 0.1
_HELD_AS = {APPROVAL: State.PENDING_APPROVAL, PENDING: State.PENDING}


def release(turn: TurnRecord, standing: Standing, now: float, all_held: bool) -> bool:
    """Plan the calls that may start, and cancel those that never can. Returns whether any call was cancelled.

    With `all_held`, every call that has not started waits for approval.
    """
    barriers, held, cancelled = standing.barriers, standing.held, False
    if all_held != standing.all_held:
        standing.all_held = all_held
        for position in standing.unfinished:
            barriers.stale.add(barriers.places[position])
    for call in barriers.stale:
        if call.in_doubt:
            barrier = UNKNOWN
        elif call.state in FINAL:
            barrier = CLEAR
        elif call.state is State.PENDING and not call.duplicate_of:
            barrier = PENDING
        elif call.state is State.UNKNOWN or (call.step is not None and not call.duplicate_of):
            barrier = BUSY
        else:
            barrier = _release(turn, call, barriers, now, all_held)
            cancelled = cancelled or barrier == CLEAR
        barriers.set(call, barrier)
        if (status := _HELD_AS.get(barrier)) is not held.pop(call.position, None):
            standing.to_report[call.position] = call
        if status:
            held[call.position] = status
    return cancelled


def dependencies_met(turn: TurnRecord, call: CallRecord) -> bool:
    # The last ones are the likeliest to be unfinished.
    after = reversed(call.policy.get("after", ()))
    return all(turn.calls[each].went_well and not turn.calls[each].mixed for each in after)


def _release(turn: TurnRecord, call: CallRecord, barriers: Barriers, now: float, all_held: bool) -> int:
    """Plans, cancels or leaves a call that has not started. Returns its barrier, which is CLEAR if it was cancelled."""
    asks = call.state is State.PENDING_APPROVAL
    if not call.duplicate_of:
        barrier = max(barriers.of_conflicts(call), APPROVAL if all_held or asks else CLEAR)
    elif original := turn.own_original(call):  # a duplicate never runs, so no conflict holds it back
        barrier = barriers.of[original.position]
    else:
        barrier = APPROVAL if asks else PENDING if call.state is State.PENDING else CLEAR
    problem = problems.cancelled(Code.BEHIND_UNKNOWN) if barrier == UNKNOWN else None
    of_dependencies, failed = barriers.of_dependencies(call)
    if failed is not None:
        earlier = turn.calls[failed]
        state = "only partly done" if earlier.mixed else earlier.state
        problem = problems.dependency_failed(failed, earlier.tool, state)
    if problem:
        turn.end(call, State.CANCELLED, problems.leaving_original(problem) if call.duplicate_of else problem, now)
        return CLEAR
    if barrier := max(barrier, of_dependencies):
        return barrier
    if not call.duplicate_of:
        if now > turn.created_at + _NOTED_WAIT and call.position not in turn.changed:
            turn.note(call, "waited", reason="earlier_call", seconds=round(now - turn.created_at, 3))
        turn.plan(call, _first_step(turn, call), now)
    return BUSY


def _first_step(turn: TurnRecord, call: CallRecord) -> Step:
    if call.policy.get("bulk"):
        return Step.ADMIT_PAGES if call.frozen else Step.LIST_ITEMS
    return Step.DRY_RUN if turn.dry_run and (call.writes or "approval_ttl" in call.policy) else Step.RUN
