"""Errors and traces for Sentry.

The SDK's defaults send local variables, exceptions' text and queries' parameters. An application may
have initialised it with those, so nothing here relies on its options: each event is stripped itself.
"""

import contextlib
import secrets
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import sentry_sdk
from sentry_sdk.integrations.logging import ignore_logger
from sentry_sdk.scope import ScopeType, use_isolation_scope, use_scope
from sentry_sdk.tracing_utils import has_tracing_enabled
from sentry_sdk.utils import BadDsn, event_from_exception

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.tracing import TRACE_HEADERS, application_sentry
from toolfleet_workers.lifecycle.attempts import AttemptOutcome
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.observer import CallEvent, ObservedAttempt, ObservedCall, Observer, Place, TurnEvent
from toolfleet_workers.observing.events import code_name
from toolfleet_workers.observing.exceptions import class_name
from toolfleet_workers.observing.logs import current_attempt, ids
from toolfleet_workers.settings import Settings

#: The most events of one group that one worker sends. Building one takes milliseconds, which a failing fleet lacks.
EVENTS_A_MINUTE = 60

_WITHHELD = "(text withheld by toolfleet)"
_ERRORS = frozenset(
    {
        AttemptOutcome.FAILED,
        AttemptOutcome.RETRY,
        AttemptOutcome.RAISED,
        AttemptOutcome.UNANSWERED,
        AttemptOutcome.TIMED_OUT,
        AttemptOutcome.LOST,
    }
)
_TITLES = {
    "unknown": "The outcome of a call to {} is unknown",
    "contradicted": "A call to {} succeeded after it was reported as having changed nothing",
    "undo_failed": "A call to {} could not be undone",
    "undo_unknown": "It is unknown whether a call to {} was undone",
}


class Sentry(Observer):
    event_kinds = ()

    def __init__(self, fleet: str, settings: Settings, dsn: str | None) -> None:
        self._fleet = fleet
        self._exception_text = settings.sentry_exception_text
        self._rate = settings.sentry_traces_sample_rate
        self._own = _own_client(dsn) if dsn else None
        self._sent: Counter[tuple[str, ...]] = Counter()
        self._minute = 0
        ignore_logger("toolfleet")  # or an application's logging integration would report each error twice

    @property
    def _client(self) -> Any:
        return application_sentry() or self._own

    def close(self) -> None:
        if self._own:
            self._own.close(timeout=2)
        if client := application_sentry():
            client.flush(timeout=2)

    def turn_admitted(self, event: TurnEvent) -> None:
        client = self._client
        if not client or not has_tracing_enabled(client.options) or self._sampled(event.trace, client) is False:
            return
        attributes: dict[str, Any] = {
            "sentry.op": "queue.process",
            "toolfleet.tenant": event.tenant,
            "toolfleet.calls": event.calls,
            "toolfleet.refused": event.rejected,
        }
        with self._scope(event.trace, {}):
            began = min(event.at, time.time())
            sentry_sdk.start_span(name="admit turn", attributes=attributes, start_timestamp=began).end()

    def needs_attention(self, event: CallEvent) -> None:
        cause = code_name(event.code) if event.kind == "unknown" else event.kind
        if not self._may_send(group := (event.tool, event.kind, cause)):
            return
        with self._scope(event.trace, ids(event.ref, event.tool, event.tenant, None)) as scope:
            scope.set_tag("cause", cause)
            message = _TITLES[event.kind].format(event.tool)
            scope.capture_event({"level": "error", "message": message, "fingerprint": ["toolfleet", *group]})

    def attempting(self, attempt: ObservedAttempt) -> AbstractContextManager[object] | None:
        if attempt.step == Step.ADMIT_PAGES:
            return None
        # An application's client needs the scopes even without a span, to keep its events stripped and apart.
        if application_sentry() or any(self._sampled(call.trace, self._own) for call in attempt.calls):
            return self._attempt(attempt)
        return None

    def _sampled(self, trace: Mapping[str, str] | None, client: object) -> bool | None:
        """Whether a trace is sampled, or None if the application's client decides. Asking the SDK is slow."""
        trace = trace or {}
        if client is not self._own:
            return None
        if (flag := trace.get("sentry-trace", "")[-2:]) in ("-0", "-1"):
            return flag == "-1"
        return zlib.crc32(trace.get("trace_id", "").encode(errors="replace")) < self._rate * 2**32

    def raised(self, error: BaseException, place: Place) -> None:
        group = (place.tool or "worker", place.part, class_name(error))
        if not self._may_send(group):
            return
        attempt = current_attempt.get()
        call = next((call for call in attempt.calls if call.ref == place.ref), None) if attempt else None
        span = sentry_sdk.get_current_span() if attempt and call is attempt.calls[0] else None
        trace = call.trace if call else None
        with self._scope(trace, ids(place.ref, place.tool, place.tenant, None)) as scope:
            scope.span = span
            event, hint = event_from_exception(error)
            for value in event["exception"]["values"]:
                if value.get("type") == type(error).__qualname__:
                    value["type"] = class_name(error)
            event["fingerprint"] = ["toolfleet", *group]
            event["transaction"] = f"{place.tool} ({place.part})" if place.tool else place.part
            scope.set_tag("part", place.part)
            scope.capture_event(event, hint)

    @contextlib.contextmanager
    def _attempt(self, attempt: ObservedAttempt) -> Iterator[None]:
        """Each call of a batch gets a span in its own trace. The handler runs under the first."""
        first, *others = attempt.calls
        spans = {}
        for call in others:
            if self._sampled(call.trace, self._client) is False:
                continue
            with self._scope(call.trace, {}):
                spans[call] = self._span(attempt, call)
        with self._scope(first.trace, ids(first.ref, attempt.tool_name, attempt.tenant, None)):
            if self._sampled(first.trace, self._client) is not False:
                spans[first] = self._span(attempt, first)
            try:
                yield
            finally:
                for call, span in spans.items():
                    span.set_attribute("toolfleet.ending", call.outcome or "none")
                    if call.outcome in _ERRORS:
                        span.status = "error"
                        span.set_attribute("error.type", code_name(call.code))
                    span.end()

    def _span(self, attempt: ObservedAttempt, call: ObservedCall) -> Any:
        attributes: dict[str, Any] = {
            "sentry.op": f"toolfleet.{attempt.step}",
            "gen_ai.tool.name": attempt.tool_name,
            "gen_ai.tool.call.id": call.call_id,
            "toolfleet.call": call.ref,
            "toolfleet.tenant": attempt.tenant,
            "toolfleet.attempt": call.attempt,
        }
        if runs := attempt.step in (Step.RUN, Step.LIST_ITEMS):
            attributes |= {"sentry.op": "gen_ai.execute_tool", "gen_ai.operation.name": "execute_tool"}
        name = f"{'execute_tool' if runs else attempt.step} {attempt.tool_name}"
        return sentry_sdk.start_span(name=name, attributes=attributes)

    @contextlib.contextmanager
    def _scope(self, trace: Mapping[str, str] | None, tags: Mapping[str, str]) -> Iterator[Any]:
        """Enters scopes in this trace, with no span or breadcrumb from whatever the thread did before."""
        isolation, current = sentry_sdk.get_isolation_scope().fork(), sentry_sdk.Scope(ty=ScopeType.CURRENT)
        isolation.clear_breadcrumbs()
        isolation.span, current.client = None, self._client
        current.set_tags({"fleet": self._fleet, **tags})
        current.add_event_processor(self._strip)
        headers = {name: trace[name] for name in TRACE_HEADERS if name in trace} if trace else {}
        with use_isolation_scope(isolation), use_scope(current):
            if "sentry-trace" in headers:
                sentry_sdk.continue_trace(headers)
            else:  # a producer without Sentry: its trace has an id, and no span to be a child of
                trace_id = (trace or {}).get("trace_id") or secrets.token_hex(16)
                sentry_sdk.continue_trace({"sentry-trace": f"{trace_id}-{'1' * 16}"})
                current.get_active_propagation_context().parent_span_id = None
            yield current

    def _strip(self, event: Any, hint: Any) -> Any:
        """Removes what could quote arguments, also from events that a handler or an integration captures in a call."""
        event.pop("breadcrumbs", None)
        event.pop("request", None)
        event.get("extra", {}).pop("sys.argv", None)
        if "exception" not in event:  # or the client would add this thread's stack and its locals, after this
            event.setdefault("threads", {"values": []})
        for kind in ("exception", "threads"):
            for value in event.get(kind, {}).get("values", ()):
                if "value" in value and not self._exception_text:
                    value["value"] = _WITHHELD
                if isinstance(stack := value.get("stacktrace"), dict):
                    for frame in stack.get("frames", ()):
                        frame.pop("vars", None)
        return event

    def _may_send(self, group: tuple[str, ...]) -> bool:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._sent = minute, Counter()
        self._sent[group] += 1
        return self._sent[group] <= EVENTS_A_MINUTE and self._client is not None


def _own_client(dsn: str) -> Any:
    """Makes a client that is not the process's own, so an application around an embedded worker is left as it was."""
    try:
        return sentry_sdk.Client(
            dsn=dsn,
            default_integrations=False,
            auto_enabling_integrations=False,
            traces_sample_rate=1.0,  # of the turns that `_sampled` lets through
            data_collection={"stack_frame_variables": False},
        )
    except (BadDsn, ValueError):
        raise ConfigurationError("The Sentry DSN is not valid. It looks like https://key@host/project.") from None
