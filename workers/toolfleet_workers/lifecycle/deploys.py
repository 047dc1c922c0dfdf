"""What a deploy means for calls that were admitted before it. Where old and new differ, the stricter holds."""

from typing import Any

from toolfleet_contracts import Actor, Effect, State
from toolfleet_contracts.codes import Problem
from toolfleet_workers.lifecycle import deferrals, problems
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.lifecycle.digests import Keyed
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.results import end_unknown
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.tool import Tool

#: How long calls wait for a tool that no live worker has, in case its worker is only restarting.
REFUSE_AFTER = 30.0
#: Undos, read-backs, polls and cancels wait longer, since giving up on them leaves an effect in place or in doubt.
FINISH_WITHIN = 600.0


def stricter_effect(admitted: Effect, deployed: Effect) -> Effect:
    return admitted if admitted is deployed else max(admitted, deployed, key=list(Effect).index)


def drop_receipt(turn: TurnRecord, call: CallRecord) -> None:
    """The tool has lost its database, so from here on a missing receipt proves nothing."""
    del call.policy["receipt"]
    if call.uncertain_attempts:  # only that receipt made it safe to enter the handler again
        call.effect = Effect.WRITE
    turn.amend(call)


def refusal(tool: Tool[..., Any], actor: Actor, in_doubt: bool, effect: Effect, had_receipts: bool) -> Problem | None:
    """Returns why the tool, as it is deployed now, may not be entered for a call, or None if it may."""
    if in_doubt:  # it was safe to repeat when it was last entered, and must still be so in the same way
        return problems.UNKNOWN if effect is Effect.WRITE or had_receipts != tool.has_receipts else None
    return None if tool.visible_to(actor) else problems.not_available(tool.name)


def differs_from_approved(
    tool: Tool[..., Any], loaded: Arguments, stored: Frozen, policy: Policy, approved_digest: str | None, keyed: Keyed
) -> bool:
    """Whether the handler would now get other arguments than the approver saw.

    approved_digest: the call's digest, or None for an item whose bulk call was approved in its place.
    """
    if "all_defaults" in policy:
        return not defaults.are_as_frozen(tool.signature, loaded, tool.secrets, stored)
    # Without frozen defaults, a write's digest still tells whether they are those of its admission.
    if approved_digest is None or tool.options.effect is Effect.READ:
        return False
    return keyed(defaults.digest_of(tool.signature, loaded)) != approved_digest


def patience(step: Step) -> float:
    """Returns the seconds for which a step waits for a tool that no live worker has, before `give_up`."""
    return FINISH_WITHIN if step in (Step.UNDO, Step.READ_BACK, Step.POLL, Step.CANCEL) else REFUSE_AFTER


def move(turn: TurnRecord, call: CallRecord, queue: str, now: float) -> None:
    """Moves a call to the queue that its tool names now. It keeps its place among the calls that are due."""
    assert call.step is not None
    turn.note(call, "moved", queue=queue)
    call.queue = queue
    turn.amend(call)
    turn.plan(call, call.step, min(call.due_at or now, now))


def give_up(turn: TurnRecord, call: CallRecord, problem: Problem, now: float) -> None:
    """Ends a call's wait for a step that cannot be taken, for instance because no worker has its tool any more."""
    if call.untouched:
        turn.end(call, State.REJECTED, problem, now)
    elif call.step is Step.UNDO:
        turn.undone(call, "unknown" if call.uncertain_attempts else "failed", code=problem.code)
    elif call.step in (Step.POLL, Step.CANCEL):
        deferrals.do_without_hooks(turn, call)
    elif call.step is Step.ADMIT_PAGES:
        turn.plan(call, Step.FOLLOW, now)  # the bulk call's result is that of the items admitted so far
    else:
        if call.state is not State.UNKNOWN:
            end_unknown(turn, call, problem.code, now)
        turn.unplan(call)
