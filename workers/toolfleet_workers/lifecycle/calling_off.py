"""Cancelling the calls of a turn that wait, on an operator's word."""

from toolfleet_contracts import State
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle import advance, deferrals, problems
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord


def may_end(call: CallRecord) -> bool:
    """Whether the call waits, and can be ended as having changed nothing."""
    return call.untouched and not deferrals.awaits_receipt(call)


def waiting(turn: TurnRecord, tool: str | None) -> list[CallRecord]:
    """Returns the calls that have not started, and so have certainly changed nothing."""
    return [call for call in turn.calls if may_end(call) and tool in (None, call.tool)]


def call_off(turn: TurnRecord, tool: str | None, person: str, now: float) -> int:
    """Returns how many calls it has cancelled."""
    for call in (found := waiting(turn, tool)):
        problem = problems.leaving_original(problems.CALLED_OFF) if call.duplicate_of else problems.CALLED_OFF
        turn.end(call, State.CANCELLED, problem, now, by=person)
    # A bulk call would go on admitting items, and only its turn can be stopped.
    left = [call for call in turn.calls if call.state not in FINAL]
    if left and all(call.frozen and tool in (None, call.tool) for call in left):
        advance.cancel(turn, now)
    return len(found)
