"""An OTLP/HTTP receiver on loopback, and a tracer provider that exports to it."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def provider_for(endpoint, **options):
    """It exports only when it is flushed or shut down."""
    provider = TracerProvider(**options)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint), schedule_delay_millis=3_600_000))
    return provider


class Span(NamedTuple):
    name: str
    trace: str
    id: str
    parent: str
    state: str
    began: float
    ended: float
    failed: bool
    attributes: dict
    links: list
    events: list


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    def __init__(self):
        self._requests = requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                requests.append(ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}/v1/traces"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def text(self):
        return "".join(map(str, self._requests))

    def spans(self, prefix=""):
        """Those whose names start so, in the order of their starts."""
        scopes = [scope for request in self._requests for each in request.resource_spans for scope in each.scope_spans]
        found = [
            Span(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.trace_state,
                span.start_time_unix_nano / 1e9,
                span.end_time_unix_nano / 1e9,
                span.status.code == span.status.STATUS_CODE_ERROR,
                _values(span.attributes),
                [link.span_id.hex() for link in span.links],
                [_values(event.attributes) for event in span.events],
            )
            for scope in scopes
            for span in scope.spans
            if span.name.startswith(prefix)
        ]
        return sorted(found, key=lambda span: span.began)

    def one(self, name):
        (span,) = [span for span in self.spans() if span.name == name]
        return span
