"""The Celery worker around an engine.

Celery keeps the broker connection, prefetch, remote control and events. Messages go straight to the
engine and not to a pool: they are acknowledged when the ledger has them, long before the tools end.
"""

import logging
import os
import signal
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps
from celery.worker import state
from celery.worker.consumer import Consumer

from toolfleet_contracts.messages import REQUESTS_TASK
from toolfleet_producers.broker import Broker
from toolfleet_workers.engine import Engine

log = logging.getLogger("toolfleet")

PREFETCH = 64


def celery_app(broker: Broker) -> Celery:
    """The fleet as Celery and Flower see it. Its control and event channels are its own."""
    # These would beat the configuration below, and belong to some other Celery app.
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND", "CONFIG_MODULE"):
        os.environ.pop(f"CELERY_{name}", None)
    app = _App(broker.prefix, set_as_current=False, fixups=[])
    app.fleet_broker = broker
    app.conf.update(
        broker_url=broker.location,  # Flower shows the configuration, so it gets no credentials
        broker_transport_options=broker.transport_options,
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
        connection.transport_cls = self.fleet_broker.transport or connection.transport_cls
        return connection


class _Consumer(Consumer):  # type: ignore[misc]
    def create_task_handler(self, promise: Any = None) -> Callable[[Any], None]:
        desk = self.app.engine.desk
        self.connection.transport.on_unreadable = lambda body: desk.set_aside("not a message", body)

        def receive(message: Any) -> None:
            task = message.headers.get("task") if isinstance(message.headers, dict) else None
            desk.receive(task, message.body, lambda: self.call_soon(self._acknowledge, message))

        return receive

    def on_decode_error(self, message: Any, error: Exception) -> None:
        """Celery's own would log the body."""
        self.app.engine.desk.set_aside("undecodable", message.body)
        self._acknowledge(message)

    def _acknowledge(self, message: Any) -> None:
        try:
            message.ack()
        except Exception as error:  # its connection has gone, so it will come again, which is harmless
            log.debug("Could not acknowledge a message (%s)", type(error).__name__)


class _NoDelayedDelivery(bootsteps.Blueprint):  # type: ignore[misc]
    """No wait lives in the broker, so RabbitMQ is spared the 28 queues that delays would need."""

    name = "Consumer"
    default_steps = tuple(step for step in Consumer.Blueprint.default_steps if "delayed_delivery" not in step)
    shutdown = Consumer.Blueprint.shutdown


_Consumer.Blueprint = _NoDelayedDelivery


def work(engine: Engine) -> int:
    """Consume until SIGTERM or SIGINT, then drain. A second SIGINT stops at once. Returns the exit status."""
    app = celery_app(engine.broker)
    app.engine = engine
    app.conf.task_queues = [engine.broker.intake(), *map(engine.broker.calls, sorted(engine.queues))]
    app.task(name=REQUESTS_TASK, lazy=False)(_never_called)

    def shut_down(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        engine.lease.draining = True
        state.should_stop = 0

    engine.start(engine.fleet.lifespan)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, shut_down)
    try:
        worker = app.WorkController(
            hostname=f"{engine.fleet.name}@{engine.name}",
            pool_cls="solo",
            concurrency=1,
            consumer_cls=_Consumer,
            without_mingle=True,
            without_gossip=True,
            ready_callback=lambda _: log.info("Worker %s is ready; it serves %s.", engine.name, sorted(engine.queues)),
        )
        worker.start()
    finally:
        log.info("Worker %s is finishing what runs.", engine.name)
        if not engine.stop():
            log.warning("The grace period ended with calls still running; other workers will recover them.")
    return int(worker.exitcode or 0)


def _never_called() -> None:
    """Only so that Celery lists the task."""
