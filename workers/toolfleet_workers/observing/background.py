"""Running an application's observer on a thread of its own, so that a slow one never holds up the scheduler."""

import contextlib
import inspect
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, get_args

from toolfleet_contracts import State
from toolfleet_workers.lifecycle.records import Note
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.observer import CallEvent, ObservedAttempt, ObservedCall, Observer, Place, TurnEvent
from toolfleet_workers.observing.observers import Observers, call_guarded, overrides

log = logging.getLogger("toolfleet")

#: How many events may wait for one observer. Further ones are dropped, with a warning.
BUFFER = 50_000
_FLUSH_SECONDS = 5.0
_WARN_EVERY = 60.0
_KINDS = (*State, *get_args(Note))


def check_observer(observer: object) -> Observer:
    """Returns the observer, or raises if it is defined so that it would miss events."""
    if not isinstance(observer, Observer):
        raise TypeError(f"An observer is an instance of a subclass of toolfleet_workers.Observer, not {observer!r}.")
    for name in vars(Observer):
        if inspect.iscoroutinefunction(getattr(observer, name, None)):
            raise TypeError(f"{type(observer).__name__}.{name} must be a plain function. It may block.")
    kinds = observer.event_kinds
    if isinstance(kinds, str):
        raise TypeError(f"{type(observer).__name__}.event_kinds is a collection of kinds, not one string.")
    if unknown := set(kinds or ()) - set(_KINDS):
        raise ValueError(f"There is no kind of event {min(unknown)!r}. There are: {', '.join(_KINDS)}.")
    return observer


@contextlib.contextmanager
def in_background(applications: Sequence[Observer], observers: Observers) -> Iterator[None]:
    """Adds the application's observers to a worker's. On exit, they get a few seconds for the events that wait."""
    started = list(map(BackgroundObserver, applications))
    for observer in started:
        observers.add(observer)
    try:
        yield
    finally:
        give_up_at = time.monotonic() + _FLUSH_SECONDS
        for observer in started:
            observer.close(give_up_at)


class _CallView:
    """Shows an observer only the fields of `ObservedCall`, since the call itself has its arguments."""

    def __init__(self, call: ObservedCall) -> None:
        self.ref, self.call_id, self.attempt, self.trace = call.ref, call.call_id, call.attempt, dict(call.trace)
        self.conversation = call.conversation
        self._result: Callable[[], tuple[str | None, str | None]] = lambda: (call.outcome, call.code)

    @property
    def outcome(self) -> str | None:
        return self._result()[0]

    @property
    def code(self) -> str | None:
        return self._result()[1]


class _AttemptView(NamedTuple):
    tool_name: str
    tenant: str
    step: str
    calls: Sequence[_CallView]


class BackgroundObserver(Observer):
    """Passes events on in order. Only `attempting` is called directly, since it has to wrap the attempt."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        kinds = observer.event_kinds if overrides(observer, "call_changed") else ()
        self.event_kinds = None if kinds is None else frozenset(kinds)
        self._events: queue.SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._warn_at = 0.0
        self._thread = threading.Thread(target=self._deliver, name="toolfleet-observer", daemon=True)
        self._thread.start()

    def close(self, give_up_at: float) -> None:
        self._events.put(None)
        self._thread.join(max(give_up_at - time.monotonic(), 0))
        if self._thread.is_alive() and (left := self._events.qsize() - 1) > 0:
            log.warning("The worker stops with %d events left for %s.", left, type(self._observer).__name__)

    def turn_admitted(self, event: TurnEvent) -> None:
        self._put("turn_admitted", event)

    def call_changed(self, event: CallEvent) -> None:
        self._put("call_changed", event)

    def needs_attention(self, event: CallEvent) -> None:
        self._put("needs_attention", event)

    def attempting(self, attempt: ObservedAttempt) -> AbstractContextManager[object] | None:
        if not overrides(self._observer, "attempting"):
            return None
        step, calls = Step(attempt.step).name.lower(), list(map(_CallView, attempt.calls))
        return self._observer.attempting(_AttemptView(attempt.tool_name, attempt.tenant, step, calls))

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
