"""Passing events to several observers, so that a fault in one reaches neither the others nor a call."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from toolfleet_contracts import State
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.observer import CallEvent, ObservedAttempt, Observer, Place
from toolfleet_workers.observing import events
from toolfleet_workers.observing.exceptions import describe

log = logging.getLogger("toolfleet")


def overrides(observer: Observer, method: str) -> bool:
    return getattr(getattr(observer, method), "__func__", None) is not getattr(Observer, method)


class Observers:
    """The worker's parts report to this, from any thread."""

    def __init__(self) -> None:
        self._all: list[Observer] = []
        self._of_turns: list[Observer] = []
        self._of_attempts: list[Observer] = []

    def add(self, observer: Observer) -> None:
        self._set([*self._all, observer])

    def remove(self, observer: Observer) -> None:
        self._set([each for each in self._all if each is not observer])

    def _set(self, observers: list[Observer]) -> None:
        self._all = observers
        self._of_turns = [each for each in self._all if overrides(each, "turn_admitted")]
        self._of_attempts = [each for each in self._all if overrides(each, "attempting")]

    def committed(self, turns: Sequence[TurnRecord], now: float) -> None:
        """Reports the changes that a transaction made to these turns, which are in their `events`."""
        subscribers = [(observer, observer.event_kinds) for observer in self._all]
        wants_all = any(kinds is None for _, kinds in subscribers)
        wanted = events.ALARMING_NOTES.union(*(kinds or () for _, kinds in subscribers))
        unknown = State.UNKNOWN
        for turn in turns:
            if self._of_turns and turn.revision == 1:
                for observer in self._of_turns:
                    call_guarded(observer.turn_admitted, events.turn_event(turn, now))
            for position, kind, detail in turn.events:
                if wants_all or kind in wanted:
                    event = events.call_event(turn, turn.calls[position], kind, detail, now)
                    for observer, kinds in subscribers:
                        if kinds is None or kind in kinds:
                            call_guarded(observer.call_changed, event)
                    if kind in events.ALARMING_NOTES:
                        self._needs_attention(event)
            for call in turn.new_results:
                if call.reported is unknown and not call.duplicate_of:
                    self._needs_attention(events.unknown_event(turn, call, now))

    def _needs_attention(self, event: CallEvent) -> None:
        for observer in self._all:
            call_guarded(observer.needs_attention, event)

    def attempting(self, attempt: ObservedAttempt) -> AbstractContextManager[object] | None:
        contexts = [context for each in self._of_attempts if (context := call_guarded(each.attempting, attempt))]
        return _GuardedContexts(contexts) if contexts else None

    def raised(self, error: BaseException, place: Place) -> None:
        for observer in self._all:
            call_guarded(observer.raised, error, place)

    def throttled(self, limit: str) -> None:
        for observer in self._all:
            call_guarded(observer.throttled, limit)

    def dead_letter(self, reason: str) -> None:
        for observer in self._all:
            call_guarded(observer.dead_letter, reason)


def call_guarded(method: Callable[..., Any], *args: object) -> Any:
    """Calls an observer's method. If that raises, it logs the exception and returns None."""
    try:
        return method(*args)
    except BaseException as error:
        _log_failure(method, error)


def _log_failure(culprit: object, error: BaseException) -> None:
    name = getattr(culprit, "__qualname__", type(culprit).__name__)
    log.error("The observer %s failed\n%s", name, describe(error, with_text=False))


class _GuardedContexts:
    """Holds several context managers. None of them can raise into the attempt or suppress its exception."""

    __slots__ = ("_contexts", "_entered")

    def __init__(self, contexts: Sequence[AbstractContextManager[object]]) -> None:
        self._contexts = contexts
        self._entered: list[AbstractContextManager[object]] = []

    def __enter__(self) -> None:
        for context in self._contexts:
            try:
                context.__enter__()
                self._entered.append(context)
            except BaseException as error:
                _log_failure(context, error)

    def __exit__(self, *exc_info: Any) -> None:
        for context in reversed(self._entered):
            call_guarded(context.__exit__, *exc_info)


class Stopwatch:
    """A context manager for `Observer.attempting` that passes the attempt and its duration to `report`."""

    __slots__ = ("_attempt", "_began", "_report")

    def __init__(self, attempt: ObservedAttempt, report: Callable[[ObservedAttempt, float], None]) -> None:
        self._attempt, self._report = attempt, report

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *exc_info: object) -> None:
        self._report(self._attempt, time.monotonic() - self._began)
