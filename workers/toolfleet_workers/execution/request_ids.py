"""Storing a running call's upstream request id, so that it is known even if the worker is killed.

A handler that ends soon after it has set the id causes no write: the id is stored with its result.
"""

import asyncio
from collections.abc import Callable

from toolfleet_workers.tools.context import Context

#: The seconds for which a handler may run on before its id is stored, and the least between two ids that are stored.
AFTER = 0.1


class RequestIdReports:
    """Any thread may call `report`. `read` and `store` run on `loop`.

    read: returns a context's id as it may be stored, or None if it is not to be.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, read: Callable[[Context], str | None], store: Callable[[str], None]
    ) -> None:
        self._loop = loop
        self._read = read
        self._store = store
        self._stored: str | None = None
        self._flush_planned = False

    def report(self, ctx: Context) -> None:
        if not self._flush_planned:
            self._flush_planned = True
            self._loop.call_soon_threadsafe(self._loop.call_later, AFTER, self._flush, ctx)

    def _flush(self, ctx: Context) -> None:
        self._flush_planned = False
        if (latest := self._read(ctx)) and latest != self._stored:
            self._stored = latest
            self._store(latest)
