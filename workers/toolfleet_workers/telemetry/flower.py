"""Celery events, which Flower reads: this worker's heartbeats, and each call as a task named for its tool.

Calls' events are made only while a monitor asks for them, and are published in batches from a thread
of their own. If the broker cannot keep up, the oldest are dropped.
"""

import os
import platform
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import orjson
from celery.events import get_exchange

from toolfleet_producers.broker import Broker, Sender
from toolfleet_producers.tracing import stop_tracing
from toolfleet_workers.observer import CallEvent, ObservedAttempt, Observer
from toolfleet_workers.observing.events import code_name
from toolfleet_workers.observing.observers import Stopwatch
from toolfleet_workers.observing.status import WorkerStatus

HEARTBEAT_SECONDS = 2.0
#: Flower asks every five seconds.
ASKED_FOR_SECONDS = 30.0
BUFFER = 20_000
_EVENTS_PER_MESSAGE = 500
_BATCHING_PAUSE = 0.05

#: The event for each state. One that Celery does not know shows in Flower as a state of that name.
_TYPES = {
    "requested": "received",
    "pending_approval": "pending_approval",
    "approved": "approved",
    "running": "started",
    "pending": "deferred",  # to Celery, a pending task is one that nothing is known of
    "succeeded": "succeeded",
    "failed": "failed",
    "rejected": "rejected",
    "cancelled": "revoked",
    "unknown": "unknown",
}


class FlowerEvents(Observer):
    """`always` sends the events of calls even while no monitor asks for them."""

    def __init__(
        self, broker: Broker, exchange: str, hostname: str, worker_status: Callable[[], WorkerStatus], always: bool
    ) -> None:
        self._sender = Sender(broker, "send heartbeats and events to")
        self._exchange = get_exchange(broker.connect(), exchange)
        self._worker_status = worker_status
        self._always = always
        self.hostname = hostname
        #: The number of attempts, by tool.
        self.totals: Counter[str] = Counter()
        self._failed_at = 0.0
        self._asked_until = self._beat_at = 0.0
        self._waiting: deque[dict[str, Any]] = deque(maxlen=BUFFER)
        self._run_times: dict[str, float] = {}
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="toolfleet-events", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(2)

    def asked(self, wanted: bool = True) -> None:
        self._asked_until = time.monotonic() + ASKED_FOR_SECONDS if wanted else 0.0

    @property
    def wanted(self) -> bool:
        return time.monotonic() < self._asked_until or self._always

    @property
    def event_kinds(self) -> Collection[str]:  # type: ignore[override]
        return _TYPES if self.wanted else ()

    def broker_failed_at(self) -> float:
        """Returns when a publish last failed, or the present time if the last one did. Heartbeats keep this fresh."""
        return time.monotonic() if self._sender.trouble else self._failed_at

    def attempting(self, attempt: ObservedAttempt) -> Stopwatch | None:
        if attempt.step != "run":
            return None
        self.totals[attempt.tool_name] += len(attempt.calls)
        return Stopwatch(attempt, self._ran) if self.wanted else None

    def _ran(self, attempt: ObservedAttempt, seconds: float) -> None:
        if len(self._run_times) > BUFFER:  # the times of late results are never collected
            self._run_times.clear()
        for call in attempt.calls:
            self._run_times[call.ref] = seconds

    def call_changed(self, event: CallEvent) -> None:
        if event.kind == "approved" and event.state not in ("approved", "running"):
            return  # it was approved outside a worker and has already ended, and Flower would show the later event
        kind = _TYPES[event.kind]
        # Each message names its tool, since a monitor may have missed the first.
        task: dict[str, Any] = {"uuid": event.ref, "name": event.tool, "hostname": self.hostname}
        if event.retry_reason:
            kind, task["exception"] = "retried", event.error or event.retry_reason
        elif kind == "received":
            about = {"tenant": event.tenant, "trace_id": event.trace.get("trace_id")}
            task |= {"args": "(withheld)", "kwargs": repr(about), "routing_key": event.queue, "parent_id": event.parent}
            # Flower counts a task with no ETA as prefetched by the worker that received it, until that worker starts
            # it, once. A call waits in the ledger, and any worker may start it, several times or never.
            task["eta"] = datetime.fromtimestamp(event.at, UTC).isoformat()
        elif kind == "started":
            task["retries"] = max(event.attempts - 1, 0)
            # Celery ranks states to put events in order, and would not move on from one that it does not know.
            if event.approver:
                task["state"] = "STARTED"
        elif kind == "succeeded":
            task["result"] = f"the same as {event.duplicate_of}" if event.duplicate_of else "(withheld)"
            task["exception"] = None
        elif kind in ("failed", "rejected", "revoked", "unknown"):
            task["exception"] = code_name(event.code) + (f" ({event.error})" if event.error else "")
            if kind in ("rejected", "revoked"):
                task["state"] = kind.upper()
        if kind not in ("received", "started") and (seconds := self._run_times.pop(event.ref, None)) is not None:
            task["runtime"] = seconds
        task["type"], task["timestamp"] = f"task-{kind}", event.at
        self._waiting.append(task)
        if not self._wake.is_set():
            self._wake.set()

    def _run(self) -> None:
        stop_tracing()
        about = {"sw_ident": "toolfleet", "sw_ver": version("toolfleet"), "sw_sys": platform.system()}
        beat = "online"
        while True:
            stopping = self._stopping
            if time.monotonic() >= self._beat_at:
                self._beat_at = time.monotonic() + HEARTBEAT_SECONDS
                self._publish(f"worker.{beat}", self._heartbeat(beat) | about)
                beat = "heartbeat"
            self._wake.clear()
            while self._waiting and not self._sender.trouble:
                count = min(len(self._waiting), _EVENTS_PER_MESSAGE)
                self._publish("task.multi", [self._waiting.popleft() for _ in range(count)])
            if stopping:
                break
            if not self._stopping and self._wake.wait(max(self._beat_at - time.monotonic(), 0)):
                time.sleep(_BATCHING_PAUSE)
        self._publish("worker.offline", self._heartbeat("offline") | about)
        self._sender.close()

    def _heartbeat(self, kind: str) -> dict[str, Any]:
        return {
            "type": f"worker-{kind}",
            "hostname": self.hostname,
            "timestamp": time.time(),
            "pid": os.getpid(),
            "freq": HEARTBEAT_SECONDS,
            "active": len(self._worker_status().attempts),
            "processed": sum(list(self.totals.values())),
            "loadavg": [round(load, 2) for load in os.getloadavg()],
        }

    def _publish(self, routing_key: str, body: object) -> None:
        published = self._sender.publish(
            orjson.dumps(body),
            exchange=self._exchange,
            declare=[self._exchange],
            routing_key=routing_key,
            content_type="application/json",
            content_encoding="utf-8",
            delivery_mode=1,
        )
        if not published:
            self._failed_at = time.monotonic()
