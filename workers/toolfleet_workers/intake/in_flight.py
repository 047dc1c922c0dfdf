"""How many requests a worker works on at once. The rest wait as text, which is a tenth of the size."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

#: Roughly, in calls: enough to fill the transaction being written and the next.
ROOM = 1200


class Countdown:
    """Does something once each request in a message has been recorded or answered."""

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
    def __init__(self) -> None:
        self._inside = 0
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._run, name="toolfleet-consumer", daemon=True).start()

    def let_in(
        self, payloads: Sequence[str], acknowledge: Callable[[], None], take: Callable[[Callable[[], None]], None]
    ) -> None:
        """Call `take` now if there is room, and else later, in order. It gets what to call after each request."""
        weight = sum([(payload.count('"arguments":') or 1) + len(payload) // 8192 for payload in payloads])

        def leave() -> None:
            with self._changed:
                self._inside -= weight
                if self._waiting:
                    self._changed.notify()
            acknowledge()

        def enter() -> None:
            take(Countdown(len(payloads), leave).tick)

        with self._changed:
            if self._waiting or self._inside >= ROOM:
                self._waiting.append((weight, enter))
                return
            self._inside += weight
        enter()

    def close(self) -> None:
        """What still waits was never acknowledged, and goes back to its queue."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (self._waiting and self._inside < ROOM))
                if self._closed:
                    return
                weight, enter = self._waiting.popleft()
                self._inside += weight
            enter()
