"""Converts turn and call records to the results, reports and views that applications and models see."""

import json
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

from toolfleet_contracts import CallView, Code, NextStep, Outcome, Result, State
from toolfleet_contracts.input_limits import MIB, size_of
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.messages import TurnReport
from toolfleet_workers.lifecycle import approval, edits, problems, waits
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.completion_tokens import without_token
from toolfleet_workers.tools.cutting import cut
from toolfleet_workers.tools.masking import Secrets

# All of a turn's results must fit in one broker message, even after being JSON-escaped twice.
_TEXT_BUDGET = 2 * MIB
_IMAGE_BUDGET = 6 * MIB
_JOB_BUDGET = 16 * 1024


def result_of(turn: TurnRecord, call: CallRecord) -> Result | None:
    return Result.model_validate(_result(turn, call)) if call.reported else None


def report_of(turn: TurnRecord, replayed: bool = False) -> TurnReport:
    return TurnReport.model_validate(plain_report(turn) | {"replayed": replayed})


def plain_report(turn: TurnRecord) -> dict[str, Any]:
    """Return a `TurnReport` as plain data, which saves validating a model for every reply."""
    return {
        "conversation": turn.conversation,
        "turn": turn.turn,
        "revision": turn.revision,
        "outcome": turn.outcome,
        "identity": turn.identity,
        "size": len(turn.calls),
        "format": turn.format,
        "results": _fitted(turn, _results(turn)) if turn.ready else None,
    }


def _results(turn: TurnRecord) -> list[dict[str, Any]]:
    results = [_result(turn, call) for call in turn.calls]
    if turn.outcome is Outcome.PENDING and Merge.parse(turn.merge).atomic:
        for call, result in zip(turn.calls, results, strict=True):
            if call.state is State.SUCCEEDED and call.writes and (not call.duplicate_of or turn.repeats_own(call)):
                result |= {"status": State.PENDING, **problems.MAY_BE_UNDONE._asdict()}
    return results


def _result(turn: TurnRecord, call: CallRecord) -> dict[str, Any]:
    result: dict[str, Any] = {
        "call_id": call.call_id,
        "tool": call.tool,
        "status": call.reported,
        "output_json": call.output,
        "ref": turn.ref(call),
        "trace_id": turn.trace and turn.trace.get("trace_id"),
        "attempts": call.attempts,
    }
    if call.started_at and call.settled_at:
        result["duration"] = call.settled_at - call.started_at
    if call.reported is State.PENDING_APPROVAL:
        problem = problems.UNCONFIRMED if approval.awaits_confirmation(call) else problems.PENDING
        result |= (problem if call.state is call.reported else problems.HELD)._asdict()
    elif call.reported is State.PENDING:
        problem = problems.STARTED if call.state is call.reported else problems.BEHIND_STARTED
        result |= (problems.ORIGINAL_PENDING if call.duplicate_of else problem)._asdict()
        result["message"] += f" {call.message}" if call.message else ""
    elif call.code or call.message or turn.has_purged(call):
        message = problems.PURGED if turn.has_purged(call) else call.message
        result |= {"code": call.code, "message": message, "next_step": call.next_step}
    if call.contradicted and call.code:
        result["next_step"] = NextStep.DO_NOT_RETRY
        if call.code == Code.NOT_APPLIED:
            result["message"] = "This call was reported to have changed nothing."
    if call.truncated and call.reported is State.SUCCEEDED:
        result["message"] = _cut_mark(turn, call, call.message)
    if call.versions:
        edited = f"An approver changed this call's arguments to: {cut(edits.versions(call)[-1].encode(), 8000).text}."
        result["message"] = f"{edited} {result.get('message') or ''}".rstrip()
    if "cached_from" in call.policy:
        result["cached"] = True
    if call.images or call.truncated or call.duplicate_of or call.undo or call.request_id or call.contradicted:
        result |= {
            "images": call.images or (),
            "truncated": call.truncated,
            "duplicate": call.duplicate_of is not None,
            "undo": call.undo,
            "contradicted": bool(call.contradicted),
            "request_id": call.request_id,
        }
    return result


def _cut_mark(turn: TurnRecord, call: CallRecord, left_out: str | None) -> str | None:
    if reader := call.policy.get("reader"):
        return f'{left_out or ""} For the rest, call {reader} with ref "{turn.ref(call)}".'.lstrip()
    return left_out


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
        approver_roles=[role for roles in approval.required_roles(call.policy, None) for role in roles],
        approval_expires_at=None if call.approval_expires_at is None else moment(call.approval_expires_at),
        approver=call.approver,
        approved_by=list(call.policy.get("approvals", ())),
        approvals_needed=approval.approvals_needed(call.policy, None),
        earlier_arguments=[] if call.duplicate_of else edits.versions(call)[:-1],
        lapses=call.policy.get("lapses", 0),
        priority=call.priority,
        waiting=waits.of_call(turn, call),
        duplicate_of=call.duplicate_of,
        evidence_json=call.evidence,
        metadata=json.loads(turn.metadata) if turn.metadata else {},
        job_json=call.job and _shown_job(call.job, turn.ref(call), call),
        pending_until=moment(call.deferral["until"]) if call.deferral and call.state is State.PENDING else None,
        result=result_of(turn, call),
    )


def _shown_job(job: str, ref: str, call: CallRecord) -> str:
    if call.masked:
        job = to_json(Secrets.of_call(frozenset(), call.arguments, call.masked).mask(json.loads(job))).decode()
    job = without_token(job, ref)
    return cut(job.encode(), _JOB_BUDGET).text if size_of(job) > _JOB_BUDGET else job


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _fitted(turn: TurnRecord, results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop images and truncate outputs, in place, until the results fit in one broker message."""
    size, room = 0, _IMAGE_BUDGET
    for result in results:
        size += size_of(result["output_json"] or "")
        if result.get("images") and (room := room - sum(len(image["base64"]) for image in result["images"])) < 0:
            result |= {"images": (), "truncated": True}
    if size > _TEXT_BUDGET:
        share = _TEXT_BUDGET // len(results)
        for call, result in zip(turn.calls, results, strict=True):
            if size_of(result["output_json"] or "") > share:
                shown, left_out = cut(result["output_json"].encode(), share)
                result |= {"output_json": shown, "truncated": True}
                if call.state is State.SUCCEEDED is result["status"]:
                    result["message"] = _cut_mark(turn, call, None if call.truncated else left_out)
    return results
