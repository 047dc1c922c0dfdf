"""What this worker has done, as Prometheus counters and histograms.

Labels come from the fleet's code alone: tools, limits and fixed words. What is counted for every call
is kept in plain dicts, each written by one thread, and becomes metrics only when it is scraped.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from toolfleet_workers.fleet import Fleet
from toolfleet_workers.lifecycle.records import Step, TurnRecord
from toolfleet_workers.observer import ALARMING, Observer, Place, Stopwatch, alarms, tool_name
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.telemetry.servers import limits_of

BUCKETS = (0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0)
_STATUSES = frozenset({"succeeded", "failed", "rejected", "cancelled", "unknown"})


class _Histogram:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(BUCKETS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.total += seconds


class Metrics(Observer):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet.name
        # Series start at zero, since Prometheus sees no increase in one that appears with its first count.
        self._calls = defaultdict(int, {(tool, status): 0 for tool in fleet.tools for status in sorted(_STATUSES)})
        self._duplicates = defaultdict(int, {(tool,): 0 for tool in fleet.tools})
        self._retries = defaultdict(int, self._duplicates)
        self._alarms = defaultdict(int, {(what,): 0 for what in ("unknown", *sorted(ALARMING))})
        self._throttled = defaultdict(int, {(limit,): 0 for limit in limits_of(fleet)})
        self._waits: dict[str, _Histogram] = defaultdict(_Histogram)
        self._runs: dict[str, _Histogram] = defaultdict(_Histogram)
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._exceptions = Counter(
            "toolfleet_exceptions", "Exceptions that nothing expected.", ["fleet", "tool", "part"], registry=registry
        )
        self._dead_letters = Counter(
            "toolfleet_messages_set_aside", "Messages that could not be used.", ["fleet"], registry=registry
        ).labels(fleet.name)

    def recorded(self, turns: Sequence[TurnRecord], now: float) -> None:
        for turn in turns:
            alarming = False
            for position, what, detail in turn.events:
                call = turn.calls[position]
                if what in _STATUSES:
                    self._calls[tool_name(call), what] += 1
                elif what == "running":
                    # The time that a person takes to approve says nothing about the fleet.
                    if call.started_at == now and not call.approver:
                        self._waits[call.tool].observe(now - turn.created_at)
                elif what == "duplicate":
                    self._duplicates[call.tool,] += 1
                elif detail and detail.get("after") not in (None, "not_entered"):
                    self._retries[call.tool,] += 1
                alarming = alarming or what in ("unknown", "read_back") or what in ALARMING
            if alarming:
                for _, what in alarms(turn):
                    self._alarms[what,] += 1

    def attempting(self, claim: Claim) -> Stopwatch | None:
        return Stopwatch(claim, self._ran) if claim.step is Step.RUN else None

    def _ran(self, claim: Claim, seconds: float) -> None:
        self._runs[claim.tool.name].observe(seconds)

    def raised(self, error: BaseException, place: Place) -> None:
        self._exceptions.labels(self._fleet, place.tool or "", place.part).inc()

    def throttled(self, limit: str) -> None:
        self._throttled[limit,] += 1

    def dead_letter(self, reason: str) -> None:
        self._dead_letters.inc()

    def collect(self) -> Iterator[Metric]:
        counters: list[tuple[str, str, list[str], Sequence[tuple[Sequence[str], int]]]] = [
            ("calls", "Calls that reached this status.", ["tool", "status"], list(self._calls.items())),
            ("duplicates", "Calls that repeated an earlier one.", ["tool"], list(self._duplicates.items())),
            ("retries", "Attempts that are to be followed by another.", ["tool"], list(self._retries.items())),
            ("alarms", "Outcomes that need a person.", ["kind"], list(self._alarms.items())),
            ("throttled", "Times that a due call had to wait for a limit.", ["limit"], list(self._throttled.items())),
        ]
        for name, meaning, labels, counts in counters:
            counter = CounterMetricFamily(f"toolfleet_{name}", meaning, labels=["fleet", *labels])
            for values, count in counts:
                counter.add_metric([self._fleet, *values], count)
            yield counter
        for name, meaning, histograms in (
            ("wait", "From admission to the first attempt, for calls that need no approval.", self._waits),
            ("run", "One attempt, with its checks.", self._runs),
        ):
            family = HistogramMetricFamily(f"toolfleet_call_{name}_seconds", meaning, labels=["fleet", "tool"])
            for tool, histogram in list(histograms.items()):
                buckets = zip([*map(str, BUCKETS), "+Inf"], accumulate(list(histogram.counts)), strict=True)
                family.add_metric([self._fleet, tool], list(buckets), histogram.total)
            yield family
