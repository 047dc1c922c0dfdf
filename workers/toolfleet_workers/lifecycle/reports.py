"""Records as applications and models see them."""

from datetime import UTC, datetime

from toolfleet_contracts import CallView, Result, State
from toolfleet_contracts.input_limits import MIB
from toolfleet_contracts.messages import TurnReport
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.outputs import beginning

# Together, and escaped twice, a turn's results must fit one broker message.
_TEXT_BUDGET = 2 * MIB
_IMAGE_BUDGET = 6 * MIB
_PURGED = "The details of this call are no longer kept."


def result_of(turn: TurnRecord, call: CallRecord) -> Result | None:
    if call.reported is None:
        return None
    code, message, next_step = call.code, call.message, call.next_step
    if call.reported is State.PENDING_APPROVAL:
        code, message, next_step = problems.PENDING if call.state is call.reported else problems.HELD
    elif turn.purged:
        message = _PURGED
    ran = call.started_at is not None and call.settled_at is not None
    return Result.model_validate(
        {
            "call_id": call.call_id,
            "tool": call.tool,
            "status": call.reported,
            "code": code,
            "message": message,
            "next_step": next_step,
            "output_json": call.output,
            "images": call.images or (),
            "truncated": call.truncated,
            "duplicate": call.duplicate_of is not None,
            "undo": call.undo,
            "ref": turn.ref(call),
            "trace_id": turn.trace and turn.trace.get("trace_id"),
            "duration": (call.settled_at or 0) - (call.started_at or 0) if ran else None,
            "attempts": call.attempts,
            "request_id": call.request_id,
        }
    )


def report_of(turn: TurnRecord, replayed: bool = False) -> TurnReport:
    results = None
    if turn.ready:
        results = [result for call in turn.calls if (result := result_of(turn, call))]
        _fit(results)
    return TurnReport(
        conversation=turn.conversation,
        turn=turn.turn,
        revision=turn.revision,
        outcome=turn.outcome,
        identity=turn.identity,
        size=len(turn.calls),
        format=turn.format,
        replayed=replayed,
        results=results,
    )


def view_of(turn: TurnRecord, call: CallRecord) -> CallView:
    return CallView(
        ref=turn.ref(call),
        actor=turn.actor,
        conversation=turn.conversation,
        turn=turn.turn,
        position=call.position,
        call_id=call.call_id,
        tool=call.tool,
        effect=call.effect,
        state=call.state,
        arguments_json=call.shown_arguments,
        created_at=moment(turn.created_at),
        preview=call.preview,
        approver_roles=call.terms.get("approvers", []),
        approval_expires_at=None if call.approval_expires_at is None else moment(call.approval_expires_at),
        approver=call.approver,
        duplicate_of=call.duplicate_of,
        evidence_json=call.evidence,
        result=result_of(turn, call),
    )


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _fit(results: list[Result]) -> None:
    size, room = 0, _IMAGE_BUDGET
    for result in results:
        size += len(result.output_json.encode()) if result.output_json else 0
        if result.images and (room := room - sum(len(image.base64) for image in result.images)) < 0:
            result.images, result.truncated = (), True
    if size > _TEXT_BUDGET:
        share = _TEXT_BUDGET // len(results)
        for result in results:
            if result.output_json and len(result.output_json.encode()) > share:
                result.output_json, result.truncated = beginning(result.output_json, share), True
