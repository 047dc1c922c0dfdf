"""Calls that a deploy has left waiting where no worker would take them."""

from toolfleet_contracts import State
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.advance import end_unknown
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord


def move(turn: TurnRecord, call: CallRecord, queue: str, now: float) -> None:
    """Its tool now names another queue. The call keeps its place among those that are due."""
    assert call.step is not None
    turn.note(call, "moved", queue=queue)
    call.queue = queue
    turn.amend(call)
    turn.plan(call, call.step, min(call.due_at or now, now))


def give_up(turn: TurnRecord, call: CallRecord, now: float) -> None:
    """No worker has the code for its next step."""
    problem = problems.not_available(call.tool)
    if call.untouched:
        turn.end(call, State.REJECTED, problem, now)
    elif call.step is Step.UNDO:
        turn.undone(call, "unknown" if call.uncertain_attempts else "failed", code=problem.code)
    elif call.step is Step.GATHER:
        turn.plan(call, Step.JOIN, now)  # it comes to what the items that were admitted do
    else:
        if call.state is not State.UNKNOWN:
            end_unknown(turn, call, problem.code, now)
        turn.unplan(call)
