"""What people decide: approvals, denials and confirmations.

`options` are those of the call's tool as it is deployed now, or None where it is not known. Where they differ from
the policy that was stored with the call, both must be met.
"""

from typing import cast

from toolfleet_contracts import Actor, Code, NotAllowed, State
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.text import storable
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import ApprovalRequest
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.options import Options

#: What an approver needs if the tool names no `approvers`.
DEFAULT_ROLE = "approver"
#: What a policy says of who was asked and has answered.
_ANSWERS = ("approvals", "approvals_needed", "confirmed", "over_budget")
_SINCE = {
    State.REQUESTED: "it waits to start",
    State.APPROVED: "it began to wait for its turn",
    State.RUNNING: "it started",
    State.PENDING: "it started",
    State.SUCCEEDED: "it succeeded",
    State.FAILED: "it failed",
    State.REJECTED: "it was refused",
    State.CANCELLED: "it was cancelled",
    State.UNKNOWN: "its outcome became unknown",
}


class Forbidden(NotAllowed):
    """The caller lacks the right to do this. A plain `NotAllowed` means that the call is in the wrong state."""


def request(turn: TurnRecord, call: CallRecord, now: float) -> None:
    call.approval_expires_at = now + call.policy["approval_ttl"]
    turn.move(call, State.PENDING_APPROVAL, items=call.items)


def request_late(turn: TurnRecord, call: CallRecord, asked: ApprovalRequest, now: float) -> None:
    """Asks for approval of a call that was about to start, because a budget or a deploy has made it need one."""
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
    if call.policy.get("approvals"):  # so that one of those, if it comes twice, does not answer the new request
        call.policy["lapses"] = call.policy.get("lapses", 0) + 1
    was_confirmed = call.policy.get("confirmed")
    kept = {name: value for name, value in call.policy.items() if name not in _ANSWERS}
    call.policy = cast("Policy", kept | {name: value for name, value in asked.policy.items() if name in _ANSWERS})
    if was_confirmed:
        call.policy["confirmed"] = True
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


def awaits_confirmation(call: CallRecord) -> bool:
    return call.state is State.PENDING_APPROVAL and call.policy.get("confirmed") is False


def approvals_needed(policy: Policy, options: Options | None) -> int:
    needed = policy.get("approvals_needed", 1) if "approval_ttl" in policy else 0
    return (
        max(needed, options.approvals_needed)
        if needed and options and isinstance(options.approvals_needed, int)
        else needed
    )


def still_stands(policy: Policy, options: Options) -> bool:
    """Whether the answers that were given certainly satisfy the tool as it is now."""
    if options.confirm and not policy.get("confirmed"):
        return False
    if not (given := _given(policy)):
        return options.approval is False and not options.destructive
    needed = options.approvals_needed
    return _by_approvers(policy, options) and not callable(needed) and given >= needed


def covers(policy: Policy, asked: Policy, options: Options) -> bool:
    """Whether the answers that were given are all that the tool would ask for now."""
    needed, is_confirmed = asked.get("approvals_needed", 1), "confirmed" not in asked or policy.get("confirmed", False)
    return is_confirmed and (not needed or (_given(policy) >= needed and _by_approvers(policy, options)))


def _given(policy: Policy) -> int:
    """Returns how many have approved a call that is approved, or covered by its bulk call."""
    return len(policy["approvals"]) if "approvals" in policy else min(policy.get("approvals_needed", 1), 1)


def _by_approvers(policy: Policy, options: Options) -> bool:
    if options.approvers is None:
        return True
    if "approved_as" in policy:
        return not any(
            map(options.approvers.isdisjoint, [policy["approved_as"], *policy.get("approvals", {}).values()])
        )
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
    is_denied = call.code == problems.denied("").code
    if approve and approver.id in call.policy.get("approvals", ()) and not is_denied:
        return
    if call.approver == approver.id and approve != is_denied:
        return
    require_open(call, now)
    if awaits_confirmation(call):
        raise NotAllowed("This call's own user has not confirmed it yet.")
    reason = storable(reason, 2000)
    if approve:
        add_approval(turn, call, options, approver, reason)
    else:
        call.approver = approver.id
        turn.end(call, State.REJECTED, problems.denied(reason), now, by=approver.id, reason=reason or None)


def add_approval(turn: TurnRecord, call: CallRecord, options: Options | None, approver: Actor, reason: str) -> None:
    call.policy["approved_as"] = roles = sorted(approver.roles)
    call.policy["approvals"] = given = call.policy.get("approvals", {}) | {approver.id: roles}
    turn.amend(call)
    if len(given) < approvals_needed(call.policy, options) or awaits_confirmation(call):
        turn.note(call, "approval_given", by=approver.id, reason=reason or None)
    else:
        call.approver = approver.id
        turn.move(call, State.APPROVED, by=approver.id, reason=reason or None)


def confirm(turn: TurnRecord, call: CallRecord, options: Options | None, yes: bool, reason: str, now: float) -> None:
    """Takes the answer of the call's own actor. The same answer again changes nothing."""
    if call.policy.get("confirmed") if yes else call.approver == turn.actor_id and call.state is State.REJECTED:
        return
    require_open(call, now)
    if not awaits_confirmation(call):
        raise NotAllowed("This call does not await its user's confirmation.")
    if not yes:
        call.approver, reason = turn.actor_id, storable(reason, 2000)
        turn.end(call, State.REJECTED, problems.declined(reason), now, by=turn.actor_id, reason=reason or None)
        return
    call.policy["confirmed"] = True
    turn.amend(call)
    turn.note(call, "confirmed", by=turn.actor_id)
    turn.to_follow.append(call)
    if len(given := call.policy.get("approvals", {})) < approvals_needed(call.policy, options):
        call.approval_expires_at = now + call.policy["approval_ttl"]
    else:
        call.approver = next(reversed(given), turn.actor_id)
        turn.move(call, State.APPROVED, by=call.approver)


def has_expired(call: CallRecord, now: float) -> bool:
    """Whether nobody decided in time. A worker records that, and there may be none running."""
    if call.state is State.PENDING_APPROVAL:
        return call.approval_expires_at is not None and call.approval_expires_at <= now
    return call.code == Code.APPROVAL_EXPIRED


def require_open(call: CallRecord, now: float) -> None:
    if call.duplicate_of:
        raise NotAllowed(f"This call repeats {call.duplicate_of}; decide on that one.")
    if has_expired(call, now):
        raise NotAllowed("The time to approve this call has run out.")
    if call.state is not State.PENDING_APPROVAL:
        raise NotAllowed(f"This call does not await approval: {_what_became_of(call)}.")


def approvers_of(call: CallRecord) -> list[str]:
    """Returns who has approved the call as it is now. Older versions recorded only the last of them."""
    is_approved = call.approver and call.code != Code.APPROVAL_DENIED
    return sorted(call.policy.get("approvals") or ([call.approver] if call.approver and is_approved else []))


def _what_became_of(call: CallRecord) -> str:
    if call.code == Code.APPROVAL_DENIED and call.approver:
        return f"it was denied by {call.approver}"
    code = f" ({call.code})" if call.code else ""
    outcome = "it was undone" if call.undo == "done" else _SINCE[call.state] + code
    approvers = " and ".join(approvers_of(call))
    return f"it was approved by {approvers}, and then {outcome}" if approvers else outcome
