"""Making Redis clients that follow a failover. Every connection to Redis comes from `redis_pool`."""

from collections.abc import Callable
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool, SentinelManagedConnection, SentinelManagedSSLConnection

from toolfleet_producers.broker.redis_urls import RedisUrl
from toolfleet_producers.broker.trouble import NOT_PRIMARY, cause_of

#: By whether there are Sentinels, and whether there is TLS.
_CONNECTIONS: dict[tuple[bool, bool], Any] = {
    (False, False): redis.Connection,
    (False, True): redis.SSLConnection,
    (True, False): SentinelManagedConnection,
    (True, True): SentinelManagedSSLConnection,
}


def redis_client(url: RedisUrl, patience: float) -> redis.Redis:
    """A client that waits `patience` seconds for the server. It connects when it is first used."""
    return redis.Redis.from_pool(redis_pool(url, patience))


def redis_pool(
    url: RedisUrl, patience: float, on_disconnect: Callable[[Any], None] = lambda _: None, **defaults: Any
) -> redis.ConnectionPool:
    """`defaults` are arguments for each connection, and the URL's options override them."""

    class Connection(_CONNECTIONS[url.master_name is not None, url.tls]):  # type: ignore[misc]
        def read_response(self, *args: Any, **options: Any) -> Any:
            try:
                return super().read_response(*args, **options)
            except redis.ResponseError as error:
                if cause_of(error) != NOT_PRIMARY:
                    raise
                # The next connection looks the host's name up again, or asks the Sentinels.
                self.disconnect()
                raise redis.ConnectionError(NOT_PRIMARY.text) from error

        def disconnect(self, *args: Any, **options: Any) -> None:
            super().disconnect(*args, **options)
            on_disconnect(self)

    options = {"socket_timeout": patience, "socket_connect_timeout": patience, **defaults, **url.options}
    options["retry"] = Retry(NoBackoff(), 0)  # a command that failed may have run all the same
    if url.master_name is None:
        ((host, port),) = url.addresses
        return redis.ConnectionPool(Connection, host=host, port=port, **options)
    shared = {name: value for name, value in options.items() if name.startswith(("socket_", "ssl_", "protocol"))}
    sentinels = Sentinel(url.addresses, sentinel_kwargs={**shared, **url.sentinel_login, "ssl": url.tls})
    return _SentinelPool(url.master_name, sentinels, connection_class=Connection, **options)  # type: ignore[no-untyped-call]


class _SentinelPool(SentinelConnectionPool):
    def disconnect(self, inuse_connections: bool = True) -> None:
        """Also closes the connections to the Sentinels, which no other pool shares."""
        super().disconnect(inuse_connections)
        if inuse_connections:
            self.sentinel_manager.close()
