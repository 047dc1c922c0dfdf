"""Running a batch handler. Each call keeps its own checks and gets its own result."""

import asyncio
from typing import Any

from toolfleet_contracts import Actor
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.calls import confirm, result_of_output
from toolfleet_workers.execution.pre_checks import pre_check
from toolfleet_workers.lifecycle import batches, problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.tools.batch import BatchItem
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError

HOOKS_AT_ONCE = 16


async def run(attempt: Attempt) -> Results:
    claim, tool = attempt.claim, attempt.claim.tool
    if refused := await _pre_check_all(attempt):
        if result := batches.refusal_of_all([result for _, result in refused], claim.calls[0].in_doubt):
            return attempt.for_all(result)
        if len(refused) == len(claim.calls):
            return refused
        await attempt.drop(refused)  # the ledger must know which calls are in the batch before it can be in doubt
    calls = attempt.calls
    items = [
        BatchItem(attempt.arguments(each).args, each.actor, each.ref, None, attempt.context(each)) for each in calls
    ]
    ctx = attempt.context(calls[0])
    ctx.actor, ctx.conversation = Actor(tenant=claim.tenant, id="toolfleet:batch"), None
    ctx.idempotency_key, ctx.ref = claim.batch or "", ""

    def results_given(ended: AttemptResult) -> Results:
        """Returns each call's result: its item's answer, or `ended` if it has none."""
        if not batches.answers_count(ended, tool.options.effect, calls[0].in_doubt):
            return attempt.for_all(ended)
        each = [_answer(attempt, claimed, item, ctx) or ended for claimed, item in zip(calls, items, strict=True)]
        batches.share_longest_pause(each)
        return list(zip(calls, each, strict=True))

    # The handler gets a list of its own, which it may reorder or empty.
    returned = await attempt.enter(ctx, lambda: tool.handler(ctx, list(items)), tool.is_async, results_given)
    unanswered = AttemptResult(AttemptOutcome.UNANSWERED, problems.UNANSWERED, request_id=attempt.request_id(ctx))
    results = results_given(returned if isinstance(returned, AttemptResult) else unanswered)
    if "read_back" in tool.hooks:
        await _confirm_all(attempt, [pair for pair in results if pair[1].outcome is AttemptOutcome.SUCCEEDED])
    return results


async def _pre_check_all(attempt: Attempt) -> Results:
    """Returns the calls that may not run, with their results."""
    calls = attempt.calls
    results: list[AttemptResult | None] = []
    for start in range(0, len(calls), HOOKS_AT_ONCE):
        checks = [pre_check(attempt, each, attempt.context(each)) for each in calls[start : start + HOOKS_AT_ONCE]]
        results += await asyncio.gather(*checks) if attempt.claim.tool.hooks else [await check for check in checks]
    return [(claimed, result) for claimed, result in zip(calls, results, strict=True) if result]


async def _confirm_all(attempt: Attempt, succeeded: Results) -> None:
    for start in range(0, len(succeeded), HOOKS_AT_ONCE):
        some = succeeded[start : start + HOOKS_AT_ONCE]
        await asyncio.gather(*(confirm(attempt, each, attempt.context(each), result) for each, result in some))


def _answer(attempt: Attempt, claimed: ClaimedCall, item: BatchItem[Any], ctx: Context) -> AttemptResult | None:
    if item.answer is None:
        return None
    (answer,) = item.answer
    if not isinstance(answer, ToolError | Retry | Deferred):
        output = attempt.hooks.output(attempt.claim.tool, answer, attempt.secrets)
        return result_of_output(attempt, claimed, ctx, output)
    result = attempt.result_of_error(answer, claimed, ctx)
    result.alone = True
    return result
