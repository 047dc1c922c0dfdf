"""How a fleet connects to its broker, and the names of its queues there."""

import re
import secrets
import ssl
from typing import Any, Self

from kombu import Connection, Queue

from toolfleet_contracts import ConfigurationError
from toolfleet_contracts.text import slug
from toolfleet_producers.broker.redis_urls import RedisUrl, is_redis_url
from toolfleet_producers.broker.transports import REPLY_QUEUE_SECONDS, use_transport
from toolfleet_producers.encryption import Keyring

SOCKET_TIMEOUT = 5.0
_TRANSPORTS = {"amqp": "AmqpTransport", "amqps": "AmqpsTransport", "memory": "MemoryTransport"}


class Broker:
    def __init__(self, fleet: str, url: str | None, keyring: Keyring | None = None) -> None:
        #: What its messages are encrypted with.
        self.keyring = keyring
        self.prefix = f"toolfleet.{slug(fleet, 'fleet')}"
        self.url = url or ""
        self.scheme = self.url.partition("://")[0]
        self.redis = RedisUrl.parse(self.url, "TOOLFLEET_BROKER_URL") if is_redis_url(url) else None
        if not self.redis and self.scheme not in _TRANSPORTS:
            raise ConfigurationError(
                "This needs Redis or RabbitMQ: set TOOLFLEET_BROKER_URL, or broker_url=, to a redis://, rediss://, "
                "sentinel://, sentinels://, amqp:// or amqps:// URL. To run with no servers, use fleet.embedded()."
            )

    @classmethod
    def shared(cls, fleet: str, url: str | None, keyring: Keyring | None = None) -> Self:
        """A broker that other processes can reach."""
        return cls(fleet, None if url and url.startswith("memory") else url, keyring)

    @classmethod
    def private(cls, fleet: str) -> Self:
        """An in-memory broker. Its queue names are unique, so two embedded fleets of one name stay apart."""
        broker = cls(fleet, "memory://")
        broker.prefix += f".{secrets.token_hex(6)}"
        return broker

    @property
    def is_redis(self) -> bool:
        return self.redis is not None

    @property
    def location(self) -> str:
        """The URL without credentials or options, for messages."""
        if self.redis:
            return self.redis.location
        return f"{self.scheme}://{re.split('[?#]', self.url.partition('://')[2].rpartition('@')[2])[0]}"

    @property
    def kombu_url(self) -> str:
        """The URL for Kombu. On Redis it only selects the driver, since `redis_pool` makes the connections."""
        return f"redis://{self.location.partition('://')[2].partition(';')[0]}" if self.redis else self.url

    @property
    def transport_options(self) -> dict[str, Any]:
        if self.scheme == "memory":
            return {}
        if not self.is_redis:
            return {"confirm_publish": True, "read_timeout": SOCKET_TIMEOUT, "write_timeout": SOCKET_TIMEOUT}
        return {
            "socket_timeout": SOCKET_TIMEOUT,
            "health_check_interval": 3,  # how soon a blocking read that has gone silent is noticed
            "priority_steps": [0],
            # With this on, Kombu keeps each message in a hash until it is acknowledged, which costs two more round
            # trips. It can still lose messages, and it restores the others long after clients have resent them.
            "ack_emulation": False,
        }

    @property
    def tls(self) -> dict[str, Any] | None:
        """Options that make Kombu verify RabbitMQ's certificate, which by default it does not."""
        return {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": None} if self.scheme == "amqps" else None

    def connect(self) -> Connection:
        """A new connection. It reaches the broker only when it is first used."""
        options = self.transport_options
        return self.adapt(
            Connection(self.kombu_url, ssl=self.tls, transport_options=options, connect_timeout=SOCKET_TIMEOUT)
        )

    def adapt(self, connection: Connection) -> Connection:
        """Makes a new connection to `kombu_url` use the fleet's transport."""
        use_transport(connection, "RedisTransport" if self.redis else _TRANSPORTS[self.scheme], self.redis)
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
