"""The application: its routes, the headers on every response, its log, and running it."""

import logging
import signal
import socket
import sys
import time
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolfleet_workers.observing.exceptions import describe
from toolfleet_workers.server import mcp_route
from toolfleet_workers.server.access import Backend, backend_of
from toolfleet_workers.server.api import completions, gate
from toolfleet_workers.server.api import routes as api
from toolfleet_workers.server.console import oidc, rendering
from toolfleet_workers.server.console import routes as console
from toolfleet_workers.server.problems import Refusal, refusal_of
from toolfleet_workers.server.tracing import Tracing
from toolfleet_workers.server.waiting import DueResults, TurnChanges

log = logging.getLogger("toolfleet.server")

HEALTH = "/healthz"
#: Longer than a turn's default wait, and shorter than Kubernetes' default grace.
_DRAIN_SECONDS = 25
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self'; img-src data:; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Under no-referrer, browsers would send forms with `Origin: null`.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(backend: Backend) -> FastAPI:
    app = FastAPI(
        title="toolfleet",
        version=version("toolfleet"),
        summary="N tool calls in, exactly N results out.",
        openapi_url=None,  # it is served behind a token, and FastAPI's own pages load scripts from elsewhere
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # they would export exceptions' text
        exception_handlers={HTTPException: _explain, RequestValidationError: _explain},
    )
    app.state.backend = backend
    app.state.oidc = oidc.client_for(backend.settings)
    app.state.turn_changes = TurnChanges(backend.database)
    app.state.due_results = DueResults(backend.database, backend.registry.name)
    app.add_middleware(_Outermost)
    app.add_middleware(Tracing, (gate.PREFIX, mcp_route.PATH))
    app.include_router(api.router)
    app.include_router(completions.router)
    app.include_router(mcp_route.router, include_in_schema=False)
    app.include_router(console.router, include_in_schema=False)

    @app.get(HEALTH, tags=["health"], operation_id="health")
    async def health() -> dict[str, str]:
        """The process answers. It asks neither ledger nor broker: restarting it would mend neither."""
        return {"status": "ok"}

    return app


def create_server(backend: Backend) -> uvicorn.Server:
    logging.getLogger("uvicorn.access").disabled = True  # it holds paths and queries
    config = uvicorn.Config(
        create_app(backend),
        log_config=None,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return uvicorn.Server(config)


def run(backend: Backend, listener: socket.socket) -> None:
    """Until SIGTERM or SIGINT, which uvicorn raises again once it has drained."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    create_server(backend).run([listener])


async def _explain(request: Request, error: Exception) -> Response:
    if not (refusal := refusal_of(error)):
        log.error("A request failed\n%s", describe(error, backend_of(request).settings.log_exception_text))
        refusal = Refusal(500, "INTERNAL_ERROR", "The server failed on this request; see its log.")
    if f"{request.scope['path']}/".startswith((f"{gate.PREFIX}/", f"{mcp_route.PATH}/", f"{HEALTH}/")):
        return gate.problem(refusal)
    return rendering.error_page(request, refusal, error)


class _Outermost:
    """No exception gets past this to uvicorn, which would log its text."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, started, is_answering = Request(scope), time.monotonic(), False

        async def send_with_headers(message: Message) -> None:
            nonlocal is_answering
            if message["type"] == "http.response.start":
                is_answering = True
                MutableHeaders(scope=message).update(_HEADERS)
                _log_request(request, message["status"], time.monotonic() - started)
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            response = await _explain(request, error)
            if not is_answering:  # else the connection is dropped, so that half a download is not taken for the whole
                await response(scope, receive, send_with_headers)


def _log_request(request: Request, status: int, seconds: float) -> None:
    """Nothing that the caller wrote: the route's name stands for the path, and the token's id for the token."""
    if request.scope["path"] != HEALTH:
        route, access = request.scope.get("route"), getattr(request.state, "access", None)
        log.info(
            "%s %d %.0f ms token=%s", route.name if route else "-", status, 1000 * seconds, access and access.token.id
        )
