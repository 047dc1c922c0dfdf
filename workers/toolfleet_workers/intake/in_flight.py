"""Back-pressure: how many requests a worker has in flight. The rest wait as text, which is a tenth of the size."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from toolfleet_producers.tracing import untraced
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.weight import weight

#: The weight of the requests in flight: enough to fill the transaction that is being written, and the next ones.
ROOM = 1200


class Countdown:
    """Calls `then` once `tick` has been called `count` times, from any threads."""

    def __init__(self, count: int, then: Callable[[], None]) -> None:
        self._left = count
        self._then = then
        self._lock = threading.Lock()

    def tick(self) -> None:
        with self._lock:
            self._left -= 1
            last = self._left == 0
        if last:
            self._then()


class InFlightLimit:
    def __init__(self, observers: Observers) -> None:
        self._observers = observers
        self._in_flight = 0
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        #: When each message in flight was let in, oldest first.
        self._entered_at: dict[object, float] = {}
        self._lock = threading.Lock()
        self._closed = self._resuming = False
        # Its thread is started only if a message ever has to wait.
        self._overflow = ThreadPoolExecutor(1, "toolfleet-overflow")

    def let_in(
        self, payloads: Sequence[str], acknowledge: Callable[[], None], route: Callable[[Callable[[], None]], None]
    ) -> None:
        """Calls `route` for a message now if there is room, and else later, in order.

        `route` gets a function to call as each request is finished. After the last, the message is acknowledged.
        """
        calls = sum([payload.count('"arguments":') or 1 for payload in payloads])
        cost = weight(calls, sum(map(len, payloads)))

        message = object()

        def finished() -> None:
            self._entered_at.pop(message, None)
            self._release(cost)
            acknowledge()

        def enter() -> None:
            self._entered_at[message] = time.monotonic()
            route(Countdown(len(payloads), finished).tick)

        with self._lock:
            if self._waiting or self._in_flight >= ROOM:
                self._waiting.append((cost, enter))
                return
            self._in_flight += cost
        enter()

    def held_for(self) -> float:
        now = time.monotonic()
        return now - min(self._entered_at.copy().values(), default=now)

    def close(self) -> None:
        """The messages that still wait were never acknowledged, so they go back to their queue."""
        with self._lock:
            self._closed = True
        self._overflow.shutdown(wait=False)

    def _release(self, cost: int) -> None:
        with self._lock:
            self._in_flight -= cost
            if self._waiting and not (self._resuming or self._closed):
                self._resuming = True
                self._overflow.submit(self._resume)

    def _resume(self) -> None:
        while True:
            with self._lock:
                if self._closed or not self._waiting or self._in_flight >= ROOM:
                    self._resuming = False
                    return
                cost, enter = self._waiting.popleft()
                self._in_flight += cost
            try:
                with untraced():  # or the application's Sentry would record the requests
                    enter()
            except Exception as error:
                self._observers.raised(error, Place("intake"))
