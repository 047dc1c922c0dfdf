"""The application's database, as a transactional tool uses it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from toolfleet_workers.transactional import receipts
from toolfleet_workers.transactional.receipts import Sql

T = TypeVar("T")

#: A serialization failure and a deadlock, after which the same transaction may well succeed.
_CONFLICTS = ("40001", "40P01")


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
