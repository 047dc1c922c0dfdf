"""The steps of a deferred call: polling its work, and cancelling it."""

import json
from dataclasses import dataclass
from typing import Any

from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.calls import result_of_output
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.hooks import HookName


@dataclass(frozen=True, slots=True)
class Unknown:
    """A poll returns this when asking again is of no use, and nothing shows what the work has changed.

    A write is then `unknown` at once, with the code `cause` in its audit trail, and a read has failed.
    """

    cause: str


async def poll(attempt: Attempt) -> Results:
    claimed = attempt.calls[0]
    ctx = attempt.context(claimed)
    returned = await _enter(attempt, ctx, "poll")
    if returned is None:  # as from a hook that has fallen off its end, which must not count as a success
        returned = AttemptResult(AttemptOutcome.NOT_FOUND)
    elif isinstance(returned, Unknown):
        returned = AttemptResult(AttemptOutcome.UNANSWERED, problems.UNANSWERED._replace(code=returned.cause))
    elif not isinstance(returned, AttemptResult):
        output = attempt.hooks.output(attempt.claim.tool, returned, claimed.secrets)
        returned = result_of_output(attempt, claimed, ctx, output)
    return attempt.for_all(returned)


async def cancel(attempt: Attempt) -> Results:
    returned = await _enter(attempt, attempt.context(attempt.calls[0]), "cancel")
    if not isinstance(returned, AttemptResult):
        returned = AttemptResult(AttemptOutcome.SUCCEEDED if returned is True else AttemptOutcome.FAILED)
    return attempt.for_all(returned)


async def _enter(attempt: Attempt, ctx: Context, name: HookName) -> Any:
    claimed = attempt.calls[0]
    if not (hook := attempt.claim.tool.hook(name)):  # a deploy has removed it
        return AttemptResult(AttemptOutcome.RETRY, problems.BUSY)
    args, job = (await attempt.load(claimed)).args, json.loads(claimed.job or "null")
    return await attempt.enter(ctx, lambda: attempt.hooks.ready(hook, ctx, is_step=True)(ctx, args, job), on_loop=False)
