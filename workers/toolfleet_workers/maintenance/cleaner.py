"""The chores that every worker does now and then: purging, erasing and deleting turns, and finishing an upgrade."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from toolfleet_contracts.text import chance
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger import forgetting, migrations, retention
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.registry import Registry

_CLEAN_EVERY = 60.0
_UPGRADE_EVERY = 5.0
_DAY = 86400
_STEPS_A_TURN = 20

Chore = Literal["purged", "expired", "deleted", "erased"]


def clean(
    database: Database, fleet: str, retention_days: float, audit_days: float | None
) -> Iterator[tuple[Chore, int]]:
    """Does all that is due, in small transactions. After each it yields what it has done, and to how many.

    The chores take turns, so that one with no end of work holds up no other.
    """
    erased_up_to = 0

    def erase(tx: Tx) -> tuple[int, bool]:
        nonlocal erased_up_to
        count, erased_up_to = forgetting.erase_marked(tx, fleet, erased_up_to)
        return count, bool(erased_up_to)

    chores: list[tuple[Chore, Callable[[Tx], tuple[int, bool]]]] = [
        ("purged", partial(retention.purge, fleet=fleet, older_than=retention_days * _DAY)),
        ("purged", partial(retention.purge_early, fleet=fleet)),
        ("expired", partial(retention.drop_expired, fleet=fleet, older_than=retention_days * _DAY)),
    ]
    if audit_days is not None:
        chores.append(("deleted", partial(forgetting.forget_old, fleet=fleet, older_than=audit_days * _DAY)))
    more = True
    while more:
        more = False
        for name, chore in (*chores, ("erased", erase)):
            for _ in range(_STEPS_A_TURN):
                with database.transaction(large=True) as tx:
                    count, has_more = chore(tx)
                yield name, count
                if not has_more:
                    break
            more |= has_more


async def keep_cleaning(
    registry: Registry, settings: Settings, database: Database, hooks: Hooks, observers: Observers
) -> None:
    # The first run comes soon, so that a short-lived embedded worker cleans up too.
    await asyncio.sleep(chance.uniform(1, 3))
    upgrading = True
    while True:
        try:
            with contextlib.suppress(LedgerUnavailable):
                upgrading = upgrading and await hooks.in_thread(migrations.finish, database)
                steps, has_erased = clean(database, registry.name, settings.retention_days, settings.audit_days), False
                while done := await hooks.in_thread(next, steps, None):
                    has_erased |= done[0] == "erased" and done[1] > 0
                if has_erased:
                    await hooks.in_thread(database.scrub)
        except Exception as error:
            observers.raised(error, Place("purge"))
        shortest = min([settings.retention_days, *registry.catalog.retention.values()]) * _DAY
        await asyncio.sleep(
            min(_UPGRADE_EVERY if upgrading else _CLEAN_EVERY, max(shortest, 0.1)) * chance.uniform(0.5, 1)
        )
