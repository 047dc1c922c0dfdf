"""Publishing on one connection, which is replaced when it fails."""

import contextlib
from collections.abc import Callable
from typing import Any

from kombu import Connection, Producer, Queue

from toolfleet_producers.broker.topology import SOCKET_TIMEOUT, Broker
from toolfleet_producers.broker.transports import abandon, open_channel
from toolfleet_producers.broker.trouble import Trouble


class Sender:
    """Publishes on the caller's thread, and connects at first use. Only one thread may use it at a time.

    That thread should call `tracing.stop_tracing`, or the application's Sentry will record the messages.
    """

    def __init__(self, broker: Broker, action: str = "publish to") -> None:
        self._broker = broker
        self._connection: Connection | None = None
        self._producer: Producer | None = None
        self._trouble = Trouble(f"{action} {broker.location}")

    @property
    def trouble(self) -> str | None:
        """Why the last publish failed, or None if it succeeded."""
        return self._trouble.cause

    def publish(self, body: bytes | str, **kombu_options: Any) -> bool:
        """Publish one message, and return whether the broker took it. This never raises.

        The options are those of Kombu's `Producer.publish`, such as `routing_key`, `exchange` and `declare`.
        A message may arrive twice, if the connection broke after the broker had taken it.
        """
        options = {"timeout": SOCKET_TIMEOUT, "confirm_timeout": SOCKET_TIMEOUT, **kombu_options}
        return self._try(lambda producer: producer.publish(body, **options))

    def put(self, queue: Queue, message: dict[str, Any], durable: bool) -> bool:
        """Like `publish`, for what `envelope.wrap` has made. A queue that is not `durable` is left to its reader."""
        if self._broker.is_redis:
            return self._try(lambda producer: producer.channel.push(queue.name, message))
        declare, mode = ([queue], 2) if durable else ([], 1)
        return self.publish(**message, routing_key=queue.name, declare=declare, delivery_mode=mode)

    def _try(self, send: Callable[[Producer], object]) -> bool:
        # An open connection may have died while it was idle, so a failure on it is retried on a new one.
        for is_last_try in (False, True) if self._producer else (True,):
            try:
                send(self._producer or self._connect())
            except Exception as error:
                if is_last_try:
                    self._trouble.failed(error)
                if connection := self._detach():
                    abandon(connection)
            else:
                self._trouble.succeeded()
                return True
        return False

    def close(self) -> None:
        """Close the connection, if there is one. This never raises."""
        if connection := self._detach():
            with contextlib.suppress(Exception):
                connection.release()

    def _connect(self) -> Producer:
        self._connection = self._broker.connect()
        self._producer = Producer(open_channel(self._connection), auto_declare=False)
        return self._producer

    def _detach(self) -> Connection | None:
        connection, self._connection, self._producer = self._connection, None, None
        return connection
