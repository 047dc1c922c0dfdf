"""Kombu's transports, each with the changes that a fleet needs.

Every use of Kombu's private or undocumented parts is in this module. tests/producers/test_transports.py
checks that they still exist.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import orjson
from kombu import Connection
from kombu.transport import memory, pyamqp, redis
from kombu.utils.json import dumps

from toolfleet_contracts.messages import REPLIES_TASK, REQUESTS_TASK

REPLY_QUEUE_SECONDS = 300


def use_transport(connection: Connection, transport: str) -> None:
    """Passing `transport=` to `Connection` instead would make Kombu ignore what the URL's scheme says about TLS."""
    connection.transport_cls = transport


def open_channel(connection: Connection) -> Any:
    """Try once to connect, and raise the driver's own error on failure. By default Kombu would keep retrying."""
    connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
    return connection.channel()


def abandon(connection: Connection) -> None:
    """Free a connection without the closing handshake, which a dead broker would never finish."""
    with contextlib.suppress(Exception):
        connection.collect(socket_timeout=0.1)


class _Unreadable(Exception):
    """Something in a queue is not a Kombu message. The argument is its text."""


def _disable_decompression(headers: object) -> None:
    """toolfleet compresses nothing, and Kombu would decompress a body to any size before we could check it."""
    if isinstance(headers, dict):
        headers.pop("compression", None)


class AmqpChannel(pyamqp.Channel):  # type: ignore[misc]
    def message_to_python(self, raw_message: Any) -> Any:
        _disable_decompression(raw_message.properties.get("application_headers"))
        return super().message_to_python(raw_message)


class AmqpConnection(pyamqp.Connection):  # type: ignore[misc]
    Channel = AmqpChannel


class AmqpTransport(pyamqp.Transport):  # type: ignore[misc]
    Connection = AmqpConnection


class AmqpsTransport(pyamqp.SSLTransport):  # type: ignore[misc]
    Connection = AmqpConnection


class RedisChannel(redis.Channel):  # type: ignore[misc]
    _redis_client: Any = None

    def _put(self, queue: str, message: Any, **options: Any) -> None:
        if message["headers"].get("task") not in (REQUESTS_TASK, REPLIES_TASK):
            super()._put(queue, message, **options)
            return
        # Kombu would build a Redis client for each message, which takes longer than sending it.
        if self._redis_client is None or self._redis_client.connection_pool is not self.pool:
            self._redis_client = self._create_client()
        if message["headers"]["task"] == REPLIES_TASK:
            # Replies to a client that has gone would otherwise stay for ever.
            pipeline = self._redis_client.pipeline(transaction=False)
            pipeline.lpush(queue, orjson.dumps(message)).expire(queue, REPLY_QUEUE_SECONDS).execute()
        else:
            self._redis_client.lpush(queue, orjson.dumps(message))

    def close(self) -> None:
        # With messages unacknowledged and the server gone, stock Kombu raises an AttributeError here,
        # which ends the worker. Their producers send those requests again.
        with contextlib.suppress(Exception):
            super().close()

    def _brpop_read(self, **options: Any) -> Any:
        with self._skipping_unreadable():
            return super()._brpop_read(**options)

    def _receive_one(self, client: Any) -> Any:
        with self._skipping_unreadable():
            return super()._receive_one(client)

    @contextlib.contextmanager
    def _skipping_unreadable(self) -> Iterator[None]:
        """Report a message that cannot be decoded, and carry on. In stock Kombu its error ends the worker."""
        try:
            yield
        except (_Unreadable, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError) as error:
            if self.connection.on_unreadable:
                self.connection.on_unreadable(str(getattr(error, "doc", error)))


class RedisTransport(redis.Transport):  # type: ignore[misc]
    Channel = RedisChannel
    on_unreadable: Callable[[str], None] | None = None

    def _deliver(self, message: Any, queue: str) -> None:
        match message:
            case {"properties": {"delivery_tag": str(), "delivery_info": {"exchange": _, "routing_key": _}}}:
                if message["properties"].get("body_encoding") in (None, "base64"):
                    _disable_decompression(message.get("headers"))
                    super()._deliver(message, queue)
                    return
        raise _Unreadable(dumps(message))


class MemoryChannel(memory.Channel):  # type: ignore[misc]
    queues: ClassVar[dict[str, Any]] = {}

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        # Each of our channels reads one queue, so it can block on it where Kombu would poll.
        return self._queue_for(queue).get(timeout=0.05)


class MemoryTransport(memory.Transport):  # type: ignore[misc]
    Channel = MemoryChannel
    polling_interval = None
