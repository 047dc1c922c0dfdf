"""How a fleet connects to its broker, and the names of its queues there."""

import re
import secrets
import ssl
from typing import Any, Self

from kombu import Connection, Queue

from toolfleet_contracts import ConfigurationError
from toolfleet_contracts.text import slug
from toolfleet_producers.broker.transports import REPLY_QUEUE_SECONDS, use_transport

SOCKET_TIMEOUT = 5.0
_TRANSPORTS = {
    "redis": "RedisTransport",
    "rediss": "RedisTransport",
    "amqp": "AmqpTransport",
    "amqps": "AmqpsTransport",
    "memory": "MemoryTransport",
}


class Broker:
    def __init__(self, fleet: str, url: str | None) -> None:
        self.prefix = f"toolfleet.{slug(fleet, 'fleet')}"
        self.url = url or ""
        self.scheme = self.url.partition("://")[0]
        if self.scheme not in _TRANSPORTS:
            raise ConfigurationError(
                "This needs Redis or RabbitMQ: set TOOLFLEET_BROKER_URL, or broker_url=, to a redis://, "
                "rediss://, amqp:// or amqps:// URL. To run with no servers, use fleet.embedded()."
            )

    @classmethod
    def shared(cls, fleet: str, url: str | None) -> Self:
        """A broker that other processes can reach."""
        return cls(fleet, None if url and url.startswith("memory") else url)

    @classmethod
    def private(cls, fleet: str) -> Self:
        """An in-memory broker. Its queue names are unique, so two embedded fleets of one name stay apart."""
        broker = cls(fleet, "memory://")
        broker.prefix += f".{secrets.token_hex(6)}"
        return broker

    @property
    def is_redis(self) -> bool:
        return self.scheme.startswith("redis")

    @property
    def location(self) -> str:
        """The URL without credentials or options, for messages."""
        return f"{self.scheme}://{re.split('[?#]', self.url.partition('://')[2].rpartition('@')[2])[0]}"

    @property
    def transport(self) -> str:
        return f"toolfleet_producers.broker.transports:{_TRANSPORTS[self.scheme]}"

    @property
    def transport_options(self) -> dict[str, Any]:
        if self.scheme == "memory":
            return {}
        if not self.is_redis:
            return {"confirm_publish": True, "read_timeout": SOCKET_TIMEOUT, "write_timeout": SOCKET_TIMEOUT}
        return {
            "socket_timeout": SOCKET_TIMEOUT,
            "socket_connect_timeout": SOCKET_TIMEOUT,
            "socket_keepalive": True,
            "health_check_interval": 3,  # how soon a blocking read that has gone silent is noticed
            "priority_steps": [0],
            # With this on, Kombu keeps each message in a hash until it is acknowledged, which costs two more round
            # trips. It can still lose messages, and it restores the others long after clients have resent them.
            "ack_emulation": False,
        }

    @property
    def tls(self) -> dict[str, Any] | None:
        """Options that make Kombu verify the broker's certificate, which by default it does not."""
        if self.scheme == "rediss":
            return {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
        return {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": None} if self.scheme == "amqps" else None

    def connect(self) -> Connection:
        """A new connection. It reaches the broker only when it is first used."""
        options = self.transport_options
        connection = Connection(self.url, ssl=self.tls, transport_options=options, connect_timeout=SOCKET_TIMEOUT)
        use_transport(connection, self.transport)
        return connection

    def intake(self) -> Queue:
        """Where producers publish. Every worker reads it."""
        return self._durable("intake")

    def calls(self, queue: str) -> Queue:
        """Where the workers that serve `queue` are told that calls are ready to run."""
        return self._durable(f"calls.{queue}")

    def results(self, name: str) -> Queue:
        """A durable reply queue that an orchestrator named."""
        return self._durable(f"results.{slug(name, 'reply queue')}")

    def replies(self, name: str) -> Queue:
        """One client's reply queue. It expires when it is no longer used."""
        expires = None if self.is_redis else REPLY_QUEUE_SECONDS
        return Queue(f"{self.prefix}.replies.{name}", expires=expires)

    def _durable(self, name: str) -> Queue:
        name = f"{self.prefix}.{name}"
        return Queue(name, routing_key=name, queue_arguments={"x-queue-type": "quorum"})
