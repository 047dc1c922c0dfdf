"""Connections and transactions."""

import contextlib
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson
import psycopg
from sqlalchemy import URL, Connection, CursorResult, Engine, Executable, create_engine, exc, make_url, select

from toolfleet_contracts import ConfigurationError
from toolfleet_workers.ledger.sql import POSTGRESQL_CLOCK, Clock, as_one, for_postgresql

# Connection, rollback, resources, locks, shutdown, and a read-only or timed-out transaction.
_PASSING_SQLSTATES = ("08", "40", "53", "55", "57", "58", "25")
_NOW = select(Clock())


class LedgerUnavailable(Exception):
    """The database is away or busy. A commit may have succeeded all the same."""


class Tx:
    """A connection. Within `Database.transaction`, `now` is the database's clock at the start."""

    def __init__(self, connection: Connection, now: float = 0.0) -> None:
        self.connection = connection
        self.now = now
        self._writes: list[tuple[Executable, Sequence[Sequence[Any]]]] = []

    def run(self, statement: Executable, **parameters: Any) -> CursorResult[*tuple[Any, ...]]:
        if self._writes:
            self.flush()
        return self.connection.execute(statement, parameters)

    def bulk(self, statement: Executable, rows: Sequence[Sequence[Any]], **parameters: Any) -> Sequence[Any]:
        """Run a statement that reads `sql.given` rows, unless there are none."""
        if not rows:
            return ()
        self.flush()
        parameters["rows"] = orjson.dumps(rows).decode()
        if self.connection.dialect.name == "sqlite":
            result = self.run(statement, **parameters)
            return result.all() if result.returns_rows else ()
        text, names, constants = for_postgresql(statement)
        return self._send(text, [parameters.get(name, constants[name]) for name in names])

    def write(self, statement: Executable, rows: Sequence[Sequence[Any]]) -> None:
        """`bulk`, put off until the next other statement or the commit.

        Writes that are put off together must touch different rows: PostgreSQL gets them as one statement.
        """
        if rows:
            self._writes.append((statement, rows))

    def flush(self) -> None:
        writes, self._writes = self._writes, []
        if self.connection.dialect.name == "sqlite":
            for statement, rows in writes:
                self.bulk(statement, rows)
        elif writes:
            self._send(
                as_one(*(statement for statement, _ in writes)), [orjson.dumps(rows).decode() for _, rows in writes]
            )

    def _send(self, text: str, parameters: Sequence[Any]) -> Sequence[Any]:
        """Straight to the driver: these statements are most of an idle fleet's round trip."""
        driver: Any = self.connection.connection.driver_connection
        try:
            cursor = psycopg.RawCursor(driver).execute(text, parameters)
        except psycopg.Error:
            if driver.broken:
                self.connection.invalidate()
            raise
        return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else ()


class Database:
    """
    patience: how long a transaction may take before its connection is taken for dead.
    stall: how long the server lets this process sit on locks in silence, as it would if it were paused.
    """

    def __init__(self, url: str | URL | None, patience: float = 300, stall: float = 30) -> None:
        self.url = _parse(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._patience = patience
        self._closed = False
        # SQLite's own lock makes waiters sleep and poll, and so starves them.
        self._turnstile = threading.RLock() if self.is_sqlite else contextlib.nullcontext()
        self._watchdog = _Watchdog()
        self._writer = self._engine(prepare_threshold=2)
        self._reader = self._writer if self.is_sqlite else self._engine(prepare_threshold=None)
        self._begin = {large: _begin(stall, large) for large in (False, True)}

    @property
    def location(self) -> str:
        """The URL without credentials or options, for messages."""
        if self.is_sqlite:
            return str(self.url.database)
        return str(URL.create("postgresql", host=self.url.host, port=self.url.port, database=self.url.database))

    @contextlib.contextmanager
    def direct(self, patience: float | None = None) -> Iterator[Tx]:
        """A connection on which each statement commits by itself."""
        with self._connection(self._reader, patience) as connection:
            yield Tx(connection)

    @contextlib.contextmanager
    def transaction(self, large: bool = False) -> Iterator[Tx]:
        """large: it has enough rows to be worth planning its statements afresh."""
        with self._connection(self._writer, None) as connection:
            driver: Any = connection.connection.driver_connection
            try:
                if self.is_sqlite:
                    driver.execute("BEGIN IMMEDIATE")
                    now = connection.execute(_NOW).scalar_one()
                else:
                    cursor = driver.execute(self._begin[large], prepare=False)
                    cursor.nextset()
                    now = cursor.fetchone()[0]
                yield (tx := Tx(connection, now))
                tx.flush()
                driver.commit()
            except (psycopg.Error, sqlite3.Error):
                connection.invalidate()
                raise
            except BaseException:
                with contextlib.suppress(psycopg.Error, sqlite3.Error):
                    driver.rollback()
                raise

    def close(self) -> None:
        """A connection that a thread is still using is closed when that thread is done with it."""
        self._closed = True
        self._writer.pool.dispose()
        self._reader.pool.dispose()

    @contextlib.contextmanager
    def _connection(self, engine: Engine, patience: float | None) -> Iterator[Connection]:
        try:
            with self._turnstile, engine.connect() as connection:
                if self.is_sqlite:
                    yield connection
                else:
                    driver: Any = connection.connection.driver_connection
                    with self._watchdog.watching(driver.fileno(), patience or self._patience):
                        yield connection
        except (exc.DBAPIError, exc.TimeoutError, psycopg.Error, sqlite3.Error) as error:
            cause = getattr(error, "orig", error)
            if getattr(cause, "sqlite_errorname", None) == "SQLITE_NOTADB":
                raise ConfigurationError(f"{self.location} is not a SQLite database.") from None
            if not _passes(cause):
                raise
            reason = str(cause).strip().partition("\n")[0]
            raise LedgerUnavailable(f"Cannot use the ledger at {self.location}: {reason}") from None
        finally:
            if self._closed:
                self.close()

    def _engine(self, prepare_threshold: int | None) -> Engine:
        if self.is_sqlite:
            connect_args: dict[str, Any] = {"timeout": 30, "check_same_thread": False, "factory": _Sqlite}
        else:
            connect_args = {"connect_timeout": 5, "application_name": "toolfleet", "client_encoding": "utf8"}
            connect_args = {name: value for name, value in connect_args.items() if name not in self.url.query}
            connect_args["prepare_threshold"] = prepare_threshold
        return create_engine(
            self.url,
            connect_args=connect_args,
            isolation_level="AUTOCOMMIT",  # `transaction` begins and commits by itself
            pool_reset_on_return=None,
            pool_use_lifo=True,
            hide_parameters=True,
            json_serializer=lambda value: orjson.dumps(value).decode(),
            json_deserializer=orjson.loads,
        )


class _Sqlite(sqlite3.Connection):
    def __init__(self, database: str, *args: Any, **kwargs: Any) -> None:
        # The ledger holds arguments and results, so it is its owner's alone.
        with contextlib.suppress(OSError):
            os.close(os.open(database, os.O_CREAT | os.O_EXCL, 0o600))
        super().__init__(database, *args, **kwargs)
        self.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON")


class _Watchdog:
    """Shuts a socket whose server has gone silent; the driver would wait on it for ever."""

    def __init__(self) -> None:
        self._deadlines: dict[object, tuple[int, float]] = {}
        self._lock = threading.Lock()
        self._running = False

    @contextlib.contextmanager
    def watching(self, descriptor: int, seconds: float) -> Iterator[None]:
        watch = object()
        with self._lock:
            self._deadlines[watch] = (descriptor, time.monotonic() + seconds)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="toolfleet-watchdog", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._deadlines.pop(watch, None)

    def _run(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock:
                for watch, (descriptor, deadline) in list(self._deadlines.items()):
                    if deadline < time.monotonic():
                        del self._deadlines[watch]
                        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as silent:
                            silent.shutdown(socket.SHUT_RDWR)
                if not self._deadlines:
                    self._running = False
                    return


def _begin(stall: float, large: bool) -> str:
    """One round trip that begins, reads the clock, and sets what lasts only for this transaction.

    Every statement here finds its rows through an index. A prepared one keeps its plan, and if that
    was made while a table was empty, it would otherwise go on scanning the table as it grows.
    """
    settings = {
        **dict.fromkeys(["enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"], "off"),
        "plan_cache_mode": "force_custom_plan" if large else "force_generic_plan",
        "idle_in_transaction_session_timeout": str(int(stall * 1000)),
    }
    local = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    return f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {POSTGRESQL_CLOCK}, {local}"


def _passes(error: BaseException) -> bool:
    """Whether the same statements may well work later."""
    if isinstance(error, psycopg.Error):
        if error.sqlstate:
            return error.sqlstate.startswith(_PASSING_SQLSTATES)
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
