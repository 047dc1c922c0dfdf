"""What lets a fleet load while a mounted server is down: the ledger remembers the tools that the server had."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from toolfleet_contracts.text import digest
from toolfleet_workers.tools.catalog import Listing
from toolfleet_workers.tools.tool import Tool
from toolfleet_workers.toolset import stand_in

_memory_first: ContextVar[bool] = ContextVar("memory_first", default=False)


@contextlib.contextmanager
def memory_first() -> Iterator[None]:
    """Within this, a server is asked for its tools only if the ledger does not have them."""
    token = _memory_first.set(True)
    try:
        yield
    finally:
        _memory_first.reset(token)


class Mounts:
    def __init__(self, fleet: str, database_url: Callable[[], str | None]) -> None:
        self._fleet = fleet
        self._database_url = database_url
        self._counts: Counter[str] = Counter()
        #: Why each server that was down could not be asked for its tools.
        self.faults: list[str] = []

    @property
    def prefers_memory(self) -> bool:
        return _memory_first.get()

    def new_source(self, name: str) -> str:
        """Returns what names this mount in the ledger. `name` may hold credentials, and need not be unique."""
        self._counts[name] += 1
        return digest(name, str(self._counts[name]))

    def remembered(self, source: str) -> list[Listing]:
        from toolfleet_workers.ledger import releases

        url = self._database_url()
        return releases.mounted_from(url, self._fleet, source) if url else []


class Incomplete(dict[str, Tool[..., Any]]):
    """The tools of a mount whose server was not heard. Any other name gives a stand-in."""

    def __missing__(self, name: str) -> Tool[..., Any]:
        return stand_in(name)
