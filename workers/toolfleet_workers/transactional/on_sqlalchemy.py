"""Transactions on a SQLAlchemy engine, sync or async."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, NestedTransaction, StaticPool, event, text
from sqlalchemy.orm import Session
from sqlalchemy.util import await_, greenlet_spawn

from toolfleet_workers.tools.lazy import awaited, unrolled
from toolfleet_workers.transactional.stores import Open, Store, watch_new

T = TypeVar("T")

#: The level at which a transaction runs on an engine that is set to commit each statement, by dialect.
_USUAL_ISOLATION = {"postgresql": "READ COMMITTED", "sqlite": "SERIALIZABLE"}


class _LentConnection(Connection):
    """While it is lent to a handler, committing and rolling back act on a savepoint, and closing does nothing."""

    savepoint: NestedTransaction | None = None

    def begin(self) -> Any:
        return super().begin() if self.savepoint is None else self.begin_nested()

    def commit(self) -> None:
        if self.savepoint is None:
            super().commit()
        else:
            self._end_savepoints(NestedTransaction.commit)

    def rollback(self) -> None:
        if self.savepoint is None:
            super().rollback()
        else:
            self._end_savepoints(NestedTransaction.rollback)

    def close(self) -> None:
        if self.savepoint is None:
            super().close()

    def _end_savepoints(self, end: Callable[[NestedTransaction], None]) -> None:
        while innermost := self.get_nested_transaction():
            end(innermost)
        self.savepoint = self.begin_nested()


class _Transaction:
    def __init__(self, connection: _LentConnection, async_engine: Any) -> None:
        self._connection = connection
        self.driver: Any = connection.connection.driver_connection
        self._async_engine = async_engine
        self.is_postgresql = connection.dialect.name == "postgresql"

    def run(self, statement: str, **values: Any) -> Sequence[Sequence[Any]]:
        result = self._connection.execute(text(statement), values)
        return result.all() if result.returns_rows else ()

    def call(self, handler: Callable[[Any], Any], kind: type | None) -> Any:
        assert kind is not None
        connection, session = self._connection, None
        connection.savepoint = connection.begin_nested()
        try:
            db: Any = connection
            if self._async_engine:
                from sqlalchemy.ext.asyncio import AsyncConnection

                db = AsyncConnection(self._async_engine, connection)
            if not isinstance(db, kind):
                db = kind(bind=db, join_transaction_mode="create_savepoint", expire_on_commit=False)
                session = db.sync_session if self._async_engine else db
            returned = self._evaluated(handler(db))
            # After a failed flush the session has dropped its work and is inactive, so its commit raises.
            if session and not (session.is_active and connection.get_nested_transaction() is connection.savepoint):
                session.commit()
            elif session:
                session.flush()
            return returned
        finally:
            connection.savepoint = None

    def _evaluated(self, returned: Any) -> Any:
        return await_(awaited(returned)) if self._async_engine else unrolled(returned)


class SqlAlchemyStore(Store):
    def __init__(self, engine: Any) -> None:
        self.is_async = hasattr(engine, "sync_engine")
        self._async_engine = engine if self.is_async else None
        self._engine: Engine = engine.sync_engine if self.is_async else engine
        self._only_connection = threading.Lock()
        if not isinstance(self._engine, Engine):
            raise ValueError('database= takes a SQLAlchemy engine, or the alias of a Django database such as "default"')
        if self._engine.dialect.name not in _USUAL_ISOLATION:
            raise ValueError(
                f"its database is {self._engine.dialect.name}, and only PostgreSQL and SQLite are supported"
            )
        if not event.contains(self._engine, "connect", _on_connect):
            event.listen(self._engine, "connect", _on_connect, insert=True)

    def takes(self, kind: object) -> bool:
        """Whether a handler's parameter of this type can be given its transaction."""
        if not self.is_async:
            return isinstance(kind, type) and (kind is Connection or issubclass(kind, Session))
        from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

        return isinstance(kind, type) and (kind is AsyncConnection or issubclass(kind, AsyncSession))

    def is_session(self, kind: object) -> bool:
        """Whether this is a type of session or connection, sync or async."""
        kinds: tuple[type, ...] = (Session, Connection)
        if module := sys.modules.get("sqlalchemy.ext.asyncio"):
            kinds += (module.AsyncSession, module.AsyncConnection)
        return isinstance(kind, type) and issubclass(kind, kinds)

    def is_used_by(self, value: Any) -> bool:
        """Whether this is a session or a connection on this database, through any engine."""
        if not self.is_session(type(value)):
            return False
        value = getattr(value, "sync_session", value)
        binds = [value.bind, *value.binds.values()] if isinstance(value, Session) else [value]
        return any(each and _place(each.engine.url) == _place(self._engine.url) for each in binds)

    def run(self, work: Callable[[], T]) -> T | Awaitable[T]:
        return greenlet_spawn(work) if self.is_async else work()

    @contextlib.contextmanager
    def transaction(self, commit: bool = True) -> Iterator[Open]:
        with self._turn_on_connection(), contextlib.closing(_LentConnection(self._engine)) as connection:
            dialect, driver = connection.dialect, connection.connection.dbapi_connection
            if driver and dialect.detect_autocommit_setting(driver):
                connection.execution_options(isolation_level=_USUAL_ISOLATION[dialect.name])
            with connection.begin() as outermost:
                # Python's driver begins only at the first change, and releasing a savepoint before that would commit.
                if not commit and not getattr(connection.connection.driver_connection, "in_transaction", True):
                    connection.exec_driver_sql("BEGIN")
                yield _Transaction(connection, self._async_engine)
                if not commit:
                    outermost.rollback()

    @contextlib.contextmanager
    def _turn_on_connection(self) -> Iterator[None]:
        """A `StaticPool`, as tests use for a database in memory, would give all transactions the same connection."""
        if not isinstance(self._engine.pool, StaticPool):
            yield
            return
        while not self._only_connection.acquire(blocking=not self.is_async):
            await_(asyncio.sleep(0.005))
        try:
            yield
        finally:
            self._only_connection.release()


def _on_connect(connection: Any, _: Any) -> None:
    """SQLAlchemy queries an engine's first connection under a lock, so a silent one would hold up all later ones."""
    watch_new(getattr(connection, "driver_connection", connection))


def _place(url: URL) -> tuple[object, ...]:
    return url.host, url.port, url.database
