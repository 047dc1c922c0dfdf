"""Whether a worker makes OpenTelemetry spans. It does if the application has a tracer provider once it has started."""

import threading
import time
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from toolfleet_contracts import State
from toolfleet_producers.otel import flush, tracer_provider
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.observer import CallEvent, ObservedAttempt, Observer, Place
from toolfleet_workers.observing.background import BackgroundObserver
from toolfleet_workers.observing.observers import Observers

if TYPE_CHECKING:
    from toolfleet_workers.telemetry.otel.attempts import AttemptSpans

_FLUSH_SECONDS = 2.0


class _Parts(NamedTuple):
    attempts: "AttemptSpans"
    waits: BackgroundObserver


class OpenTelemetryReporting(Observer):
    """Make it before the worker starts, and call `started` afterwards.

    The lifespan may set the provider, and calls are claimed as soon as it has yielded. So this observes from the
    beginning, and leaves if there is still no provider.
    """

    event_kinds: Collection[str] = frozenset(State)

    def __init__(self, fleet: str, database: Database, observers: Observers) -> None:
        self._fleet = fleet
        self._database = database
        self._observers = observers
        self._parts: _Parts | None = None
        self._lock = threading.Lock()
        observers.add(self)

    def started(self) -> None:
        if not self._built():
            self._observers.remove(self)

    def close(self) -> None:
        if self._parts:
            self._parts.waits.close(time.monotonic() + _FLUSH_SECONDS)

    def close_and_flush(self) -> None:
        """For a process that ends with its worker. Elsewhere the provider outlives it, and exports by itself."""
        self.close()
        flush(_FLUSH_SECONDS)

    def attempting(self, attempt: ObservedAttempt) -> AbstractContextManager[object] | None:
        return parts.attempts.around(attempt) if (parts := self._built()) else None

    def raised(self, error: BaseException, place: Place) -> None:
        if self._parts:
            self._parts.attempts.raised(error, place)

    def call_changed(self, event: CallEvent) -> None:
        if not event.ends_attempt and (parts := self._built()):
            parts.waits.call_changed(event)

    def _built(self) -> _Parts | None:
        if not self._parts and (provider := tracer_provider()):
            from toolfleet_workers.telemetry.otel.attempts import AttemptSpans
            from toolfleet_workers.telemetry.otel.spans import Spans
            from toolfleet_workers.telemetry.otel.waits import WaitSpans

            with self._lock:
                if not self._parts:
                    spans = Spans(self._fleet, provider)
                    self._parts = _Parts(AttemptSpans(spans), BackgroundObserver(WaitSpans(spans, self._database)))
        return self._parts
