"""The application's database, as a transactional tool uses it."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from toolfleet_workers.transactional import receipts
from toolfleet_workers.transactional.receipts import Sql
from toolfleet_workers.watchdog import Watchdog

T = TypeVar("T")

#: A serialization failure and a deadlock, after which the same transaction may well succeed.
_CONFLICTS = ("40001", "40P01")
_WATCHDOG = Watchdog()
#: While `Store.watched` opens a transaction: a function that puts a driver's connection under the watchdog.
_watch = ContextVar[Callable[[Any], None] | None]("toolfleet_watch", default=None)


class Open(Sql, Protocol):
    #: The database driver's own connection.
    driver: Any

    def call(self, handler: Callable[[Any], Any], kind: type | None) -> Any:
        """Calls `handler` with an object of this kind that works in the transaction, and evaluates what it returns."""


class Store(ABC):
    """All work on it is written as blocking code. For an async engine, `run` makes that code wait on the event loop."""

    is_async = False
    _has_table = False

    @abstractmethod
    def transaction(self, commit: bool = True) -> AbstractContextManager[Open]:
        """A transaction that is rolled back if its block raises."""

    @contextlib.contextmanager
    def watched(self, seconds: float, commit: bool = True) -> Iterator[Open]:
        """A `transaction` whose connection is shut down after so long. A silent one would keep its thread for ever."""
        with contextlib.ExitStack() as watches, contextlib.ExitStack() as stack:

            def watch(driver: Any) -> None:
                if hasattr(driver, "fileno"):
                    watches.callback(os.close, own := os.dup(driver.fileno()))  # the driver's may be closed and reused
                    watches.enter_context(_WATCHDOG.watching(own, seconds))

            token = _watch.set(watch)
            try:
                transaction = stack.enter_context(self.transaction(commit))
            finally:
                _watch.reset(token)
            watch(transaction.driver)
            yield transaction

    def run(self, work: Callable[[], T]) -> T | Awaitable[T]:
        return work()

    def prepare(self, transaction: Callable[[], AbstractContextManager[Open]]) -> None:
        """Makes the receipts' table if it is missing. If it is there, no right to create tables is needed."""
        if not self._has_table:
            with transaction() as sql:
                missing = not receipts.has_table(sql)
            if missing:
                with transaction() as sql:
                    receipts.make_table(sql)
            self._has_table = True

    def forget_table(self) -> None:
        self._has_table = False


def watch_new(driver: Any) -> None:
    """Watches a connection that is being set up, if that is for `Store.watched`."""
    if watch := _watch.get():
        watch(driver)


def is_conflict(error: BaseException | None) -> bool:
    """Whether the database has refused a transaction only because of another one."""
    while error:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        if state in _CONFLICTS or str(getattr(error, "sqlite_errorname", "")).startswith(
            ("SQLITE_BUSY", "SQLITE_LOCKED")
        ):
            return True
        error = error.__cause__
    return False
