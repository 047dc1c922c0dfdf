"""What `fleet.testing()` returns: an embedded worker on a temporary ledger, whose clients can move time on."""

import asyncio
import contextlib
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path

from toolfleet_producers import AsyncClient, Client
from toolfleet_producers.broker import Broker
from toolfleet_workers.hosting.embedded import Embedded
from toolfleet_workers.hosting.moving_time import MovingTime
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.movable_clock import MovableLedger


class AsyncClientForTests(AsyncClient):
    _time: MovingTime

    async def advance(self, seconds: float | timedelta) -> None:
        """Moves the fleet's time on, and returns once all that fell due on the way has happened."""
        await asyncio.to_thread(self._time.advance, seconds)


class ClientForTests(Client):
    aio: AsyncClientForTests

    def advance(self, seconds: float | timedelta) -> None:
        """Moves the fleet's time on, and returns once all that fell due on the way has happened."""
        self.aio._time.advance(seconds)


class EmbeddedForTests(Embedded):
    """Its ledger is temporary unless `database_url` is set. Results show tracebacks, and Sentry gets nothing."""

    _testing = True

    def __enter__(self) -> ClientForTests:
        return ClientForTests.over(super().__enter__().aio)

    async def __aenter__(self) -> AsyncClientForTests:
        return (await asyncio.to_thread(self.__enter__)).aio

    def _connect(self, broker: Broker) -> AsyncClient:
        client = AsyncClientForTests.on(broker, self._settings, self._propagators)
        client._time = MovingTime(self.worker)
        return client

    def _open_ledger(self, stack: contextlib.ExitStack, fleet: str) -> Database:
        if self._settings.database_url:
            return super()._open_ledger(stack, fleet)
        # A `TemporaryDirectory` would be removed when a forked child exits.
        path = Path(tempfile.mkdtemp(prefix="toolfleet-"), "ledger.db")
        stack.callback(shutil.rmtree, path.parent, ignore_errors=True)
        return MovableLedger(path)
