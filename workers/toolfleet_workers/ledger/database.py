"""Connections and transactions."""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import orjson
import psycopg
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.tracing import untraced
from toolfleet_workers.ledger.payloads import PLAIN, Codec
from toolfleet_workers.ledger.postgresql import PostgresqlTx
from toolfleet_workers.ledger.sqlite import SqliteFile, SqliteTx
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.ledger.watchdog import Watchdog

T = TypeVar("T")

# The classes of PostgreSQL error that may pass: connection, rollback,
# resources, locks, shutdown, a read-only or timed-out transaction, a forgotten statement.
_TRANSIENT_SQLSTATES = ("08", "40", "53", "55", "57", "58", "25", "26")
_DRIVER_ERRORS = (psycopg.Error, sqlite3.Error)


class LedgerUnavailable(Exception):
    """The database is away or busy. A commit may have succeeded all the same."""


class Database:
    """The ledger's database, PostgreSQL or SQLite.

    patience: how long a transaction may take before its connection is taken for dead.
    stall: how long the server lets this process sit on locks in silence, as it would if it were paused.
    """

    def __init__(self, url: str | URL | None, patience: float = 300, stall: float = 30, codec: Codec = PLAIN) -> None:
        self._codec = codec
        self.url = _parse(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._patience = patience
        self._stall = stall
        self._closed = False
        # Threads queue on this lock, because SQLite's own makes them sleep and poll, which can starve one.
        self._sqlite_lock = threading.RLock() if self.is_sqlite else contextlib.nullcontext()
        self._watchdog = Watchdog()
        #: Set on a thread while it is in `_connect`: a function that puts a new connection under the watchdog.
        self._connecting = threading.local()
        self._writer = self._engine(prepare_threshold=2)
        self._reader = self._writer if self.is_sqlite else self._engine(prepare_threshold=None)

    @property
    def location(self) -> str:
        """The URL without credentials or options, for messages."""
        if self.is_sqlite:
            return str(self.url.database)
        return str(URL.create("postgresql", host=self.url.host, port=self.url.port, database=self.url.database))

    def direct(self, patience: float | None = None) -> contextlib.AbstractContextManager[Tx]:
        """Lends a connection on which each statement commits by itself."""
        return self._connection(self._reader, patience)

    def query(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function(tx, *args)` on a `direct` connection."""
        with self.direct() as tx:
            return function(tx, *args)

    @contextlib.contextmanager
    def transaction(self, large: bool = False, patience: float | None = None) -> Iterator[Tx]:
        """Runs a transaction. A `large` one has enough rows to be worth planning its statements afresh."""
        with self._connection(self._writer, patience) as tx:
            try:
                tx.begin(large, self._stall)
                yield tx
                tx.flush()
                tx.end(commit=True)
            except _DRIVER_ERRORS:
                raise
            except BaseException:
                if not tx.connection.invalidated:
                    try:
                        tx.end(commit=False)
                    except _DRIVER_ERRORS:
                        tx.connection.invalidate()
                raise

    def close(self) -> None:
        """A connection that a thread is still using is closed when that thread is done with it."""
        self._closed = True
        self._writer.pool.dispose()
        self._reader.pool.dispose()

    @contextlib.contextmanager
    def _connection(self, engine: Engine, patience: float | None) -> Iterator[Tx]:
        try:
            with untraced(), self._sqlite_lock, self._connect(engine, patience) as connection:
                try:
                    if self.is_sqlite:
                        yield SqliteTx(connection, self._codec)
                    else:
                        tx = PostgresqlTx(connection, self._codec)
                        with self._watchdog.watching(tx.driver.fileno(), patience or self._patience):
                            yield tx
                except _DRIVER_ERRORS:  # from statements that were sent to the driver directly
                    connection.invalidate()
                    raise
        except (exc.DBAPIError, exc.TimeoutError, *_DRIVER_ERRORS) as error:
            cause = getattr(error, "orig", error)
            if getattr(cause, "sqlite_errorname", None) == "SQLITE_NOTADB":
                raise ConfigurationError(f"{self.location} is not a SQLite database.") from None
            if not _is_transient(cause):
                raise
            reason = str(cause).strip().partition("\n")[0]
            raise LedgerUnavailable(f"Cannot use the ledger at {self.location}: {reason}") from None
        finally:
            if self._closed:
                self.close()

    def _connect(self, engine: Engine, patience: float | None) -> Connection:
        """Takes a connection from the pool. SQLAlchemy sets a new one up with queries, which need the watchdog too."""
        with contextlib.ExitStack() as stack:
            self._connecting.watch = lambda driver: stack.enter_context(
                self._watchdog.watching(driver.fileno(), patience or self._patience)
            )
            return engine.connect()

    def _engine(self, prepare_threshold: int | None) -> Engine:
        if self.is_sqlite:
            connect_args: dict[str, Any] = {"timeout": 30, "check_same_thread": False, "factory": SqliteFile}
        else:
            connect_args = {"connect_timeout": 5, "application_name": "toolfleet", "client_encoding": "utf8"}
            connect_args = {name: value for name, value in connect_args.items() if name not in self.url.query}
            connect_args["prepare_threshold"] = prepare_threshold
        engine = create_engine(
            self.url,
            connect_args=connect_args,
            isolation_level="AUTOCOMMIT",  # `transaction` begins and commits by itself
            pool_reset_on_return=None,
            pool_use_lifo=True,
            hide_parameters=True,
            json_serializer=lambda value: orjson.dumps(value).decode(),
            json_deserializer=orjson.loads,
        )
        if not self.is_sqlite:
            event.listen(engine, "connect", lambda driver, _: self._connecting.watch(driver), insert=True)
        return engine


def sqlite_url(path: str | Path) -> URL:
    return URL.create("sqlite", database=str(path))


def _is_transient(error: BaseException) -> bool:
    """Whether the same statements may well work later."""
    if isinstance(error, psycopg.Error):
        if error.sqlstate:
            return error.sqlstate.startswith(_TRANSIENT_SQLSTATES)
        return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
    if isinstance(error, sqlite3.Error):
        name = getattr(error, "sqlite_errorname", "")
        return name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN"))
    return True


def _parse(given: str | URL | None) -> URL:
    with contextlib.suppress(exc.ArgumentError, ValueError):
        url = make_url(given or "")
        if "@" in (url.host or "") + (url.database or "") and url.get_backend_name() != "sqlite":
            raise ConfigurationError("TOOLFLEET_DATABASE_URL is not a valid URL. Percent-encode its password.")
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
            return URL.create("sqlite", database=str(Path(url.database or "").resolve()))
    raise ConfigurationError(
        "This needs a ledger: set TOOLFLEET_DATABASE_URL, or database_url=, to postgresql://user:password@host/db "
        "or sqlite:///path/to/file.db."
    )
