"""Connections and transactions."""

import contextlib
import selectors
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import orjson
import psycopg
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc

from toolfleet_producers.tracing import untraced
from toolfleet_workers.ledger import urls
from toolfleet_workers.ledger.compiled_cache import COMPILED_CACHE
from toolfleet_workers.ledger.errors import LedgerBlocked, LedgerFull, explain
from toolfleet_workers.ledger.errors import LedgerUnavailable as LedgerUnavailable
from toolfleet_workers.ledger.payloads import PLAIN, Codec
from toolfleet_workers.ledger.postgresql import PostgresqlTx
from toolfleet_workers.ledger.sqlite import SqliteFile, SqliteTx
from toolfleet_workers.ledger.tx import Mode, Tx
from toolfleet_workers.ledger.urls import sqlite_url as sqlite_url
from toolfleet_workers.watchdog import Watchdog

T = TypeVar("T")

_DRIVER_ERRORS = (psycopg.Error, sqlite3.Error)
_USED_AT = "toolfleet_used_at"
#: A connection that was in use less than this many seconds ago is not checked before its next use.
_JUST_USED = 0.02
_MOST_SPARE = 2


class Database:
    """The ledger's database, PostgreSQL or SQLite.

    patience: how long a transaction may take before its connection is taken for dead.
    stall: how long the server lets this process sit on locks in silence, as it would if it were paused.
    """

    #: The seconds by which its clock is ahead of the real one. Only a `MovableLedger` changes this.
    ahead = 0.0

    def __init__(self, url: str | URL | None, patience: float = 300, stall: float = 30) -> None:
        #: If it is set, it returns the codec for a connection that is being lent. See `encryption.use_keys`.
        self.codec_for: Callable[[Tx], Codec] | None = None
        self.url = urls.parse(url)
        self.location = urls.location(self.url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._patience = patience
        self._stall = stall
        self._closed = False
        # Threads queue on this lock, because SQLite's own makes them sleep and poll, which can starve one.
        self._sqlite_lock = threading.RLock() if self.is_sqlite else contextlib.nullcontext()
        self._watchdog = Watchdog()
        #: Set on a thread while it is in `_connect`: a function that puts a new connection under the watchdog.
        self._connecting = threading.local()
        # The pools are separate, so that queries cannot take every connection from the transactions.
        self._writer = self._engine()
        self._reader = self._writer if self.is_sqlite else self._engine()
        #: The writer's connections that are kept out of its pool, which takes as long as a statement to lend one.
        self._spare: list[Connection] = []

    def direct(self, patience: float | None = None) -> contextlib.AbstractContextManager[Tx]:
        """Lends a connection on which each statement commits by itself."""
        return self._connection(self._reader, patience)

    def query(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function(tx, *args)` on a `direct` connection."""
        with self.direct() as tx:
            return function(tx, *args)

    @contextlib.contextmanager
    def transaction(
        self,
        large: bool = False,
        patience: float | None = None,
        lock_wait: float | None = None,
        durable: bool = True,
        guess_now: float | None = None,
    ) -> Iterator[Tx]:
        """Runs a transaction. `Mode` explains the options. By default it waits for a lock for half of its patience.

        guess_now: the database's clock, or a little less. With it, the transaction may guess, and raise `WrongGuess`.
        """
        seconds = patience or self._patience
        mode = Mode(large, durable, lock_wait or seconds / 2, seconds, self._stall)
        with self._connection(self._writer, patience) as tx:
            try:
                tx.begin(mode, guess_now)
                tx.began = time.monotonic()
                yield self._with_codec(tx)  # again, since the keys may have changed while it waited to begin
                tx.commit()
            except BaseException:
                if not tx.connection.invalidated:
                    try:
                        tx.roll_back()
                    except _DRIVER_ERRORS:
                        tx.connection.invalidate()
                raise

    def scrub(self) -> None:
        """Leaves nothing in SQLite's files that has been overwritten or deleted.

        `secure_delete` is not enough: a row that has moved to another page leaves a copy behind.
        """
        if self.is_sqlite:
            with self.direct() as tx:
                tx.driver.execute("VACUUM")
            self.wipe_log()

    def wipe_log(self) -> None:
        """Empties SQLite's write-ahead log, which keeps old copies of what has been overwritten or deleted."""
        if self.is_sqlite:
            with self.direct() as tx:
                if tx.driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise LedgerBlocked(f"Another program is reading the ledger at {self.location}. Try again.")

    def close(self) -> None:
        """A connection that a thread is still using is closed when that thread is done with it."""
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._spare.pop().close()
        self._writer.pool.dispose()
        self._reader.pool.dispose()

    @contextlib.contextmanager
    def _connection(self, engine: Engine, patience: float | None) -> Iterator[Tx]:
        try:
            with untraced(), self._sqlite_lock:
                connection, keep = self._connect(engine, patience), False
                try:
                    if self.is_sqlite:
                        yield self._with_codec(SqliteTx(connection, PLAIN))
                    else:
                        tx = PostgresqlTx(connection, PLAIN)
                        # A commit is never cancelled: one that waits for its standby would then report success.
                        cancel = None if engine is self._writer else tx.cancel
                        with self._watchdog.watching(tx.driver.fileno(), patience or self._patience, cancel):
                            yield self._with_codec(tx)
                        keep = engine is self._writer and len(self._spare) < _MOST_SPARE
                except (exc.DBAPIError, *_DRIVER_ERRORS) as error:
                    # The server may have gone or become a standby, and a new connection finds the primary.
                    if not isinstance(self._explain(error), LedgerBlocked | LedgerFull | None):
                        connection.invalidate()
                    raise
                finally:
                    if keep and not (connection.invalidated or connection.in_transaction()):
                        connection.info[_USED_AT] = time.monotonic()
                        self._spare.append(connection)
                    else:
                        connection.close()
        except (exc.DBAPIError, exc.TimeoutError, *_DRIVER_ERRORS) as error:
            if explained := self._explain(error):
                raise explained from None
            raise
        finally:
            if self._closed:
                self.close()

    def _with_codec(self, tx: Tx) -> Tx:
        if self.codec_for:
            tx.codec = self.codec_for(tx)
        return tx

    def _explain(self, error: Exception) -> Exception | None:
        return explain(getattr(error, "orig", error), self.location)

    def _connect(self, engine: Engine, patience: float | None) -> Connection:
        """Takes a connection from the pool. SQLAlchemy sets a new one up with queries, which need the watchdog too."""
        if engine is self._writer and self._spare:
            with contextlib.suppress(IndexError):  # another thread has just taken it
                connection = self._spare.pop()
                if not _is_closed(connection.connection.driver_connection, connection.info):
                    return connection
                connection.invalidate()
                connection.close()
        with contextlib.ExitStack() as stack:
            self._connecting.watch = lambda driver: stack.enter_context(
                self._watchdog.watching(driver.fileno(), patience or self._patience)
            )
            return engine.connect()

    def _engine(self) -> Engine:
        if self.is_sqlite:
            connect_args: dict[str, Any] = {"timeout": 30, "check_same_thread": False, "factory": SqliteFile}
        else:
            connect_args = {"connect_timeout": 5, "application_name": "toolfleet", "client_encoding": "utf8"}
            connect_args = {name: value for name, value in connect_args.items() if name not in self.url.query}
            connect_args["prepare_threshold"] = None  # `PostgresqlTx` prepares statements where that is safe
        engine = create_engine(
            self.url,
            connect_args=connect_args,
            isolation_level="AUTOCOMMIT",  # `transaction` begins and commits by itself
            pool_reset_on_return=None,
            pool_use_lifo=True,
            hide_parameters=True,
            execution_options={"compiled_cache": COMPILED_CACHE},
            json_serializer=lambda value: orjson.dumps(value).decode(),
            json_deserializer=orjson.loads,
        )
        if not self.is_sqlite:
            event.listen(engine, "connect", lambda driver, _: self._connecting.watch(driver), insert=True)
            event.listen(engine, "checkin", lambda _, record: record.info.update({_USED_AT: time.monotonic()}))
            event.listen(engine, "checkout", _refuse_if_closed)
        return engine


def _refuse_if_closed(driver: Any, record: Any, _: Any) -> None:
    """Has the pool replace a connection that the server has closed."""
    if _is_closed(driver, record.info):
        raise exc.DisconnectionError


def _is_closed(driver: Any, info: dict[Any, Any]) -> bool:
    """Nothing else makes an idle connection readable."""
    if time.monotonic() - info.get(_USED_AT, time.monotonic()) <= _JUST_USED:
        return False
    with selectors.DefaultSelector() as selector:
        selector.register(driver.fileno(), selectors.EVENT_READ)
        return bool(selector.select(0))
