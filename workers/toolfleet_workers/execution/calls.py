"""The steps of a single call."""

import asyncio
import json

from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.isolation import ChildUnavailable
from toolfleet_workers.execution.pre_checks import pre_check
from toolfleet_workers.ledger import turns
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.observer import Place
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.outputs import Output, only_names
from toolfleet_workers.tools.signals import Retry


class EvidenceIsNotJson(Exception):
    """`read_back` returned something like a response or a query, which is there whether or not it found anything."""


async def run(attempt: Attempt) -> Results:
    runtime, claim, claimed = attempt.runtime, attempt.claim, attempt.claim.calls[0]
    tool, ctx = claim.tool, runtime.context(claim, claimed)
    if refusal := await pre_check(runtime, claim, claimed, ctx):
        return attempt.all(refusal)
    loaded = runtime.arguments(claim, claimed)
    if tool.prepare:
        try:
            async with asyncio.timeout(tool.options.timeout):
                await tool.prepare()
        except (Retry, TimeoutError) as error:
            return attempt.all(AttemptResult(AttemptOutcome.RETRY, problems.BUSY, error=type(error).__name__))
    if tool.options.isolation:
        try:
            async with runtime.children.lend(tool) as child:
                returned = await attempt.enter(
                    ctx, lambda: child.call(ctx, claimed.stored, claimed.secrets), on_loop=True
                )
        except ChildUnavailable as error:
            traceback = runtime.hooks.unexpected(
                error, Place("child process", tool.name, claimed.ref, claim.tenant), claimed.secrets
            )
            return attempt.all(
                AttemptResult(AttemptOutcome.RETRY, problems.BUSY, error=type(error).__name__, traceback=traceback)
            )
    else:
        returned = await attempt.enter(ctx, tool.signature.bind(tool.handler, ctx, loaded), tool.is_async)
    if isinstance(returned, AttemptResult):
        return attempt.all(returned)
    output = returned if isinstance(returned, Output) else runtime.hooks.output(tool, returned, claimed.secrets)
    result = AttemptResult(AttemptOutcome.SUCCEEDED, output=output, request_id=attempt.request_id(ctx))
    if "read_back" in tool.hooks:
        await confirm(attempt, claimed, ctx, result)
    return attempt.all(result)


async def confirm(attempt: Attempt, claimed: ClaimedCall, ctx: Context, success: AttemptResult) -> None:
    """Add `read_back`'s evidence to a success. Finding none, or failing, takes nothing away from it."""
    seen = await _look_upstream(attempt, claimed, ctx)
    success.evidence, success.error = seen.evidence, seen.error


async def read_back(attempt: Attempt) -> Results:
    claimed = attempt.claim.calls[0]
    return attempt.all(await _look_upstream(attempt, claimed, attempt.runtime.context(attempt.claim, claimed)))


async def _look_upstream(attempt: Attempt, claimed: ClaimedCall, ctx: Context) -> AttemptResult:
    runtime, claim = attempt.runtime, attempt.claim
    try:
        found = await runtime.hooks.call(claim.tool.hooks["read_back"], ctx, runtime.arguments(claim, claimed).args)
        if not found:
            return AttemptResult(AttemptOutcome.NOT_FOUND)
        output = runtime.hooks.output(claim.tool, found, claimed.secrets)
        if only_names(output, found):
            raise EvidenceIsNotJson
    except Exception as error:
        runtime.hooks.unexpected(error, Place("read_back", claim.tool.name, claimed.ref, claim.tenant), claimed.secrets)
        return AttemptResult(AttemptOutcome.RAISED, error=type(error).__name__)
    return AttemptResult(
        AttemptOutcome.SUCCEEDED, output=output, evidence=output.shown, request_id=attempt.request_id(ctx)
    )


async def dry_run(attempt: Attempt) -> Results:
    runtime, claim, claimed = attempt.runtime, attempt.claim, attempt.claim.calls[0]
    ctx = runtime.context(claim, claimed)
    if refusal := await pre_check(runtime, claim, claimed, ctx):
        return attempt.all(refusal)
    loaded = runtime.arguments(claim, claimed)
    try:
        preview = await runtime.hooks.preview(claim.tool, ctx, loaded, claimed.secrets)
    except Exception as error:
        return attempt.all(
            AttemptResult(
                AttemptOutcome.REFUSED, runtime.hooks.verdict(error, "preview", claim.tool, ctx, claimed.secrets)
            )
        )
    output = runtime.hooks.output(claim.tool, preview, claimed.secrets) if preview else None
    return attempt.all(AttemptResult(AttemptOutcome.DRY_RUN, output=output))


async def undo(attempt: Attempt) -> Results:
    runtime, claim, claimed = attempt.runtime, attempt.claim, attempt.claim.calls[0]
    if not (hook := claim.tool.hooks.get("undo")):
        return attempt.all(AttemptResult(AttemptOutcome.FAILED, problems.GAVE_UP))
    ctx = runtime.context(claim, claimed)
    ctx.idempotency_key += "-undo"
    whole = await runtime.query(turns.whole_output, claimed.ref) if claimed.truncated else None
    args, output = (
        runtime.arguments(claim, claimed).args,
        json.loads(whole.body if whole else claimed.output or "null"),
    )
    returned = await attempt.enter(ctx, lambda: hook(ctx, args, output), on_loop=False)
    return attempt.all(returned if isinstance(returned, AttemptResult) else AttemptResult(AttemptOutcome.SUCCEEDED))
