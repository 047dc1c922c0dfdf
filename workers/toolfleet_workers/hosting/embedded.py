"""A worker inside the calling process, on Kombu's memory transport. The path of a turn is the same."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from toolfleet_contracts.messages import REQUESTS_TASK
from toolfleet_producers import AsyncClient, Client, TracePropagator
from toolfleet_producers.broker import Broker, Listener
from toolfleet_producers.tracing import DEFAULT_PROPAGATORS
from toolfleet_workers.hooks import current_celery, django
from toolfleet_workers.ledger import migrations
from toolfleet_workers.ledger.database import Database, sqlite_url
from toolfleet_workers.observer import Observer
from toolfleet_workers.observing.background import in_background
from toolfleet_workers.observing.status import WorkerState
from toolfleet_workers.settings import Settings
from toolfleet_workers.telemetry.otel.reporting import OpenTelemetryReporting
from toolfleet_workers.telemetry.reporting import SentryReporting
from toolfleet_workers.tools.dependencies import Provider
from toolfleet_workers.tools.registry import RegistryBuilder
from toolfleet_workers.worker import Worker, worker_database

_MESSAGES_AT_ONCE = 64


def default_ledger(fleet: str) -> Path:
    return Path(".toolfleet", f"{fleet}.db")


class Embedded:
    """`with` gives a `Client`, and `async with` an `AsyncClient`. Leaving waits for the calls that run."""

    _testing = False

    def __init__(
        self,
        builder: RegistryBuilder,
        settings: Settings,
        lifespan: Callable[[], Any] | None,
        observers: Sequence[Observer],
        ledger: str | Path | None = None,
        overrides: Mapping[Provider, Provider] | None = None,
        trace_propagators: Sequence[TracePropagator] = DEFAULT_PROPAGATORS,
    ) -> None:
        self._builder = builder
        self._propagators = trace_propagators
        self._settings = settings
        self._lifespan = lifespan
        self._observers = observers
        self._ledger = ledger
        self._overrides = overrides or {}
        self._celery = current_celery.current_app()  # now, since `async with` starts the worker on another thread
        self._worker: Worker | None = None
        self._running = contextlib.ExitStack()
        self._started_in = os.getpid()

    @property
    def has_started(self) -> bool:
        """Whether its worker may have claimed a call."""
        return self._worker is not None and self._worker.state is not WorkerState.STARTING

    @property
    def worker(self) -> Worker:
        assert self._worker is not None, "There is no worker before `with`."
        return self._worker

    def __enter__(self) -> Client:
        with contextlib.ExitStack() as stack:
            client = self._start(stack)
            self._running, self._started_in = stack.pop_all(), os.getpid()
        return Client.over(client)

    def __exit__(self, *exc_info: object) -> None:
        # A forked child has none of the worker's threads, and must leave its lease and its ledger to the parent.
        if os.getpid() == self._started_in:
            self._running.close()

    async def __aenter__(self) -> AsyncClient:
        return (await asyncio.to_thread(self.__enter__)).aio

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def _start(self, stack: contextlib.ExitStack) -> AsyncClient:
        registry, settings = stack.enter_context(self._builder.in_use()), self._settings
        database, broker = self._open_ledger(stack, registry.name), Broker.private(registry.name)
        stack.callback(database.close)
        self._worker = worker = Worker(
            registry, settings, database, broker, testing=self._testing, application_celery=self._celery
        )
        stack.enter_context(in_background(self._observers, worker.observers))
        sentry = SentryReporting(registry.name, settings, worker.observers, silent=self._testing)
        stack.callback(sentry.close)
        sentry.attach()
        spans = stack.enter_context(
            contextlib.closing(OpenTelemetryReporting(registry.name, database, worker.observers))
        )
        if database.is_sqlite:  # a shared server is migrated on purpose, with `toolfleet migrate`
            migrations.migrate(database)
        worker.start(self._lifespan, self._overrides)
        stack.callback(worker.stop)
        sentry.attach()
        spans.started()
        room = threading.Semaphore(_MESSAGES_AT_ONCE)

        def receive(body: bytes | str) -> None:
            room.acquire()
            worker.router.receive(REQUESTS_TASK, body, room.release)
            django.close_connections()  # a tool's validators and key function have run on this thread

        stack.callback(Listener(broker, broker.intake(), receive).close)
        client = self._connect(broker)
        stack.callback(client.close_now)
        return client

    def _connect(self, broker: Broker) -> AsyncClient:
        return AsyncClient.on(broker, self._settings, self._propagators)

    def _open_ledger(self, stack: contextlib.ExitStack, fleet: str) -> Database:
        if self._settings.database_url and not self._ledger:
            return worker_database(self._settings.database_url, self._settings)
        path = Path(self._ledger or default_ledger(fleet))
        with contextlib.suppress(OSError):  # opening the ledger then says what is wrong
            path.parent.mkdir(parents=True, exist_ok=True)
        return worker_database(sqlite_url(path), self._settings)
