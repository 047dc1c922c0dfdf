"""A connection in use. The ledger's queries are written against this interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Connection, CursorResult, Executable

from toolfleet_workers.ledger.guesses import Guesses
from toolfleet_workers.ledger.payloads import Codec
from toolfleet_workers.ledger.sql import PerRow

Rows = Sequence[Sequence[Any]]


class Mode(NamedTuple):
    """How a transaction runs. The times are in seconds, and the database itself enforces them."""

    #: Whether it has enough rows to be worth planning its statements afresh.
    large: bool
    #: Whether its commit waits for the disk.
    durable: bool
    #: How long a statement may wait for a lock, how long it may run, and how long the next one may take to come.
    lock_wait: float
    statement: float
    stall: float


class Tx(ABC):
    """Within `Database.transaction`, `now` is the database's clock at the start, and `began` the monotonic one."""

    def __init__(self, connection: Connection, codec: Codec) -> None:
        self.codec = codec
        self.connection = connection
        self.driver: Any = connection.connection.driver_connection
        self.now = self.began = 0.0
        #: It is set for as long as answers may be guessed, and not asked for.
        self.guesses: Guesses | None = None
        self._writes: dict[Executable, list[Sequence[Any]]] = {}

    def run(self, statement: Executable, **parameters: Any) -> CursorResult[*tuple[Any, ...]]:
        self.flush()
        return self.connection.execute(statement, parameters)

    def run_rows(self, statement: Executable, rows: Rows, **parameters: Any) -> Sequence[Any]:
        """Run a statement that reads `sql.given` rows, unless there are none."""
        return self._run_rows(statement, orjson.dumps(rows), parameters) if rows else ()

    def run_each(self, statement: PerRow, rows: Rows, **parameters: Any) -> Sequence[Any]:
        """Runs a statement for each of the rows, in one round trip, and returns all that they found."""
        return self.run_rows(statement.for_all, rows, **parameters)

    def write(self, statement: Executable, rows: Rows) -> None:
        """Like `run_rows`, but deferred until the next other statement or the commit.

        Writes that are deferred together must touch different rows: PostgreSQL gets them as one statement.
        """
        if rows:
            self._writes.setdefault(statement, []).extend(rows)

    @abstractmethod
    def flush(self) -> None:
        """Sends what has been deferred."""

    @abstractmethod
    def begin(self, mode: Mode, guess_now: float | None = None) -> None:
        """Begins, and sets `now`. Given a guess of that, it may go on guessing."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def roll_back(self) -> None: ...

    @abstractmethod
    def _run_rows(self, statement: Executable, rows: bytes, parameters: dict[str, Any]) -> Sequence[Any]:
        """Sends what has been deferred, and then the statement."""
