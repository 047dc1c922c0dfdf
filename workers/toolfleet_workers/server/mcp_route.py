"""`POST /mcp`: the fleet as an MCP server, for the one actor that the request's token names.

It is not for web pages. Browsers send `Origin` with every POST and other hosts do not, so a request that has one is
refused. Comparing it with `Host` would not do: a page that rebinds its host name controls both.
"""

import re
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolfleet_contracts import Actor, ConfigurationError, InvalidRequest
from toolfleet_producers.async_client import Narrowing
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server import bodies
from toolfleet_workers.server.access import Access, backend_of
from toolfleet_workers.server.api.gate import authenticate
from toolfleet_workers.server.problems import Refusal, forbidden

PATH = "/mcp"
_LONGEST_CONVERSATION = 256

router = APIRouter()


@router.post(PATH)
async def mcp(request: Request) -> Response:
    if "origin" in request.headers:
        raise forbidden(f"{PATH} is not for web pages, so it takes no request with an Origin header.")
    backend = backend_of(request)
    access = await run_in_threadpool(authenticate, request)
    if access.token.purpose != Purpose.MCP:
        raise forbidden(f"{PATH} takes a token made with --purpose mcp; this one is to {access.token.purpose}.")
    app = await run_in_threadpool(
        _app_for, access, _narrowing(request)
    )  # the first request imports the SDK, which is slow
    received = await bodies.receive(request, "application/json", backend.settings.max_turn_bytes, "max_turn_bytes")
    return _Forwarded(app, received.content)


def _narrowing(request: Request) -> Narrowing:
    asked, limit = request.query_params, request.query_params.get("limit", "")
    if limit and not re.fullmatch("[1-9][0-9]{0,5}", limit):
        raise InvalidRequest("limit is a number from 1 to 999999.")
    tags, only = asked.getlist("tag") or None, asked.getlist("only") or None
    return Narrowing(tags=tags, only=only, query=asked.get("query"), limit=int(limit) if limit else None)


def _app_for(access: Access, narrowing: Narrowing) -> ASGIApp:
    try:
        from toolfleet_workers.mcp.serving import server_for
        from toolfleet_workers.mcp.streamable_http import app_of
    except ConfigurationError as error:
        raise Refusal(501, "NOT_INSTALLED", str(error)) from None
    backend, token = access.backend, access.token
    (tenant,) = token.tenants or []
    actor = Actor(tenant=tenant, id=token.holder, roles=frozenset(token.roles))

    def schema_of(name: str) -> Mapping[str, Any] | None:
        if tool := backend.registry.tools.get(name):
            return tool.signature.schema.document if tool.visible_to(actor) else None
        listed = backend.registry.catalog.tools.get(name)
        return listed.spec.parameters if listed and listed.visible_to(actor) else None

    # Each holder has a conversation, so that two of them can give their calls the same name.
    conversation = f"mcp:{token.holder}"[:_LONGEST_CONVERSATION]
    server = server_for(backend.client, actor, name=backend.registry.name, conversation=conversation, **narrowing)
    server.get_tool_input_schema = schema_of  # or the SDK would ask a worker for the list of tools before each call
    return app_of(server, backend.settings.max_turn_bytes, backend.settings.log_exception_text)


class _Forwarded(Response):
    """The response of another application, which is given the body that has already been read."""

    def __init__(self, app: ASGIApp, content: bytes) -> None:
        super().__init__()
        self._app = app
        self._unread: list[Message] = [{"type": "http.request", "body": content}]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return self._unread.pop() if self._unread else await receive()

        await self._app(scope, replay, send)
