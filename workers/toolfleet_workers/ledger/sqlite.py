"""The ledger in a SQLite file."""

import contextlib
import os
import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Executable, select
from sqlalchemy.dialects.sqlite import dialect

from toolfleet_workers.ledger.sql import ROWS, Clock, PerRow
from toolfleet_workers.ledger.tx import Mode, Rows, Tx

_NOW = select(Clock())


class SqliteFile(sqlite3.Connection):
    def __init__(self, database: str, *args: Any, **kwargs: Any) -> None:
        # The ledger holds arguments and results, so it is its owner's alone.
        with contextlib.suppress(OSError):
            os.close(os.open(database, os.O_CREAT | os.O_EXCL, 0o600))
        super().__init__(database, *args, **kwargs)
        self.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON")


class SqliteTx(Tx):
    _durable = True

    def begin(self, mode: Mode, guess_now: float | None = None) -> None:
        self._durable = mode.durable
        if not mode.durable:
            self.driver.execute("PRAGMA synchronous=NORMAL")
        self.driver.execute("BEGIN IMMEDIATE")
        self.now = self.connection.execute(_NOW).scalar_one()

    def flush(self) -> None:
        writes, self._writes = self._writes, {}
        for statement, rows in writes.items():
            self.run_rows(statement, rows)

    def commit(self) -> None:
        self.flush()
        self.driver.commit()
        self._ended()

    def roll_back(self) -> None:
        self.driver.rollback()
        self._ended()

    def run_each(self, statement: PerRow, rows: Rows, **parameters: Any) -> Sequence[Any]:
        each = (dict(zip(statement.parameters, row, strict=True)) for row in rows)
        return [found for values in each for found in self.run(statement.for_one, **values, **parameters)]

    def _run_rows(self, statement: Executable, rows: bytes, parameters: dict[str, Any]) -> Sequence[Any]:
        result = self.run(statement, **parameters, **{_rows_parameter(statement): rows.decode()})
        return result.all() if result.returns_rows else ()

    def _ended(self) -> None:
        if not self._durable:
            self.driver.execute("PRAGMA synchronous=FULL")


@lru_cache(maxsize=256)
def _rows_parameter(statement: Any) -> str:
    return next(str(name) for name in statement.compile(dialect=dialect()).params if name.startswith(ROWS))
