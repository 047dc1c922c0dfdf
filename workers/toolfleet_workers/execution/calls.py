"""The steps of a single call: running it, previewing it in a dry run, reading it back, and undoing it."""

import asyncio
import json
import logging
from functools import partial
from typing import Any

from toolfleet_contracts import Effect
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.isolation import Children, ChildUnavailable
from toolfleet_workers.execution.pre_checks import pre_check
from toolfleet_workers.execution.transactions import Transactional
from toolfleet_workers.execution.wrapping import wrapped
from toolfleet_workers.ledger import turns
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.outputs import Output
from toolfleet_workers.tools.signals import Retry

log = logging.getLogger("toolfleet")


class OutputIsNotJson(Exception):
    """None of what a handler returned can be written as JSON."""


class EvidenceIsNotJson(Exception):
    """`read_back` returned something like a response or a query, which exists whether or not it found anything."""


async def run(fleet: str, children: Children, attempt: Attempt) -> Results:
    tool, claimed = attempt.claim.tool, attempt.calls[0]
    ctx = attempt.context(claimed)
    if refusal := await pre_check(attempt, claimed, ctx):
        return attempt.for_all(refusal)
    if tool.prepare:
        try:
            async with asyncio.timeout(tool.options.timeout):
                await tool.prepare()
        except (Retry, TimeoutError) as error:
            return attempt.for_all(AttemptResult(AttemptOutcome.RETRY, problems.BUSY, error=type(error).__name__))
    if tool.middleware or tool.needs:
        returned = await wrapped(attempt, claimed, ctx, partial(_enter, fleet, children, attempt, ctx), tool.middleware)
    else:
        returned = await _enter(fleet, children, attempt, ctx, {})
    if isinstance(returned, AttemptResult):
        return attempt.for_all(returned)
    output = returned if isinstance(returned, Output) else attempt.hooks.output(tool, returned, claimed.secrets)
    result = result_of_output(attempt, claimed, ctx, output)
    if "read_back" in tool.hooks:
        await confirm(attempt, claimed, ctx, result)
    return attempt.for_all(result)


def result_of_output(attempt: Attempt, claimed: ClaimedCall, ctx: Context, output: Output) -> AttemptResult:
    """A read is only its output, so it fails if that is lost. Any other call has had its effect, and succeeds."""
    tool, request_id = attempt.claim.tool, attempt.request_id(ctx)
    if output.unwritten:
        name = claimed.secrets.safe_text(output.unwritten)
        why = f"{tool.name} returned a {name}, which cannot be written as JSON. Return the data that it holds."
        log.warning("%s", why)
        if tool.options.effect is Effect.READ:
            failure = AttemptResult(AttemptOutcome.FAILED, problems.UNWRITABLE, request_id=request_id)
            failure.error, place = OutputIsNotJson.__name__, attempt.place("handler", claimed)
            failure.traceback = attempt.hooks.unexpected(OutputIsNotJson(why), place, claimed.secrets)
            return failure
    return AttemptResult(AttemptOutcome.SUCCEEDED, output=output, request_id=request_id)


async def _enter(fleet: str, children: Children, attempt: Attempt, ctx: Context, provided: dict[str, Any]) -> Any:
    tool, claimed = attempt.claim.tool, attempt.calls[0]
    if tool.options.isolation:
        return await _enter_in_child(children, attempt, claimed, ctx)
    if tool.binding:
        return await Transactional(fleet, attempt, claimed, ctx).run(provided)
    handler = tool.signature.bind(tool.handler, ctx, attempt.arguments(claimed))
    return await attempt.enter(ctx, partial(handler, **provided) if provided else handler, on_loop=tool.is_async)


async def _enter_in_child(children: Children, attempt: Attempt, claimed: ClaimedCall, ctx: Context) -> object:
    try:
        async with children.lend(attempt.claim.tool) as child:
            return await attempt.enter(ctx, lambda: child.call(ctx, claimed.stored, claimed.secrets), on_loop=True)
    except ChildUnavailable as error:
        traceback = attempt.hooks.unexpected(error, attempt.place("child process", claimed), claimed.secrets)
        return AttemptResult(AttemptOutcome.RETRY, problems.BUSY, error=type(error).__name__, traceback=traceback)


async def confirm(attempt: Attempt, claimed: ClaimedCall, ctx: Context, success: AttemptResult) -> None:
    """Adds `read_back`'s evidence to a success. If it finds none or fails, the call has still succeeded."""
    seen = await _look_upstream(attempt, claimed, ctx)
    success.evidence, success.error = seen.evidence, seen.error


async def read_back(fleet: str, attempt: Attempt) -> Results:
    claimed = attempt.calls[0]
    ctx = attempt.context(claimed)
    if not attempt.claim.tool.has_receipts:
        return attempt.for_all(await _look_upstream(attempt, claimed, ctx))
    try:
        found = await Transactional(fleet, attempt, claimed, ctx).read_back()
    except Exception as error:
        attempt.hooks.unexpected(error, attempt.place("receipt", claimed), claimed.secrets)
        found = AttemptResult(AttemptOutcome.RAISED, error=type(error).__name__)
    return attempt.for_all(result_of_output(attempt, claimed, ctx, found) if isinstance(found, Output) else found)


async def _look_upstream(attempt: Attempt, claimed: ClaimedCall, ctx: Context) -> AttemptResult:
    tool, hooks = attempt.claim.tool, attempt.hooks
    try:
        args = (await attempt.load(claimed)).args
        with attempt.in_hook():
            hook = hooks.ready(tool.hooks["read_back"][0], ctx)
            found = await hooks.call(attempt.place("read_back", claimed), hook, ctx, args)
        if _is_empty(found):
            return AttemptResult(AttemptOutcome.NOT_FOUND)
        output = hooks.output(tool, found, claimed.secrets)
        if output.unwritten:
            raise EvidenceIsNotJson
    except Exception as error:
        hooks.unexpected(error, attempt.place("read_back", claimed), claimed.secrets)
        return AttemptResult(AttemptOutcome.RAISED, error=type(error).__name__)
    request_id = attempt.request_id(ctx)
    return AttemptResult(AttemptOutcome.SUCCEEDED, output=output, evidence=output.shown, request_id=request_id)


def _is_empty(found: Any) -> bool:
    """An array or a table has no truth value, so a collection is asked for its length."""
    return len(found) == 0 if getattr(found, "ndim", 0) else not found


async def dry_run(attempt: Attempt) -> Results:
    claimed = attempt.calls[0]
    ctx = attempt.context(claimed)
    if refusal := await pre_check(attempt, claimed, ctx):
        return attempt.for_all(refusal)
    if isinstance(text := await preview(attempt, claimed, ctx), AttemptResult):
        return attempt.for_all(text)
    output = attempt.hooks.output(attempt.claim.tool, text, claimed.secrets) if text else None
    return attempt.for_all(AttemptResult(AttemptOutcome.DRY_RUN, output=output))


async def preview(attempt: Attempt, claimed: ClaimedCall, ctx: Context) -> str | AttemptResult | None:
    """Returns the text of the tool's `preview` hook, or the call's result if that hook raises."""
    tool, hooks, loaded = attempt.claim.tool, attempt.hooks, attempt.arguments(claimed)
    try:
        with attempt.in_hook():
            return await hooks.preview(tool, ctx, loaded, claimed.secrets)
    except Exception as error:
        return AttemptResult(AttemptOutcome.REFUSED, hooks.hook_failed(error, "preview", tool, ctx, claimed.secrets))


async def undo(database: Database, attempt: Attempt) -> Results:
    claimed = attempt.calls[0]
    if not (hook := attempt.claim.tool.hook("undo")):
        return attempt.for_all(AttemptResult(AttemptOutcome.FAILED, problems.GAVE_UP))
    ctx = attempt.context(claimed)
    ctx.idempotency_key += "-undo"
    text = claimed.output or "null"
    if claimed.truncated and (whole := await attempt.hooks.in_thread(database.query, turns.whole_output, claimed.ref)):
        text = whole.body
    args, output = (await attempt.load(claimed)).args, json.loads(text)
    returned = await attempt.enter(
        ctx, lambda: attempt.hooks.ready(hook, ctx, is_step=True)(ctx, args, output), on_loop=False
    )
    return attempt.for_all(returned if isinstance(returned, AttemptResult) else AttemptResult(AttemptOutcome.SUCCEEDED))
