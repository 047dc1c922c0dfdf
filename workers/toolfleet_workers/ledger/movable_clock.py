"""A SQLite ledger whose clock can be moved on. Only `fleet.testing()` opens one, on a file of its own."""

import time
from pathlib import Path
from typing import Any

from sqlalchemy import Engine, event, func, select, update

from toolfleet_workers.ledger.database import Database, sqlite_url
from toolfleet_workers.ledger.schema import calls, notices, turns, workers
from toolfleet_workers.ledger.sql import EPOCH_DAY, Clock


class MovableLedger(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(sqlite_url(path))

    def move(self, seconds: float) -> None:
        """Leases move with the clock, and no other thread can read between the two."""
        with self.transaction(durable=False) as tx:
            tx.run(update(workers).values(expires_at=workers.c.expires_at + seconds))
            self.ahead += seconds

    def now(self) -> float:
        return time.time() + self.ahead

    def next_timer(self) -> float | None:
        """Returns when the next call, turn or notice falls due, of those that are not due yet."""
        columns = (calls.c.due_at, turns.c.wake_at, notices.c.due_at)
        with self.direct() as tx:
            found = [tx.run(select(func.min(column)).where(column > Clock())).scalar() for column in columns]
        return min(filter(None, found), default=None)

    def changes(self) -> int:
        """Returns a number that grows whenever a turn changes."""
        with self.direct() as tx:
            return int(tx.run(select(func.total(turns.c.revision + 1))).scalar_one())

    def _engine(self) -> Engine:
        def replace_clock(driver: Any, _: Any) -> None:
            # `Clock` is the only user of this function. A deterministic one is called once for a statement.
            driver.create_function("julianday", 1, lambda _: EPOCH_DAY + self.now() / 86400, deterministic=True)

        engine = super()._engine()
        event.listen(engine, "connect", replace_clock)
        return engine
