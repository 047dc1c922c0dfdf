"""A call that repeats an earlier one: it never runs, and comes to whatever the earlier one does."""

from toolfleet_contracts import NextStep, Outcome, State
from toolfleet_contracts.codes import Problem
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.advance import CALLED_OFF
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord

_OTHER_ACTOR = "Another user's call already covers this."


def join(turn: TurnRecord, call: CallRecord, first_turn: TurnRecord, first: CallRecord, now: float) -> None:
    if call.digest != first.digest:
        call.key = None
        turn.end(call, State.REJECTED, problems.KEY_CONFLICT, now, original=first_turn.ref(first))
        return
    call.duplicate_of = first_turn.ref(first)
    turn.note(call, "duplicate", original=call.duplicate_of)
    turn.plan(call, Step.JOIN, now)


def follow(
    turn: TurnRecord, call: CallRecord, first_turn: TurnRecord, first: CallRecord, now: float, patience: float
) -> None:
    # A success may yet be undone while its all_or_nothing turn is open.
    provisional = (
        first.state is State.SUCCEEDED
        and first_turn.identity != turn.identity
        and Merge.parse(first_turn.merge).atomic
        and first_turn.outcome is Outcome.PENDING
    )
    if first.state in FINAL and not provisional:
        _mirror(turn, call, first, first_turn.actor_id == turn.actor_id, now)
        return
    if call.state is not State.UNKNOWN:
        pending = first.reported is State.PENDING_APPROVAL
        patient = pending or call.state is State.PENDING_APPROVAL or now - turn.created_at < patience
        if first.reported is State.UNKNOWN or turn.stop in CALLED_OFF or not patient:
            turn.end(call, State.UNKNOWN, problems.UNKNOWN, now, cause="duplicate")
        elif pending and call.state is not State.PENDING_APPROVAL:
            turn.move(call, State.PENDING_APPROVAL)
    # A change to the original wakes this call; the timer covers a wake-up that was missed.
    at = now + min(max((now - turn.created_at) / 2, 0.1), 600)
    if call.state is State.REQUESTED:
        at = min(at, turn.created_at + patience)
    turn.plan(call, Step.JOIN, at, waits_for=call.key)


def _mirror(turn: TurnRecord, call: CallRecord, first: CallRecord, same_actor: bool, now: float) -> None:
    problem = None
    if first.code:
        message = first.message if same_actor else _OTHER_ACTOR
        problem = Problem(first.code, message or "", NextStep(first.next_step or NextStep.DO_NOT_RETRY))
    turn.end(call, first.state, problem, now)
    call.undo, call.mixed = first.undo, first.mixed
    if same_actor:
        call.output, call.truncated, call.images = first.output, first.truncated, first.images
        call.request_id = first.request_id
    else:
        call.message = _OTHER_ACTOR
