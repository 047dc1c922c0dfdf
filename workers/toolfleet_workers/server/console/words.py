"""The console's words for waits, audit events, and how a call stands."""

from toolfleet_contracts import Code, State
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.records import CallRecord
from toolfleet_workers.lifecycle.steps import Step

#: Each completes "It waits ...". Where there is a `{}`, the name of the limit, budget, tool or queue goes there.
_WAITS = {
    "approval": "for approval",
    "backoff": "because the upstream behind the limit {} asked for a pause",
    "batch": "for its batch to fill",
    "breaker": "because the upstream behind the limit {} is failing",
    "budget": "for approval to exceed the budget {}",
    "confirmation": "for its own user to confirm it",
    "deferred": "for its work upstream to end",
    "earlier_call": "for an earlier call of its turn",
    "items": "for its items",
    "limit": "for the limit {}",
    "no_worker": "because no worker is running for the queue {}",
    "original": "for the earlier call that it repeats",
    "pause": "because an operator has paused {}",
    "resource": "for another call that uses the same resource",
    "retry": "to be tried again",
    "start": "to start",
    "worker": "for a free worker",
}
_EVENTS = {
    "approval_given": "one approval given",
    "held": "held behind another call",
    "late_success": "an earlier attempt reported success",
    "pending_approval": "approval asked for",
    "rejected": "refused",
    "requested": "queued",
    "retry_asked": "retry of failed items asked for",
    "undo_done": "undone",
    "undo_unknown": "undo in doubt",
    "unknown": "outcome unknown",
    "upheld": "result upheld",
}
_CODES: dict[object, str] = {Code.APPROVAL_DENIED: "denied", Code.APPROVAL_EXPIRED: "expired"}
_UNDOS = {
    "done": "It succeeded, and was then undone because its turn did not succeed as a whole.",
    "failed": "Its turn did not succeed as a whole, and undoing this call failed: its effect stands.",
    "unknown": "Its turn did not succeed as a whole, and it is not known whether undoing this call worked.",
}
_STATES = {
    State.RUNNING: "It is running.",
    State.SUCCEEDED: "It succeeded.",
    State.FAILED: "It failed",
    State.REJECTED: "It was refused, and did not run",
    State.CANCELLED: "It was cancelled",
    State.UNKNOWN: "It may or may not have taken effect.",
}


def wait(reason: str, name: str | None = None) -> str:
    return _WAITS.get(reason, f"for {reason}").format(name or ("it" if reason == "pause" else "")).rstrip()


def event(what: str, code: object = None) -> str:
    return _CODES.get(code) or _EVENTS.get(what, what.replace("_", " "))


def outcome(call: CallRecord, now: float) -> str:
    """Returns what has come of a call that does not wait."""
    if call.contradicted:
        return f"{_contradiction(call)} Check upstream what really happened."
    if call.undo:
        return _UNDOS[call.undo]
    if call.step is Step.UNDO:
        return "It succeeded, and is being undone because its turn did not succeed as a whole."
    if approval.has_expired(call, now):
        return "The time to approve it ran out, so it did not run."
    if call.code in (Code.APPROVAL_DENIED, Code.DRY_RUN):
        return "It did not run."
    if call.mixed:
        return "Only some of its items succeeded."
    if call.code == Code.NOT_APPLIED:
        return "It did not take effect."
    said = _STATES.get(call.state, "It has not ended.")
    return said if said.endswith(".") else f"{said} ({call.code}). {call.message or ''}".rstrip()


def _contradiction(call: CallRecord) -> str:
    if call.undo:
        recorded = "undone" if call.undo == "done" else "not undone"
        return f"It was recorded as {recorded}, and a later report says otherwise."
    if call.state is State.SUCCEEDED:
        return "It was recorded as having succeeded, but another report says that it did not take effect."
    return "It was recorded as having changed nothing, but a later report says that it took effect."
