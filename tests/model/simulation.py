"""Real workers without threads or real time, so that a seed decides every interleaving.

The intake, admission, the scheduler, the ledger and the code that enters handlers are the product's own. `install`
changes the whole process, so the model runs in one of its own.
"""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from sqlalchemy import text
from sqlalchemy.ext.compiler import compiles

from tests.model import app
from toolfleet_contracts.messages import REPLIES_TASK, REQUESTS_TASK, Header, Reply
from toolfleet_producers.broker import Broker, envelope
from toolfleet_workers import ToolError
from toolfleet_workers.ledger import migrations, postgresql, sql
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.observer import Observer
from toolfleet_workers.settings import TestSettings
from toolfleet_workers.worker import Worker

LEASE = 15
_LEDGER_CLOCK = "(SELECT seconds FROM simulated_clock)"


class Clock:
    now = 1000.0


def install():
    def run_at_once(pool, function, *args):
        future = Future()
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)
        return future

    threading.Thread.start = threading.Thread.join = time.sleep = lambda *_: None
    ThreadPoolExecutor.submit = run_at_once
    time.monotonic = lambda: Clock.now
    compiles(sql.Clock)(lambda *_, **__: _LEDGER_CLOCK)
    postgresql.POSTGRESQL_CLOCK = sql.POSTGRESQL_CLOCK = _LEDGER_CLOCK


class Ledger(Database):
    """It counts transactions, and can spoil the next: it `fails`, or commits and `seems to fail`."""

    transactions = 0
    mishap = None

    @classmethod
    def create(cls, url):
        Clock.now, ledger = 1000.0, cls(url)
        with ledger.direct() as tx:
            tx.run(text("CREATE TABLE simulated_clock (seconds double precision)"))
            tx.run(text("INSERT INTO simulated_clock VALUES (:now)"), now=Clock.now)
        migrations.migrate(ledger)
        return ledger

    def pass_time(self, seconds):
        Clock.now += seconds
        with self.direct() as tx:
            tx.run(text("UPDATE simulated_clock SET seconds = :now"), now=Clock.now)

    @contextlib.contextmanager
    def transaction(self, *args, **options):
        self.transactions += 1
        mishap, self.mishap = self.mishap, None
        with super().transaction(*args, **options) as tx:
            yield tx
            if mishap == "fails":
                raise LedgerUnavailable("The connection was lost before the commit.")
        if mishap:
            raise LedgerUnavailable("The connection was lost after the commit.")


class SimulatedWorker(Observer):
    """on_reply: gets each reply as it is published. team: if given, it has only those tools."""

    def __init__(self, fleet, ledger, on_reply, team=None, keys=None):
        self.fleet, self._ledger, self._on_reply, self.team = fleet, ledger, on_reply, team
        tools = {name: tool for name, tool in fleet.tools.items() if team in (None, app.team_of(name))}
        registry, broker = replace(fleet.registry, tools=tools), Broker.private(fleet.name)
        self.paused, self.was_paused, self.faults = False, False, []
        settings = TestSettings(
            concurrency=4,
            extra_concurrency=6,
            lease_seconds=LEASE,
            backoff_seconds=0.5,
            duplicate_wait_seconds=40,
            encryption_keys=keys,
        )
        self._worker = Worker(registry, settings, ledger, broker)
        self._worker._release._lasting = True  # as under `toolfleet worker`
        self._worker.observers.add(self)
        self._worker.start(None)
        self._worker.replies.publisher.send = self._published
        self._loops = [self._worker.loop.loop, self._worker.worker_loop.loop]

    def receive(self, request, is_new=False):
        body = envelope.wrap(REQUESTS_TASK, Header(reply_to="model"), [request.model_dump_json()])["body"]
        self._worker.router.receive(REQUESTS_TASK, body, lambda: None, is_new)

    def schedule(self):
        """One pass of the scheduler. True if it used a transaction."""
        before = self._ledger.transactions
        self._worker.scheduler.step()
        return self._ledger.transactions > before

    def run_tools(self):
        """Run both loops until every task waits. True if any had something to do."""
        for turn in range(10_000):
            for loop in self._loops:
                loop.call_soon(loop.stop)
                loop.run_forever()
            if not any(loop._ready for loop in self._loops):
                return turn > 0 or self._worker.scheduler.has_operations
        raise AssertionError("The loops never come to rest.")

    def beat(self):
        mishap, self._ledger.mishap = self._ledger.mishap, None  # it is meant for the scheduler
        self._worker.lease.beat()
        self._ledger.mishap = mishap
        self._worker.scheduler.rescue_now()

    def drain(self):
        self._worker.stop_claiming()

    @property
    def drained(self):
        return self._worker.lease.draining and self._worker.scheduler.idle

    def resign(self):
        self._worker.lease.resign()

    def discard(self):
        """Nothing more of this worker's reaches the ledger."""
        for task in set().union(*map(asyncio.all_tasks, self._loops)):
            task.cancel()
        self.run_tools()
        for loop in self._loops:
            loop.close()

    def raised(self, error, place):
        planted = place.part == "authorize" and isinstance(error.__cause__, SystemExit)
        planted |= place.part == "middleware" and isinstance(error, ToolError) and error.code == "LATE"
        planted |= place.part == "middleware" and isinstance(error, TimeoutError) and self.was_paused
        if not planted and not isinstance(error, ConnectionError):  # which only the upstream raises
            self.faults.append(error)

    def _published(self, queue, task, payloads, header=None):
        if task == REPLIES_TASK:
            for payload in payloads:
                self._on_reply(Reply.model_validate_json(payload))
