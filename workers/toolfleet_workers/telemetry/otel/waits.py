"""Spans for the time that a call spends outside any attempt.

No worker holds a waiting call, so no span can be kept open for it. The worker that ends a wait makes its whole span,
and takes the beginning from the audit trail. That also gives a span to an attempt whose worker died.
"""

import contextlib
from collections import defaultdict
from typing import Any

from toolfleet_contracts import Code, State
from toolfleet_contracts.identity import split_ref
from toolfleet_producers.traceparent import TraceParent
from toolfleet_workers.ledger import state_changes
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.state_changes import StateChange
from toolfleet_workers.lifecycle.attempts import AttemptOutcome
from toolfleet_workers.observer import CallEvent, Observer
from toolfleet_workers.telemetry.otel.spans import Spans, mark_failed, nanoseconds

_WAITS: dict[str, str] = {
    State.REQUESTED: "wait_in_queue",
    State.APPROVED: "wait_in_queue",
    State.PENDING_APPROVAL: "wait_for_approval",
    State.PENDING: "wait_for_completion",
    State.UNKNOWN: "wait_for_outcome",
}
_FAILURES = frozenset({State.FAILED, State.REJECTED, State.UNKNOWN})
_TURNS_KEPT = 256


class WaitSpans(Observer):
    """It reads the ledger, so it needs a thread of its own."""

    def __init__(self, spans: Spans, database: Database) -> None:
        self._spans = spans
        self._trails = _Trails(database)

    def call_changed(self, event: CallEvent) -> None:
        if not (parent := self._spans.parent_of(event)).sampled:
            return
        if event.at == event.admitted_at:
            if event.kind == State.REJECTED:
                self._span("reject", event, parent, event.at)
        elif event.waited is not None:  # its first attempt, so there is no need to look
            if not event.parent:  # a bulk call's items all wait for one another, which says nothing
                self._span("wait_in_queue", event, parent, event.admitted_at)
        else:
            with contextlib.suppress(LedgerUnavailable):
                if (left := self._trails.state_left(event)) and left.at < event.at and (name := _name(left, event)):
                    self._span(name, event, parent, left.at)

    def _span(self, operation: str, event: CallEvent, parent: TraceParent, began: float) -> None:
        is_attempt = operation == "execute_tool"
        attributes: dict[str, Any] = {"toolfleet.queue": event.queue, "toolfleet.state": event.kind}
        if is_attempt:
            attributes |= {"toolfleet.attempt": event.attempts, "toolfleet.outcome": AttemptOutcome.LOST.value}
        if event.duplicate_of:
            attributes["toolfleet.duplicate_of"] = event.duplicate_of
        span = self._spans.start(operation, event.tool, event.tenant, event, parent, attributes, began)
        if is_attempt or event.kind in _FAILURES:
            mark_failed(span, Code.WORKER_LOST.value if is_attempt else event.code or "_OTHER")
        span.end(nanoseconds(event.at))


def _name(left: StateChange, event: CallEvent) -> str | None:
    """The operation that names the time in the state that a call has left, or None if that has a span already."""
    if left.state == State.RUNNING:
        lost = event.retry_reason == AttemptOutcome.LOST or event.code == Code.WORKER_LOST
        return "execute_tool" if lost else None
    if event.duplicate_of:
        return "wait_for_original"
    if left.retry_reason not in (None, AttemptOutcome.NOT_ENTERED):
        return "wait_to_retry"
    return _WAITS.get(left.state)


class _Trail:
    def __init__(self) -> None:
        self.revision = 0
        self.by_position: dict[int, list[StateChange]] = defaultdict(list)


class _Trails:
    """The trails of the turns that were last asked about, so that a large turn's is not read once for each call."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._kept: dict[str, _Trail] = {}

    def state_left(self, event: CallEvent) -> StateChange | None:
        """The change before the one that this event reports."""
        identity, position = split_ref(event.ref)
        self._kept[identity] = trail = self._kept.pop(identity, None) or _Trail()
        if len(self._kept) > _TURNS_KEPT:
            del self._kept[next(iter(self._kept))]
        changes = trail.by_position[position]
        if not changes or changes[-1].at < event.at:
            for change in self._database.query(state_changes.after, identity, trail.revision):
                trail.by_position[change.position].append(change)
                trail.revision = change.revision
        before = StateChange(0, position, event.admitted_at, State.REQUESTED, None)
        for change in changes:
            if (change.at, change.state) == (event.at, event.kind):
                return before
            before = change
        return None
