"""What all of a worker's spans have in common: their parent, and the attributes that name their call."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, Protocol

from opentelemetry.trace import Span, StatusCode, TracerProvider

from toolfleet_contracts.identity import split_ref
from toolfleet_producers.otel import context_under, tracer_of
from toolfleet_producers.traceparent import TraceParent

_TRACE_ID = re.compile(r"(?!0{32})[0-9a-f]{32}")
_NO_SPAN = "1" * 16


class TracedCall(Protocol):
    @property
    def ref(self) -> str: ...
    @property
    def trace(self) -> Mapping[str, str]: ...


class Spans:
    def __init__(self, fleet: str, provider: TracerProvider) -> None:
        self._fleet = fleet
        self._tracer = tracer_of(provider)
        self._sampler = getattr(provider, "sampler", None)

    def parent_of(self, call: TracedCall) -> TraceParent:
        """The span that sent the call's turn.

        For a turn that came without one, every worker makes up the same, so that its spans share the trace that its
        results name. The sampler then decides as it would for a new trace with that id.
        """
        if parent := TraceParent.parse(call.trace):
            return parent
        trace_id = call.trace.get("trace_id", "")
        if not _TRACE_ID.fullmatch(trace_id):
            trace_id = hashlib.sha256(split_ref(call.ref)[0].encode()).hexdigest()[:32]
        asked = self._sampler and self._sampler.should_sample(context_under(None), int(trace_id, 16), "submit turn")
        return TraceParent(trace_id, _NO_SPAN, int(not asked or asked.decision.is_sampled()))

    def start(
        self,
        operation: str,
        tool: str,
        tenant: str,
        call: TracedCall,
        parent: TraceParent,
        attributes: Mapping[str, Any],
        at: float | None = None,
    ) -> Span:
        named = {
            "gen_ai.tool.name": tool,
            "toolfleet.fleet": self._fleet,
            "toolfleet.tenant": tenant,
            "toolfleet.call": call.ref,
            **attributes,
        }
        if operation == "execute_tool":
            named |= {"gen_ai.operation.name": operation, "gen_ai.tool.type": "function"}
        if (in_results := call.trace.get("trace_id", parent.trace_id)) != parent.trace_id:
            named["toolfleet.trace_id"] = in_results[:32]
        began = None if at is None else nanoseconds(at)
        return self._tracer.start_span(f"{operation} {tool}", context_under(parent), attributes=named, start_time=began)


def mark_failed(span: Span, code: str) -> None:
    """The status gets no description, since a message may quote arguments."""
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", code)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
