"""The last checks before a handler, and what an exception from a handler means."""

from typing import Any

from toolfleet_contracts import Code, Effect
from toolfleet_contracts.codes import Problem, Refused
from toolfleet_workers.dispatch.claims import Claim, Member
from toolfleet_workers.execution.connection_errors import is_connection_error
from toolfleet_workers.execution.hooks import told
from toolfleet_workers.execution.isolation import RemoteError
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.lifecycle import approval, problems
from toolfleet_workers.lifecycle.endings import Ending, How
from toolfleet_workers.telemetry.observer import Place
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.signals import Retry, ToolError, lineage
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.tool import HookName, Tool


async def vet(runtime: Runtime, claim: Claim, member: Member, ctx: Context) -> Ending | None:
    """None if the handler may be entered."""
    tool = claim.tool
    if member.in_doubt and tool.options.effect is Effect.WRITE:  # it was idempotent when last entered
        return Ending(How.REFUSED, problems.UNKNOWN)
    if not member.in_doubt and not tool.visible_to(member.actor):  # its roles have changed since admission
        return Ending(How.REFUSED, problems.not_available(tool.name))
    try:
        loaded = runtime.arguments(claim, member)
    except Refused as refused:
        return Ending(How.REFUSED, refused.problem._replace(message=member.secrets.safe_text(refused.problem.message)))
    except Exception as error:
        place = Place("arguments", tool.name, member.ref, claim.tenant)
        return Ending(How.RETRY, runtime.hooks.unchecked(error, place, member.secrets))
    if not member.in_doubt and (member.approved or member.covered or tool.options.may_need_approval):
        try:
            if ending := await _lacks_approval(runtime, claim, member, ctx, loaded):
                return ending
        except Exception as error:
            return _refused(runtime.hooks.verdict(error, "approval", tool, ctx, member.secrets))
    # An attempt in doubt may itself have changed what `check` looks at.
    if member.checked or not tool.hooks:
        return None
    names: tuple[HookName, ...] = ("authorize", "check") if member.approved else ("check",)
    problem = await runtime.hooks.refusal(tool, names, ctx, loaded, member.secrets)
    return _refused(problem) if problem else None


def _refused(problem: Problem) -> Ending:
    return Ending(How.RETRY if problem.code == Code.CHECK_UNAVAILABLE else How.REFUSED, problem)


async def _lacks_approval(
    runtime: Runtime, claim: Claim, member: Member, ctx: Context, loaded: Arguments
) -> Ending | None:
    """The tool may have been deployed anew since the call was admitted or approved."""
    tool = claim.tool
    if member.approved or member.covered:
        if _differs_from_approved(tool, member, loaded):
            return Ending(How.REFUSED, problems.CHANGED_SINCE_APPROVAL)
        if approval.still_stands(member.terms, tool.options):
            return None
    elif member.admitted_here or "approval_ttl" in member.terms:  # a dry run, or a bulk call that is yet to ask
        return None
    asked = await runtime.hooks.approval(tool, ctx, loaded, member.secrets)
    return Ending(How.UNAPPROVED, approval=asked) if asked else None


def _differs_from_approved(tool: Tool[..., Any], member: Member, loaded: Arguments) -> bool:
    if "all_defaults" in member.terms:
        return not defaults.are_as_frozen(tool.signature, loaded, tool.secrets, member.stored)
    # Without frozen defaults, a write's digest still tells whether they are those of its admission.
    is_write = tool.options.effect is not Effect.READ
    return member.approved and is_write and defaults.digest_of(tool.signature, loaded) != member.digest


def ending_of(error: BaseException, runtime: Runtime, claim: Claim, member: Member, secrets: Secrets) -> Ending:
    tool, options = claim.tool, claim.tool.options
    if isinstance(error, ToolError):
        return Ending(How.FAILED, told(error, secrets))
    if isinstance(error, Retry):
        return Ending(How.RETRY, problems.BUSY, after=error.after)
    ancestors = error.lineage if isinstance(error, RemoteError) else lineage(type(error))
    name = ancestors[0].rpartition(".")[2]
    # Where both name an ancestor of the exception, the nearer one decides.
    retried, failed = ({lineage(kind)[0] for kind in kinds} for kinds in (options.retry_on, options.fail_on))
    for ancestor in ancestors:
        if ancestor in failed:
            return Ending(How.FAILED, problems.GAVE_UP, error=name)
        if ancestor in retried:
            return Ending(How.RETRY, problems.BUSY, error=name)
    transient = is_connection_error(error, ancestors)
    part = "undo" if claim.step == "undo" else "handler"
    traceback = runtime.hooks.unexpected(error, Place(part, tool.name, member.ref, claim.tenant), secrets)
    problem = problems.UNREACHABLE if transient else problems.CRASHED
    return Ending(How.RAISED, problem, transient=transient, error=name, traceback=traceback)


def pauses_for(claim: Claim, signal: Any) -> dict[str, float]:
    """The counts that a `Retry(after=)` pauses: by default the narrowest, so that one tenant's 429 is its own."""
    if not isinstance(signal, Retry) or not signal.after or not claim.limits:
        return {}
    if signal.limit:
        return {name: signal.after for limit, name in claim.limits if limit.name == signal.limit.name}
    scope = {name: (limit.narrow, bool(limit.per)) for limit, name in claim.limits}
    return {name: signal.after for name in scope if scope[name] == max(scope.values())}
