"""An HTTP API on loopback that answers from a script, and shorthand for OpenAPI documents."""

import contextlib
import json
import threading
import uuid
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from tests.support.turns import submit

#: In a script: close the connection without an answer, at once or only when the server stops.
HANG_UP, SILENCE = object(), object()
STRING = {"type": "string"}


@dataclass
class Reply:
    status: int = 200
    #: JSON data, bytes, or an iterator of bytes that is sent until it or the connection ends.
    body: Any = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Seen:
    method: str
    target: str
    headers: Message
    body: bytes
    #: The client's, which tells its connections apart.
    port: int


class MockApi:
    """It gives the replies of `script` in turn, and the last one for good. One may be a function of the request."""

    def __init__(self):
        self.requests, self.script = [], [Reply(200, {"ok": True})]
        self._stopped = threading.Event()

    def replies(self, *script):
        self.requests, self.script = [], list(script)

    def __enter__(self):
        api = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def __getattr__(self, name):
                if not name.startswith("do_"):
                    raise AttributeError(name)
                return lambda: api._serve(self)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, handler):
        body = handler.rfile.read(int(handler.headers.get("content-length", 0)))
        seen = Seen(handler.command, handler.requestline.split()[1], handler.headers, body, handler.client_address[1])
        self.requests.append(seen)
        reply = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        reply = reply(seen) if callable(reply) else reply
        if reply is SILENCE:
            self._stopped.wait()
        if not isinstance(reply, Reply):
            handler.close_connection = True
            return
        content, headers = reply.body, {"Connection": "close"} | reply.headers
        if isinstance(content, dict | list):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"} | headers
        if isinstance(content, bytes):
            content, headers = [content], {"Content-Length": len(content)} | headers
        with contextlib.suppress(ConnectionError):
            handler.send_response(reply.status)
            for name, value in headers.items():
                handler.send_header(name, value)
            handler.end_headers()
            for chunk in content:
                handler.wfile.write(chunk)


def alone(client, a_call, **options):
    """Submits a call in a conversation of its own, so that it does not repeat an earlier one that is unknown."""
    return submit(client, a_call, conversation=uuid.uuid4().hex, **options)


def one(client, a_call):
    return alone(client, a_call).result().results[0]


def document(paths, **components):
    return {"openapi": "3.0.3", "info": {"title": "Shop", "version": "1"}, "paths": paths, "components": components}


def operation(name, *parameters, body=None, media="application/json", **more):
    content = {} if body is None else {"requestBody": {"required": True, "content": {media: {"schema": body}}}}
    return {"operationId": name, "parameters": list(parameters), **content, **more}


def parameter(name, location, schema=STRING, **more):
    return {"name": name, "in": location, "schema": schema, **more}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}
