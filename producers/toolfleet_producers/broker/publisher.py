"""Publishing from a thread of its own, so that what is ready together shares a message."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from kombu import Connection, Producer, Queue

from toolfleet_contracts.messages import REPLIES_TASK, Header
from toolfleet_producers.broker import envelope
from toolfleet_producers.broker.topology import SOCKET_TIMEOUT, Broker
from toolfleet_producers.tracing import stop_tracing

log = logging.getLogger("toolfleet.broker")


class _Route(NamedTuple):
    queue: Queue
    task: str
    reply_to: str | None
    version: int
    hops: int


class Publisher:
    """Best effort: what cannot be published is dropped, and whoever waits for it asks again."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._connection: Connection | None = None
        self._producer: Producer | None = None
        self._outgoing: dict[_Route, list[str]] = {}
        self._changed = threading.Condition()
        self._closing = False
        #: The class of the error that the last publish met, if it failed.
        self.trouble: str | None = None
        self._thread = threading.Thread(target=self._run, name="toolfleet-publisher", daemon=True)
        self._thread.start()

    def send(self, queue: Queue, task: str, payloads: Sequence[str], header: Header = Header()) -> None:  # noqa: B008
        route = _Route(queue, task, header.reply_to, header.version, header.hops)
        with self._changed:
            self._outgoing.setdefault(route, []).extend(payloads)
            self._changed.notify()

    def close(self) -> None:
        """Publish what is left, if the broker takes it soon, and stop."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(SOCKET_TIMEOUT)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._outgoing or self._closing)
                outgoing, self._outgoing = self._outgoing, {}
            stop_tracing()  # each time, since the application may set Sentry up after this thread has started
            if not outgoing:
                break
            # A connection may have died while idle, so one failure on it earns a fresh one.
            was_connected = self._producer is not None
            if not self._publish(outgoing) and not (was_connected and self._publish(outgoing)):
                time.sleep(0.2)
        self._disconnect(politely=True)

    def _publish(self, outgoing: dict[_Route, list[str]]) -> bool:
        try:
            producer = self._producer or self._connect()
            for route, payloads in outgoing.items():
                header = Header(version=route.version, reply_to=route.reply_to, hops=route.hops)
                # A reply queue is its client's to declare, and a reply is not worth a disk write.
                lasting = route.task != REPLIES_TASK
                for shared in envelope.share(payloads):
                    producer.publish(
                        **envelope.wrap(route.task, header, shared),
                        routing_key=route.queue.name,
                        declare=[route.queue] if lasting else [],
                        delivery_mode=2 if lasting else 1,
                        timeout=SOCKET_TIMEOUT,
                        confirm_timeout=SOCKET_TIMEOUT,
                    )
        except Exception as error:
            if not self.trouble:
                log.warning("Cannot publish to %s (%s)", self._broker.location, type(error).__name__)
            self.trouble = type(error).__name__
            self._disconnect(politely=False)
            return False
        self.trouble = None
        return True

    def _connect(self) -> Producer:
        self._connection = self._broker.connect()
        self._connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        self._producer = Producer(self._connection.channel(), auto_declare=False)
        return self._producer

    def _disconnect(self, politely: bool) -> None:
        connection, self._connection, self._producer = self._connection, None, None
        if connection:
            with contextlib.suppress(Exception):
                connection.release() if politely else connection.collect(socket_timeout=0.1)
