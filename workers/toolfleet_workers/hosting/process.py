"""A process that is only a worker: it consumes from the broker, serves probes, and drains on a signal."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from celery import Celery

from toolfleet_contracts import FleetError
from toolfleet_producers.tracing import untraced
from toolfleet_workers.hooks import django
from toolfleet_workers.hosting.celery_internals import PREFETCH, Callbacks, celery_app, consume, stop_consuming
from toolfleet_workers.hosting.garbage import collect_by_the_clock
from toolfleet_workers.hosting.remote_control import RemoteControl
from toolfleet_workers.hosting.signals import die_on, shutdown_signals
from toolfleet_workers.hosting.supervised import LOOPBACK, report_to
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.observer import Observer, Place
from toolfleet_workers.observing.background import in_background
from toolfleet_workers.observing.status import WorkerState
from toolfleet_workers.telemetry.flower import FlowerEvents
from toolfleet_workers.telemetry.health import Health
from toolfleet_workers.telemetry.otel.reporting import OpenTelemetryReporting
from toolfleet_workers.telemetry.reporting import SentryReporting
from toolfleet_workers.worker import Worker

log = logging.getLogger("toolfleet")


def work(
    worker: Worker, lifespan: Callable[[], Any] | None, observers: Sequence[Observer], supervisor: int | None = None
) -> int:
    """Consumes until SIGTERM or SIGINT, then drains. A second SIGINT stops at once. Returns the exit status.

    supervisor: the descriptor of a socket to the process that has started this one, if any.
    """
    registry, settings = worker.registry, worker.settings
    app = celery_app(worker.broker, sorted(worker.queues))
    hostname = f"{registry.name}@{worker.name}"
    events = FlowerEvents(worker.broker, app.conf.event_exchange, hostname, worker.status, settings.task_events)
    worker.observers.add(events)
    health = Health(registry, settings, worker.status, events.broker_failed_at)
    # Python's own hook would print the exception's text.
    threading.excepthook = lambda died: worker.observers.raised(died.exc_value or died.exc_type(), Place("thread"))
    signalled_at = _drain_on_signals(worker)

    with contextlib.ExitStack() as stack:
        stack.enter_context(in_background(observers, worker.observers))
        sentry = stack.enter_context(contextlib.closing(SentryReporting(registry.name, settings, worker.observers)))
        sentry.attach()
        spans = OpenTelemetryReporting(registry.name, worker.database, worker.observers)
        stack.callback(spans.close_and_flush)
        if supervisor is not None:
            report_to(supervisor, _serve_probes_and_metrics(worker, health, LOOPBACK, 0))
        elif settings.http_port is not None:
            port = _serve_probes_and_metrics(worker, health, settings.http_host, settings.http_port)
            log.info("Probes and metrics are on port %d of %s.", port, settings.http_host)
        try:
            worker.start(lifespan)
        except (FleetError, LedgerUnavailable):
            raise
        except Exception as error:
            worker.observers.raised(error, Place("start of the worker"))
            if not settings.log_exception_text:
                log.error("For the exception's text, which may hold secrets, set TOOLFLEET_LOG_EXCEPTION_TEXT=true.")
            return 1
        sentry.attach()
        spans.started()
        events.start()
        stack.callback(events.stop)
        try:
            return _consume(app, worker, events, health)
        finally:
            log.info("Worker %s is finishing what runs.", worker.name)
            # Leaving a broker that has gone silent takes a while, and that comes out of the grace period.
            if not worker.stop(signalled_at[0] if signalled_at else None):
                log.warning("The grace period ended with calls still running; other workers will recover them.")


def _serve_probes_and_metrics(worker: Worker, health: Health, host: str, port: int) -> int:
    # They are imported here so that a worker without an HTTP port does not load Prometheus's client.
    from toolfleet_workers.telemetry.endpoints import serve
    from toolfleet_workers.telemetry.gauges import Gauges
    from toolfleet_workers.telemetry.metrics import Metrics

    metrics = Metrics(worker.registry)
    metrics.collectors.register(Gauges(worker.registry, worker.database, worker.status, health))
    worker.observers.add(metrics)
    return serve(host, port, health, metrics.collectors)


def _consume(app: Celery, worker: Worker, events: FlowerEvents, health: Health) -> int:
    def receive(task: object, body: bytes | str, acknowledge: Callable[[], None], is_new: bool) -> None:
        worker.router.receive(task, body, acknowledge, is_new)
        django.close_connections()  # a tool's validators and key function have run on this thread

    callbacks = Callbacks(
        receive,
        worker.router.dead_letter,
        health.set_consuming,
        ready=lambda: log.info("Worker %s is ready; it serves %s.", worker.name, sorted(worker.queues)),
        crashed=lambda error: worker.observers.raised(error, Place("consumer")),
        commands=RemoteControl(worker, events, PREFETCH).commands(),
    )
    health.set_consuming(False)
    with untraced():
        collect_by_the_clock()
        return consume(app, events.hostname, callbacks)


def _drain_on_signals(worker: Worker) -> list[float]:
    """Installs the signal handlers. Returns a list to which they add the time of each signal."""
    signalled_at = []

    def shut_down(number: int, frame: object) -> None:
        die_on(signal.SIGINT)
        if worker.state is WorkerState.STARTING:  # nothing has been claimed
            raise SystemExit(0)
        signalled_at.append(time.monotonic())
        worker.stop_claiming()
        stop_consuming()

    for number in (signal.SIGINT, *shutdown_signals()):
        signal.signal(number, shut_down)
    return signalled_at
