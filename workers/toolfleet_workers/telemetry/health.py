"""Whether a worker is alive, and whether it is ready.

A restart mends a loop that is stuck and does nothing for a server that is away, so only the first fails
liveness. Each answer is a list of what is wrong.
"""

import asyncio
import time

import redis

from toolfleet_workers.telemetry.flower import Events
from toolfleet_workers.telemetry.servers import rate_store, uses_rates
from toolfleet_workers.worker import Worker


class Health:
    def __init__(self, worker: Worker, events: Events) -> None:
        self._worker = worker
        self._events = events
        self.running = self.consuming = False
        self._consumer_at = 0.0
        #: While the tool loop owes an answer: the task that it was in, and since when.
        self._unanswered: tuple[object, float] | None = None
        self._redis: redis.Redis | None = None

    def started(self) -> None:
        worker = self._worker
        if uses_rates(worker.fleet) and (url := worker.settings.rate_store_url):
            self._redis = rate_store(url, patience=1)
        self._consumer_at, self.running = time.monotonic(), True

    def consumer_turned(self) -> None:
        self._consumer_at, self.consuming = time.monotonic(), True

    def why_not_alive(self) -> list[str]:
        worker, now = self._worker, time.monotonic()
        if not self.running or worker.lease.draining:  # a drain has a deadline of its own
            return []
        settings, claims = worker.settings, list(worker.lanes.claims.values())
        stuck = settings.stuck_seconds
        # A silent ledger holds a thread for a connection's timeout and a few transactions' patience.
        on_ledger = stuck + 5 + 3 * max(settings.lease_seconds, 5)
        longest = max([settings.hook_timeout_seconds, *(claim.tool.options.timeout for claim in claims)])
        overdue = sum(
            not claim.results and now - claim.made_at > claim.tool.options.timeout + on_ledger for claim in claims
        )
        faults = {
            "the recorder is stuck": now - worker.scheduler.beat_at > on_ledger,
            "the lease thread is stuck": now - worker.lease.beat_at > on_ledger,
            "the consumer is stuck": not self._events.trouble
            and now - max(self._consumer_at, self._events.trouble_at) > stuck + 10,
            "the tool loop is blocked": self._loop_blocked_for(now) > longest + stuck,
            "handlers long past their timeouts hold the slots": overdue >= worker.lanes.capacity - worker.lanes.reserve,
        }
        return [fault for fault, found in faults.items() if found]

    def why_not_ready(self) -> list[str]:
        if not self.running:
            return ["starting"]
        lease = self._worker.lease
        if lease.draining:
            return ["draining"]
        faults = {
            "the broker is away": self._events.trouble or not self.consuming,
            "the ledger is away": self._worker.scheduler.trouble or not lease.holds(lease.id),
            "Redis is away": self._redis_is_away(),
        }
        return [fault for fault, found in faults.items() if found]

    def _loop_blocked_for(self, now: float) -> float:
        """By one task. Many handlers that each block it for a while are slow, and not stuck."""
        loop, unanswered = self._worker.loop.loop, self._unanswered
        task = asyncio.current_task(loop)
        if unanswered and unanswered[0] is task:
            return now - unanswered[1]
        self._unanswered = (task, now)
        loop.call_soon_threadsafe(setattr, self, "_unanswered", None)
        return 0.0

    def _redis_is_away(self) -> bool:
        try:
            return self._redis is not None and not self._redis.ping()
        except redis.RedisError:
            return True
