"""The first step of a bulk call: running its generator and storing the list of items in the ledger.

The list is frozen from then on, so an approver decides on exactly the items that will run.
"""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from toolfleet_contracts import Code, NextStep, arguments
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.input_limits import MIB
from toolfleet_contracts.text import digest, storable
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.calls import preview
from toolfleet_workers.execution.pre_checks import pre_check
from toolfleet_workers.execution.wrapping import wrapped
from toolfleet_workers.ledger import bulk, forgetting
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.signals import Retry, ToolError
from toolfleet_workers.tools.tool import Bulk, Tool

_PAGE_BYTES = MIB
_NOT_KEPT = "The items of this bulk call are no longer kept."
_SAMPLES = 3
_END: Any = object()


class BulkList:
    def __init__(self, database: Database, max_items: int) -> None:
        self._database = database
        self._max_items = max_items

    async def expand(self, attempt: Attempt) -> Results:
        claimed, child = attempt.calls[0], bulk_of(attempt).child
        ctx = attempt.context(claimed)
        if refusal := await pre_check(attempt, claimed, ctx):
            return attempt.for_all(refusal)
        samples: list[str] = []

        async def enter(provided: dict[str, Any]) -> Any:
            return await attempt.enter(ctx, lambda: self._store_list(attempt, ctx, provided, samples), on_loop=True)

        count = await wrapped(attempt, claimed, ctx, enter, ())  # middleware wraps each item instead
        if isinstance(count, AttemptResult):
            return attempt.for_all(count)
        if isinstance(own := await preview(attempt, claimed, ctx), AttemptResult):
            return attempt.for_all(own)
        hiding = Secrets(child.secrets, claimed.secrets.values)
        shown = (storable(hiding.mask_arguments(json.loads(text)) or text, 300) for text in samples)
        listed = f"{count:,} calls to {child.name}" + (f", starting with: {', '.join(shown)}" if samples else "")
        text = "\n".join(filter(None, [own, listed]))
        if claimed.dry_run:
            output = attempt.hooks.output(attempt.claim.tool, text, claimed.secrets)
            return attempt.for_all(AttemptResult(AttemptOutcome.DRY_RUN, output=output))
        return attempt.for_all(AttemptResult(AttemptOutcome.FROZEN, preview=text, items=count))

    async def _store_list(self, attempt: Attempt, ctx: Context, provided: dict[str, Any], samples: list[str]) -> int:
        """Stores the items a page at a time, and returns their number. It adds the first few to `samples`."""
        claimed = attempt.calls[0]
        seen: set[bytes] = set()
        page: list[Frozen] = []
        child, to_approve = bulk_of(attempt).child, "approval_ttl" in claimed.policy
        size = 0

        async def store() -> None:
            if page and not claimed.dry_run:
                where = (claimed.ref, attempt.claim.token, len(seen) - len(page))
                await attempt.hooks.in_thread(self._database.query, bulk.add_page, *where, page)

        try:
            retry_of = claimed.policy.get("retry_of")
            source = self._failed_items(attempt, retry_of) if retry_of else _generated(attempt, ctx, provided)
            async for text in source:
                # Paged APIs repeat items when their data shifts between pages.
                mark = bytes.fromhex(digest(json.dumps(json.loads(text), sort_keys=True)))
                if mark in seen:
                    continue
                if len(seen) == self._max_items:
                    message = f"This covers more than {self._max_items:,} items (max_bulk_items). Narrow it down."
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

    async def _failed_items(self, attempt: Attempt, ref: str) -> AsyncIterator[str]:
        in_thread, query = attempt.hooks.in_thread, self._database.query
        for first in sorted(await in_thread(query, bulk.page_turns, ref)):
            for item in await in_thread(query, bulk.failed_items, ref, first):
                if item is None:
                    raise ToolError(Code.TOOL_FAILED, _NOT_KEPT)
                yield defaults.text_as_sent(item)
        # Pages are deleted after their bulk call, so if that is still there, none was missing.
        if await in_thread(query, forgetting.is_forgotten, split_ref(ref)[0]):
            raise ToolError(Code.TOOL_FAILED, _NOT_KEPT)


async def _generated(attempt: Attempt, ctx: Context, provided: dict[str, Any]) -> AsyncIterator[str]:
    tool = attempt.claim.tool
    pages = tool.signature.bind(tool.handler, ctx, attempt.arguments(attempt.calls[0]))(**provided)
    while True:
        if inspect.isasyncgen(pages):
            page = await anext(pages, _END)
        else:
            page = await attempt.hooks.in_thread(next, pages, _END, kind="handler")
        if page is _END:
            return
        if isinstance(page, Mapping | BaseModel | str) or not isinstance(page, Iterable):
            raise TypeError("A bulk tool yields pages: lists of its child's arguments.")
        for item in page:
            if not isinstance(item, Mapping | BaseModel):
                raise TypeError("Each item of a page is a dict of the child's arguments, or a pydantic model.")
            yield arguments.to_text(item.model_dump(by_alias=True) if isinstance(item, BaseModel) else dict(item))
        await asyncio.sleep(0)


def _with_defaults(child: Tool[..., Any], text: str) -> Frozen:
    """Returns an item's arguments as its handler will get them."""
    try:
        return defaults.freeze(child.signature, child.signature.load(text, json.loads(text)), child.secrets)
    except Exception:  # the item is invalid, and will be refused when it is admitted
        return Frozen(text, [])


def bulk_of(attempt: Attempt) -> Bulk:
    if (rule := attempt.claim.tool.bulk) is None:
        raise TypeError(f"{attempt.claim.tool.name} was a bulk tool when this call was admitted.")
    return rule
