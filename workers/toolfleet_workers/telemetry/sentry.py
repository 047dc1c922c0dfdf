"""Errors and traces for Sentry.

The SDK's defaults send local variables, exceptions' text and queries' parameters. An application may
have initialised it with those, so nothing here relies on its options: each event is stripped itself.
"""

import contextlib
import secrets
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sentry_sdk
from sentry_sdk.integrations.logging import ignore_logger
from sentry_sdk.scope import ScopeType, use_isolation_scope, use_scope
from sentry_sdk.tracing_utils import has_tracing_enabled
from sentry_sdk.utils import BadDsn, event_from_exception

from toolfleet_contracts import ConfigurationError, State
from toolfleet_producers.tracing import TRACE_HEADERS, application_sentry
from toolfleet_workers.lifecycle.attempts import AttemptOutcome
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord
from toolfleet_workers.observer import Observer, Place, alarms, class_name, code_name, ids, running
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.settings import Settings

#: Of one group, from one worker. Building an event takes milliseconds that a failing fleet cannot spare.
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

    def recorded(self, turns: Sequence[TurnRecord], now: float) -> None:
        if not (client := self._client):
            return
        tracing = has_tracing_enabled(client.options)
        for turn in turns:
            if tracing and turn.revision == 1 and self._sampled(turn.trace, client) is not False:
                self._admitted(turn, now)
            for call, what in alarms(turn):
                self._alarm(turn, call, what)

    def attempting(self, claim: Claim) -> AbstractContextManager[object] | None:
        if claim.step is Step.GATHER:
            return None
        # An application's client needs the scopes even without a span, to keep its events stripped and apart.
        if application_sentry() or any(self._sampled(claimed.trace, self._own) for claimed in claim.calls):
            return self._attempt(claim)
        return None

    def _sampled(self, trace: Mapping[str, str] | None, client: object) -> bool | None:
        """None if it is for the application's client to say. Asking the SDK costs as much as a whole call."""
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
        claim = running.get()
        claimed = next((claimed for claimed in claim.calls if claimed.ref == place.ref), None) if claim else None
        span = sentry_sdk.get_current_span() if claim and claimed is claim.calls[0] else None
        trace = claimed.trace if claimed else None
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

    def _alarm(self, turn: TurnRecord, call: CallRecord, what: str) -> None:
        cause = _cause(turn, call) if what == "unknown" else what
        if not self._may_send(group := (call.tool, what, cause)):
            return
        with self._scope(turn.trace, ids(turn.ref(call), call.tool, turn.tenant, None)) as scope:
            scope.set_tag("cause", cause)
            message = _TITLES[what].format(call.tool)
            scope.capture_event({"level": "error", "message": message, "fingerprint": ["toolfleet", *group]})

    def _admitted(self, turn: TurnRecord, now: float) -> None:
        attributes: dict[str, Any] = {
            "sentry.op": "queue.process",
            "toolfleet.tenant": turn.tenant,
            "toolfleet.calls": len(turn.calls),
            "toolfleet.refused": sum(call.state is State.REJECTED for call in turn.calls),
        }
        with self._scope(turn.trace, {}):
            sentry_sdk.start_span(name="admit turn", attributes=attributes, start_timestamp=min(now, time.time())).end()

    @contextlib.contextmanager
    def _attempt(self, claim: Claim) -> Iterator[None]:
        """Each call of a batch gets a span in its own trace. The handler runs under the first."""
        first, *others = claim.calls
        spans = {}
        for claimed in others:
            if self._sampled(claimed.trace, self._client) is False:
                continue
            with self._scope(claimed.trace, {}):
                spans[claimed] = self._span(claim, claimed)
        with self._scope(first.trace, ids(first.ref, claim.tool.name, claim.tenant, None)):
            if self._sampled(first.trace, self._client) is not False:
                spans[first] = self._span(claim, first)
            try:
                yield
            finally:
                results = dict(claim.results)
                for claimed, span in spans.items():
                    result = results.get(claimed)
                    span.set_attribute("toolfleet.ending", result.outcome.value if result else "none")
                    if result and result.outcome in _ERRORS:
                        span.status = "error"
                        span.set_attribute("error.type", code_name(result.problem and result.problem.code))
                    span.end()

    def _span(self, claim: Claim, claimed: ClaimedCall) -> Any:
        attributes: dict[str, Any] = {
            "sentry.op": f"toolfleet.{claim.step}",
            "gen_ai.tool.name": claim.tool.name,
            "gen_ai.tool.call.id": claimed.call_id,
            "toolfleet.call": claimed.ref,
            "toolfleet.tenant": claim.tenant,
            "toolfleet.attempt": claimed.token.attempt,
        }
        if runs := claim.step in (Step.RUN, Step.EXPAND):
            attributes |= {"sentry.op": "gen_ai.execute_tool", "gen_ai.operation.name": "execute_tool"}
        name = f"{'execute_tool' if runs else claim.step} {claim.tool.name}"
        return sentry_sdk.start_span(name=name, attributes=attributes)

    @contextlib.contextmanager
    def _scope(self, trace: Mapping[str, str] | None, tags: Mapping[str, str]) -> Iterator[Any]:
        """Scopes in this trace, with no span or breadcrumb from whatever the thread did before."""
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
        """Also for the events that a handler or an integration captures during a call."""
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
    """It is not made the process's client, so an application around an embedded worker is left as it was."""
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


def _cause(turn: TurnRecord, call: CallRecord) -> str:
    """A call whose `read_back` found nothing became unknown in an earlier transaction."""
    for position, what, detail in turn.events:
        if position == call.position and what == State.UNKNOWN and detail:
            return code_name(detail.get("cause"))
    return "NOT_CONFIRMED"
