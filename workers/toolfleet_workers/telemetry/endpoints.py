"""A worker's HTTP port: /livez, /readyz and /metrics."""

import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Protocol

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.tracing import stop_tracing

log = logging.getLogger("toolfleet")


class Probes(Protocol):
    def why_not_alive(self) -> list[str]: ...
    def why_not_ready(self) -> list[str]: ...


def serve(host: str, port: int, health: Probes, metrics: CollectorRegistry) -> int:
    """Starts to listen, and returns the port. It stays open until the process ends, and so throughout a drain."""
    try:
        server = _Server(host, port, health, metrics)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Give each worker on a host its own --http-port, or 0."
        ) from None
    threading.Thread(target=server.serve_forever, name="toolfleet-http", daemon=True).start()
    return server.server_address[1]


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, health: Probes, metrics: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.health, self.metrics = health, metrics
        super().__init__((host, port), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A probe or a scrape was not answered.")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        stop_tracing()
        health = self.server.health
        match self.path.partition("?")[0]:
            case "/livez":
                self._verdict(health.why_not_alive())
            case "/readyz":
                self._verdict(health.why_not_ready())
            case "/metrics":
                self._answer(200, generate_latest(self.server.metrics), CONTENT_TYPE_PLAIN_0_0_4)
            case _:
                self._answer(404, b"There are /livez, /readyz and /metrics.\n")

    def _verdict(self, faults: list[str]) -> None:
        self._answer(503 if faults else 200, ("\n".join(faults or ["ok"]) + "\n").encode())

    def _answer(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
