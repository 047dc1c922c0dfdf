"""A call's audit trail as spans of time: each wait with its reason, and each attempt with its end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from toolfleet_contracts import State
from toolfleet_contracts.states import FINAL, WAITING
from toolfleet_contracts.views import Wait
from toolfleet_workers.ledger.audit import Entry
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.server.console import words
from toolfleet_workers.tools.options import Options

#: The least width of a bar, in percent, so that a millisecond's attempt shows beside an hour's wait for approval.
_THINNEST = 0.8
#: A wait shorter than this, in seconds, is not worth a line.
_SHORTEST = 0.002
_ENDS_OF_ATTEMPTS = {
    "lost": "its worker was lost",
    "not_entered": "it did not start",
    "raised": "it raised an error",
    "retry": "it asked to be retried",
    "timed_out": "it timed out",
    "unanswered": "it got no answer",
    "pending": "it started work upstream",
    "pending_approval": "it needs approval",
    "requested": "it listed its items",
}
_TONES_OF_ENDS = {"succeeded": "good", "undo_done": "good", "failed": "bad", "rejected": "bad", "undo_failed": "bad"}


class Scale(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 0.001)


@dataclass(slots=True)
class Span:
    label: str
    tone: str
    start: float
    #: None while it goes on.
    stop: float | None = None
    #: For a wait: why.
    reason: str | None = None
    #: Set by `spans`. `left` and `width` are percentages of the scale.
    seconds: float = 0
    left: float = 0
    width: float = 0


def scale_of(turn: TurnRecord, calls: Iterable[CallRecord], history: Sequence[Entry], now: float) -> Scale:
    last = max([turn.created_at, *(entry.at.timestamp() for entry in history)])
    is_open = any(call.state not in FINAL or call.step or call.undo == "unknown" for call in calls)
    return Scale(turn.created_at, max(last, now) if is_open else last)


def spans(entries: Sequence[Entry], waiting: Wait | None, scale: Scale, options: Options | None) -> list[Span]:
    """`entries` are those of one call, and `waiting` is why it waits now."""
    track = _Track("batch" if options and options.batch else "worker")
    for entry in entries:
        track.add(entry.at.timestamp(), entry.what, entry.detail)
    if waiting and (last := track.open) and last.reason and waiting.reason != "deferred":
        track.explain(last, waiting.reason, waiting.name)
    for span in track.spans:
        span.seconds = max((scale.end if span.stop is None else span.stop) - span.start, 0)
        span.width = round(min(max(100 * span.seconds / scale.seconds, _THINNEST), 100), 2)
        span.left = round(min(100 * max(span.start - scale.start, 0) / scale.seconds, 100 - span.width), 2)
    return [span for span in track.spans if not span.reason or span.stop is None or span.seconds >= _SHORTEST]


class _Track:
    def __init__(self, usual_reason: str) -> None:
        self.spans: list[Span] = []
        #: Why a call has waited before an attempt if the trail does not say: only longer waits are recorded.
        self._usual_reason = usual_reason
        self._is_duplicate = False

    @property
    def open(self) -> Span | None:
        return self.spans[-1] if self.spans and self.spans[-1].stop is None else None

    def add(self, at: float, what: str, detail: dict[str, Any]) -> None:
        last = self.open
        if what in ("waiting", "waited") and last and last.reason:
            since = max(at - detail.get("seconds", 0), last.start)
            self._wait(since, detail["reason"], detail.get("name"))
            if detail["reason"] == "earlier_call":
                self._wait(at, "start")
        elif what == "held" and last and last.reason == "start":
            self._wait(at, "earlier_call")
        elif what == "duplicate":
            self._is_duplicate = True
            self._wait(at, "original")
        elif what == "confirmed" and last:
            self.explain(last, "confirmation")
            self._wait(at, "approval")
        elif what.startswith("undo_"):
            self._add_undo(at, what, detail)
        elif what in State.__members__.values():
            self._add_state(at, State(what), detail)

    def explain(self, span: Span, reason: str, name: str | None = None) -> None:
        span.reason, span.label = reason, f"Waiting {words.wait(reason, name)}"
        span.tone = "warning" if reason in ("approval", "budget", "confirmation") else "plain"

    def _add_state(self, at: float, state: State, detail: dict[str, Any]) -> None:
        if state is State.RUNNING and (last := self.open) and last.reason == "start":
            self.explain(last, self._usual_reason)
        self._end_attempt(state, detail)
        if state in FINAL:
            self._close(at)
        elif state is State.UNKNOWN:
            self._begin(Span("Outcome unknown", "doubt", at))
        elif self._is_duplicate:
            self._wait(at, "original")
        elif state in WAITING:
            self._wait(at, "retry" if "after" in detail else "start")
        elif state is State.RUNNING:
            self._begin(Span(f"Attempt {detail.get('attempt', 1)}", "active", at))
        else:
            self._wait(at, "deferred" if state is State.PENDING else "approval")

    def _add_undo(self, at: float, what: str, detail: dict[str, Any]) -> None:
        self._end_attempt(what, detail)
        if what == "undo_started":
            self._begin(Span("Undo", "active", at))
        elif what == "undo_retried":
            self._wait(at, "retry")
        elif what == "undo_unknown":
            self._begin(Span("Undo in doubt", "doubt", at))
        else:
            self._close(at)

    def _end_attempt(self, what: str, detail: dict[str, Any]) -> None:
        if (last := self.open) and last.tone == "active":
            end = _ENDS_OF_ATTEMPTS.get(detail.get("after", what)) or words.event(what)
            cause = detail.get("error") or detail.get("cause") or detail.get("code")
            last.label += f": {end} ({cause})" if cause else f": {end}"
            last.tone = "bad" if "after" in detail else _TONES_OF_ENDS.get(what, "active")

    def _wait(self, at: float, reason: str, name: str | None = None) -> None:
        self.explain(span := Span("", "", at), reason, name)
        if not (self.open and self.open.label == span.label):
            self._begin(span)

    def _begin(self, span: Span) -> None:
        self._close(span.start)
        self.spans.append(span)

    def _close(self, at: float) -> None:
        if last := self.open:
            last.stop = at
