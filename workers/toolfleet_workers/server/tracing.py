"""Continuing a request's trace in the turns that it submits, with a span for the request if there is a provider."""

from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolfleet_producers import otel
from toolfleet_producers.propagation import continuing
from toolfleet_producers.traceparent import TraceParent

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


class Tracing:
    """It applies to the paths under `prefixes`."""

    def __init__(self, app: ASGIApp, prefixes: tuple[str, ...]) -> None:
        self._app = app
        self._prefixes = prefixes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not self._prefix_of(scope):
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        # Two `traceparent` headers make a malformed one, as the standard wants.
        parent = TraceParent.parse({name: ",".join(headers.getlist(name)) for name in ("traceparent", "tracestate")})
        if provider := otel.tracer_provider():
            await self._in_span(otel.tracer_of(provider), parent, scope, receive, send)
        else:
            with continuing(parent):
                await self._app(scope, receive, send)

    def _prefix_of(self, scope: Scope) -> str:
        return next((prefix for prefix in self._prefixes if f"{scope['path']}/".startswith(f"{prefix}/")), "")

    async def _in_span(
        self, tracer: "Tracer", parent: TraceParent | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The span holds nothing that the caller wrote. A path may hold a completion token, so the route stands in."""
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

        method, context = scope["method"] if scope["method"] in _METHODS else "_OTHER", otel.context_under(parent)
        span = tracer.start_span(method, context, SpanKind.SERVER, {"http.request.method": method})

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                span.set_attribute("http.response.status_code", status := message["status"])
                if status >= 500:
                    span.set_status(StatusCode.ERROR)
                    span.set_attribute("error.type", str(status))
            await send(message)

        try:
            with otel.attached(set_span_in_context(span, context)), continuing(otel.as_parent(span) or parent):
                await self._app(scope, receive, send_and_note)
        finally:
            if route := getattr(scope.get("route"), "path", None):
                prefix = self._prefix_of(scope)
                route = prefix + route.removeprefix(prefix)  # a nested router's route lacks the outer prefix
                span.update_name(f"{method} {route}")
                span.set_attribute("http.route", route)
            span.end()
