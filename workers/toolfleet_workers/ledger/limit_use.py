"""Reading, up to a bound, the rows that limits and budgets have for each of their counts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Table, or_, select

from toolfleet_workers.ledger.schema import breakers, budgets, holds, pauses, workers
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.tx import Tx

#: The most rows that are read of one limit or budget from one table.
MOST = 20_000
_MOST_NAMES = 200


class Rows(NamedTuple):
    """By the name of a limit or a budget, the rows of its counts."""

    slots: dict[str, list[Any]]
    pauses: dict[str, list[Any]]
    open_breakers: dict[str, list[Any]]
    accounts: dict[str, list[Any]]
    #: Whether there may be more.
    is_cut: bool


def read(tx: Tx, fleet: str, scopes: Sequence[str] | None) -> Rows:
    """scopes: only the counts with one of these scopes."""
    in_window = budgets.c.renews_at.is_(None) | (budgets.c.renews_at > Clock())
    found = [
        _by_name(tx, fleet, scopes, table, where)
        for table, where in (
            (holds, holds.c.name.is_not(None)),
            (pauses, pauses.c.until > Clock()),
            (breakers, breakers.c.until.is_not(None)),
            (budgets, in_window),
        )
    ]
    is_cut = any(len(each) == _MOST_NAMES or MOST in map(len, each.values()) for each in found)
    return Rows(found[0], found[1], found[2], found[3], is_cut)


def worker_rows(tx: Tx, fleet: str) -> list[Any]:
    names = ("id", "name", "queues", "concurrency", "started_at", "expires_at", "draining")
    return list(tx.run(select(*(workers.c[n] for n in names)).where(workers.c.fleet == fleet).order_by(workers.c.name)))


def _by_name(tx: Tx, fleet: str, scopes: Sequence[str] | None, table: Table, where: Any) -> dict[str, list[Any]]:
    """Hops from name to name in the primary key. A count is named "<fleet>:<name>:<scope>"."""
    found: dict[str, list[Any]] = {}
    key, after = table.c.name, f"{fleet}:"
    names = select(key).where(key < f"{fleet};").order_by(key).limit(1)
    while len(found) < _MOST_NAMES and (first := tx.run(names.where(key > after)).scalar()):
        name = first.split(":")[1]
        start, after = f"{fleet}:{name}:", f"{fleet}:{name};"
        # An account's name goes on with "@" and its window, and "A" follows "@".
        ranges = [(start, after)] if scopes is None else [(start + scope, f"{start}{scope}A") for scope in scopes]
        in_ranges = or_(False, *((key >= low) & (key < high) for low, high in ranges))
        found[name] = list(tx.run(select(table).where(in_ranges, where).order_by(key).limit(MOST)))
    return found
