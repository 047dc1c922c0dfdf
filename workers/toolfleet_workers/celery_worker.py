"""The Celery worker around an engine.

Celery keeps the broker connection, prefetch, remote control and events. Messages go straight to the
engine and not to a pool: they are acknowledged when the ledger has them, long before the tools end.
"""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps
from celery.worker import state
from celery.worker.consumer import Consumer

from toolfleet_contracts import ConfigurationError, FleetError
from toolfleet_producers.broker import Broker
from toolfleet_workers.engine import Engine
from toolfleet_workers.garbage import collect_by_the_clock
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.stopping import polite_signals
from toolfleet_workers.telemetry.events import Events
from toolfleet_workers.telemetry.health import Health
from toolfleet_workers.telemetry.observer import Place
from toolfleet_workers.telemetry.reporting import Reporting

log = logging.getLogger("toolfleet")

PREFETCH = 64


def celery_app(broker: Broker) -> Celery:
    """The fleet as Celery and Flower see it. Its control and event channels are its own."""
    try:
        broker.connect()  # it only parses the URL
    except (ValueError, TypeError):
        raise ConfigurationError("TOOLFLEET_BROKER_URL is not a valid URL. Percent-encode its password.") from None
    # These would beat the configuration below, and belong to some other Celery app.
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND", "CONFIG_MODULE"):
        os.environ.pop(f"CELERY_{name}", None)
    app = _App(broker.prefix, set_as_current=False, fixups=[])
    app.fleet_broker = broker
    app.conf.update(
        broker_url=broker.location,  # Flower shows the configuration, so it gets no credentials
        broker_transport_options=broker.transport_options,
        broker_use_ssl=broker.tls,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        broker_heartbeat=10,
        accept_content=["json"],
        task_queues=[broker.intake()],
        task_default_queue=broker.intake().name,
        task_create_missing_queues=False,
        task_ignore_result=True,
        control_exchange=broker.prefix,
        event_exchange=f"{broker.prefix}.events",
        event_queue_prefix=f"{broker.prefix}.events",
        worker_prefetch_multiplier=PREFETCH,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,  # there are none; it silences a warning
    )
    return app


class _App(Celery):  # type: ignore[misc]
    fleet_broker: Broker

    def _connection(self, url: Any, *args: Any, **options: Any) -> Any:
        connection = super()._connection(self.fleet_broker.url, *args, **options)
        connection.transport_cls = self.fleet_broker.transport
        return connection


class _Consumer(Consumer):  # type: ignore[misc]
    def create_task_handler(self, promise: Any = None) -> Callable[[Any], None]:
        desk = self.app.engine.desk
        self.connection.transport.on_unreadable = lambda body: desk.set_aside("not a message", body)

        def receive(message: Any) -> None:
            task = message.headers.get("task") if isinstance(message.headers, dict) else None
            desk.receive(task, message.body, lambda: self.call_soon(self._acknowledge, message))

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
        self.app.engine.desk.set_aside("undecodable", message.body)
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
        "toolfleet_workers.telemetry.control:Control",
        _Pulse,
    )
    shutdown = Consumer.Blueprint.shutdown


_Consumer.Blueprint = _Steps


def work(engine: Engine) -> int:
    """Consume until SIGTERM or SIGINT, then drain. A second SIGINT stops at once. Returns the exit status."""
    app = celery_app(engine.broker)
    app.engine = engine
    app.conf.task_queues = [engine.broker.intake(), *map(engine.broker.calls, sorted(engine.queues))]
    app.call_events = Events(engine, app.conf.event_exchange)
    app.health = Health(engine, app.call_events)
    engine.observers.all.append(app.call_events)
    # Python's own hook would print the exception's text.
    threading.excepthook = lambda died: engine.observers.raised(died.exc_value or died.exc_type(), Place("thread"))
    signalled_at = _drain_on_signals(engine)

    with contextlib.ExitStack() as stack:
        reporting = stack.enter_context(contextlib.closing(Reporting(engine)))
        reporting.attach()
        if engine.settings.http_port is not None:
            from toolfleet_workers.telemetry.endpoints import serve

            serve(engine, app.health)
        try:
            engine.start(engine.fleet.lifespan)
        except (FleetError, LedgerUnavailable):
            raise
        except Exception as error:
            engine.observers.raised(error, Place("start of the worker"))
            if not engine.settings.log_exception_text:
                log.error("For the exception's text, which may hold secrets, set TOOLFLEET_LOG_EXCEPTION_TEXT=true.")
            return 1
        reporting.attach()
        app.health.started()
        app.call_events.start()
        stack.callback(app.call_events.stop)
        try:
            return _consume(app, engine)
        finally:
            log.info("Worker %s is finishing what runs.", engine.name)
            # Leaving a broker that has gone silent takes a while, and that comes out of the grace period.
            spent = time.monotonic() - signalled_at[0] if signalled_at else 0
            if not engine.stop(max(engine.settings.grace_seconds - spent, 0)):
                log.warning("The grace period ended with calls still running; other workers will recover them.")


def _consume(app: Celery, engine: Engine) -> int:
    threading.current_thread().name = "toolfleet-consumer"  # see `hide_plumbing`
    worker = app.WorkController(
        hostname=app.call_events.hostname,
        pool_cls="solo",
        concurrency=1,
        consumer_cls=_Consumer,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,  # Celery's would block this thread while the broker is away; `Events` sends them
        ready_callback=lambda _: log.info("Worker %s is ready; it serves %s.", engine.name, sorted(engine.queues)),
    )
    collect_by_the_clock()
    worker.start()
    return int(worker.exitcode or 0)


def _drain_on_signals(engine: Engine) -> list[float]:
    """Returns a list that gets the time of each signal."""
    signalled_at = []

    def shut_down(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if not hasattr(engine, "lease"):  # still in the lifespan, with nothing claimed
            raise SystemExit(0)
        signalled_at.append(time.monotonic())
        engine.lease.draining = True
        state.should_stop = 0

    for number in (signal.SIGINT, *polite_signals()):
        signal.signal(number, shut_down)
    return signalled_at
