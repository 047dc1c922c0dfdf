"""A span for each attempt at a call. It is the current span in the attempt's handler, hooks and middleware."""

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar

from opentelemetry.context import Context
from opentelemetry.trace import Span, set_span_in_context

from toolfleet_producers.otel import attached, context_under
from toolfleet_workers.lifecycle.attempts import AttemptOutcome
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.observer import ObservedAttempt, ObservedCall, Place
from toolfleet_workers.observing.exceptions import class_name, describe
from toolfleet_workers.telemetry.otel.spans import Spans, mark_failed

_ERRORS = frozenset(
    {
        AttemptOutcome.REFUSED,
        AttemptOutcome.FAILED,
        AttemptOutcome.RETRY,
        AttemptOutcome.RAISED,
        AttemptOutcome.UNANSWERED,
        AttemptOutcome.TIMED_OUT,
    }
)
#: The spans of the attempt that this task runs, by their calls' refs.
_open = ContextVar[Mapping[str | None, Span]]("toolfleet_spans")


class AttemptSpans:
    def __init__(self, spans: Spans) -> None:
        self._spans = spans

    def around(self, attempt: ObservedAttempt) -> AbstractContextManager[object]:
        if attempt.step == Step.ADMIT_PAGES:  # it is repeated until the items end, and runs only their hooks
            return attached(context_under(self._spans.parent_of(attempt.calls[0])))
        return self._around(attempt)

    def raised(self, error: BaseException, place: Place) -> None:
        """Notes the exception's class and frames. `record_exception` would add its text, which may quote arguments."""
        if (span := _open.get({}).get(place.ref)) and span.is_recording():
            about = {"exception.type": class_name(error), "exception.stacktrace": describe(error, with_text=False)}
            span.add_event("exception", about | {"toolfleet.part": place.part})

    @contextlib.contextmanager
    def _around(self, attempt: ObservedAttempt) -> Iterator[None]:
        """Each call of a batch has a span in its own trace. The handler runs under the first that is recorded."""
        started = [(call, self._start(attempt, call)) for call in attempt.calls]
        lead, *others = [span for _, span in started if span.is_recording()] or [started[0][1]]
        for span in others:
            span.add_link(lead.get_span_context())
            lead.add_link(span.get_span_context())
        token = _open.set({call.ref: span for call, span in started})
        try:
            with attached(set_span_in_context(lead, Context())):
                yield
        finally:
            _open.reset(token)
            for call, span in started:
                span.set_attribute("toolfleet.outcome", call.outcome or "none")
                if call.outcome in _ERRORS:
                    mark_failed(span, "RETRY" if call.outcome == AttemptOutcome.RETRY else call.code or "_OTHER")
                span.end()

    def _start(self, attempt: ObservedAttempt, call: ObservedCall) -> Span:
        attributes = {
            "gen_ai.tool.call.id": call.call_id,
            "gen_ai.conversation.id": call.conversation,
            "toolfleet.attempt": call.attempt,
        }
        if len(attempt.calls) > 1:
            attributes["toolfleet.batch_size"] = len(attempt.calls)
        operation = "execute_tool" if attempt.step in (Step.RUN, Step.LIST_ITEMS) else Step(attempt.step).name.lower()
        parent = self._spans.parent_of(call)
        return self._spans.start(operation, attempt.tool_name, attempt.tenant, call, parent, attributes)
