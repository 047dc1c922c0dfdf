"""The second step of a bulk call: admitting its stored list as ordinary turns, one page to a turn.

The step runs again and again until every page has ended. It remembers nothing between runs, so it resumes after any
crash. `lifecycle.paging` decides what each run does, and `lifecycle.bulk` gives the call its result.
"""

import asyncio
import json
from collections.abc import Callable
from functools import partial

from toolfleet_contracts import Code
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import MAX_PRIORITY, Submit
from toolfleet_contracts.text import digest
from toolfleet_workers.admission import Admission, Inherited
from toolfleet_workers.drafts import Draft
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.bulk_list import bulk_of
from toolfleet_workers.execution.pre_checks import pre_check
from toolfleet_workers.ledger import bulk
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle import advance, paging
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.scheduling.transaction import Operation, Transaction
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.defaults import Frozen


class BulkPages:
    def __init__(self, database: Database, admission: Admission, submit: Callable[[Operation], None]) -> None:
        self._database = database
        self._admission = admission
        self._submit = submit

    async def gather(self, attempt: Attempt) -> Results:
        claimed, in_thread, query = attempt.calls[0], attempt.hooks.in_thread, self._database.query
        admitted = await in_thread(query, bulk.page_turns, claimed.ref)
        starting = not admitted and not paging.is_called_off(claimed.stop)
        if starting and (refusal := await pre_check(attempt, claimed, attempt.context(claimed))):
            return attempt.for_all(refusal)
        pages = await in_thread(query, bulk.page_starts, claimed.ref, claimed.frozen)
        plan = paging.plan(pages, admitted, claimed.stop)
        if plan.stop and plan.to_stop:
            await self._commit(_stop(plan.to_stop, plan.stop))
        for first in plan.to_admit:
            items = await in_thread(query, bulk.page, claimed.ref, claimed.frozen, first)
            with attempt.in_hook():
                draft = await self._draft(attempt, first, items)
                draft.stop = plan.stop
                if not plan.stop:
                    await self._admission.run_hooks(draft)
            await self._commit(Change((), lambda _: None, lambda _: None, draft))
        return attempt.for_all(plan.result)

    async def _draft(self, attempt: Attempt, first: int, items: list[Frozen]) -> Draft:
        claimed, rule = attempt.calls[0], bulk_of(attempt)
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
            priority=max(claimed.priority - 1, -MAX_PRIORITY),
            trace=dict(claimed.trace),
            metadata=json.loads(claimed.metadata or "null"),
        )
        policy = paging.item_policy(claimed.policy, claimed.approved)
        policy["item_of"] = attempt.claim.tool_name
        validation = self._admission.validation
        validate = partial(self._admission.validate, inherited=Inherited(policy, claimed.secrets))
        draft = validation.at_once(request, validate) or await validation.in_thread(request, validate)
        for call, item in zip(draft.calls, items, strict=True):
            if "all_defaults" in policy and not call.refusal:  # it runs with the defaults that the approver saw
                call.policy.pop("defaults", None)
                call.store(item)
                call.loaded = defaults.load(rule.child.signature, item) if item.paths else call.loaded
        draft.identity = digest("page", claimed.ref, str(first))
        draft.parent, draft.first_item = claimed.ref, first
        return draft

    async def _commit(self, change: Change[None]) -> None:
        self._submit(change)
        await asyncio.wrap_future(change.outcome)


def _stop(identities: list[str], reason: Code) -> Change[None]:
    def change(transaction: Transaction) -> None:
        for turn in filter(None, map(transaction.turns.get, identities)):
            if paging.overrides(reason, turn.stop):
                advance.stop(turn, reason, transaction.now)

    return Change(identities, change, lambda _: None)
