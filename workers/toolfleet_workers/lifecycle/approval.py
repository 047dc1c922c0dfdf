"""What people decide: approvals, and the outcomes that nothing else could establish.

`options` are those of the call's tool as it is deployed now, or None where it is not known. Where they differ from
the policy that was stored with the call, both must be met.
"""

from toolfleet_contracts import Actor, NotAllowed, State
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.text import storable
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import ApprovalRequest
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.options import Options

#: What an approver needs if the tool names no `approvers`.
DEFAULT_ROLE = "approver"


class Forbidden(NotAllowed):
    """The caller lacks the right to do this. A plain `NotAllowed` means that the call is in the wrong state."""


def request(turn: TurnRecord, call: CallRecord, now: float) -> None:
    call.approval_expires_at = now + call.policy["approval_ttl"]
    turn.move(call, State.PENDING_APPROVAL, items=call.items)


def request_late(turn: TurnRecord, call: CallRecord, asked: ApprovalRequest, now: float) -> None:
    """Asks for approval of a call that was about to start, because a deploy has made its tool need one."""
    if turn.parent or Merge.parse(turn.merge).atomic:  # these have all their approvals before anything starts
        turn.end(call, State.REJECTED, problems.NOW_NEEDS_APPROVAL, now)
        return
    approvers = sorted(set(call.policy.get("approvers", ())) & set(asked.policy["approvers"]))
    call.arguments, call.masked = asked.arguments.text, asked.masked
    call.policy |= {"defaults": asked.arguments.paths, "all_defaults": True}
    call.policy["approval_ttl"], call.policy["approvers"] = (
        asked.policy["approval_ttl"],
        approvers or asked.policy["approvers"],
    )
    call.approver, call.preview, call.batch, call.frozen = None, asked.preview, None, None
    turn.amend(call)
    turn.unplan(call)
    if turn.dry_run or call.policy.get("bulk"):  # it starts again; a bulk call asks once its list is frozen
        turn.move(call, State.REQUESTED)
    else:
        request(turn, call, now)


def required_roles(policy: Policy, options: Options | None) -> list[list[str]]:
    """Returns lists of roles. Whoever decides on the call needs a role from each list."""
    named = {frozenset(roles) for roles in (policy.get("approvers"), options and options.approvers) if roles}
    if not named and ("approval_ttl" in policy or (options and options.may_need_approval)):
        return [[DEFAULT_ROLE]]
    return sorted(sorted(roles) for roles in named if not any(other < roles for other in named))


def still_stands(policy: Policy, options: Options) -> bool:
    """Whether an approval that was given is from someone whom the tool, as it is now, lets approve."""
    if options.approvers is None:
        return True
    if "approved_as" in policy:
        return not options.approvers.isdisjoint(policy["approved_as"])
    return options.approvers.issuperset(policy.get("approvers") or [DEFAULT_ROLE])


def objection(person: Actor, turn: TurnRecord, call: CallRecord, options: Options | None) -> str | None:
    """Returns why this person of the call's tenant may not approve, deny or resolve it, or None if they may."""
    if person.id == turn.actor_id:
        return "Nobody may decide on their own call."
    for roles in required_roles(call.policy, options):
        if person.roles.isdisjoint(roles):
            return f"Deciding on this call takes one of the roles: {', '.join(roles)}."
    return None


def decide(
    turn: TurnRecord, call: CallRecord, options: Options | None, approver: Actor, approve: bool, reason: str, now: float
) -> None:
    """Approves or denies a call. The same decision by the same person again changes nothing, and is no error."""
    if why := objection(approver, turn, call, options):
        raise Forbidden(why)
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
        call.policy["approved_as"] = sorted(approver.roles)
        turn.amend(call)
        turn.move(call, State.APPROVED, by=approver.id, reason=reason or None)
    else:
        turn.end(call, State.REJECTED, problems.denied(reason), now, by=approver.id, reason=reason or None)


def resolve(
    turn: TurnRecord,
    call: CallRecord,
    options: Options | None,
    person: Actor,
    stands: bool,
    output: str | None,
    note: str,
    now: float,
) -> None:
    """Settles an unknown call or undo. A person has looked upstream, and `stands` says whether the effect is there."""
    if why := objection(person, turn, call, options):
        raise Forbidden(why)
    if call.duplicate_of:
        raise NotAllowed(f"This call repeats {call.duplicate_of}; resolve that one, and this follows.")
    if call.policy.get("bulk"):
        raise NotAllowed("A bulk call has no outcome of its own; resolve its unknown items, and it follows.")
    if call.policy.get("resolved") == [person.id, stands] and "unknown" not in (call.state, call.undo):
        return  # the request has come twice
    detail = {"by": person.id, "note": storable(note, 2000) or None}
    if call.undo == "unknown":
        turn.undone(call, "failed" if stands else "done", **detail)
    elif call.state is not State.UNKNOWN:
        raise NotAllowed(f"Only an unknown call can be resolved; this one is {call.state}.")
    elif stands:
        call.output = output or call.output
        turn.end(call, State.SUCCEEDED, None, now, **detail)
    else:
        turn.end(call, State.FAILED, problems.NOT_APPLIED, now, **detail)
    call.policy["resolved"] = [person.id, stands]
    turn.amend(call)
