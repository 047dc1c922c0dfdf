"""Publishing from a thread of its own, so that what is ready together shares a message."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from queue import SimpleQueue
from typing import NamedTuple

from kombu import Queue

from toolfleet_contracts.messages import REPLIES_TASK, WAKE_TASK, Header
from toolfleet_producers.broker import envelope, sealing
from toolfleet_producers.broker.sender import Sender
from toolfleet_producers.broker.topology import SOCKET_TIMEOUT, Broker
from toolfleet_producers.tracing import stop_tracing

log = logging.getLogger("toolfleet.broker")

_PAUSE_AFTER_FAILURE = 0.2


class _Route(NamedTuple):
    """Payloads with equal routes can share a message."""

    queue: Queue
    task: str
    reply_to: str | None
    version: int
    hops: int


class Publisher:
    """Best effort: what cannot be published is dropped, and the client that waits for it resends its request."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._sender = Sender(broker)
        # None tells the thread to stop. `put` holds no lock that a Ctrl-C in the calling thread could leave locked.
        self._outgoing: SimpleQueue[tuple[_Route, list[str]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="toolfleet-publisher", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        """Why the last publish failed, or None if it succeeded."""
        return self._sender.trouble

    def send(self, queue: Queue, task: str, payloads: Sequence[str], header: Header = Header()) -> None:  # noqa: B008
        """Hand payloads to the publishing thread. This never blocks, and any thread may call it."""
        self._outgoing.put((_Route(queue, task, header.reply_to, header.version, header.hops), list(payloads)))

    def close(self) -> None:
        """Publish what is left, if the broker takes it soon, and stop."""
        self._outgoing.put(None)
        self._thread.join(SOCKET_TIMEOUT)

    def _run(self) -> None:
        closing = False
        while not closing:
            ready = [self._outgoing.get()]
            ready += [self._outgoing.get() for _ in range(self._outgoing.qsize())]
            closing = None in ready
            stop_tracing()  # each time, since the application may set Sentry up after this thread has started
            by_route: dict[_Route, list[str]] = defaultdict(list)
            for route, payloads in filter(None, ready):
                by_route[route] += payloads
            if not all(self._publish(route, payloads) for route, payloads in by_route.items()):
                time.sleep(_PAUSE_AFTER_FAILURE)
        self._sender.close()

    def _publish(self, route: _Route, payloads: list[str]) -> bool:
        """Returns False, and drops the rest, as soon as the broker does not take a message."""
        # Each client declares its own reply queue, and a reply is not worth a disk write.
        durable = route.task != REPLIES_TASK
        for batch in envelope.share(payloads):
            try:
                header = Header(version=route.version, reply_to=route.reply_to, hops=route.hops)
                message = envelope.wrap(route.task, header, batch)
                if route.task != WAKE_TASK:  # which says nothing
                    message = sealing.seal(self._broker.keyring, route.queue.name, route.reply_to, message)
            except (TypeError, ValueError) as error:  # such as a lone surrogate; the thread must survive it
                log.warning("Cannot encode a message for %s (%s)", route.queue.name, type(error).__name__)
                continue
            if not self._sender.put(route.queue, message, durable):
                return False
        return True
