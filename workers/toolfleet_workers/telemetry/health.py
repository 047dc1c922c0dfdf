"""Whether a worker is alive, and whether it is ready. Each answer is a list of what is wrong.

A restart mends a loop that is stuck and does nothing for a server that is away, so only the first fails liveness.
"""

import math
import time
from collections.abc import Callable

import redis

from toolfleet_producers.broker.redis_clients import redis_client
from toolfleet_producers.broker.redis_urls import RedisUrl
from toolfleet_workers.observing.status import WorkerState, WorkerStatus
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.limit import count_name
from toolfleet_workers.tools.registry import Registry


class Health:
    """`broker_failed_at` returns when the broker was last known to be away: now if it still is, and 0 if never."""

    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        worker_status: Callable[[], WorkerStatus],
        broker_failed_at: Callable[[], float],
    ) -> None:
        self._settings = settings
        self._worker_status = worker_status
        self._broker_failed_at = broker_failed_at
        self._redis_url = settings.rate_store_url if registry.uses_rates else None
        self._redis: redis.Redis | None = None
        self._unused_key = f"toolfleet.gate.{count_name(registry.name, '', '')}"
        self._consuming = False
        #: When a probe last found the ledger away.
        self._ledger_failed_at = -math.inf
        #: When the consumer last reported, or None before it has been started.
        self._consumer_at: float | None = None

    def set_consuming(self, consuming: bool) -> None:
        """The consumer reports here, at least once a second while it is connected."""
        self._consumer_at, self._consuming = time.monotonic(), consuming

    def why_not_alive(self) -> list[str]:
        worker, settings, now = self._worker_status(), self._settings, time.monotonic()
        if worker.state is not WorkerState.RUNNING:  # a drain has a deadline of its own
            return []
        stuck = settings.stuck_seconds
        # A silent ledger holds a thread for a connection's timeout and a few transactions' timeouts.
        on_ledger = stuck + 5 + 3 * max(settings.lease_seconds, 5)
        longest = max([settings.hook_timeout_seconds, *(attempt.timeout for attempt in worker.attempts)])
        # While the ledger is away, messages and results are rightly held.
        if not worker.has_ledger:
            self._ledger_failed_at = now
        with_ledger_for = now - self._ledger_failed_at
        held_slots = sum(
            not each.overdue and min(each.age, with_ledger_for) > each.timeout + on_ledger for each in worker.attempts
        )
        # While the broker is away the consumer is rightly silent.
        consumer_silent_for = now - max(self._consumer_at or now, self._broker_failed_at())
        faults = {
            "the scheduler is stuck": worker.scheduler_stalled_for > on_ledger,
            "the lease thread is stuck": worker.lease_stalled_for > on_ledger,
            "the consumer is stuck": consumer_silent_for > stuck + 10,
            "the tool loop is blocked": worker.tool_loop_blocked_for > longest + stuck,
            "the worker loop is blocked": worker.worker_loop_blocked_for > longest + stuck,
            "a message is stuck in intake": min(worker.message_held_for, with_ledger_for) > on_ledger,
            "attempts long past their timeouts hold the slots": held_slots >= worker.slots - worker.reserved_slots,
            "too many handlers or hooks are stuck past their timeouts": worker.too_much_is_stuck,
        }
        return [fault for fault, found in faults.items() if found]

    def why_not_ready(self) -> list[str]:
        worker, now = self._worker_status(), time.monotonic()
        if worker.awaits_peers:  # a rolling deploy stops those only once this one is ready
            return []
        if worker.state is not WorkerState.RUNNING:
            return [worker.state.value]
        if self._consumer_at is None:
            return [WorkerState.STARTING.value]
        faults = {
            "the broker is away": self._broker_failed_at() >= now or not self._consuming,
            "the ledger is away": not worker.has_ledger,
            "Redis is away": self._redis_is_away(),
        }
        return [fault for fault, found in faults.items() if found]

    def _redis_is_away(self) -> bool:
        if not self._redis_url:
            return False
        self._redis = self._redis or redis_client(RedisUrl.parse(self._redis_url, "TOOLFLEET_REDIS_URL"), patience=1)
        try:
            # A replica or a full Redis would answer a ping. The key does not exist, so nothing is stored.
            self._redis.set(self._unused_key, "", xx=True)
        except redis.RedisError:
            return True
        return False
