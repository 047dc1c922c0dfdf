"""Pruning receipts in the application's databases. Once its turn has ended, one loses its output, and later it goes."""

import asyncio
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.text import chance
from toolfleet_workers.execution.transactions import blocking
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger import retention
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.steps import STEP
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.transactional import receipts
from toolfleet_workers.transactional.receipts import Sql
from toolfleet_workers.transactional.stores import Store

T = TypeVar("T")

_PRUNE_EVERY = 60.0
_PATIENCE = 10.0
_PLACE = Place("pruning of receipts")


def stores_with_receipts(registry: Registry, queues: Collection[str]) -> set[Store]:
    """Only the workers that run a tool are sure to reach its database."""
    return {
        tool.binding.store for tool in registry.tools.values() if tool.has_receipts and tool.options.queue in queues
    }


async def keep_pruning(
    fleet: str, stores: Collection[Store], seconds: float, ledger: Database, hooks: Hooks, observers: Observers
) -> None:
    await asyncio.sleep(chance.uniform(1, 3))
    while True:
        for store in stores:
            try:
                await _prune(fleet, store, time.time() - seconds, ledger, hooks, only_body=False)
                await _prune(fleet, store, time.time(), ledger, hooks, only_body=True)
            except Exception as error:
                if not isinstance(error, LedgerUnavailable):
                    observers.raised(error, _PLACE)
        await asyncio.sleep(min(_PRUNE_EVERY, seconds) * chance.uniform(0.5, 1))


async def _prune(fleet: str, store: Store, cutoff: float, ledger: Database, hooks: Hooks, only_body: bool) -> None:
    async def in_store(work: Callable[[Sql], T]) -> T:
        def run() -> T:
            with store.watched(_PATIENCE) as sql:
                return work(sql)

        done: Any = await hooks.call(_PLACE, blocking(store, run), None)
        return done  # type: ignore[no-any-return]

    after = (0.0, "") if await in_store(receipts.has_table) else None
    while after:
        old = await in_store(
            partial(receipts.older_than, fleet=fleet, cutoff=cutoff, after=after, count=STEP, with_body=only_body)
        )
        identities = {ref: split_ref(ref.partition("/")[0])[0] for _, ref in old}
        still_open = await hooks.in_thread(ledger.query, retention.open_turns, set(identities.values()))
        await in_store(
            partial(
                receipts.delete,
                refs=[ref for ref, turn in identities.items() if turn not in still_open],
                only_body=only_body,
            )
        )
        after = old[-1] if len(old) == STEP else None
