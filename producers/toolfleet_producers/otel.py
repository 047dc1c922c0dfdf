"""Working with the application's OpenTelemetry, if it has one. Nothing here imports it before the application has."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from toolfleet_producers.traceparent import TraceParent

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer, TracerProvider

log = logging.getLogger("toolfleet")

#: Instrumentations take any true value as a request to stay silent. This one tells our request from the application's.
_BY_TOOLFLEET = "toolfleet"
_flushing = threading.Lock()
_last_tracer: "tuple[TracerProvider, Tracer] | None" = None
_cannot_load = False


class OpenTelemetryPropagator:
    """A default `TracePropagator`. It gives no headers unless the application has a span or a tracer provider.

    Baggage is left out, since it would be stored with the turn.
    """

    def headers(self) -> dict[str, str]:
        parent = current_span()
        if not parent and (provider := tracer_provider()):
            # The turn gets a root, so that its calls share a trace and the sampler is asked once for all of them.
            root = tracer_of(provider).start_span("submit turn", kind=_api().SpanKind.PRODUCER)
            root.end()
            parent = as_parent(root)
        return parent.headers() if parent else {}


def tracer_provider() -> "TracerProvider | None":
    """The global provider, if the application has set one."""
    global _cannot_load
    if not (api := _api()) or _cannot_load:
        return None
    try:
        provider = api.get_tracer_provider()
    except Exception:
        _cannot_load = True
        log.warning("The provider that OTEL_PYTHON_TRACER_PROVIDER names cannot be loaded, so there will be no spans.")
        return None
    return None if isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider) else provider


def tracer_of(provider: "TracerProvider") -> "Tracer":
    global _last_tracer  # a provider need not be hashable
    if not (last := _last_tracer) or last[0] is not provider:
        _last_tracer = last = (provider, provider.get_tracer("toolfleet"))
    return last[1]


def current_span() -> TraceParent | None:
    return as_parent(api.get_current_span()) if (api := _api()) else None


def as_parent(span: "Span") -> TraceParent | None:
    of = span.get_span_context()
    if not of.is_valid:
        return None
    return TraceParent(f"{of.trace_id:032x}", f"{of.span_id:016x}", of.trace_flags, of.trace_state.to_header())


def context_under(parent: TraceParent | None) -> "Context":
    """A context with only this span in it, and nothing from whatever the thread did before."""
    from opentelemetry import context, trace

    if parent is None:
        return context.Context()
    state = trace.TraceState.from_header([parent.state]) if parent.state else None
    remote = trace.SpanContext(
        int(parent.trace_id, 16), int(parent.span_id, 16), True, trace.TraceFlags(parent.flags), state
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(remote), context.Context())


@contextlib.contextmanager
def attached(current: "Context") -> Iterator[None]:
    from opentelemetry import context

    token = context.attach(current)
    try:
        yield
    finally:
        context.detach(token)


def flush(seconds: float) -> None:
    """Exports the spans that wait, for a process that may end without running its exit handlers.

    It has a thread, because the SDK ignores its timeout while a collector is away. If an earlier flush still runs, this
    returns at once.
    """
    force_flush = getattr(tracer_provider(), "force_flush", None)
    if not force_flush or not _flushing.acquire(blocking=False):
        return

    def run() -> None:
        with contextlib.suppress(Exception):
            force_flush()
        _flushing.release()

    thread = threading.Thread(target=run, name="toolfleet-flush", daemon=True)
    thread.start()
    thread.join(seconds)


def silenced() -> "Context | None":
    """The current context with the application's instrumentations off, or None if there is nothing to turn off."""
    if not tracer_provider():
        return None
    context = sys.modules["opentelemetry.context"]
    key = context._SUPPRESS_INSTRUMENTATION_KEY  # private by name, and what every instrumentation reads
    return None if context.get_value(key) else context.set_value(key, _BY_TOOLFLEET)


def silence() -> None:
    """Makes `silenced` the context for the rest of this thread or task."""
    if silent := silenced():
        sys.modules["opentelemetry.context"].attach(silent)


def end_silence() -> None:
    if _api():
        context = sys.modules["opentelemetry.context"]
        if context.get_value(key := context._SUPPRESS_INSTRUMENTATION_KEY) is _BY_TOOLFLEET:
            context.attach(context.set_value(key, False))


def _api() -> Any:
    """The module `opentelemetry.trace`, if it is imported. Another thread may be half-way through that."""
    api = sys.modules.get("opentelemetry.trace")
    return api if api and hasattr(api, "use_span") else None
