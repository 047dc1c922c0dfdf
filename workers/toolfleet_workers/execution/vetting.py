"""The last checks before a handler, and what an exception from a handler means."""

from typing import Any

from toolfleet_contracts import Code, Effect
from toolfleet_contracts.codes import Refused
from toolfleet_workers.dispatch.claims import Claim, Member
from toolfleet_workers.execution.connection_errors import is_connection_error
from toolfleet_workers.execution.hooks import told
from toolfleet_workers.execution.isolation import RemoteError
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.endings import Ending, How
from toolfleet_workers.telemetry.observer import Place
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry, ToolError, lineage
from toolfleet_workers.tools.tool import HookName


async def vet(runtime: Runtime, claim: Claim, member: Member, ctx: Context) -> Ending | None:
    """None if the handler may be entered."""
    tool = claim.tool
    if member.in_doubt and tool.options.effect is Effect.WRITE:  # it was idempotent when last entered
        return Ending(How.REFUSED, problems.UNKNOWN)
    try:
        loaded = runtime.arguments(claim, member)
    except Refused as refused:
        message = tool.safe_text(refused.problem.message, member.arguments)
        return Ending(How.REFUSED, refused.problem._replace(message=message))
    except Exception as error:
        return Ending(How.RETRY, runtime.hooks.unchecked(error, "arguments", tool, member.ref, claim.tenant))
    # An attempt in doubt may itself have changed what `check` looks at.
    if member.checked or not tool.hooks:
        return None
    names: tuple[HookName, ...] = ("authorize", "check") if member.approved else ("check",)
    if problem := await runtime.hooks.refusal(tool, names, ctx, loaded):
        return Ending(How.RETRY if problem.code == Code.CHECK_UNAVAILABLE else How.REFUSED, problem)
    return None


def ending_of(error: BaseException, runtime: Runtime, claim: Claim, member: Member) -> Ending:
    tool, options = claim.tool, claim.tool.options
    if isinstance(error, ToolError):
        return Ending(How.FAILED, told(error, tool, member.loaded))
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
    traceback = runtime.hooks.unexpected(error, Place(part, tool.name, member.ref, claim.tenant))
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
