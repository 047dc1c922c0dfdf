"""What has been spent of budgets."""

from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from sqlalchemy import Numeric, Text, cast, func, select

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


class Use(NamedTuple):
    """A budget's accounts in their current window."""

    counts: int
    spent: Decimal
    used_up: int
    fullest: Account


def account_name(count: str, renews_at: float | None) -> str:
    return f"{count}@{(renews_at and int(renews_at)) or ''}"


def lock(tx: Tx, names: Collection[str]) -> dict[str, Account]:
    rows = [(name, "0", "0", float(name.rpartition("@")[2] or 0) or None) for name in sorted(names)]
    return {name: Account(name, Decimal(spent), Decimal(cap), at) for name, spent, cap, at in tx.run_rows(_LOCK, rows)}


def save(tx: Tx, accounts: Collection[Account]) -> None:
    tx.run_rows(_SAVE, [(each.name, str(each.spent), str(each.cap), each.renews_at) for each in accounts])


def use(tx: Tx, fleet: str) -> dict[str, Use]:
    """Sums up, by budget, the accounts whose window is open. There may be millions, so the database does that."""
    found, after = {}, f"{fleet}:"
    is_open = budgets.c.renews_at.is_(None) | (budgets.c.renews_at > Clock())
    spent, cap = (cast(column, Numeric(asdecimal=False)) for column in (budgets.c.spent, budgets.c.cap))
    totals = select(func.count(), cast(func.sum(spent), Text), func.count().filter(spent >= cap))
    names = select(budgets.c.name).where(budgets.c.name < f"{fleet};").order_by(budgets.c.name).limit(1)
    while first := tx.run(names.where(budgets.c.name > after)).scalar():
        name = first.split(":")[1]
        its_own = (budgets.c.name >= first, budgets.c.name < (after := f"{fleet}:{name};"), is_open)
        if fullest := tx.run(select(budgets).where(*its_own).order_by(spent.desc()).limit(1)).first():
            count, total, used_up = tx.run(totals.where(*its_own)).one()
            account = Account(fullest.name, Decimal(fullest.spent), Decimal(fullest.cap), fullest.renews_at)
            found[name] = Use(count, account.spent if count == 1 else Decimal(total or 0), used_up, account)
    return found
