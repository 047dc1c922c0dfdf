"""How a call stands, in a few words for a person. Its state alone can mislead: a success may have been undone."""

import json
from typing import Literal, NamedTuple

from toolfleet_contracts import Code, State
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.records import CallRecord
from toolfleet_workers.lifecycle.steps import Step

Tone = Literal["good", "bad", "warning", "active", "doubt", "plain"]


class Verdict(NamedTuple):
    label: str
    tone: Tone


_OF_STATE = {
    State.REQUESTED: Verdict("Waiting", "plain"),
    State.PENDING_APPROVAL: Verdict("Awaits approval", "warning"),
    State.APPROVED: Verdict("Approved, waiting", "active"),
    State.RUNNING: Verdict("Running", "active"),
    State.PENDING: Verdict("Pending", "active"),
    State.SUCCEEDED: Verdict("Succeeded", "good"),
    State.FAILED: Verdict("Failed", "bad"),
    State.REJECTED: Verdict("Refused", "bad"),
    State.CANCELLED: Verdict("Cancelled", "plain"),
    State.UNKNOWN: Verdict("Outcome unknown", "doubt"),
}
_OF_CODE: dict[str | None, Verdict] = {
    Code.APPROVAL_DENIED: Verdict("Denied", "bad"),
    Code.DRY_RUN: Verdict("Dry run", "plain"),
}
_OF_UNDO = {
    "done": Verdict("Undone", "plain"),
    "failed": Verdict("Undo failed", "bad"),
    "unknown": Verdict("Undo in doubt", "doubt"),
}


def verdict(call: CallRecord, now: float) -> Verdict:
    if call.contradicted:
        return Verdict("Contradicted", "bad")
    if call.undo:
        return _OF_UNDO[call.undo]
    if call.step is Step.UNDO:
        return Verdict("Being undone", "active")
    if call.state is State.SUCCEEDED and call.mixed:
        return _of_mixed_items(call)
    if approval.has_expired(call, now):
        return Verdict("Expired", "plain")
    if approval.awaits_confirmation(call):
        return Verdict("Awaits its user", "warning")
    if call.state in (State.REJECTED, State.CANCELLED) and call.code in _OF_CODE:
        return _OF_CODE[call.code]
    return _OF_STATE[call.state]


def beyond_state(call: CallRecord, now: float) -> str | None:
    """Returns the verdict's words if they say more than the call's state and code do."""
    found = verdict(call, now)
    return None if found in (_OF_STATE[call.state], _OF_CODE.get(call.code)) else found.label


def _of_mixed_items(call: CallRecord) -> Verdict:
    if not call.output:  # purged
        return Verdict("Partly succeeded", "warning")
    counts = json.loads(call.output)
    parts = (f"{counts[name]:,} {name}" for name in ("succeeded", "failed", "unknown", "cancelled") if counts.get(name))
    tone: Tone = "doubt" if call.unknown_items else "bad" if counts["failed"] > counts["succeeded"] else "warning"
    return Verdict(", ".join(parts), tone)
