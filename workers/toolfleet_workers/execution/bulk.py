"""Bulk calls.

`expand` runs the tool's generator and freezes its list in the ledger. After any approval, `gather`
runs again and again: it admits the list as ordinary turns, a few pages ahead of the work, until
all have ended. It remembers nothing between runs, so it resumes after any crash. `lifecycle.bulk` sums them up.
"""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from toolfleet_contracts import Code, NextStep, Outcome, arguments
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.input_limits import MIB
from toolfleet_contracts.messages import Submit
from toolfleet_contracts.text import digest, storable
from toolfleet_workers.admission import Inherited
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.pre_checks import pre_check
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.ledger import bulk
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.lifecycle import advance
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.records import CALLED_OFF, Policy
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.signals import Retry, ToolError
from toolfleet_workers.tools.tool import Bulk, Tool

OPEN_PAGES = 16
_PAGE_BYTES = MIB
_SAMPLES = 3
_OF_APPROVAL = ("approvers", "approved_as", "all_defaults")
_END: Any = object()


async def expand(attempt: Attempt) -> Results:
    runtime, claim, claimed = attempt.runtime, attempt.claim, attempt.claim.calls[0]
    ctx, child = runtime.context(claim, claimed), _bulk(attempt).child
    if refusal := await pre_check(runtime, claim, claimed, ctx):
        return attempt.all(refusal)
    samples: list[str] = []
    count = await attempt.enter(ctx, lambda: _freeze(attempt, claimed, ctx, samples), on_loop=True)
    if isinstance(count, AttemptResult):
        return attempt.all(count)
    loaded = runtime.arguments(claim, claimed)
    try:
        own = await runtime.hooks.preview(claim.tool, ctx, loaded, claimed.secrets)
    except Exception as error:
        return attempt.all(
            AttemptResult(
                AttemptOutcome.REFUSED, runtime.hooks.verdict(error, "preview", claim.tool, ctx, claimed.secrets)
            )
        )
    hiding = Secrets(child.secrets, claimed.secrets.values)
    shown = (storable(hiding.mask_arguments(json.loads(text)) or text, 300) for text in samples)
    listed = f"{count:,} calls to {child.name}" + (f", starting with: {', '.join(shown)}" if samples else "")
    preview = "\n".join(filter(None, [own, listed]))
    if claimed.dry_run:
        return attempt.all(
            AttemptResult(AttemptOutcome.DRY_RUN, output=runtime.hooks.output(claim.tool, preview, claimed.secrets))
        )
    return attempt.all(AttemptResult(AttemptOutcome.FROZEN, preview=preview, items=count))


def _with_defaults(child: Tool[..., Any], text: str) -> Frozen:
    """An item as its handler will get it."""
    try:
        return defaults.freeze(child.signature, child.signature.load(text, json.loads(text)), child.secrets)
    except Exception:  # it is refused when it is admitted
        return Frozen(text, [])


async def _freeze(attempt: Attempt, claimed: ClaimedCall, ctx: Context, samples: list[str]) -> int:
    runtime, most = attempt.runtime, attempt.runtime.settings.max_bulk_items
    seen: set[bytes] = set()
    page: list[Frozen] = []
    child, to_approve = _bulk(attempt).child, "approval_ttl" in claimed.policy
    size = 0

    async def store() -> None:
        if page and not claimed.dry_run:
            await runtime.query(bulk.add_page, claimed.ref, attempt.claim.token, len(seen) - len(page), page)

    try:
        retry_of = claimed.policy.get("retry_of")
        source = _failed_items(runtime, retry_of) if retry_of else _generated(attempt, claimed, ctx)
        async for text in source:
            # Paged APIs repeat items when their data shifts between pages.
            mark = bytes.fromhex(digest(json.dumps(json.loads(text), sort_keys=True)))
            if mark in seen:
                continue
            if len(seen) == most:
                message = f"This covers more than {most:,} items (max_bulk_items). Narrow it down."
                raise ToolError(Code.TOO_MANY_ITEMS, message, NextStep.FIX_ARGUMENTS)
            seen.add(mark)
            page.append(item := _with_defaults(child, text) if to_approve else Frozen(text, []))
            size += len(item.text)
            if len(samples) < _SAMPLES:
                samples.append(item.text)
            if len(page) == bulk.PAGE_ITEMS or size > _PAGE_BYTES:
                await store()
                page, size = [], 0
        await store()
    except LedgerUnavailable:
        raise Retry from None
    return len(seen)


async def _generated(attempt: Attempt, claimed: ClaimedCall, ctx: Context) -> AsyncIterator[str]:
    runtime, tool = attempt.runtime, attempt.claim.tool
    pages = tool.signature.bind(tool.handler, ctx, runtime.arguments(attempt.claim, claimed))()
    while True:
        page = await (
            anext(pages, _END)
            if inspect.isasyncgen(pages)
            else runtime.hooks.in_thread(next, pages, _END, kind="handler")
        )
        if page is _END:
            return
        if isinstance(page, Mapping | BaseModel | str) or not isinstance(page, Iterable):
            raise TypeError("A bulk tool yields pages: lists of its child's arguments.")
        for item in page:
            if not isinstance(item, Mapping | BaseModel):
                raise TypeError("Each item of a page is a dict of the child's arguments, or a pydantic model.")
            yield arguments.to_text(item.model_dump(by_alias=True) if isinstance(item, BaseModel) else dict(item))
        await asyncio.sleep(0)


async def _failed_items(runtime: Runtime, ref: str) -> AsyncIterator[str]:
    for first in sorted(await runtime.query(bulk.page_turns, ref)):
        for item in await runtime.query(bulk.failed_items, ref, first):
            if item is None:
                raise ToolError(Code.TOOL_FAILED, "The items of this bulk call are no longer kept.")
            yield defaults.text_as_sent(item)


async def gather(attempt: Attempt) -> Results:
    runtime, claim, claimed = attempt.runtime, attempt.claim, attempt.claim.calls[0]
    admitted = await runtime.query(bulk.page_turns, claimed.ref)
    stop = Code(claimed.stop) if claimed.stop in CALLED_OFF else None
    if (
        not admitted
        and not stop
        and (refusal := await pre_check(runtime, claim, claimed, runtime.context(claim, claimed)))
    ):
        return attempt.all(refusal)
    stop = stop or next((Code(page.stop) for page in admitted.values() if page.stop), None)
    open_pages = [page for page in admitted.values() if page.outcome is Outcome.PENDING]
    if stop and (running := [page.identity for page in open_pages if not page.stop]):
        await _record(runtime, Change(running, lambda transaction: _stop(transaction, running, stop), lambda _: None))
    waiting = [
        first for first in await runtime.query(bulk.page_starts, claimed.ref, claimed.frozen) if first not in admitted
    ]
    # Pages that will never run are admitted too, as cancelled: then no stale worker can still start them.
    for first in (now := waiting[: OPEN_PAGES if stop else max(OPEN_PAGES - len(open_pages), 0)]):
        await _admit_page(attempt, claimed, first, stop)
    if open_pages or waiting:
        return attempt.all(AttemptResult(AttemptOutcome.GATHERING, after=0 if now or (stop and running) else None))
    return attempt.all(AttemptResult(AttemptOutcome.SUCCEEDED))


async def _admit_page(attempt: Attempt, claimed: ClaimedCall, first: int, stop: Code | None) -> None:
    runtime, rule = attempt.runtime, _bulk(attempt)
    items = await runtime.query(bulk.page, claimed.ref, claimed.frozen, first)
    request = Submit(
        id="bulk",
        actor=claimed.actor,
        conversation=claimed.conversation,
        turn=claimed.turn,
        calls=[
            ProposedCall(id=f"item-{n}", name=rule.child.name, arguments=defaults.text_as_sent(item))
            for n, item in enumerate(items, first)
        ],
        merge=rule.merge,
        trace=claimed.trace or {},
    )
    policy = Policy(covered=claimed.approved)
    if claimed.approved:
        policy |= {name: claimed.policy[name] for name in _OF_APPROVAL if name in claimed.policy}  # type: ignore[literal-required,typeddict-item]
    draft = runtime.admission.validate(request, Inherited(policy, claimed.secrets))
    for call, item in zip(draft.calls, items, strict=True):
        if "all_defaults" in policy and not call.refusal:
            call.policy.pop("defaults", None)
            call.store(item)
            call.loaded = defaults.load(rule.child.signature, item) if item.paths else call.loaded
    draft.identity = digest("page", claimed.ref, str(first))
    draft.parent, draft.first_item, draft.stop = claimed.ref, first, stop
    if not stop:
        await runtime.admission.run_hooks(draft)
    await _record(runtime, Change((), lambda _: None, lambda _: None, draft))


def _stop(transaction: Transaction, identities: list[str], reason: Code) -> None:
    for identity in identities:
        if not transaction.turns[identity].stop:
            advance.stop(transaction.turns[identity], reason, transaction.now)


async def _record(runtime: Runtime, change: Change[None]) -> None:
    runtime.record(change)
    await asyncio.wrap_future(change.outcome)


def _bulk(attempt: Attempt) -> Bulk:
    if (rule := attempt.claim.tool.bulk) is None:
        raise TypeError(f"{attempt.claim.tool.name} was a bulk tool when this call was admitted.")
    return rule
