"""Telling whether a queue holds messages that nobody reads. Sending to such a queue again only adds a copy."""

import contextlib

from kombu import Queue

from toolfleet_producers.broker.topology import Broker
from toolfleet_producers.broker.transports import abandon, open_channel
from toolfleet_producers.tracing import untraced

_MOST_REMEMBERED = 10_000


class UnreadQueues:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        #: A hash of the oldest message that each queue had at the last look. Redis does not say who reads a list.
        self._oldest: dict[str, int] = {}

    def is_unread(self, queue: Queue) -> bool:
        """Asks the broker, on a new connection. It blocks, and returns False if the broker does not say."""
        connection = self._broker.connect()
        with untraced(), contextlib.suppress(Exception):
            channel = open_channel(connection)
            if self._broker.is_redis:
                unread = self._has_not_moved(queue.name, channel.client.lindex(queue.name, -1))
            else:
                _, messages, consumers = queue(channel).queue_declare()
                unread = messages > 0 and consumers == 0
            connection.release()
            return unread
        abandon(connection)
        return False

    def _has_not_moved(self, name: str, oldest: bytes | None) -> bool:
        """At the first look that finds a message, it cannot have been seen to move."""
        before = self._oldest.pop(name, None)
        if oldest is None:
            return False
        if len(self._oldest) > _MOST_REMEMBERED:
            self._oldest.clear()
        self._oldest[name] = hash(oldest)
        return before in (None, hash(oldest))
