"""The last checks before a handler, and what an exception from a handler means."""

from typing import Any

from toolfleet_contracts import Code, Effect
from toolfleet_contracts.codes import Problem, Refused
from toolfleet_workers.execution.connection_errors import is_connection_error
from toolfleet_workers.execution.isolation import RemoteError
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.hooks.runner import told
from toolfleet_workers.lifecycle import approval, problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.observer import Place
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.signals import Retry, ToolError, lineage
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.tool import HookName, Tool


async def pre_check(runtime: Runtime, claim: Claim, claimed: ClaimedCall, ctx: Context) -> AttemptResult | None:
    """None if the handler may be entered."""
    tool = claim.tool
    if claimed.in_doubt and tool.options.effect is Effect.WRITE:  # it was idempotent when last entered
        return AttemptResult(AttemptOutcome.REFUSED, problems.UNKNOWN)
    if not claimed.in_doubt and not tool.visible_to(claimed.actor):  # its roles have changed since admission
        return AttemptResult(AttemptOutcome.REFUSED, problems.not_available(tool.name))
    try:
        loaded = runtime.arguments(claim, claimed)
    except Refused as refused:
        return AttemptResult(
            AttemptOutcome.REFUSED, refused.problem._replace(message=claimed.secrets.safe_text(refused.problem.message))
        )
    except Exception as error:
        place = Place("arguments", tool.name, claimed.ref, claim.tenant)
        return AttemptResult(AttemptOutcome.RETRY, runtime.hooks.unchecked(error, place, claimed.secrets))
    if not claimed.in_doubt and (claimed.approved or claimed.covered or tool.options.may_need_approval):
        try:
            if result := await _lacks_approval(runtime, claim, claimed, ctx, loaded):
                return result
        except Exception as error:
            return _refused(runtime.hooks.verdict(error, "approval", tool, ctx, claimed.secrets))
    # An attempt in doubt may itself have changed what `check` looks at.
    if claimed.checked or not tool.hooks:
        return None
    names: tuple[HookName, ...] = ("authorize", "check") if claimed.approved else ("check",)
    problem = await runtime.hooks.refusal(tool, names, ctx, loaded, claimed.secrets)
    return _refused(problem) if problem else None


def _refused(problem: Problem) -> AttemptResult:
    return AttemptResult(
        AttemptOutcome.RETRY if problem.code == Code.CHECK_UNAVAILABLE else AttemptOutcome.REFUSED, problem
    )


async def _lacks_approval(
    runtime: Runtime, claim: Claim, claimed: ClaimedCall, ctx: Context, loaded: Arguments
) -> AttemptResult | None:
    """The tool may have been deployed anew since the call was admitted or approved."""
    tool = claim.tool
    if claimed.approved or claimed.covered:
        if _differs_from_approved(tool, claimed, loaded):
            return AttemptResult(AttemptOutcome.REFUSED, problems.CHANGED_SINCE_APPROVAL)
        if approval.still_stands(claimed.policy, tool.options):
            return None
    elif claimed.admitted_here or "approval_ttl" in claimed.policy:  # a dry run, or a bulk call that is yet to ask
        return None
    asked = await runtime.hooks.approval(tool, ctx, loaded, claimed.secrets)
    return AttemptResult(AttemptOutcome.UNAPPROVED, approval=asked) if asked else None


def _differs_from_approved(tool: Tool[..., Any], claimed: ClaimedCall, loaded: Arguments) -> bool:
    if "all_defaults" in claimed.policy:
        return not defaults.are_as_frozen(tool.signature, loaded, tool.secrets, claimed.stored)
    # Without frozen defaults, a write's digest still tells whether they are those of its admission.
    is_write = tool.options.effect is not Effect.READ
    return claimed.approved and is_write and defaults.digest_of(tool.signature, loaded) != claimed.digest


def result_of_error(
    error: BaseException, runtime: Runtime, claim: Claim, claimed: ClaimedCall, secrets: Secrets
) -> AttemptResult:
    tool, options = claim.tool, claim.tool.options
    if isinstance(error, ToolError):
        return AttemptResult(AttemptOutcome.FAILED, told(error, secrets))
    if isinstance(error, Retry):
        return AttemptResult(AttemptOutcome.RETRY, problems.BUSY, after=error.after)
    ancestors = error.lineage if isinstance(error, RemoteError) else lineage(type(error))
    name = ancestors[0].rpartition(".")[2]
    # Where both name an ancestor of the exception, the nearer one decides.
    retried, failed = ({lineage(kind)[0] for kind in kinds} for kinds in (options.retry_on, options.fail_on))
    for ancestor in ancestors:
        if ancestor in failed:
            return AttemptResult(AttemptOutcome.FAILED, problems.GAVE_UP, error=name)
        if ancestor in retried:
            return AttemptResult(AttemptOutcome.RETRY, problems.BUSY, error=name)
    transient = is_connection_error(error, ancestors)
    part = "undo" if claim.step == "undo" else "handler"
    traceback = runtime.hooks.unexpected(error, Place(part, tool.name, claimed.ref, claim.tenant), secrets)
    problem = problems.UNREACHABLE if transient else problems.CRASHED
    return AttemptResult(AttemptOutcome.RAISED, problem, transient=transient, error=name, traceback=traceback)


def pauses_for(claim: Claim, signal: Any) -> dict[str, float]:
    """The counts that a `Retry(after=)` pauses: by default the narrowest, so that one tenant's 429 is its own."""
    if not isinstance(signal, Retry) or not signal.after or not claim.limits:
        return {}
    if signal.limit:
        return {name: signal.after for limit, name in claim.limits if limit.name == signal.limit.name}
    scope = {name: (limit.narrow, bool(limit.per)) for limit, name in claim.limits}
    return {name: signal.after for name in scope if scope[name] == max(scope.values())}
