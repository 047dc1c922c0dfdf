"""A worker without its broker connection: the parts, wired together, started and drained."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.broker import Broker
from toolfleet_producers.tracing import untraced
from toolfleet_workers.admission import Admission
from toolfleet_workers.draining import Drain
from toolfleet_workers.execution.isolation import Children
from toolfleet_workers.execution.pacing import Pacing
from toolfleet_workers.execution.runner import Runner
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.hooks import django
from toolfleet_workers.hooks.loop import ToolLoop
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.intake.router import RequestRouter
from toolfleet_workers.ledger import migrations, notices
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.maintenance.outbox import OutboxRelay, keep_purging
from toolfleet_workers.observer import Logs, Observers
from toolfleet_workers.replies import Replies
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.limits import Limits
from toolfleet_workers.scheduling.rates import LocalRates, Rates, RedisRates
from toolfleet_workers.scheduling.scheduler import Scheduler
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.settings import Settings


def worker_database(url: Any, settings: Settings) -> Database:
    lease = settings.lease_seconds
    return Database(url, patience=max(lease, 5), stall=max(lease / 3, 2))


class Worker:
    """Feed `router.receive` with the messages of the intake queue and of the queues that it serves."""

    def __init__(
        self,
        fleet: Fleet,
        settings: Settings,
        database: Database,
        broker: Broker,
        *,
        queues: Collection[str] | None = None,
        name: str | None = None,
        show_exceptions: bool = False,
        application_celery: Any = None,
    ) -> None:
        if unknown := set(queues or ()) - fleet.queues - {"default"}:
            raise ConfigurationError(f"No tool names the queue {min(unknown)!r}; they name {sorted(fleet.queues)}.")
        self.fleet = fleet
        self.settings = settings
        self.database = database
        self.broker = broker
        self.queues = frozenset(queues or fleet.queues)
        self.name = name or f"{socket.gethostname()}-{os.getpid()}"
        #: Add to `observers.all` before `start`.
        self.observers = Observers(Logs(settings.log_exception_text))
        self._show_exceptions = show_exceptions
        self._application_celery = application_celery
        self._running = contextlib.ExitStack()

    def start(self, lifespan: Callable[[], Any] | None) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.database.close)
            migrations.require_current(self.database)
            self._start(stack, lifespan)
            self._running = stack.pop_all()

    def _start(self, stack: contextlib.ExitStack, lifespan: Callable[[], Any] | None) -> None:
        fleet, settings, database, observer = self.fleet, self.settings, self.database, self.observers
        django.set_up()
        if rates := self._rates():
            stack.callback(rates.close)
        self.replies = Replies(self.broker)
        stack.callback(self.replies.publisher.close)
        hooks, children = Hooks(settings, observer, self._show_exceptions), Children(settings)
        stack.callback(hooks.close)
        self.loop = loop = ToolLoop(observer, self._application_celery)
        stack.callback(loop.stop, children.close)
        hooks.deps = loop.enter(lifespan)

        self.lease = Lease(fleet, settings, database, observer, self.name, self.queues)
        self.lanes = Lanes(fleet, self.queues, settings.concurrency)
        gates = Limits(self.lanes, rates, observer)
        self.scheduler = Scheduler(
            fleet, settings, database, self.lease, self.lanes, gates, observer, _CommitListener(self)
        )
        admission, pacing = Admission(fleet, settings, hooks), Pacing(rates, database, hooks)
        runtime = Runtime(
            fleet,
            settings,
            database,
            self.lease,
            loop,
            hooks,
            admission,
            pacing,
            children,
            self.scheduler.submit,
        )
        self.runner = Runner(runtime, observer)
        with untraced():  # or the application's Sentry would report a crash of its thread, with the requests in it
            self.router = RequestRouter(runtime, self.replies, observer, self.scheduler.look_now)
        stack.callback(self.router.close)
        self.relays = [
            OutboxRelay(kind, runtime, self.replies, observer) for kind in (notices.RESULT, *fleet.listeners)
        ]

        self.lease.start(on_beat=self.scheduler.sweep_now)
        stack.callback(self.lease.resign)
        self.scheduler.start()
        stack.callback(self.scheduler.stop)
        for chore in (keep_purging(runtime, observer), *(relay.run() for relay in self.relays)):
            loop.loop.call_soon_threadsafe(loop.spawn, chore)

    def stop_claiming(self) -> None:
        self.lease.drain()

    def stop(self, told_at: float | None = None) -> bool:
        """Finish and record what runs, for as long as `Drain` allows. False if something was left running.

        told_at: when the worker was told to stop, on the monotonic clock. By default, now.
        """
        self.stop_claiming()
        drain = Drain(self.settings, self.queues, time.monotonic() if told_at is None else told_at)
        with self._running:
            while not (idle := self._idle()) and not drain.is_over(list(self.lanes.claims.values()), time.monotonic()):
                time.sleep(0.005)
        return idle

    def _idle(self) -> bool:
        return self.scheduler.idle and not any(relay.busy or relay.nudged.is_set() for relay in self.relays)

    def _rates(self) -> Rates | None:
        if not any(limit.rate for tool in self.fleet.tools.values() for limit in tool.options.limits):
            return None
        if url := self.settings.rate_store_url:
            try:
                return RedisRates(url)
            except ValueError:
                raise ConfigurationError("TOOLFLEET_REDIS_URL must be a redis:// or rediss:// URL.") from None
        if self.broker.scheme == "memory":
            return LocalRates()
        raise ConfigurationError("Rate limits across workers are counted in Redis: set TOOLFLEET_REDIS_URL.")


class _CommitListener:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def start(self, claims: Sequence[Claim]) -> None:
        self._worker.runner.start(claims)

    def interrupt(self, tokens: Collection[str]) -> None:
        self._worker.runner.interrupt(tokens)

    def announce(self, transaction: Transaction) -> None:
        self._worker.replies.announce(transaction)

    def wake_others(self, queues: Collection[str]) -> None:
        worker = self._worker
        if worker.broker.scheme != "memory":
            worker.replies.wake({queue for peer in worker.lease.peers for queue in peer.queues if queue in queues})

    def deliver_notices(self) -> None:
        for relay in self._worker.relays:
            self._worker.loop.loop.call_soon_threadsafe(relay.nudged.set)
