"""What has been spent of budgets."""

from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal

from sqlalchemy import select

from toolfleet_workers.ledger.schema import budgets
from toolfleet_workers.ledger.sql import Clock, insert_rows
from toolfleet_workers.ledger.tx import Tx

_new = insert_rows(budgets, ["name", "spent", "cap", "renews_at"])
_LOCK = _new.on_conflict_do_update(index_elements=["name"], set_={"spent": budgets.c.spent}).returning(budgets)
_SAVE = _new.on_conflict_do_update(
    index_elements=["name"], set_={name: _new.excluded[name] for name in ("spent", "cap")}
)


@dataclass(slots=True)
class Account:
    """One count of a budget, in one window."""

    name: str
    spent: Decimal
    cap: Decimal
    renews_at: float | None


def account_name(count: str, renews_at: float | None) -> str:
    return f"{count}@{(renews_at and int(renews_at)) or ''}"


def lock(tx: Tx, names: Collection[str]) -> dict[str, Account]:
    rows = [(name, "0", "0", float(name.rpartition("@")[2] or 0) or None) for name in sorted(names)]
    return {name: Account(name, Decimal(spent), Decimal(cap), at) for name, spent, cap, at in tx.run_rows(_LOCK, rows)}


def save(tx: Tx, accounts: Collection[Account]) -> None:
    tx.run_rows(_SAVE, [(each.name, str(each.spent), str(each.cap), each.renews_at) for each in accounts])


def current(tx: Tx, fleet: str) -> dict[str, list[Account]]:
    """Returns, by budget, the accounts whose window is open."""
    found: dict[str, list[Account]] = {}
    is_open = budgets.c.renews_at.is_(None) | (budgets.c.renews_at > Clock())
    rows = select(budgets).where(budgets.c.name > f"{fleet}:", budgets.c.name < f"{fleet};", is_open)
    for name, spent, cap, at in tx.run(rows):
        found.setdefault(name.split(":")[1], []).append(Account(name, Decimal(spent), Decimal(cap), at))
    return found
