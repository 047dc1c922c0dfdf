"""Reading one queue from a thread of its own, through any number of lost connections."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

from kombu import Connection, Consumer, Queue

from toolfleet_producers.broker.topology import SOCKET_TIMEOUT, Broker
from toolfleet_producers.broker.transports import abandon, interrupt_read, open_channel
from toolfleet_producers.broker.trouble import Trouble
from toolfleet_producers.encryption import Undecryptable
from toolfleet_producers.tracing import stop_tracing

log = logging.getLogger("toolfleet.broker")

_POLL_SECONDS = 0.1


class Listener:
    """Calls `on_body` for each message, and `on_listening` after each connection.

    Messages are not acknowledged, so one can be lost. Senders resend what matters until it is answered.
    """

    def __init__(
        self,
        broker: Broker,
        queue: Queue,
        on_body: Callable[[bytes | str], None],
        on_listening: Callable[[], None] = lambda: None,
    ) -> None:
        self._broker = broker
        self._queue = queue
        self._on_body = on_body
        self._on_listening = on_listening
        self._closing = threading.Event()
        self._reconnect_wanted = False
        self._trouble = Trouble(f"read from {broker.location}")
        self._thread = threading.Thread(target=self._run, name="toolfleet-listener", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        """Why the queue cannot be read, or None if nothing has failed since it last was."""
        return self._trouble.cause

    def reconnect(self) -> None:
        """Replace the connection, which the caller suspects is dead."""
        self._reconnect_wanted = True

    def close(self) -> None:
        self._closing.set()
        interrupt_read(self._queue.name)
        # On Redis the thread ends only when its blocking read returns. The caller need not wait for that.
        self._thread.join(0 if self._broker.is_redis else SOCKET_TIMEOUT)

    def _run(self) -> None:
        while not self._closing.is_set():
            stop_tracing()
            self._reconnect_wanted = False
            connection = self._broker.connect()
            try:
                self._listen(connection)
                if not self._reconnect_wanted:
                    connection.release()
            except Exception as error:
                if not self._closing.is_set():
                    self._trouble.failed(error)
                self._closing.wait(0.25)
            abandon(connection)

    def _listen(self, connection: Connection) -> None:
        channel = open_channel(connection)
        if not self._broker.is_redis:
            Consumer(channel, [self._queue], no_ack=True, on_message=lambda each: self._receive(each.body)).consume()
        if self.trouble:  # a server may take the connection and refuse the read
            self._poll(connection, channel)
            self._trouble.succeeded()
        self._on_listening()
        while self._goes_on():
            self._poll(connection, channel)
        if self._broker.scheme == "memory":
            channel.queue_delete(self._queue.name)

    def _goes_on(self) -> bool:
        return not (self._closing.is_set() or self._reconnect_wanted)

    def _poll(self, connection: Connection, channel: Any) -> None:
        stop_tracing()  # each time, since the application may set Sentry up after this thread has started
        if not self._broker.is_redis:
            with contextlib.suppress(TimeoutError):
                connection.drain_events(timeout=_POLL_SECONDS)
        elif body := channel.pop(self._queue.name, self._goes_on, _POLL_SECONDS):
            self._receive(body)

    def _receive(self, body: bytes | str) -> None:
        try:
            self._on_body(body)
        except Undecryptable as error:
            log.warning("Ignored a message on %s. %s", self._queue.name, error)
        except ValueError:
            log.warning("Ignored an unreadable message on %s", self._queue.name)
