"""Checking, at registration, that a handler fits its `database`."""

import inspect
import sys
from collections.abc import Callable, Collection
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from toolfleet_workers.tools import functions
from toolfleet_workers.transactional.stores import Store


class Binding(NamedTuple):
    store: Store
    #: The name and the type of the handler's parameter that gets the transaction. Django's handlers have none.
    parameter: str | None
    kind: type | None


def bind(database: object, handler: Callable[..., Any], provided: Collection[str]) -> Binding:
    """provided: the parameters that dependencies fill."""
    is_async = inspect.iscoroutinefunction(handler)
    if isinstance(database, str):
        if "://" in database or not ("django" in sys.modules or find_spec("django")):
            raise ValueError("database= takes a SQLAlchemy engine, or the alias of a Django database; not a URL")
        if is_async:
            raise ValueError("Django has no async transactions, so its handler must be a plain def")
        return Binding(_django_store(database), None, None)
    store = _sqlalchemy_store(database)
    if store.is_async != is_async:
        raise ValueError("an async engine needs an async handler, and a sync engine a plain def")
    found = [
        (each.name, each.bare_type)
        for each in functions.parameters_of(handler, provided)
        if store.takes(each.bare_type)
    ]
    if len(found) != 1:
        kinds = "AsyncSession or AsyncConnection" if is_async else "Session or Connection"
        raise ValueError(f"it needs exactly one parameter of the type {kinds}, for its transaction")
    return Binding(store, *found[0])


@cache
def _django_store(alias: str) -> Store:
    from toolfleet_workers.transactional.on_django import DjangoStore

    return DjangoStore(alias)


@cache
def _sqlalchemy_store(engine: object) -> Any:
    from toolfleet_workers.transactional.on_sqlalchemy import SqlAlchemyStore

    return SqlAlchemyStore(engine)
