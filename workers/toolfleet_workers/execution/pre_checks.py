"""The last checks before a handler is entered. The tool, or the world, may have changed since admission."""

from toolfleet_contracts import Code
from toolfleet_contracts.codes import Problem, Refused
from toolfleet_workers.execution import budgets
from toolfleet_workers.execution.attempt import Attempt
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.lifecycle import approval, deploys, pausing, problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.hooks import HookName
from toolfleet_workers.tools.signatures import Arguments


async def pre_check(attempt: Attempt, claimed: ClaimedCall, ctx: Context) -> AttemptResult | None:
    """Returns the call's result if its handler may not be entered, and else None."""
    tool, hooks = attempt.claim.tool, attempt.hooks
    if (controls := attempt.registry.controls).in_force and pausing.is_disabled(
        controls, tool.name, claimed.policy, claimed.actor
    ):
        return _refused(problems.not_available(tool.name))
    if problem := deploys.refusal(tool, claimed.actor, claimed.in_doubt, claimed.effect, "receipt" in claimed.policy):
        return _refused(problem)
    try:
        loaded = claimed.loaded or await attempt.load(claimed)
    except Refused as refused:
        return _refused(refused.problem._replace(message=claimed.secrets.safe_text(refused.problem.message)))
    except Exception as error:
        return _refused(hooks.unchecked(error, attempt.place("arguments", claimed), claimed.secrets))
    if not claimed.in_doubt and (claimed.approved or claimed.covered or tool.options.may_need_approval):
        try:
            if result := await _check_approval(attempt, claimed, ctx, loaded):
                return result
        except Exception as error:
            return _refused(hooks.hook_failed(error, "approval", tool, ctx, claimed.secrets))
    # `check` is not run again after an attempt in doubt, which may itself have changed what it looks at.
    names: tuple[HookName, ...] = ("authorize", "check") if claimed.approved else ("check",)
    if tool.hooks and not claimed.checked and not tool.hooks.keys().isdisjoint(names):
        with attempt.in_hook():
            if problem := await hooks.refusal(tool, names, ctx, loaded, claimed.secrets):
                return _refused(problem)
    # A call in doubt may have reserved nothing, if its worker was lost during these checks.
    if not tool.options.budgets or tool.bulk or "spent" in claimed.policy:
        return None
    try:
        return await budgets.reserve(attempt, claimed, ctx)
    except LedgerUnavailable:
        return AttemptResult(AttemptOutcome.NOT_ENTERED)
    except Exception as error:
        return _refused(hooks.hook_failed(error, "cost", tool, ctx, claimed.secrets))


def _refused(problem: Problem) -> AttemptResult:
    """A check that could not be made is retried. One that said no ends the call."""
    outcome = AttemptOutcome.RETRY if problem.code == Code.CHECK_UNAVAILABLE else AttemptOutcome.REFUSED
    return AttemptResult(outcome, problem)


async def _check_approval(
    attempt: Attempt, claimed: ClaimedCall, ctx: Context, loaded: Arguments
) -> AttemptResult | None:
    """Returns a result if a deploy has voided the call's approval, or made it need one."""
    tool = attempt.claim.tool
    if claimed.approved or claimed.covered:
        digest = claimed.digest if claimed.approved else None
        if deploys.differs_from_approved(tool, loaded, claimed.stored, claimed.policy, digest, attempt.keyed):
            return _refused(problems.CHANGED_SINCE_APPROVAL)
        if approval.still_stands(claimed.policy, tool.options):
            return None
    elif (
        claimed.has_admission_arguments or "approval_ttl" in claimed.policy
    ):  # this worker admitted it, so the tool is the same
        return None
    with attempt.in_hook():
        asked = await attempt.hooks.approval(tool, ctx, loaded, claimed.secrets)
    if not asked or (
        (claimed.approved or claimed.covered) and approval.covers(claimed.policy, asked.policy, tool.options)
    ):
        return None
    return AttemptResult(AttemptOutcome.UNAPPROVED, approval=asked)
