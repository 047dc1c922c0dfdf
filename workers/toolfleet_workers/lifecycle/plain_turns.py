"""Advancing the commonest turn without working out its `Standing`: a few independent calls that all go well.

It gives what the general rules in `advance.py` would, and leaves any other turn to them.
"""

from toolfleet_contracts import Outcome, State
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step

#: Each step looks at every call, which would cost a wider turn more than its standing does.
MOST_CALLS = 16
# Reading a member from its enum takes as long as three function calls.
_REQUESTED, _RUNNING, _SUCCEEDED, _RUN = State.REQUESTED, State.RUNNING, State.SUCCEEDED, Step.RUN


def advance(turn: TurnRecord, now: float) -> bool:
    """Returns False, and changes nothing, if the turn is not plain."""
    calls = turn.calls
    if turn.merge != "collect" or turn.ready or turn.stop or turn.admitting or turn.dry_run or len(calls) > MOST_CALLS:
        return False
    if not (turn.deadline_at is turn.time_left is turn.wake_at is None):
        return False
    new, succeeded = [], []
    for call in calls:
        state, step = call.state, call.step
        if call.duplicate_of or "after" in call.policy or "bulk" in call.policy:
            return False
        if step is _RUN and (state is _RUNNING or state is _REQUESTED) and call.reported is None:
            continue
        if step is None and state is _SUCCEEDED and not (call.undo or call.mixed or call.unknown_items):
            succeeded.append(call)
        elif step is None and state is _REQUESTED and call.reported is None and call.position in turn.changed:
            new.append(call)
        else:
            return False
    if new and len(calls) > 1 and not _are_independent(calls):
        return False
    for call in new:
        turn.plan(call, _RUN, now)
    for call in succeeded:
        if call.reported is not _SUCCEEDED:
            call.reported, turn.changed[call.position] = _SUCCEEDED, call
            turn.new_results.append(call)
    if len(succeeded) == len(calls):
        turn.ready, turn.outcome = True, Outcome.COMPLETE
        turn.closed_at = turn.closed_at or now
    return True


def _are_independent(calls: list[CallRecord]) -> bool:
    resources = {call.policy.get("resource") for call in calls}
    return (None not in resources and len(resources) == len(calls)) or not any(call.writes for call in calls)
