"""Giving a call the result that a handler, a hook or a completion has reported."""

from toolfleet_contracts import State
from toolfleet_contracts.merge import Merge
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptResult
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step


def succeed(turn: TurnRecord, call: CallRecord, result: AttemptResult, now: float, **detail: object) -> None:
    keep_output(turn, call, result)
    call.request_id = result.request_id or call.request_id
    call.evidence = result.evidence
    turn.end(call, State.SUCCEEDED, None, now, **detail)
    call.message = result.output.left_out if result.output else None
    if call.policy.get("read_back") and "by" not in detail:
        turn.note(call, "read_back", found=result.evidence is not None, error=result.error)


def keep_output(turn: TurnRecord, call: CallRecord, result: AttemptResult) -> None:
    if output := result.output:
        call.output, call.truncated, call.images = output.shown, bool(output.whole), list(output.images) or None
        if output.unmasked and Merge.parse(turn.merge).atomic:
            call.unmasked = output.unmasked
        if output.whole:
            turn.whole_outputs[call.position] = output.whole


def end_unknown(turn: TurnRecord, call: CallRecord, cause: str, now: float, **detail: object) -> None:
    """End a call that may have changed something as `unknown`, and plan a read-back if there can be one."""
    turn.end(call, State.UNKNOWN, problems.UNKNOWN, now, cause=cause, batch=call.batch, **detail)
    plan_read_back(turn, call, now)


def plan_read_back(turn: TurnRecord, call: CallRecord, now: float) -> None:
    if call.policy.get("read_back") or (call.policy.get("receipt") and not call.deferral):  # it has told all it knows
        turn.plan(call, Step.READ_BACK, now)


def contradict(turn: TurnRecord, call: CallRecord, **detail: object) -> None:
    """Records that the opposite of a final result has been reported. The result stays, marked, and is told again."""
    if not call.contradicted:
        call.contradicted = True
        turn.note(call, "contradicted", **detail)
        if call.reported and call not in turn.new_results:
            turn.new_results.append(call)
