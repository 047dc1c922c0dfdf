"""Celery events, which Flower reads: this worker's heartbeats, and each call as a task named for its tool.

Calls' events are made only while a monitor asks for them, and are published in batches from a thread
of their own. If the broker cannot keep up, the oldest are dropped.
"""

import contextlib
import os
import platform
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import orjson
from celery.events import get_exchange
from kombu import Connection, Producer

from toolfleet_producers.broker.topology import SOCKET_TIMEOUT
from toolfleet_producers.tracing import stop_tracing
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord
from toolfleet_workers.observer import Observer, Stopwatch, code_name, tool_name
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.worker import Worker

HEARTBEAT_SECONDS = 2.0
#: Flower asks every five seconds.
ASKED_FOR_SECONDS = 30.0
BUFFER = 20_000
_A_MESSAGE = 500
_GATHERING = 0.05

#: The event for each state. One that Celery does not know shows in Flower as a state of that name.
_TYPES = {
    "requested": "received",
    "pending_approval": "pending_approval",
    "approved": "approved",
    "running": "started",
    "succeeded": "succeeded",
    "failed": "failed",
    "rejected": "rejected",
    "cancelled": "revoked",
    "unknown": "unknown",
}


class Events(Observer):
    def __init__(self, worker: Worker, exchange: str) -> None:
        self._worker = worker
        self._exchange = exchange
        self.hostname = f"{worker.fleet.name}@{worker.name}"
        #: Attempts by tool.
        self.totals: Counter[str] = Counter()
        #: Whether the last publish failed, and when one last did. Heartbeats keep these fresh.
        self.trouble = False
        self.trouble_at = 0.0
        self._asked_until = self._beat_at = 0.0
        self._waiting: deque[dict[str, Any]] = deque(maxlen=BUFFER)
        self._run_times: dict[str, float] = {}
        self._connection: Connection | None = None
        self._producer: Producer | None = None
        self._nudged = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="toolfleet-events", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._nudged.set()
        self._thread.join(2)

    def asked(self, wanted: bool = True) -> None:
        self._asked_until = time.monotonic() + ASKED_FOR_SECONDS if wanted else 0.0

    @property
    def wanted(self) -> bool:
        return time.monotonic() < self._asked_until or self._worker.settings.task_events

    def attempting(self, claim: Claim) -> Stopwatch | None:
        if claim.step is not Step.RUN:
            return None
        self.totals[claim.tool.name] += len(claim.calls)
        return Stopwatch(claim, self._ran) if self.wanted else None

    def _ran(self, claim: Claim, seconds: float) -> None:
        if len(self._run_times) > BUFFER:  # late endings leave theirs behind
            self._run_times.clear()
        for claimed in claim.calls:
            self._run_times[claimed.ref] = seconds

    def recorded(self, turns: Sequence[TurnRecord], now: float) -> None:
        if not self.wanted:
            return
        at = time.time()
        for turn in turns:
            for position, what, detail in turn.events:
                if kind := _TYPES.get(what):
                    self._waiting.append(self._event(turn, turn.calls[position], kind, detail or {}, at))
        if self._waiting:
            self._nudged.set()

    def _event(
        self, turn: TurnRecord, call: CallRecord, kind: str, detail: dict[str, Any], at: float
    ) -> dict[str, Any]:
        ref = turn.ref(call)
        # Each names its tool, since a monitor may have missed the first.
        event: dict[str, Any] = {"uuid": ref, "name": tool_name(call), "hostname": self.hostname, "timestamp": at}
        if "after" in detail:
            kind, event["exception"] = "retried", detail.get("error") or detail["after"]
        elif kind == "received":
            about = {"tenant": turn.tenant, "trace_id": (turn.trace or {}).get("trace_id")}
            event |= {"args": "(withheld)", "kwargs": repr(about), "routing_key": call.queue, "parent_id": turn.parent}
        elif kind == "started":
            event["retries"] = max(call.attempts - 1, 0)
            # Celery ranks states to put events in order, and would not move on from one that it does not know.
            if call.approver:
                event["state"] = "STARTED"
        elif kind == "succeeded":
            event["result"] = f"the same as {call.duplicate_of}" if call.duplicate_of else "(withheld)"
            event["exception"] = None
        elif kind in ("failed", "rejected", "revoked", "unknown"):
            code = code_name(detail.get("cause") or detail.get("code"))
            event["exception"] = f"{code} ({detail['error']})" if "error" in detail else code
            if kind in ("rejected", "revoked"):
                event["state"] = kind.upper()
        if kind not in ("received", "started") and (seconds := self._run_times.pop(ref, None)) is not None:
            event["runtime"] = seconds
        event["type"] = f"task-{kind}"
        return event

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
            self._nudged.clear()
            while self._waiting and not self.trouble:
                count = min(len(self._waiting), _A_MESSAGE)
                self._publish("task.multi", [self._waiting.popleft() for _ in range(count)])
            if stopping:
                break
            if not self._stopping and self._nudged.wait(max(self._beat_at - time.monotonic(), 0)):
                time.sleep(_GATHERING)
        self._publish("worker.offline", self._heartbeat("offline") | about)
        self._disconnect()

    def _heartbeat(self, kind: str) -> dict[str, Any]:
        return {
            "type": f"worker-{kind}",
            "hostname": self.hostname,
            "timestamp": time.time(),
            "pid": os.getpid(),
            "freq": HEARTBEAT_SECONDS,
            "active": len(self._worker.lanes.claims),
            "processed": sum(list(self.totals.values())),
            "loadavg": [round(load, 2) for load in os.getloadavg()],
        }

    def _publish(self, routing_key: str, body: object) -> None:
        try:
            (self._producer or self._connect()).publish(
                orjson.dumps(body),
                routing_key=routing_key,
                content_type="application/json",
                content_encoding="utf-8",
                delivery_mode=1,
                timeout=SOCKET_TIMEOUT,
                confirm_timeout=SOCKET_TIMEOUT,
            )
            self.trouble = False
        except Exception:  # the consumer logs the broker's absence
            self.trouble, self.trouble_at = True, time.monotonic()
            self._disconnect()

    def _connect(self) -> Producer:
        self._connection = connection = self._worker.broker.connect()
        connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        self._producer = Producer(connection.channel(), exchange=get_exchange(connection, self._exchange))
        return self._producer

    def _disconnect(self) -> None:
        connection, self._connection, self._producer = self._connection, None, None
        if connection:
            with contextlib.suppress(Exception):
                connection.collect(socket_timeout=0.1)
