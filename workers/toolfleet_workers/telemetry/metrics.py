"""What this worker has done, as Prometheus counters and histograms.

Label values come only from the fleet's code: the names of tools and limits, and fixed words.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from toolfleet_workers.observer import CallEvent, ObservedAttempt, Observer, Place
from toolfleet_workers.observing.events import ALARMING_NOTES
from toolfleet_workers.observing.observers import Stopwatch
from toolfleet_workers.tools.registry import Registry

BUCKETS = (0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0)
_STATUSES = ("cancelled", "failed", "rejected", "succeeded", "unknown")


class Metrics(Observer):
    def __init__(self, registry: Registry) -> None:
        self._fleet = registry.name
        self.collectors = CollectorRegistry()
        ProcessCollector(registry=self.collectors)
        tools = [(tool,) for tool in registry.tools]
        statuses = [(tool, status) for tool in registry.tools for status in _STATUSES]
        alarms = [(kind,) for kind in ("unknown", *sorted(ALARMING_NOTES))]
        limits = [(limit,) for limit in registry.limits]
        counter, histogram = self._counter, self._histogram
        self._calls = counter("calls", "Calls that reached this status.", ["tool", "status"], statuses)
        self._duplicates = counter("duplicates", "Calls that repeated an earlier one.", ["tool"], tools)
        self._retries = counter("retries", "Attempts that are to be followed by another.", ["tool"], tools)
        self._alarms = counter("alarms", "Outcomes that need a person.", ["kind"], alarms)
        self._throttled = counter("throttled", "Times that a due call had to wait for a limit.", ["limit"], limits)
        self._exceptions = counter("exceptions", "Exceptions that nothing expected.", ["tool", "part"], [])
        self._dead_letters = counter("messages_set_aside", "Messages that could not be used.", [], [()])
        self._waits = histogram("wait", "From admission to the first attempt, for calls that need no approval.")
        self._runs = histogram("run", "One attempt, with its checks.")

    def call_changed(self, event: CallEvent) -> None:
        if event.kind in _STATUSES:
            self._calls(event.tool, event.kind).inc()
        elif event.waited is not None:
            self._waits(event.tool).observe(event.waited)
        elif event.kind == "duplicate":
            self._duplicates(event.tool).inc()
        elif event.retry_reason not in (None, "not_entered"):
            self._retries(event.tool).inc()

    def needs_attention(self, event: CallEvent) -> None:
        self._alarms(event.kind).inc()

    def attempting(self, attempt: ObservedAttempt) -> Stopwatch | None:
        return Stopwatch(attempt, self._ran) if attempt.step == "run" else None

    def raised(self, error: BaseException, place: Place) -> None:
        self._exceptions(place.tool or "", place.part).inc()

    def throttled(self, limit: str) -> None:
        self._throttled(limit).inc()

    def dead_letter(self, reason: str) -> None:
        self._dead_letters().inc()

    def _ran(self, attempt: ObservedAttempt, seconds: float) -> None:
        self._runs(attempt.tool_name).observe(seconds)

    def _counter(self, name: str, meaning: str, labels: list[str], known: Iterable[tuple[str, ...]]) -> Any:
        """Returns a function from label values to their series.

        The `known` series start at zero, since Prometheus sees no increase in one that appears with its first count.
        """
        series = self._series(Counter(f"toolfleet_{name}", meaning, ["fleet", *labels], registry=self.collectors))
        for values in known:
            series(*values)
        return series

    def _histogram(self, name: str, meaning: str) -> Any:
        name = f"toolfleet_call_{name}_seconds"
        return self._series(Histogram(name, meaning, ["fleet", "tool"], registry=self.collectors, buckets=BUCKETS))

    def _series(self, metric: Counter | Histogram) -> Any:
        return cache(lambda *values: metric.labels(self._fleet, *values))
