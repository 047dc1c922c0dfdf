"""The steps of a single call."""

import asyncio
import json

from toolfleet_workers.dispatch.claims import Member
from toolfleet_workers.execution.attempt import Attempt, Endings
from toolfleet_workers.execution.isolation import ChildUnavailable
from toolfleet_workers.execution.vetting import vet
from toolfleet_workers.ledger import turns
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.endings import Ending, How
from toolfleet_workers.telemetry.observer import Place
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.outputs import Output, only_names
from toolfleet_workers.tools.signals import Retry


class EvidenceIsNotJson(Exception):
    """`read_back` returned something like a response or a query, which is there whether or not it found anything."""


async def run(attempt: Attempt) -> Endings:
    runtime, claim, member = attempt.runtime, attempt.claim, attempt.claim.members[0]
    tool, ctx = claim.tool, runtime.context(claim, member)
    if refusal := await vet(runtime, claim, member, ctx):
        return attempt.all(refusal)
    loaded = runtime.arguments(claim, member)
    if tool.prepare:
        try:
            async with asyncio.timeout(tool.options.timeout):
                await tool.prepare()
        except (Retry, TimeoutError) as error:
            return attempt.all(Ending(How.RETRY, problems.BUSY, error=type(error).__name__))
    if tool.options.isolation:
        try:
            async with runtime.children.lend(tool) as child:
                returned = await attempt.enter(
                    ctx, lambda: child.call(ctx, member.stored, member.secrets), on_loop=True
                )
        except ChildUnavailable as error:
            traceback = runtime.hooks.unexpected(
                error, Place("child process", tool.name, member.ref, claim.tenant), member.secrets
            )
            return attempt.all(Ending(How.RETRY, problems.BUSY, error=type(error).__name__, traceback=traceback))
    else:
        returned = await attempt.enter(ctx, tool.signature.bind(tool.handler, ctx, loaded), tool.is_async)
    if isinstance(returned, Ending):
        return attempt.all(returned)
    output = returned if isinstance(returned, Output) else runtime.hooks.output(tool, returned, member.secrets)
    ending = Ending(How.SUCCEEDED, output=output, request_id=attempt.request_id(ctx))
    if "read_back" in tool.hooks:
        await confirm(attempt, member, ctx, ending)
    return attempt.all(ending)


async def confirm(attempt: Attempt, member: Member, ctx: Context, success: Ending) -> None:
    """Add `read_back`'s evidence to a success. Finding none, or failing, takes nothing away from it."""
    seen = await _look_upstream(attempt, member, ctx)
    success.evidence, success.error = seen.evidence, seen.error


async def read_back(attempt: Attempt) -> Endings:
    member = attempt.claim.members[0]
    return attempt.all(await _look_upstream(attempt, member, attempt.runtime.context(attempt.claim, member)))


async def _look_upstream(attempt: Attempt, member: Member, ctx: Context) -> Ending:
    runtime, claim = attempt.runtime, attempt.claim
    try:
        found = await runtime.hooks.call(claim.tool.hooks["read_back"], ctx, runtime.arguments(claim, member).args)
        if not found:
            return Ending(How.NOT_FOUND)
        output = runtime.hooks.output(claim.tool, found, member.secrets)
        if only_names(output, found):
            raise EvidenceIsNotJson
    except Exception as error:
        runtime.hooks.unexpected(error, Place("read_back", claim.tool.name, member.ref, claim.tenant), member.secrets)
        return Ending(How.RAISED, error=type(error).__name__)
    return Ending(How.SUCCEEDED, output=output, evidence=output.shown, request_id=attempt.request_id(ctx))


async def rehearse(attempt: Attempt) -> Endings:
    runtime, claim, member = attempt.runtime, attempt.claim, attempt.claim.members[0]
    ctx = runtime.context(claim, member)
    if refusal := await vet(runtime, claim, member, ctx):
        return attempt.all(refusal)
    loaded = runtime.arguments(claim, member)
    try:
        preview = await runtime.hooks.preview(claim.tool, ctx, loaded, member.secrets)
    except Exception as error:
        return attempt.all(
            Ending(How.REFUSED, runtime.hooks.verdict(error, "preview", claim.tool, ctx, member.secrets))
        )
    output = runtime.hooks.output(claim.tool, preview, member.secrets) if preview else None
    return attempt.all(Ending(How.REHEARSED, output=output))


async def undo(attempt: Attempt) -> Endings:
    runtime, claim, member = attempt.runtime, attempt.claim, attempt.claim.members[0]
    if not (hook := claim.tool.hooks.get("undo")):
        return attempt.all(Ending(How.FAILED, problems.GAVE_UP))
    ctx = runtime.context(claim, member)
    ctx.idempotency_key += "-undo"
    whole = await runtime.query(turns.whole_output, member.ref) if member.truncated else None
    args, output = (
        runtime.arguments(claim, member).args,
        json.loads(whole.body if whole else member.output or "null"),
    )
    returned = await attempt.enter(ctx, lambda: hook(ctx, args, output), on_loop=False)
    return attempt.all(returned if isinstance(returned, Ending) else Ending(How.SUCCEEDED))
