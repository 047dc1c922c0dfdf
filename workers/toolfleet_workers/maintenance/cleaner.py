"""The chores that every worker does now and then: purging old payloads, and finishing a schema upgrade."""

import asyncio
import contextlib

from toolfleet_contracts.text import chance
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger import migrations, retention
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers

_PURGE_EVERY = 600.0
_UPGRADE_EVERY = 5.0


async def keep_cleaning(
    fleet: str, retention_seconds: float, database: Database, hooks: Hooks, observers: Observers
) -> None:
    def purge_some() -> bool:
        with database.transaction() as tx:
            return retention.purge(tx, fleet, retention_seconds)[1]

    # The first run comes soon, so that a short-lived embedded worker cleans up too.
    await asyncio.sleep(chance.uniform(1, 3))
    upgrading = True
    while True:
        try:
            with contextlib.suppress(LedgerUnavailable):
                upgrading = upgrading and await hooks.in_thread(migrations.finish, database)
                while await hooks.in_thread(purge_some):
                    await asyncio.sleep(0.01)
        except Exception as error:
            observers.raised(error, Place("purge"))
        pause = min(_UPGRADE_EVERY if upgrading else _PURGE_EVERY, retention_seconds)
        await asyncio.sleep(pause * chance.uniform(0.5, 1))
