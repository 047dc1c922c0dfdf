"""The observer that every worker has: it writes failures and alarms to the `toolfleet` logger."""

import logging
from collections.abc import Collection, Mapping
from contextvars import ContextVar

from toolfleet_workers.observer import CallEvent, LoopBlocked, ObservedAttempt, Observer, Place
from toolfleet_workers.observing.exceptions import describe

log = logging.getLogger("toolfleet")

#: The attempt that the current task or thread is running. Log lines and Sentry events take their ids from it.
current_attempt: ContextVar[ObservedAttempt | None] = ContextVar("toolfleet_attempt", default=None)

_RESULTS = ("succeeded", "failed", "rejected", "cancelled", "unknown", "pending_approval", "pending")


class LogObserver(Observer):
    """Its log records have the attributes that `ids` returns, for a formatter to show."""

    def __init__(self, exception_text: bool) -> None:
        self._exception_text = exception_text

    @property
    def event_kinds(self) -> Collection[str]:  # type: ignore[override]
        return _RESULTS if log.isEnabledFor(logging.DEBUG) else ("failed",)

    def call_changed(self, event: CallEvent) -> None:
        level = logging.INFO if event.kind == "failed" else logging.DEBUG
        result = f"{event.kind} ({event.code})" if event.code else event.kind
        log.log(level, "Call %s to %s: %s", event.ref, event.tool, result, extra=_ids_of(event))

    def needs_attention(self, event: CallEvent) -> None:
        log.warning("Call %s to %s needs attention: %s", event.ref, event.tool, event.kind, extra=_ids_of(event))

    def raised(self, error: BaseException, place: Place) -> None:
        log.error(
            "%s %s%s\n%s",
            f"The {place.part}" + (f" of {place.tool}" if place.tool else ""),
            "blocks the event loop" if isinstance(error, LoopBlocked) else "raised",
            f" in {place.ref}" if place.ref else "",
            describe(error, self._exception_text),
            extra=ids(place.ref, place.tool, place.tenant, None),
        )

    def dead_letter(self, reason: str) -> None:
        log.warning("Set a message aside: %s", reason)


def ids(ref: str | None, tool: str | None, tenant: str | None, trace: Mapping[str, str] | None) -> dict[str, str]:
    """Returns the fields that identify a call in logs and in Sentry."""
    named = {"call": ref, "tool": tool, "tenant": tenant, "trace_id": trace and trace.get("trace_id")}
    return {name: value for name, value in named.items() if isinstance(value, str)}


def _ids_of(event: CallEvent) -> dict[str, str]:
    return ids(event.ref, event.tool, event.tenant, event.trace)
