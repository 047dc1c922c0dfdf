"""What people decide: approvals, and the outcomes that nothing else could establish."""

from toolfleet_contracts import Actor, NotAllowed, State
from toolfleet_contracts.text import storable
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord


def request(turn: TurnRecord, call: CallRecord, now: float) -> None:
    call.approval_expires_at = now + call.terms["approval_ttl"]
    turn.move(call, State.PENDING_APPROVAL, items=call.items)


def objection(approver: Actor, actor_id: str, roles: list[str] | None) -> str | None:
    """Why this person, of the call's tenant, may not decide on it."""
    if approver.id == actor_id:
        return "Nobody may decide on their own call."
    if roles and approver.roles.isdisjoint(roles):
        return f"Deciding on this call takes one of the roles: {', '.join(roles)}."
    return None


def decide(turn: TurnRecord, call: CallRecord, approver: Actor, approve: bool, reason: str, now: float) -> None:
    """The same decision by the same person again changes nothing, and is no error."""
    if why := objection(approver, turn.actor_id, call.terms.get("approvers")):
        raise NotAllowed(why)
    if call.approver == approver.id and approve == (call.code != problems.denied("").code):
        return
    if call.duplicate_of:
        raise NotAllowed(f"This call repeats {call.duplicate_of}; decide on that one.")
    if call.state is not State.PENDING_APPROVAL:
        decided = f", decided by {call.approver}" if call.approver else ""
        raise NotAllowed(f"This call does not await approval: it is {call.state}{decided}.")
    if call.approval_expires_at is not None and call.approval_expires_at <= now:
        raise NotAllowed("The time to approve this call has run out.")
    call.approver, reason = approver.id, storable(reason, 2000)
    if approve:
        turn.move(call, State.APPROVED, by=approver.id, reason=reason or None)
    else:
        turn.end(call, State.REJECTED, problems.denied(reason), now, by=approver.id, reason=reason or None)


def resolve(
    turn: TurnRecord, call: CallRecord, by: str, happened: bool, output: str | None, note: str, now: float
) -> None:
    """A person has looked upstream and says whether the call took effect."""
    if call.duplicate_of:
        raise NotAllowed(f"This call repeats {call.duplicate_of}; resolve that one, and this follows.")
    if call.state is not State.UNKNOWN:
        raise NotAllowed(f"Only an unknown call can be resolved; this one is {call.state}.")
    detail = {"by": storable(by, 256), "note": storable(note, 2000) or None}
    if happened:
        call.output = output or call.output
        turn.end(call, State.SUCCEEDED, None, now, **detail)
    else:
        turn.end(call, State.FAILED, problems.NOT_APPLIED, now, **detail)
