"""The remote-control commands that a worker answers in its own way, for `celery inspect` and Flower."""

import os
import resource
import time
from collections.abc import Callable
from typing import Any

from toolfleet_workers.telemetry.flower import FlowerEvents
from toolfleet_workers.worker import Worker


class RemoteControl:
    def __init__(self, worker: Worker, events: FlowerEvents, prefetch: int) -> None:
        self._worker = worker
        self._events = events
        self._prefetch = prefetch
        self._started_at = time.monotonic()

    def commands(self) -> dict[str, Callable[..., Any]]:
        """Returns the handlers by command. Each takes Celery's control state and the command's arguments."""
        return {
            "enable_events": lambda _: self._ask_for_events(True),
            "heartbeat": lambda _: self._ask_for_events(True),  # a monitor sends this as it starts to listen
            "disable_events": lambda _: self._ask_for_events(False),
            "registered": lambda *_, **__: sorted(self._worker.registry.tools),
            "active": self._active,
            "stats": self._stats,
        }

    def _ask_for_events(self, wanted: bool) -> dict[str, str]:
        self._events.asked(wanted)
        return {"ok": f"task events {'enabled' if self._events.wanted else 'disabled'}"}

    def _active(self, state: Any, **_: Any) -> list[dict[str, Any]]:
        now = time.time()
        return [
            {
                "id": ref,
                "name": attempt.tool,
                "type": attempt.tool,
                "hostname": self._events.hostname,
                "time_start": now - attempt.age,
                "acknowledged": True,
                "worker_pid": os.getpid(),
                "args": "(withheld)",
                "kwargs": {},
            }
            for attempt in self._worker.status().attempts
            for ref in attempt.refs
        ]

    def _stats(self, state: Any, **_: Any) -> dict[str, Any]:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return {
            "pid": os.getpid(),
            "clock": str(state.app.clock),
            "uptime": round(time.monotonic() - self._started_at),
            "prefetch_count": self._prefetch,
            "rusage": {name.removeprefix("ru_"): getattr(usage, name) for name in dir(usage) if name.startswith("ru_")},
            "total": dict(self._events.totals),
            "pool": {"implementation": "toolfleet", "max-concurrency": self._worker.settings.concurrency},
            "broker": {"location": self._worker.broker.location},
        }
