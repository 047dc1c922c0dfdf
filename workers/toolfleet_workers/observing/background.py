"""Running an application's observer on a thread of its own, so that a slow one never holds up the scheduler."""

import inspect
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from toolfleet_workers.observer import CallEvent, ObservedAttempt, Observer, Place, TurnEvent
from toolfleet_workers.observing.observers import call_guarded, overrides

log = logging.getLogger("toolfleet")

#: How many events may wait for one observer. Further ones are dropped, with a warning.
BUFFER = 50_000
_FLUSH_SECONDS = 5.0
_WARN_EVERY = 60.0


def check_observer(observer: object) -> Observer:
    """Returns the observer, or raises `TypeError` if a worker could not call it."""
    if not isinstance(observer, Observer):
        raise TypeError(f"An observer is an instance of a subclass of toolfleet_workers.Observer, not {observer!r}.")
    for name in vars(Observer):
        if inspect.iscoroutinefunction(getattr(observer, name, None)):
            raise TypeError(f"{type(observer).__name__}.{name} must be a plain function. It may block.")
    if isinstance(observer.event_kinds, str):
        raise TypeError(f"{type(observer).__name__}.event_kinds is a collection of kinds, not one string.")
    return observer


class BackgroundObserver(Observer):
    """Passes events on in order. Only `attempting` is called directly, since it has to wrap the attempt."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        kinds = observer.event_kinds if overrides(observer, "call_changed") else ()
        self._kinds = None if kinds is None else frozenset(kinds)
        self._events: queue.SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._warn_at = 0.0
        self._thread = threading.Thread(target=self._deliver, name="toolfleet-observer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Gives the observer a few seconds for the events that still wait."""
        self._events.put(None)
        self._thread.join(_FLUSH_SECONDS)

    @property
    def event_kinds(self) -> Collection[str] | None:
        return self._kinds

    def turn_admitted(self, event: TurnEvent) -> None:
        self._put("turn_admitted", event)

    def call_changed(self, event: CallEvent) -> None:
        self._put("call_changed", event)

    def needs_attention(self, event: CallEvent) -> None:
        self._put("needs_attention", event)

    def attempting(self, attempt: ObservedAttempt) -> AbstractContextManager[object] | None:
        return self._observer.attempting(attempt)

    def raised(self, error: BaseException, place: Place) -> None:
        self._put("raised", error, place)

    def throttled(self, limit: str) -> None:
        self._put("throttled", limit)

    def dead_letter(self, reason: str) -> None:
        self._put("dead_letter", reason)

    def _put(self, method: str, *args: object) -> None:
        if not overrides(self._observer, method):
            return
        if self._events.qsize() < BUFFER:
            self._events.put((getattr(self._observer, method), args))
        elif time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY
            log.warning("The observer %s is %d events behind, and misses some.", type(self._observer).__name__, BUFFER)

    def _deliver(self) -> None:
        for method, args in iter(self._events.get, None):
            call_guarded(method, *args)
