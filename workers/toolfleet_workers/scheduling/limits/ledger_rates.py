"""Counting rates in the ledger, so that embedded workers which share one share their rates too, without Redis."""

import time
from collections.abc import Sequence

from toolfleet_workers.ledger import limit_counts
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.scheduling.limits.rate_stores import Counted, SharedRates, Wanted


class LedgerRates(SharedRates):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    def count(self, stage: str, wanted: Sequence[Wanted], horizon: float, tx: Tx | None) -> list[Counted] | None:
        if tx:
            return _count(tx, stage, wanted, horizon)
        try:
            with self._database.transaction(durable=False) as own:
                return _count(own, stage, wanted, horizon)
        except LedgerUnavailable:
            return None


def _count(tx: Tx, stage: str, wanted: Sequence[Wanted], horizon: float) -> list[Counted]:
    stored = limit_counts.lock_rates(
        tx, {f"{stage}.{rate.name}{rate.version}" for rates, _ in wanted for rate in rates}
    )
    asked = time.monotonic()
    now, idle_at, counts = tx.now + asked - tx.began, dict(stored), []
    for rates, count in wanted:
        named, offsets = {f"{stage}.{rate.name}{rate.version}": rate for rate in rates}, list[float]()
        while True:
            allowed = [idle_at[name] - (rate.burst - 1) * rate.interval for name, rate in named.items()]
            at = max(now, *allowed)
            if len(offsets) == count or at - now > horizon:
                break
            offsets.append(at - now)
            idle_at |= {name: max(idle_at[name], at) + rate.interval * rate.cost for name, rate in named.items()}
        counts.append(Counted(offsets, at - now, allowed.index(max(allowed)), asked))
    limit_counts.save_rates(tx, {name: at for name, at in idle_at.items() if at != stored[name]})
    return counts
