"""Checking that a handler and its dependencies fit its `database`."""

import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from toolfleet_workers.tools import functions
from toolfleet_workers.tools.dependencies import Need, Provider, with_nested
from toolfleet_workers.transactional.stores import Store

log = logging.getLogger("toolfleet")


class OutsideTransaction(Exception):
    """A dependency of a transactional tool has made its own session on that tool's database."""


class Binding(NamedTuple):
    store: Store
    #: The name and the type of the handler's parameter that gets the transaction. Django's handlers have none.
    parameter: str | None
    kind: type | None

    def check_provided(self, provider: Provider, value: object) -> None:
        """Catches the sessions that no annotation has shown at registration, also one that an object holds."""
        store: Any = self.store
        if self.kind and any(map(store.is_used_by, (value, *getattr(value, "__dict__", {}).values()))):
            error = OutsideTransaction(_outside(provider, self.parameter, self.kind))
            log.error("A transactional tool cannot run: %s.", error)  # an exception's text is not logged
            raise error


def bind(database: object, handler: Callable[..., Any], needs: Sequence[Need]) -> Binding:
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
    for need in with_nested(needs):
        if need.provider and store.is_session(need.kind):
            raise ValueError(_outside(need.provider, need.name, need.kind))
    found = [
        (each.name, each.bare_type)
        for each in functions.parameters_of(handler, [need.name for need in needs])
        if store.takes(each.bare_type)
    ]
    if len(found) != 1:
        kinds = "AsyncSession or AsyncConnection" if is_async else "Session or Connection"
        raise ValueError(f"it needs exactly one parameter of the type {kinds}, for its transaction")
    return Binding(store, *found[0])


def _outside(provider: Provider, parameter: str | None, kind: type) -> str:
    return (
        f"the dependency {functions.name_of(provider) or provider} works outside the tool's transaction, so its writes "
        f"would not be made exactly once. Give the handler a plain `{parameter}: {kind.__name__}`, with no Depends, "
        "and pass that to the code that needs it"
    )


@cache
def _django_store(alias: str) -> Store:
    from toolfleet_workers.transactional.on_django import DjangoStore

    return DjangoStore(alias)


@cache
def _sqlalchemy_store(engine: object) -> Any:
    from toolfleet_workers.transactional.on_sqlalchemy import SqlAlchemyStore

    return SqlAlchemyStore(engine)
