"""The Celery worker around an engine.

Celery keeps the broker connection, prefetch, remote control and events. Messages go straight to the
engine and not to a pool: they are acknowledged when the ledger has them, long before the tools end.
"""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps
from celery.concurrency.base import BasePool
from celery.worker import state
from celery.worker.consumer import Consumer
from kombu.asynchronous import Hub

from toolfleet_contracts import FleetError
from toolfleet_producers.tracing import untraced
from toolfleet_workers.draining import polite_signals
from toolfleet_workers.hooks import django
from toolfleet_workers.hosting.celery_internals import celery_app
from toolfleet_workers.hosting.garbage import collect_by_the_clock
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.observer import Place
from toolfleet_workers.telemetry.flower import Events
from toolfleet_workers.telemetry.health import Health
from toolfleet_workers.telemetry.reporting import Reporting
from toolfleet_workers.worker import Worker

log = logging.getLogger("toolfleet")

PREFETCH = 64


class _Consumer(Consumer):  # type: ignore[misc]
    def create_task_handler(self, promise: Any = None) -> Callable[[Any], None]:
        router = self.app.worker.router
        self.connection.transport.on_unreadable = lambda body: router.dead_letter("not a message", body)

        def receive(message: Any) -> None:
            task = message.headers.get("task") if isinstance(message.headers, dict) else None
            router.receive(task, message.body, lambda: self.call_soon(self._acknowledge, message))
            django.close_connections()  # a tool's validators and key run on this thread

        return receive

    def ensure_connected(self, connection: Any) -> Any:
        """Celery's own waits up to half a minute between tries, and logs each."""
        failures = 0

        def failed(error: Exception, pause: float) -> None:
            nonlocal failures
            if failures % 30 == 0:
                log.warning("Cannot reach the broker at %s (%s)", self.app.fleet_broker.location, type(error).__name__)
            failures += 1

        connection.ensure_connection(failed, interval_start=1, interval_max=1, callback=state.maybe_shutdown)
        if failures:
            log.info("The broker is back.")
        self.first_connection_attempt = False
        return connection

    def on_decode_error(self, message: Any, error: Exception) -> None:
        """Celery's own would log the body."""
        self.app.worker.router.dead_letter("undecodable", message.body)
        self._acknowledge(message)

    def _acknowledge(self, message: Any) -> None:
        try:
            message.ack()
        except Exception as error:  # its connection has gone, so it will come again, which is harmless
            log.debug("Could not acknowledge a message (%s)", type(error).__name__)


class _Pulse(bootsteps.StartStopStep):  # type: ignore[misc]
    """Tells the probes that the consumer's loop turns."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timer: Any = None

    def start(self, consumer: Any) -> None:
        consumer.app.health.consumer_turned()
        self._timer = consumer.timer.call_repeatedly(1, consumer.app.health.consumer_turned)

    def stop(self, consumer: Any) -> None:
        consumer.app.health.consuming = False
        if self._timer:
            self._timer.cancel()

    shutdown = stop


class _Steps(bootsteps.Blueprint):  # type: ignore[misc]
    """Celery's, with our remote control, and without the 28 queues that delays would need on RabbitMQ."""

    name = "Consumer"
    default_steps = (
        *(step for step in Consumer.Blueprint.default_steps if not step.endswith((":DelayedDelivery", ":Control"))),
        "toolfleet_workers.hosting.remote_control:Control",
        _Pulse,
    )
    shutdown = Consumer.Blueprint.shutdown


_Consumer.Blueprint = _Steps


class _Controller:
    """Runs the consumer, in place of Celery's `WorkController`.

    That one takes the process for its own. It sends `worker_init` and other signals to the application's
    receivers, forbids `result.get()`, replaces a lock in billiard, and changes the default socket timeout
    while it stops.
    """

    # The consumer reads these two.
    semaphore = None
    use_eventloop = True

    def __init__(self, app: Celery, on_ready: Callable[[], None]) -> None:
        self._hub = Hub()
        self._consumer = _Consumer(
            on_task_request=None,
            init_callback=lambda _: on_ready(),
            hostname=app.call_events.hostname,
            app=app,
            controller=self,
            hub=self._hub,
            timer=self._hub.timer,
            pool=BasePool(limit=1),  # it is given nothing to run
            initial_prefetch_count=PREFETCH,
            prefetch_multiplier=PREFETCH,
            task_events=False,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,  # Celery's would block this thread while the broker is away; `Events` sends them
        )

    def register_with_event_loop(self, hub: Hub) -> None:
        """The consumer calls this on each new connection. There is no pool to register."""

    def run(self) -> int:
        """Until a signal or a remote command ends it. Returns the exit status."""
        try:
            self._consumer.start()
        except SystemExit as stop:
            return int(stop.code or 0)
        except Exception as error:
            self._consumer.app.worker.observers.raised(error, Place("consumer"))
            return 1
        finally:
            for step in (self._consumer.stop, self._hub.close, self._consumer.shutdown):
                try:
                    step()
                except Exception as error:  # the calls that run must still be finished
                    log.debug("Could not leave the broker cleanly (%s)", type(error).__name__)
        return 0


def work(worker: Worker) -> int:
    """Consume until SIGTERM or SIGINT, then drain. A second SIGINT stops at once. Returns the exit status."""
    app = celery_app(worker.broker)
    app.worker = worker
    app.conf.task_queues = [worker.broker.intake(), *map(worker.broker.calls, sorted(worker.queues))]
    app.call_events = Events(worker, app.conf.event_exchange)
    app.health = Health(worker, app.call_events)
    worker.observers.all.append(app.call_events)
    # Python's own hook would print the exception's text.
    threading.excepthook = lambda died: worker.observers.raised(died.exc_value or died.exc_type(), Place("thread"))
    signalled_at = _drain_on_signals(worker)

    with contextlib.ExitStack() as stack:
        reporting = stack.enter_context(contextlib.closing(Reporting(worker)))
        reporting.attach()
        if worker.settings.http_port is not None:
            from toolfleet_workers.telemetry.endpoints import serve

            serve(worker, app.health)
        try:
            worker.start(worker.fleet.lifespan)
        except (FleetError, LedgerUnavailable):
            raise
        except Exception as error:
            worker.observers.raised(error, Place("start of the worker"))
            if not worker.settings.log_exception_text:
                log.error("For the exception's text, which may hold secrets, set TOOLFLEET_LOG_EXCEPTION_TEXT=true.")
            return 1
        reporting.attach()
        app.health.started()
        app.call_events.start()
        stack.callback(app.call_events.stop)
        try:
            return _consume(app, worker)
        finally:
            log.info("Worker %s is finishing what runs.", worker.name)
            # Leaving a broker that has gone silent takes a while, and that comes out of the grace period.
            if not worker.stop(signalled_at[0] if signalled_at else None):
                log.warning("The grace period ended with calls still running; other workers will recover them.")


def _consume(app: Celery, worker: Worker) -> int:
    def ready() -> None:
        log.info("Worker %s is ready; it serves %s.", worker.name, sorted(worker.queues))

    with untraced():
        controller = _Controller(app, ready)
        collect_by_the_clock()
        return controller.run()


def _drain_on_signals(worker: Worker) -> list[float]:
    """Returns a list that gets the time of each signal."""
    signalled_at = []

    def shut_down(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if not hasattr(worker, "lease"):  # still in the lifespan, with nothing claimed
            raise SystemExit(0)
        signalled_at.append(time.monotonic())
        worker.lease.draining = True
        state.should_stop = 0

    for number in (signal.SIGINT, *polite_signals()):
        signal.signal(number, shut_down)
    return signalled_at
