"""A worker inside the calling process, on Kombu's memory transport. The path of a turn is the same."""

import asyncio
import contextlib
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sqlalchemy import URL

from toolfleet_contracts.messages import REQUESTS_TASK
from toolfleet_producers import AsyncClient, Client
from toolfleet_producers.broker import Broker, Listener
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.hooks import current_celery, django
from toolfleet_workers.ledger import migrations
from toolfleet_workers.settings import Settings, TestSettings
from toolfleet_workers.telemetry.reporting import Reporting
from toolfleet_workers.worker import Worker, worker_database

_MESSAGES_AT_ONCE = 64


def default_ledger(fleet: str) -> Path:
    return Path(".toolfleet", f"{fleet}.db")


def sqlite_url(path: str | Path) -> URL:
    return URL.create("sqlite", database=str(path))


class Embedded:
    """`with` gives a `Client`, and `async with` an `AsyncClient`. Leaving waits for the calls that run."""

    def __init__(self, fleet: Fleet, settings: Settings, ledger: str | Path | None) -> None:
        self._fleet = fleet
        self._settings = settings
        self._ledger = ledger
        self._lifespan: Callable[[], Any] | None = fleet.lifespan
        self._testing = False
        self._celery = current_celery.current_app()  # now, since `async with` starts the worker on another thread
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Client:
        with contextlib.ExitStack() as stack:
            client = self._start(stack)
            self._running = stack.pop_all()
        return Client.over(client)

    def __exit__(self, *exc_info: object) -> None:
        self._running.close()

    async def __aenter__(self) -> AsyncClient:
        return (await asyncio.to_thread(self.__enter__)).aio

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def _start(self, stack: contextlib.ExitStack) -> AsyncClient:
        fleet, settings = self._fleet, self._settings
        url: str | URL | None = settings.database_url
        if self._ledger or not url:
            path = Path(self._ledger or default_ledger(fleet.name))
            with contextlib.suppress(OSError):  # opening the ledger then says what is wrong
                path.parent.mkdir(parents=True, exist_ok=True)
            url = sqlite_url(path)
        database, broker = worker_database(url, settings), Broker.private(fleet.name)
        stack.callback(database.close)
        self.worker = worker = Worker(
            fleet, settings, database, broker, show_exceptions=self._testing, application_celery=self._celery
        )
        reporting = Reporting(worker, silent=self._testing)
        stack.callback(reporting.close)
        reporting.attach()
        if database.is_sqlite:  # a shared server is migrated on purpose, not in passing
            migrations.migrate(database)
        worker.start(self._lifespan)
        stack.callback(worker.stop)
        reporting.attach()
        room = threading.Semaphore(_MESSAGES_AT_ONCE)

        def receive(body: bytes | str) -> None:
            room.acquire()
            worker.router.receive(REQUESTS_TASK, body, room.release)
            django.close_connections()  # a tool's validators and key run on this thread

        stack.callback(Listener(broker, broker.intake(), receive).close)
        client = AsyncClient.on(broker, settings)
        stack.callback(client.close_now)
        return client


class Testing(Embedded):
    __test__ = False

    def __init__(self, fleet: Fleet, settings: dict[str, Any], deps: tuple[Any] | None) -> None:
        # The fleet's own servers may be named in its code; a test must never reach them.
        own = {name: value for name, value in fleet.given_settings.items() if not name.endswith(("_url", "_dsn"))}
        super().__init__(fleet, TestSettings.load(**own | settings), None)
        self._testing = True
        if deps:
            self._lifespan = lambda: contextlib.nullcontext(deps[0])

    def _start(self, stack: contextlib.ExitStack) -> AsyncClient:
        if not self._settings.database_url:
            self._ledger = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="toolfleet-")), "ledger.db")
        return super()._start(stack)
