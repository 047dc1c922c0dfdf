"""A worker without its broker connection: it builds the parts, starts them, and drains them."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.broker import Broker
from toolfleet_workers.admission import Admission
from toolfleet_workers.builtin import OwnWorker, own_worker
from toolfleet_workers.draining import Drain
from toolfleet_workers.execution import calls, deferred, late_admission
from toolfleet_workers.execution.attempt import Attempt
from toolfleet_workers.execution.bulk_list import BulkList
from toolfleet_workers.execution.bulk_pages import BulkPages
from toolfleet_workers.execution.isolation import Children
from toolfleet_workers.execution.pacing import Pacing
from toolfleet_workers.execution.placement import Runners
from toolfleet_workers.execution.runner import Runner, Steps
from toolfleet_workers.execution.slots import Slots
from toolfleet_workers.hooks import django
from toolfleet_workers.hooks.loop import Loop
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.intake.router import RequestRouter
from toolfleet_workers.ledger import controls, encryption, fleet_secrets, migrations, rotation
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.payloads import PLAIN
from toolfleet_workers.lifecycle.digests import Keyed
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.maintenance.cleaner import keep_cleaning
from toolfleet_workers.maintenance.outbox import OutboxRelay
from toolfleet_workers.maintenance.receipts import keep_pruning, stores_with_receipts
from toolfleet_workers.observing.logs import LogObserver
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.observing.status import RunningAttempt, WorkerState, WorkerStatus
from toolfleet_workers.replies import Replies
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.limits.chain import default_limits
from toolfleet_workers.scheduling.limits.ledger_rates import LedgerRates
from toolfleet_workers.scheduling.limits.local_rates import LocalRates
from toolfleet_workers.scheduling.limits.rate_stores import Rates
from toolfleet_workers.scheduling.limits.redis_rates import RedisRates
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.publishing import OwnRelease
from toolfleet_workers.scheduling.scheduler import Scheduler
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.catalog import KnownCatalog
from toolfleet_workers.tools.controls import Controls
from toolfleet_workers.tools.dependencies import Provider
from toolfleet_workers.tools.registry import Registry

log = logging.getLogger("toolfleet")


def worker_database(url: Any, settings: Settings) -> Database:
    """Opens the ledger with timeouts that suit the worker's lease."""
    lease = settings.lease_seconds
    return Database(url, patience=max(lease, 5), stall=max(lease / 3, 2))


class Worker:
    """Once it has started, feed `router.receive` with the messages of the intake queue and of the queues it serves.

    testing: put tracebacks in results, and share no rates through the ledger, as `fleet.testing()` does.
    application_celery: the application's own Celery app, to be the current one wherever tools run.
    """

    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        database: Database,
        broker: Broker,
        *,
        queues: Collection[str] | None = None,
        name: str | None = None,
        testing: bool = False,
        application_celery: Any = None,
    ) -> None:
        if unknown := set(queues or ()) - registry.queues - {"default"}:
            raise ConfigurationError(f"No tool names the queue {min(unknown)!r}; they name {sorted(registry.queues)}.")
        self.registry = registry = replace(registry, known=KnownCatalog(), controls=Controls())
        self.settings = settings
        self.database = database
        self.broker = broker
        self.queues = frozenset(queues or registry.queues)
        self.name = name or f"{socket.gethostname()}-{os.getpid()}"
        self.state = WorkerState.STARTING
        self.observers = Observers()
        self.observers.add(LogObserver(settings.log_exception_text))
        self._release = OwnRelease(registry, database, settings.team, lasting=broker.scheme != "memory")
        self.lease = Lease(registry, settings, database, self.observers, self.name, self.queues, self._release)
        self.lanes = Lanes(registry, self.queues, settings.concurrency, settings.tenant_weights, settings.extra_slots)
        self._testing = testing
        self._awaits_peers = False
        self._application_celery = application_celery
        self._running = contextlib.ExitStack()

    def start(self, lifespan: Callable[[], Any] | None, overrides: Mapping[Provider, Provider] | None = None) -> None:
        """Runs the application's lifespan, and then starts to claim calls. `overrides` replace dependencies."""
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "state", WorkerState.STOPPED)
            stack.callback(self.database.close)
            migrations.require_current(self.database)
            encryption.use_keys(self.database, self.registry.name, self.settings.keyring)
            self._build(stack, lifespan)
            own = OwnWorker(self.registry, self.settings, self.database)
            self._hooks.injector.overrides = {**(overrides or {}), own_worker: lambda: own}
            self.lease.start(on_beat=self.scheduler.rescue_now)
            stack.callback(self.lease.resign)
            self.state = WorkerState.RUNNING
            self.scheduler.start()
            stack.callback(self.scheduler.stop)
            retention = self.settings.retention_days * 86400
            cleaning = keep_cleaning(self.registry, self.settings, self.database, self._hooks, self.observers)
            chores = [cleaning, self.outbox.run()]
            if stores := stores_with_receipts(self.registry, self.queues):
                chores.append(
                    keep_pruning(self.registry.name, stores, retention, self.database, self._hooks, self.observers)
                )
            for chore in chores:
                self.worker_loop.call_soon(self.worker_loop.spawn, chore)
            self._running = stack.pop_all()

    def stop_claiming(self) -> None:
        """Begins to drain. It takes no lock, so a signal handler may call it."""
        self.state, self.lease.draining = WorkerState.DRAINING, True

    def stop(self, told_at: float | None = None) -> bool:
        """Finishes and records what runs, for as long as `Drain` allows. Returns False if something was left running.

        told_at: when the worker was told to stop, on the monotonic clock. By default it is now.
        """
        self.stop_claiming()
        self.lease.drain()
        drain = Drain(self.settings, self.queues, time.monotonic() if told_at is None else told_at)
        with self._running:
            while not (self.scheduler.idle and self.outbox.idle):
                if drain.is_over(list(self.lanes.claims.values()), time.monotonic()):
                    return False
                time.sleep(0.005)
        return True

    def status(self) -> WorkerStatus:
        """Returns a snapshot of how the worker stands. Any thread may call this."""
        if (state := self.state) in (WorkerState.STARTING, WorkerState.STOPPED):
            return WorkerStatus(state, self.lanes.capacity, awaits_peers=self._awaits_peers)
        claims, now = list(self.lanes.claims.values()), time.monotonic()
        attempts = [
            RunningAttempt(
                claim.tool.name,
                [claimed.ref for claimed in claim.calls],
                now - claim.made_at,
                claim.tool.options.timeout,
                claim.ended,
                claim.overdue,
            )
            for claim in claims
        ]
        return WorkerStatus(
            state,
            self.lanes.capacity,
            self.lanes.reserve,
            attempts,
            has_ledger=not self.scheduler.failing and self.lease.holds(self.lease.id),
            scheduler_stalled_for=self.scheduler.stalled_for,
            lease_stalled_for=now - self.lease.sound_at,
            tool_loop_blocked_for=self.loop.blocked_for(),
            worker_loop_blocked_for=self.worker_loop.blocked_for(),
            message_held_for=self.router.held_for(),
            too_much_is_stuck=self._hooks.stuck.needs_restart,
        )

    def _build(self, stack: contextlib.ExitStack, lifespan: Callable[[], Any] | None) -> None:
        registry, settings, database, observers = self.registry, self.settings, self.database, self.observers
        django.set_up()
        if rates := self._rate_store():
            stack.callback(rates.close)
        self.replies = replies = Replies(self.broker)
        stack.callback(replies.publisher.close)

        # These run the application's code.
        children = Children(settings)
        self.loop = tool_loop = Loop("tool", observers, self._application_celery)
        self.worker_loop = loop = Loop("worker", observers, self._application_celery)
        self._hooks = hooks = Hooks(settings, observers, tool_loop, loop, self._testing)
        stack.callback(hooks.close)
        stack.callback(tool_loop.stop)
        stack.callback(loop.stop, children.close)
        hooks.deps = tool_loop.enter(lifespan)
        keyed = self._start_encrypting()
        self._release.publish()
        database.query(controls.refresh, registry)

        # A call passes through these in turn: the router, the scheduler, the runner, and the scheduler again.
        admission, tokens = (
            Admission(registry, settings, hooks, self.lease, keyed),
            database.query(fleet_secrets.completion_tokens, registry.name),
        )
        limits = default_limits(Waiting(self.lanes, observers, self.lease), rates)
        self.scheduler = scheduler = Scheduler(
            registry, settings, database, self.lease, self.lanes, limits, observers, _AfterCommit(self)
        )
        self.router = RequestRouter(
            registry, database, self.lease, hooks, admission, tokens, scheduler, replies, observers
        )
        stack.callback(self.router.close)
        steps: Steps = {
            Step.ADMIT: partial(late_admission.admit, admission),
            Step.RUN: partial(calls.run, registry.name, children),
            Step.DRY_RUN: calls.dry_run,
            Step.READ_BACK: partial(calls.read_back, registry.name),
            Step.UNDO: partial(calls.undo, database),
            Step.POLL: deferred.poll,
            Step.CANCEL: deferred.cancel,
            Step.LIST_ITEMS: BulkList(database, settings.max_bulk_items).expand,
            Step.ADMIT_PAGES: BulkPages(database, admission, scheduler.submit).gather,
        }
        pacing, slots = Pacing(rates, database, hooks, loop), Slots(self.lanes, scheduler.submit)
        new_attempt = partial(
            Attempt,
            registry,
            hooks,
            self.lease,
            pacing,
            slots,
            admission.validation,
            tokens,
            keyed or PLAIN.keyed,
            scheduler.submit,
        )
        self.runner = Runners(registry, tool_loop, loop, lambda each: Runner(each, steps, new_attempt, observers))
        self.outbox = OutboxRelay(registry, database, hooks, replies, observers, settings.lease_seconds)

    def _start_encrypting(self) -> Keyed | None:
        """Waits until no worker without keys is left. Returns what keys digests, or None if there are no keys."""
        if not (keyring := self.settings.keyring):
            return None
        began = told_at = time.monotonic()
        while others := rotation.start_encrypting(self.database, self.registry.name, keyring):
            why = f"The ledger can be encrypted once the workers without keys have stopped: {', '.join(others[:5])}."
            if self.broker.scheme == "memory" and time.monotonic() - began > 2 * self.settings.lease_seconds:
                raise ConfigurationError(why)
            if time.monotonic() >= told_at:
                log.warning("%s", why)
                told_at += 30
            self._awaits_peers = True
            time.sleep(0.2)
        self._awaits_peers = False
        with self.database.direct() as tx:
            return tx.codec.keyed

    def _rate_store(self) -> Rates | None:
        if not self.registry.uses_rates:
            return None
        if url := self.settings.rate_store_url:
            return RedisRates(url)
        if self.broker.scheme == "memory":
            is_weighted = any(limit.cost for limit in self.registry.limits.values())  # which aiolimiter cannot count
            return LocalRates(self.database) if self._testing and not is_weighted else LedgerRates(self.database)
        raise ConfigurationError("Rate limits across workers are counted in Redis: set TOOLFLEET_REDIS_URL.")


class _AfterCommit:
    """The scheduler's `CommitListener`: it passes each consequence of a commit to the part that acts on it."""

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

    def deliver_notices(self, kinds: Collection[str] | None = None) -> None:
        self._worker.worker_loop.call_soon(self._worker.outbox.wake, kinds)
