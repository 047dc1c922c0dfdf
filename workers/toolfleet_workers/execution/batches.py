"""Running a batch handler. Each call keeps its own checks and gets its own ending."""

import asyncio
from concurrent.futures import Future
from typing import Any

from toolfleet_contracts import Actor, Effect
from toolfleet_workers.dispatch.claims import Member
from toolfleet_workers.dispatch.operations import Settle
from toolfleet_workers.execution.attempt import Attempt, Endings
from toolfleet_workers.execution.calls import confirm
from toolfleet_workers.execution.vetting import vet
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.endings import Ending, How
from toolfleet_workers.tools.batch import BatchItem
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry, ToolError

_HOOKS_AT_ONCE = 16


async def run(attempt: Attempt) -> Endings:
    runtime, claim, tool = attempt.runtime, attempt.claim, attempt.claim.tool
    if (instead := await _vet_all(attempt)) is not None:
        return instead
    members = attempt.members
    items = [BatchItem(runtime.arguments(claim, member).args, member.actor, member.ref) for member in members]
    ctx = runtime.context(claim, members[0])
    ctx.actor, ctx.conversation = Actor(tenant=claim.tenant, id="toolfleet:batch"), None
    ctx.idempotency_key = claim.batch or ""

    def endings(otherwise: Ending) -> Endings:
        # An idempotent batch in doubt is sent again whole, so none of its members may leave it.
        again = otherwise.how in (How.RAISED, How.TIMED_OUT) or (otherwise.how is How.RETRY and members[0].in_doubt)
        if again and tool.options.effect is Effect.IDEMPOTENT:
            return attempt.all(otherwise)
        ended = [(m, _answer(attempt, m, item, ctx) or otherwise) for m, item in zip(members, items, strict=True)]
        # The items share an upstream, so none goes back to it before the longest pause that it asked for.
        if longest := max(ending.after or 0 for _, ending in ended):
            for _, ending in ended:
                if ending.how is How.RETRY:
                    ending.after = longest
        return ended

    # The handler gets a list of its own, which it may reorder or empty.
    returned = await attempt.enter(ctx, lambda: tool.handler(ctx, list(items)), tool.is_async, endings)
    unanswered = Ending(How.UNANSWERED, problems.UNANSWERED, request_id=attempt.request_id(ctx))
    ended = endings(returned if isinstance(returned, Ending) else unanswered)
    if "read_back" in tool.hooks:
        succeeded = [(member, ending) for member, ending in ended if ending.how is How.SUCCEEDED]
        for start in range(0, len(succeeded), _HOOKS_AT_ONCE):
            some = succeeded[start : start + _HOOKS_AT_ONCE]
            await asyncio.gather(*(confirm(attempt, m, runtime.context(claim, m), ending) for m, ending in some))
    return ended


async def _vet_all(attempt: Attempt) -> Endings | None:
    """Drop the members that may not run. Returns everyone's endings if the handler is not to be entered."""
    runtime, claim = attempt.runtime, attempt.claim
    verdicts: list[Ending | None] = []
    for start in range(0, len(claim.members), _HOOKS_AT_ONCE):
        checks = [
            vet(runtime, claim, m, runtime.context(claim, m)) for m in claim.members[start : start + _HOOKS_AT_ONCE]
        ]
        verdicts += await asyncio.gather(*checks) if claim.tool.hooks else [await check for check in checks]
    refused = [(member, verdict) for member, verdict in zip(claim.members, verdicts, strict=True) if verdict]
    if not refused:
        return None
    if claim.members[0].in_doubt:
        # Without one of its members, the batch would be a different request under the same key.
        return attempt.all(next((ending for _, ending in refused if ending.how is How.REFUSED), refused[0][1]))
    if len(refused) == len(claim.members):
        return refused
    # The ledger must know who is in the batch before it can be in doubt.
    recorded: Future[None] = Future()
    recorded.set_running_or_notify_cancel()
    runtime.record(Settle(claim, refused, exited=False, done=recorded))
    attempt.members = [member for member, verdict in zip(claim.members, verdicts, strict=True) if not verdict]
    await asyncio.wrap_future(recorded)
    return None


def _answer(attempt: Attempt, member: Member, item: BatchItem[Any], ctx: Context) -> Ending | None:
    if item.answer is None:
        return None
    (answer,) = item.answer
    if not isinstance(answer, ToolError | Retry):
        output = attempt.runtime.hooks.output(attempt.claim.tool, answer, attempt.secrets)
        return Ending(How.SUCCEEDED, output=output, request_id=attempt.request_id(ctx))
    ending = attempt.ending_of(answer, member, ctx)
    ending.alone = True
    return ending
