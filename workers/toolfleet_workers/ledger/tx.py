"""A connection in use: what the ledger's queries are written against."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import orjson
from sqlalchemy import Connection, CursorResult, Executable

Rows = Sequence[Sequence[Any]]


class Tx(ABC):
    """Within `Database.transaction`, `now` is the database's clock at the start."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.driver: Any = connection.connection.driver_connection
        self.now = 0.0
        self._writes: list[tuple[Executable, Rows]] = []

    def run(self, statement: Executable, **parameters: Any) -> CursorResult[*tuple[Any, ...]]:
        self.flush()
        return self.connection.execute(statement, parameters)

    def bulk(self, statement: Executable, rows: Rows, **parameters: Any) -> Sequence[Any]:
        """Run a statement that reads `sql.given` rows, unless there are none."""
        if not rows:
            return ()
        self.flush()
        return self._bulk(statement, orjson.dumps(rows), parameters)

    def write(self, statement: Executable, rows: Rows) -> None:
        """`bulk`, put off until the next other statement or the commit.

        Writes that are put off together must touch different rows: PostgreSQL gets them as one statement.
        """
        if rows:
            self._writes.append((statement, rows))

    def flush(self) -> None:
        if self._writes:
            writes, self._writes = self._writes, []
            self._write([statement for statement, _ in writes], [orjson.dumps(rows) for _, rows in writes])

    @abstractmethod
    def begin(self, large: bool, stall: float) -> None:
        """Begin, and set `now`."""

    @abstractmethod
    def end(self, commit: bool) -> None: ...

    @abstractmethod
    def _bulk(self, statement: Executable, rows: bytes, parameters: dict[str, Any]) -> Sequence[Any]: ...

    @abstractmethod
    def _write(self, statements: Sequence[Executable], rows: Sequence[bytes]) -> None: ...
