"""Kombu's transports, each with the changes that a fleet needs.

Every use of Kombu's private or undocumented parts is in this module. tests/producers/test_transports.py
checks that they still exist.
"""

import binascii
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import orjson
from kombu import Connection
from kombu.transport import memory, pyamqp, redis
from kombu.utils.json import dumps
from redis import ConnectionPool, Redis
from redis.exceptions import OutOfMemoryError, ResponseError
from redis.exceptions import TimeoutError as RedisTimeoutError

from toolfleet_contracts.messages import REPLIES_TASK
from toolfleet_producers.broker.redis_clients import redis_pool
from toolfleet_producers.broker.redis_urls import RedisUrl

REPLY_QUEUE_SECONDS = 300
_MOST_AT_ONCE = 32


def use_transport(connection: Connection, transport: str, redis_url: RedisUrl | None) -> None:
    """Passing `transport=` to `Connection` instead would make Kombu ignore what the URL's scheme says about TLS."""
    connection.transport_cls = f"{__name__}:{transport}"
    if redis_url:  # Kombu copies the options to each clone of the connection
        connection.transport_options = {**connection.transport_options, "redis_url": redis_url}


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
    from_transport_options = (*redis.Channel.from_transport_options, "redis_url")
    redis_url: RedisUrl
    _kept_client: Redis | None = None
    _kept_connection: Any = None

    def _get_pool(self, asynchronous: bool = False) -> ConnectionPool:
        def disconnected(connection: Any) -> None:
            if asynchronous and self._registered:  # Kombu polls these connections' sockets
                self._on_connection_disconnect(connection)

        self.keyprefix_fanout: str = self.keyprefix_fanout.format(db=self.redis_url.options.get("db", 0))
        defaults = {"socket_keepalive": True, "health_check_interval": self.health_check_interval}
        return redis_pool(self.redis_url, self.socket_timeout, disconnected, **defaults)

    def _redis(self) -> Redis:
        """Kombu would build a Redis client for each message, which takes longer than sending it."""
        if self._kept_client is None or self._kept_client.connection_pool is not self.pool:
            self._kept_client = Redis(connection_pool=self.pool)
        return self._kept_client

    def _own_connection(self) -> Any:
        if self._kept_connection is None:
            self._kept_connection = self.pool.get_connection()
        return self._kept_connection

    def push(self, queue: str, message: dict[str, Any]) -> None:
        """Publishes what `envelope.wrap` has made, as Kombu would. Its layers take longer than Redis does."""
        body, headers = message["body"], message["headers"]
        properties = {"body_encoding": "base64", "delivery_tag": headers["id"], "priority": 0}
        stored = {
            "body": binascii.b2a_base64(body.encode() if isinstance(body, str) else body, newline=False).decode(),
            "content-encoding": message["content_encoding"],
            "content-type": message["content_type"],
            "headers": headers,
            "properties": properties | {"delivery_info": {"exchange": "", "routing_key": queue}},
        }
        commands: list[tuple[Any, ...]] = [("LPUSH", queue, orjson.dumps(stored))]
        if headers["task"] == REPLIES_TASK:  # replies to a client that has gone would otherwise stay for ever
            commands.append(("EXPIRE", queue, REPLY_QUEUE_SECONDS))
        connection = self._own_connection()
        connection.send_packed_command(connection.pack_commands(commands))
        for _ in commands:
            connection.read_response()

    def pop(self, queue: str, goes_on: Callable[[], bool], check_every: float) -> bytes | str | None:
        """Waits up to a second for a message, and returns its body. Once `goes_on` is False, the channel is spent."""
        connection, give_up_at = self._own_connection(), time.monotonic() + 1 + self.socket_timeout
        connection.send_command("BRPOP", queue, 1)
        while not connection.can_read(check_every):
            if not goes_on():
                return None
            if time.monotonic() > give_up_at:
                raise RedisTimeoutError
        if found := connection.read_response():
            with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
                body, properties = (message := orjson.loads(found[1]))["body"], message["properties"]
                return binascii.a2b_base64(body) if properties.get("body_encoding") else str(body)
        return None

    def _put_fanout(self, exchange: str, *args: Any, **options: Any) -> None:
        # A demoted primary takes PUBLISH, and keeps the message from the new one's subscribers. It refuses this
        # write, as does a full Redis. The list does not exist, so nothing is stored.
        self._redis().lpushx(f"{exchange}.writable", "")
        super()._put_fanout(exchange, *args, **options)

    def _size(self, queue: str) -> int:
        """Kombu would ask in a transaction, which a full Redis refuses."""
        return self._redis().llen(queue)

    def _has_queue(self, queue: str, **options: Any) -> bool:
        return self._size(queue) > 0

    def _queue_bind(self, *args: Any) -> None:
        # A worker must be able to start on a full Redis, since it may be the fleet's own queues that fill it.
        # Only replies to remote control are routed by what is stored here.
        with contextlib.suppress(OutOfMemoryError):
            super()._queue_bind(*args)

    def maybe_refresh_binding_expiry(self) -> None:
        with contextlib.suppress(OutOfMemoryError):  # Kombu would log it each second
            super().maybe_refresh_binding_expiry()

    def _restore(self, *args: Any, **options: Any) -> None:
        # Kombu would write what it cannot put back, arguments and all, to a temporary file. Producers send it again.
        with contextlib.suppress(Exception):
            super()._restore(*args, **options)

    def close(self) -> None:
        # With messages unacknowledged and the server gone, stock Kombu raises an AttributeError here,
        # which ends the worker. Their producers send those requests again.
        with contextlib.suppress(Exception):
            super().close()
        self._disconnect_pools()

    def _brpop_read(self, **options: Any) -> None:
        self.connection.last_queue = None
        with self._skipping_unreadable():
            super()._brpop_read(**options)
        if (queue := self.connection.last_queue) in self.active_queues and not self._closing:
            for text in self._more_of(queue):
                with self._skipping_unreadable():
                    self.connection._deliver(orjson.loads(text), queue)

    def _more_of(self, queue: str) -> list[bytes]:
        """Takes the messages that already wait, as far as the prefetch allows.

        Kombu goes round its whole loop for each, which bounds a worker whose messages hold one turn each.
        """
        connection, room = self.client.connection, self.qos.can_consume_max_estimate()
        if not room:
            return []
        connection.send_command("LLEN", queue)
        if not (count := min(connection.read_response(), room, _MOST_AT_ONCE)):
            return []
        # In a transaction BRPOP does not block, and it needs no further right, as RPOP would.
        connection.send_packed_command(
            connection.pack_commands([("MULTI",), *[("BRPOP", queue, 1)] * count, ("EXEC",)])
        )
        for _ in range(count + 2):
            try:
                found = connection.read_response()
            except ResponseError:  # a full Redis refuses transactions
                found = []
        return [each[1] for each in found if each]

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
    last_queue: str | None = None

    def _deliver(self, message: Any, queue: str) -> None:
        self.last_queue = queue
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
        if (message := self._queue_for(queue).get(timeout=0.05)) is None:
            raise TimeoutError  # see `interrupt_read`
        return message

    def queue_delete(self, queue: str, *args: Any, **options: Any) -> None:
        super().queue_delete(queue, *args, **options)
        self.queues.pop(queue, None)  # Kombu frees only a queue that is bound to an exchange


def interrupt_read(queue: str) -> None:
    """Makes the read of an in-memory queue time out at once, so that its listener can close without waiting."""
    if messages := MemoryChannel.queues.get(queue):
        messages.put(None)


class MemoryTransport(memory.Transport):  # type: ignore[misc]
    Channel = MemoryChannel
    polling_interval = None
