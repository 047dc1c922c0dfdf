"""Asking the broker and Redis how they are, without waiting long."""

import contextlib
from collections.abc import Iterator

import redis
from kombu import Connection
from redis.backoff import NoBackoff
from redis.retry import Retry

from toolfleet_producers.broker import Broker


def rate_store(url: str, patience: float) -> redis.Redis:
    return redis.Redis.from_url(
        url, socket_timeout=patience, socket_connect_timeout=patience, retry=Retry(NoBackoff(), 0)
    )


@contextlib.contextmanager
def connected(broker: Broker) -> Iterator[Connection]:
    with broker.connect() as connection:
        connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        yield connection


def intake_length(broker: Broker) -> int:
    """Counts the messages that no worker has taken. Each may hold many turns."""
    with connected(broker) as connection:
        try:
            return int(connection.channel().queue_declare(broker.intake().name, passive=True).message_count)
        except connection.channel_errors as error:
            if str(getattr(error, "reply_code", "")) != "404":
                raise
            return 0
