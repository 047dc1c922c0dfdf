"""How things stand, read when they are scraped. Every worker reports the same figures for the fleet."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from toolfleet_workers.ledger import budgets, controls, status
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.observing.status import WorkerState, WorkerStatus
from toolfleet_workers.telemetry.health import Health
from toolfleet_workers.tools.registry import Registry

CACHE_SECONDS = 5.0


class Gauges:
    def __init__(
        self, registry: Registry, database: Database, worker_status: Callable[[], WorkerStatus], health: Health
    ) -> None:
        self._registry = registry
        self._database = database
        self._worker_status = worker_status
        self._health = health
        self._lock = threading.Lock()
        self._read_at = -CACHE_SECONDS
        self._status: status.Status | None = None
        self._controls: tuple[dict[str, int], dict[str, int]] = {}, {}
        self._budgets: dict[str, budgets.Use] = {}
        self._budgets_due_at = 0.0

    def collect(self) -> Iterator[Metric]:
        worker, gauge = self._worker_status(), self._gauge
        yield gauge("worker_ready", "1 if /readyz passes.", "", {"": not self._health.why_not_ready()})
        if worker.state is WorkerState.STARTING:
            return
        yield gauge("worker_slots", "Handlers that this worker can run at once.", "", {"": worker.slots})
        yield gauge("worker_slots_used", "Slots in use.", "", {"": sum(not each.overdue for each in worker.attempts)})
        if not (found := self._read()):
            return
        queues = {name: found.queue(name) for name in sorted({*self._registry.queues, *found.queues})}
        for name, meaning, field in (
            ("backlog_calls", "Calls that could start now, given a slot.", "ready"),
            ("backlog_age_seconds", "How long the oldest of those has been due.", "age"),
            ("held_calls", "Calls that wait for a limit, a resource or another call.", "held"),
            ("scheduled_calls", "Calls that are due later, such as retries.", "later"),
            ("running_calls", "Calls that a worker has claimed.", "running"),
            ("workers", "Live workers that take calls from the queue.", "workers"),
        ):
            yield gauge(name, meaning, "queue", {queue: getattr(load, field) for queue, load in queues.items()})
        for name, meaning, waiting in (
            ("pending_approvals", "Calls that wait for approval.", found.approvals),
            ("pending_calls", "Deferred calls whose work has not ended.", found.pending),
            ("unknown_calls", "Calls whose outcome is unknown.", found.unknown),
        ):
            counts = {tool: entry.calls for tool, entry in waiting.items()}
            yield gauge(name, meaning, "tool", dict.fromkeys(self._registry.tools, 0) | counts)
        yield from self._of_controls()
        oldest = max((entry.age for entry in found.approvals.values()), default=0)
        yield gauge("pending_approval_age_seconds", "The age of the oldest call that waits for one.", "", {"": oldest})

    def _of_controls(self) -> Iterator[Metric]:
        (switches, opened), uses = self._controls, self._budgets
        yield self._gauge(
            "switches", "Pauses and disables that are in force.", "kind", {"pause": 0, "disable": 0} | switches
        )
        with_breaker = {name: 0 for name, limit in self._registry.limits.items() if limit.breaker}
        yield self._gauge("breakers_open", "Counts of the limit whose breaker is open.", "limit", with_breaker | opened)
        spent = {name: float(use.spent) for name, use in uses.items()}
        yield self._gauge("budget_spent", "What is spent in this window, over all of its counts.", "budget", spent)
        used_up = {name: use.used_up for name, use in uses.items()}
        yield self._gauge("budget_used_up", "Counts of the budget that have nothing left.", "budget", used_up)

    def _gauge(self, name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
        family = GaugeMetricFamily(f"toolfleet_{name}", meaning, labels=["fleet", label] if label else ["fleet"])
        for key, value in values.items():
            family.add_metric([self._registry.name, key], float(value))
        return family

    def _read(self) -> status.Status | None:
        """Returns the fleet's figures, or None while the ledger is away: a gap is truer than an old figure."""
        with self._lock:
            if time.monotonic() - self._read_at >= CACHE_SECONDS:
                try:
                    with self._database.direct(patience=3) as tx:
                        self._status = status.read(tx, fleet := self._registry.name)
                        switches = Counter(each.kind for each in controls.in_force(tx, fleet) if each.kind != "limit")
                        self._controls = dict(switches.items()), status.open_breakers(tx, fleet)
                    self._read_budgets()
                except LedgerUnavailable:
                    self._status = None
                self._read_at = time.monotonic()
            return self._status

    def _read_budgets(self) -> None:
        """This takes longer the more counts there are, so it is then done less often, and fails by itself."""
        if (began := time.monotonic()) >= self._budgets_due_at:
            try:
                with self._database.direct(patience=3) as tx:
                    self._budgets = budgets.use(tx, self._registry.name)
            except LedgerUnavailable:
                self._budgets = {}
            self._budgets_due_at = began + 100 * (time.monotonic() - began)
