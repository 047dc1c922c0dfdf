"""Running a batch handler. Each call keeps its own checks and gets its own result."""

import asyncio
from dataclasses import replace
from typing import Any

from toolfleet_contracts import Actor, Effect
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.calls import confirm, result_of_output
from toolfleet_workers.execution.pre_checks import pre_check
from toolfleet_workers.execution.wrapping import Wrapping, wrapped
from toolfleet_workers.lifecycle import batches, problems
from toolfleet_workers.lifecycle.attempts import HARMLESS, AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.tools.batch import BatchItem
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.outputs import Output
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError

HOOKS_AT_ONCE = 16


async def run(attempt: Attempt) -> Results:
    claim, tool = attempt.claim, attempt.claim.tool
    ctx = attempt.context(claim.calls[0])
    ctx.actor, ctx.conversation, ctx.metadata = Actor(tenant=claim.tenant, id="toolfleet:batch"), None, {}
    ctx.idempotency_key, ctx.ref = claim.batch or "", ""
    refused, wrappings = list(await _pre_check_all(attempt)), dict[ClaimedCall, Wrapping]()
    if tool.middleware:
        left_out = dict(refused)
        passed = [claimed for claimed in claim.calls if claimed not in left_out]
        wrappings = {each: Wrapping(attempt, each, attempt.context(each), tool.middleware, False) for each in passed}
        for claimed in passed:
            if not await wrappings[claimed].proceeds():
                refused.append((claimed, _result_of(attempt, claimed, ctx, wrappings.pop(claimed).result(None))))
    returned: dict[ClaimedCall, Any] = {}
    try:
        if result := batches.refusal_of_all([result for _, result in refused], claim.calls[0].in_doubt):
            return attempt.for_all(result)
        if len(refused) == len(claim.calls):
            return refused
        if refused:
            await attempt.drop(refused)  # the ledger must know which calls are in the batch before it can be in doubt
        returned = await _enter(attempt, ctx)
    finally:
        for claimed, wrapping in wrappings.items():
            wrapping.answer(returned.get(claimed, AttemptResult(AttemptOutcome.NOT_ENTERED)))
    for claimed, wrapping in wrappings.items():
        await wrapping.proceeds()
        changed = wrapping.result(returned[claimed])
        # The calls of a batch that is sent again whole must all end alike.
        if not (isinstance(returned[claimed], AttemptResult) and tool.options.effect is Effect.IDEMPOTENT):
            returned[claimed] = changed
    results = _results(attempt, ctx, returned)
    if "read_back" in tool.hooks:
        await _confirm_all(attempt, [pair for pair in results if pair[1].outcome is AttemptOutcome.SUCCEEDED])
    return results


async def _enter(attempt: Attempt, ctx: Context) -> dict[ClaimedCall, Any]:
    """Returns, for each call, its item's output or else its `AttemptResult`."""
    tool, calls = attempt.claim.tool, attempt.calls
    items = [
        BatchItem(attempt.arguments(each).args, each.actor, each.ref, None, attempt.context(each)) for each in calls
    ]

    def answers(ended: AttemptResult) -> dict[ClaimedCall, Any]:
        """A call whose item has no answer gets `ended`."""
        if not batches.answers_count(ended, tool.options.effect, calls[0].in_doubt):
            return dict.fromkeys(calls, ended)
        return {each: _answer(attempt, each, item, ctx, ended) for each, item in zip(calls, items, strict=True)}

    def at_timeout(ended: AttemptResult) -> Results:
        # Until middleware and dependencies have seen an answer, it may yet be changed or rolled back.
        return attempt.for_all(ended) if tool.middleware or tool.needs else _results(attempt, ctx, answers(ended))

    async def enter(provided: dict[str, Any]) -> Any:
        # The handler gets a list of its own, which it may reorder or empty.
        return await attempt.enter(ctx, lambda: tool.handler(ctx, list(items), **provided), tool.is_async, at_timeout)

    ended = await wrapped(attempt, calls[0], ctx, enter, ())
    if not isinstance(ended, AttemptResult):
        return answers(
            AttemptResult(AttemptOutcome.UNANSWERED, problems.UNANSWERED, request_id=attempt.request_id(ctx))
        )
    if tool.needs and ended.outcome is not AttemptOutcome.DEFERRED and any(item.answer for item in items):
        # Its dependencies have seen the exception, and may have rolled back what the answered items did.
        return dict.fromkeys(
            calls, ended if ended.outcome not in HARMLESS else replace(ended, outcome=AttemptOutcome.UNANSWERED)
        )
    return answers(ended)


def _results(attempt: Attempt, ctx: Context, returned: dict[ClaimedCall, Any]) -> Results:
    results = [(claimed, _result_of(attempt, claimed, ctx, value)) for claimed, value in returned.items()]
    batches.share_longest_pause([result for _, result in results])
    return results


def _result_of(attempt: Attempt, claimed: ClaimedCall, ctx: Context, value: Any) -> AttemptResult:
    if isinstance(value, AttemptResult):
        return value
    output = value if isinstance(value, Output) else attempt.hooks.output(attempt.claim.tool, value, attempt.secrets)
    return result_of_output(attempt, claimed, ctx, output)


async def _pre_check_all(attempt: Attempt) -> Results:
    """Returns the calls that may not run, with their results."""
    calls, may_wait = attempt.calls, attempt.claim.tool.hooks or attempt.claim.tool.options.budgets
    results: list[AttemptResult | None] = []
    for start in range(0, len(calls), HOOKS_AT_ONCE):
        checks = [pre_check(attempt, each, attempt.context(each)) for each in calls[start : start + HOOKS_AT_ONCE]]
        results += await asyncio.gather(*checks) if may_wait else [await check for check in checks]
    return [(claimed, result) for claimed, result in zip(calls, results, strict=True) if result]


async def _confirm_all(attempt: Attempt, succeeded: Results) -> None:
    for start in range(0, len(succeeded), HOOKS_AT_ONCE):
        some = succeeded[start : start + HOOKS_AT_ONCE]
        await asyncio.gather(*(confirm(attempt, each, attempt.context(each), result) for each, result in some))


def _answer(attempt: Attempt, claimed: ClaimedCall, item: BatchItem[Any], ctx: Context, ended: AttemptResult) -> Any:
    if item.answer is None:
        return ended
    (answer,) = item.answer
    if not isinstance(answer, ToolError | Retry | Deferred):
        return answer
    result = attempt.result_of_error(answer, claimed, ctx)
    result.alone = True
    return result
