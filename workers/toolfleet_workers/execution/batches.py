"""Running a batch handler. Each call keeps its own checks and gets its own ending."""

import asyncio
from concurrent.futures import Future
from typing import Any

from toolfleet_contracts import Actor, Effect
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.calls import confirm
from toolfleet_workers.execution.pre_checks import pre_check
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.scheduling.operations import Settle
from toolfleet_workers.tools.batch import BatchItem
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry, ToolError

_HOOKS_AT_ONCE = 16


async def run(attempt: Attempt) -> Results:
    runtime, claim, tool = attempt.runtime, attempt.claim, attempt.claim.tool
    if (instead := await _pre_check_all(attempt)) is not None:
        return instead
    calls = attempt.calls
    items = [BatchItem(runtime.arguments(claim, claimed).args, claimed.actor, claimed.ref) for claimed in calls]
    ctx = runtime.context(claim, calls[0])
    ctx.actor, ctx.conversation = Actor(tenant=claim.tenant, id="toolfleet:batch"), None
    ctx.idempotency_key = claim.batch or ""

    def results(otherwise: AttemptResult) -> Results:
        # An idempotent batch in doubt is sent again whole, so none of its members may leave it.
        again = otherwise.outcome in (AttemptOutcome.RAISED, AttemptOutcome.TIMED_OUT) or (
            otherwise.outcome is AttemptOutcome.RETRY and calls[0].in_doubt
        )
        if again and tool.options.effect is Effect.IDEMPOTENT:
            return attempt.all(otherwise)
        ended = [(m, _answer(attempt, m, item, ctx) or otherwise) for m, item in zip(calls, items, strict=True)]
        # The items share an upstream, so none goes back to it before the longest pause that it asked for.
        if longest := max(result.after or 0 for _, result in ended):
            for _, result in ended:
                if result.outcome is AttemptOutcome.RETRY:
                    result.after = longest
        return ended

    # The handler gets a list of its own, which it may reorder or empty.
    returned = await attempt.enter(ctx, lambda: tool.handler(ctx, list(items)), tool.is_async, results)
    unanswered = AttemptResult(AttemptOutcome.UNANSWERED, problems.UNANSWERED, request_id=attempt.request_id(ctx))
    ended = results(returned if isinstance(returned, AttemptResult) else unanswered)
    if "read_back" in tool.hooks:
        succeeded = [(claimed, result) for claimed, result in ended if result.outcome is AttemptOutcome.SUCCEEDED]
        for start in range(0, len(succeeded), _HOOKS_AT_ONCE):
            some = succeeded[start : start + _HOOKS_AT_ONCE]
            await asyncio.gather(*(confirm(attempt, m, runtime.context(claim, m), result) for m, result in some))
    return ended


async def _pre_check_all(attempt: Attempt) -> Results | None:
    """Drop the members that may not run. Returns everyone's endings if the handler is not to be entered."""
    runtime, claim = attempt.runtime, attempt.claim
    verdicts: list[AttemptResult | None] = []
    for start in range(0, len(claim.calls), _HOOKS_AT_ONCE):
        checks = [
            pre_check(runtime, claim, m, runtime.context(claim, m)) for m in claim.calls[start : start + _HOOKS_AT_ONCE]
        ]
        verdicts += await asyncio.gather(*checks) if claim.tool.hooks else [await check for check in checks]
    refused = [(claimed, verdict) for claimed, verdict in zip(claim.calls, verdicts, strict=True) if verdict]
    if not refused:
        return None
    if claim.calls[0].in_doubt:
        # Without one of its members, the batch would be a different request under the same key.
        return attempt.all(
            next((result for _, result in refused if result.outcome is AttemptOutcome.REFUSED), refused[0][1])
        )
    if len(refused) == len(claim.calls):
        return refused
    # The ledger must know who is in the batch before it can be in doubt.
    recorded: Future[None] = Future()
    recorded.set_running_or_notify_cancel()
    runtime.record(Settle(claim, refused, exited=False, done=recorded))
    attempt.calls = [claimed for claimed, verdict in zip(claim.calls, verdicts, strict=True) if not verdict]
    await asyncio.wrap_future(recorded)
    return None


def _answer(attempt: Attempt, claimed: ClaimedCall, item: BatchItem[Any], ctx: Context) -> AttemptResult | None:
    if item.answer is None:
        return None
    (answer,) = item.answer
    if not isinstance(answer, ToolError | Retry):
        output = attempt.runtime.hooks.output(attempt.claim.tool, answer, attempt.secrets)
        return AttemptResult(AttemptOutcome.SUCCEEDED, output=output, request_id=attempt.request_id(ctx))
    result = attempt.result_of_error(answer, claimed, ctx)
    result.alone = True
    return result
