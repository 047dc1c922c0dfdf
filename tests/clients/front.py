"""A real server on loopback that can be restarted, behind a stand-in for a proxy."""

import contextlib
import threading

from starlette.responses import Response

from tests.support.servers import free_port, wait_until
from toolfleet_producers import Client
from toolfleet_workers.cli.serve import listen
from toolfleet_workers.ledger import tokens
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server.app import create_server


class Front:
    def __init__(self, backend, certificate=None):
        self.backend, self.fleet, self.port = backend, backend.registry.name, free_port()
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        self._certificate = certificate
        #: The statuses and headers that the proxy answers with itself, one for each request, and its limit on a body.
        self.script, self.max_body = [], None
        #: The paths of all requests so far, and how many requests are open.
        self.paths, self.open = [], 0
        self._clients = contextlib.ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self._clients.close()
        self.stop()

    def start(self):
        self._server = server = create_server(self.backend)
        self._app, server.config.app, server.config.interface = server.config.app, self._proxy, "asgi3"
        server.config.ssl_certfile = self._certificate
        server.config.timeout_graceful_shutdown = 0
        self._thread = threading.Thread(target=server.run, args=([listen("127.0.0.1", self.port)],))
        self._thread.start()
        wait_until(lambda: server.started)

    def stop(self):
        """Open responses are cut off."""
        self._server.should_exit = True
        self._thread.join()

    def issue(self, holder, purpose, tenants=("acme",), **options):
        with self.backend.database.transaction() as tx:
            return tokens.issue(tx, self.fleet, holder, Purpose(purpose), tenants, by="admin", **options)[1]

    def client(self, token, **settings):
        return self._clients.enter_context(Client(self.fleet, **{"url": self.url, "token": token} | settings))

    async def _proxy(self, scope, receive, send):
        app = self._app
        if scope["type"] != "http":
            return await app(scope, receive, send)
        self.paths.append(scope["path"])
        if self.script:
            app = Response("<html>", *self.script.pop(0))
        elif self.max_body and int(dict(scope["headers"])[b"content-length"]) > self.max_body:
            app = Response("<html>", 413)
        self.open += 1
        try:
            await app(scope, receive, send)
        finally:
            self.open -= 1
