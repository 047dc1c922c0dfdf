"""Every use of Celery's internals: the fleet's own Celery app, and the consumer that feeds a worker.

The app is kept apart from any Celery app of the application in the same process. Celery shares much between apps,
such as CELERY_* variables, signals, shared tasks and Kombu's connection pools, and this app uses none of that.

The consumer keeps the broker connection, prefetch and remote control. Messages go straight to the worker and not to
a pool: they are acknowledged when the ledger has them, long before their tools end.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from celery import Celery, bootsteps
from celery.app.amqp import AMQP
from celery.concurrency.base import BasePool
from celery.loaders.base import BaseLoader
from celery.worker import control, state
from celery.worker.consumer import Consumer
from celery.worker.consumer.control import Control as CeleryControl
from kombu.asynchronous import Hub
from kombu.exceptions import OperationalError
from kombu.pools import ProducerPool

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.broker import Broker
from toolfleet_producers.broker.transports import abandon
from toolfleet_producers.broker.trouble import Trouble

log = logging.getLogger("toolfleet")

PREFETCH = 64
#: Celery's own handlers answer these. Revoking, rate limits and pool sizes would report success and change nothing.
CELERY_COMMANDS = ("ping", "clock", "conf", "active_queues", "scheduled", "reserved", "revoked", "shutdown")
_POOL_SIZE = 10
#: While no more messages than this are unacknowledged, a finished one waits for the consumer's next pulse.
_LAZY_ACKNOWLEDGEMENTS = PREFETCH // 4


@dataclass(frozen=True, slots=True)
class Callbacks:
    """What the consumer calls, on its own thread."""

    #: Takes a message's task name, its body, a function that acknowledges it, and whether this is its first delivery.
    receive: Callable[[object, Any, Callable[[], None], bool], None]
    #: Takes the reason why a message cannot be used, and its body.
    dead_letter: Callable[[str, object], None]
    #: Is called with True every second while the consumer is connected, and with False when it stops.
    consuming: Callable[[bool], None]
    ready: Callable[[], None]
    crashed: Callable[[Exception], None]
    #: The handlers of remote-control commands besides `CELERY_COMMANDS`.
    commands: Mapping[str, Callable[..., Any]]


def consume(app: Celery, hostname: str, callbacks: Callbacks) -> int:
    """Consumes until `stop_consuming` or a remote command ends it. Returns the exit status."""
    app.callbacks = callbacks
    return _Controller(app, hostname).run()


def stop_consuming() -> None:
    """A signal handler may call this."""
    state.should_stop = 0


def celery_app(broker: Broker, queues: Sequence[str] = ()) -> Celery:
    """Returns the fleet as Celery and Flower see it. Its control and event channels are its own."""
    try:
        broker.connect()  # it only parses the URL
    except (ValueError, TypeError):
        raise ConfigurationError("TOOLFLEET_BROKER_URL is not a valid URL. Percent-encode its password.") from None
    app = _App(broker.prefix, loader=_Loader, amqp=_Amqp, set_as_current=False, fixups=[])
    app.fleet_broker = broker
    app.conf.update(
        # Flower shows the configuration, so it gets no credentials.
        broker_url=broker.kombu_url if broker.is_redis else broker.location,
        broker_transport_options=broker.transport_options,
        broker_use_ssl=broker.tls,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        broker_heartbeat=10,
        accept_content=["json"],
        task_queues=[broker.intake(), *map(broker.calls, queues)],
        task_default_queue=broker.intake().name,
        task_create_missing_queues=False,
        task_ignore_result=True,
        control_exchange=broker.prefix,
        event_exchange=f"{broker.prefix}.events",
        event_queue_prefix=f"{broker.prefix}.events",
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,  # there are none; it silences a warning
    )
    return app


class _Loader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> dict[str, Any]:
        """Celery's version would import CELERY_CONFIG_MODULE."""
        return {}

    def import_default_modules(self) -> list[Any]:
        """Celery's version would send `import_modules` to the application's receivers."""
        return []


class _Amqp(AMQP):  # type: ignore[misc]
    @cached_property
    def producer_pool(self) -> Any:
        return ProducerPool(self.app.pool, limit=_POOL_SIZE)


class _App(Celery):  # type: ignore[misc]
    fleet_broker: Broker
    callbacks: Callbacks
    backend_cls = "disabled"  # this beats CELERY_RESULT_BACKEND

    @cached_property
    def pool(self) -> Any:
        """Celery's version would resize every pool in the process."""
        return self.connection_for_write().Pool(limit=_POOL_SIZE)

    def close(self) -> None:
        self.pool.force_close_all()
        super().close()

    def finalize(self, auto: bool = False) -> None:
        """Celery's version would register a copy of each of the application's tasks here."""

    def _connection(self, url: Any, *args: Any, **options: Any) -> Any:
        """`url` is ignored, since CELERY_BROKER_URL and its like may have set it."""
        return self.fleet_broker.adapt(super()._connection(self.fleet_broker.kombu_url, *args, **options))


class _Consumer(Consumer):  # type: ignore[misc]
    connection: Any
    _unacknowledged = 0

    @cached_property
    def _finished(self) -> deque[Any]:
        return deque()

    @cached_property
    def trouble(self) -> Trouble:
        return Trouble(f"reach the broker at {self.app.fleet_broker.location}")

    def create_task_handler(self, promise: Any = None) -> Callable[[Any], None]:
        callbacks = self.app.callbacks
        self.connection.transport.on_unreadable = lambda body: callbacks.dead_letter("not a message", body)

        def receive(message: Any) -> None:
            self._unacknowledged += 1
            if self._unacknowledged > _LAZY_ACKNOWLEDGEMENTS:
                self.acknowledge_finished()
            task = message.headers.get("task") if isinstance(message.headers, dict) else None
            is_new = not message.delivery_info.get("redelivered")
            callbacks.receive(task, message.body, partial(self._acknowledge_soon, message), is_new)

        return receive

    def ensure_connected(self, connection: Any) -> Any:
        """Celery's version waits up to half a minute between tries, and logs each."""
        connection.ensure_connection(
            lambda error, _: self.trouble.failed(error), interval_start=1, interval_max=1, callback=state.maybe_shutdown
        )
        self.first_connection_attempt = False
        return connection

    def on_connection_error_before_connected(self, error: Exception) -> None:
        """Celery's version would log each error, and try again at once."""
        if self.trouble.cause:
            time.sleep(1)
        self.trouble.failed(error)

    def on_connection_error_after_connected(self, error: Exception) -> None:
        connection, self.connection = self.connection, None
        abandon(connection)
        self.on_connection_error_before_connected(error)

    def on_decode_error(self, message: Any, error: Exception) -> None:
        """Celery's version would log the body."""
        self.app.callbacks.dead_letter("undecodable", message.body)
        self._acknowledge(message)

    def _acknowledge_soon(self, message: Any) -> None:
        """Any thread may call this. Waking the consumer would hold up the call that is just starting."""
        self._finished.append(message)
        if self._unacknowledged > _LAZY_ACKNOWLEDGEMENTS:
            self.call_soon(self.acknowledge_finished)

    def acknowledge_finished(self) -> None:
        while self._finished:
            self._unacknowledged -= 1
            self._acknowledge(self._finished.popleft())

    def _acknowledge(self, message: Any) -> None:
        try:
            message.ack()
        except Exception as error:  # its connection has gone, so it will come again, which is harmless
            log.debug("Could not acknowledge a message (%s)", type(error).__name__)


class _Pulse(bootsteps.StartStopStep):  # type: ignore[misc]
    """Reports that the consumer's loop is still running."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timer: Any = None

    def start(self, consumer: Any) -> None:
        consumer.app.callbacks.consuming(True)
        self._timer = consumer.timer.call_repeatedly(1, self._beat, (consumer,))

    def _beat(self, consumer: Any) -> None:
        consumer.acknowledge_finished()
        consumer.trouble.succeeded()  # only now, since a server may take the connection and refuse what follows
        consumer.app.callbacks.consuming(True)

    def stop(self, consumer: Any) -> None:
        consumer.app.callbacks.consuming(False)
        if consumer.connection:
            consumer.acknowledge_finished()
        if self._timer:
            self._timer.cancel()

    shutdown = stop


class _Commands(dict[str, Callable[..., Any]]):
    def __missing__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: {"error": "A toolfleet worker does not take this command."}


class _Control(CeleryControl):  # type: ignore[misc]
    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._callbacks: Callbacks = consumer.app.callbacks
        self._clock = consumer.app.clock
        self.box.on_message = self._receive
        handlers = {name: control.Panel.data[name] for name in CELERY_COMMANDS}
        self.box.node.handlers = _Commands(handlers, **self._callbacks.commands)

    def _receive(self, body: Any, message: Any) -> None:
        """Replaces Celery's handler, which reopens its channel after any error and loses commands sent meanwhile."""
        self._clock.forward()
        try:
            self._dispatch(body, message)
        except OperationalError as error:
            log.debug("Could not reply to a command (%s)", type(error).__name__)
        except Exception:
            self._callbacks.dead_letter("malformed command", message.body)

    def _dispatch(self, body: Any, message: Any) -> None:
        match body:
            case {"method": str(), **rest} if all(
                isinstance(rest.get(name) or kind(), kind)
                for name, kind in (("arguments", dict), ("destination", list), ("reply_to", dict))
            ):
                self.box.node.handle_message(body, message)
            case _:
                raise ValueError("not a command")


class _Steps(bootsteps.Blueprint):  # type: ignore[misc]
    """Celery's steps, with our remote control, and without the 28 queues that delays would need on RabbitMQ."""

    name = "Consumer"
    default_steps = (
        *(step for step in Consumer.Blueprint.default_steps if not step.endswith((":DelayedDelivery", ":Control"))),
        _Control,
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

    def __init__(self, app: Celery, hostname: str) -> None:
        self._hub = Hub()
        self._consumer = _Consumer(
            on_task_request=None,
            init_callback=lambda _: app.callbacks.ready(),
            hostname=hostname,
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
            without_heartbeat=True,  # Celery's would block while the broker is away; `FlowerEvents` sends them
        )

    def register_with_event_loop(self, hub: Hub) -> None:
        """The consumer calls this on each new connection. There is no pool to register."""

    def run(self) -> int:
        try:
            self._consumer.start()
        except SystemExit as stop:
            return int(stop.code or 0)
        except Exception as error:
            self._consumer.app.callbacks.crashed(error)
            return 1
        finally:
            for step in (self._consumer.stop, self._hub.close, self._consumer.shutdown):
                try:
                    step()
                except Exception as error:  # the calls that run must still be finished
                    log.debug("Could not leave the broker cleanly (%s)", type(error).__name__)
        return 0
