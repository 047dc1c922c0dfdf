"""Asking the broker how it is, without waiting long."""

import contextlib
from collections.abc import Iterator

from kombu import Connection

from toolfleet_producers.broker import Broker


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
