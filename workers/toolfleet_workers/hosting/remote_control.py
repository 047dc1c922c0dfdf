"""Celery's remote control, cut down to the commands that mean something for a fleet.

Revoking, rate limits and pool sizes would report success and change nothing, so they are refused.
"""

import os
import resource
import time
from collections.abc import Callable
from typing import Any

from celery.worker import control
from celery.worker.consumer.control import Control as CeleryControl

from toolfleet_workers.telemetry.flower import Events
from toolfleet_workers.worker import Worker

_AS_IN_CELERY = ("ping", "clock", "conf", "active_queues", "scheduled", "reserved", "revoked", "shutdown")


class _Commands(dict[str, Callable[..., Any]]):
    def __missing__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: {"error": "A toolfleet worker does not take this command."}


class Control(CeleryControl):  # type: ignore[misc]
    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._worker: Worker = consumer.app.worker
        self._events: Events = consumer.app.call_events
        self._started_at = time.monotonic()
        self._dispatch, self.box.on_message = self.box.on_message, self._receive
        self.box.node.handlers = _Commands(
            {name: control.Panel.data[name] for name in _AS_IN_CELERY},
            enable_events=lambda _: self._ask(True),
            heartbeat=lambda _: self._ask(True),  # what a monitor sends as it starts to listen
            disable_events=lambda _: self._ask(False),
            registered=lambda *_, **__: sorted(self._worker.fleet.tools),
            active=self._active,
            stats=self._stats,
        )

    def _receive(self, body: Any, message: Any) -> None:
        """Celery answers a malformed command by closing the channel, and misses those that follow."""
        match body:
            case {"method": str(), **rest} if all(
                isinstance(rest.get(name) or kind(), kind)
                for name, kind in (("arguments", dict), ("destination", list), ("reply_to", dict))
            ):
                self._dispatch(body, message)
            case _:
                self._worker.router.dead_letter("malformed command", message.body)

    def _ask(self, wanted: bool) -> dict[str, str]:
        self._events.asked(wanted)
        return {"ok": f"task events {'enabled' if self._events.wanted else 'disabled'}"}

    def _active(self, state: Any, **_: Any) -> list[dict[str, Any]]:
        skew = time.time() - time.monotonic()
        return [
            {
                "id": claimed.ref,
                "name": claim.tool.name,
                "type": claim.tool.name,
                "hostname": state.hostname,
                "time_start": claim.made_at + skew,
                "acknowledged": True,
                "worker_pid": os.getpid(),
                "args": "(withheld)",
                "kwargs": {},
            }
            for claim in list(self._worker.lanes.claims.values())
            for claimed in claim.calls
        ]

    def _stats(self, state: Any, **_: Any) -> dict[str, Any]:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return {
            "pid": os.getpid(),
            "clock": str(state.app.clock),
            "uptime": round(time.monotonic() - self._started_at),
            "prefetch_count": state.consumer.initial_prefetch_count,
            "rusage": {name.removeprefix("ru_"): getattr(usage, name) for name in dir(usage) if name.startswith("ru_")},
            "total": dict(self._events.totals),
            "pool": {"implementation": "toolfleet", "max-concurrency": self._worker.settings.concurrency},
            "broker": {"location": self._worker.broker.location},
        }
