"""Transactions on one of Django's databases. The handler uses the ORM as usual, inside `atomic`."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from toolfleet_workers.tools.lazy import unrolled
from toolfleet_workers.transactional.stores import Open, Store


class _Transaction:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.driver = connection.connection
        self.is_postgresql: bool = connection.vendor == "postgresql"

    def run(self, statement: str, **values: Any) -> Sequence[Sequence[Any]]:
        in_order = [values[name] for name in re.findall(r":(\w+)", statement)]
        with self._connection.cursor() as cursor:
            cursor.execute(re.sub(r":\w+", "%s", statement), in_order)
            return list(cursor.fetchall()) if cursor.description else ()

    def call(self, handler: Callable[[Any], Any], kind: type | None) -> Any:
        return unrolled(handler(None))


class DjangoStore(Store):
    def __init__(self, alias: str) -> None:
        from django.conf import settings

        if settings.configured and alias not in settings.DATABASES:
            raise ValueError(f"Django has no database {alias!r}. For SQLAlchemy, pass the engine and not its URL")
        self._alias = alias

    @contextlib.contextmanager
    def transaction(self, commit: bool = True) -> Iterator[Open]:
        from django.db import connections, transaction

        if (connection := connections[self._alias]).vendor not in ("postgresql", "sqlite"):
            raise ValueError(f"The database {self._alias!r} is {connection.vendor}, and not PostgreSQL or SQLite.")
        with transaction.atomic(self._alias, durable=True):
            yield _Transaction(connection)
            if not commit:
                transaction.set_rollback(True, self._alias)
