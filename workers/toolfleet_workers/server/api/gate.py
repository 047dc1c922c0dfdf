"""What every API request passes first: its token, then the limit on its body, then the parse."""

import json
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

from toolfleet_workers.ledger import tokens
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server import bodies, exact_json
from toolfleet_workers.server.access import Access, backend_of
from toolfleet_workers.server.problems import PROBLEM_TYPE, Refusal, forbidden

PREFIX = "/v1"
OPERATING = "/operate"
PRIVACY = "/privacy"

_SMALL_BODY = 1024 * 1024


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        # Escaped to ASCII, so that a lone surrogate which is echoed cannot fail the response.
        return json.dumps(content, separators=(",", ":")).encode()


def problem(refusal: Refusal) -> Response:
    title = HTTPStatus(refusal.status).phrase
    told = {"title": title, "status": refusal.status, "code": refusal.code, "detail": str(refusal), **refusal.more}
    return Json(told, refusal.status, refusal.headers, PROBLEM_TYPE)


class TokenRoute(APIRoute):
    """FastAPI parses a body before it runs dependencies, so the token cannot be checked in one."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            backend = backend_of(request)
            access = await run_in_threadpool(authenticate, request)
            if access.token.purpose == Purpose.MCP:
                raise forbidden("This token is only for /mcp.")
            if access.token.purpose == Purpose.OPERATE and "operating" not in self.tags:
                raise forbidden(f"This token is only for {PREFIX}{OPERATING}.")
            if access.token.purpose == Purpose.PRIVACY and "privacy" not in self.tags:
                raise forbidden(f"This token is only for {PREFIX}{PRIVACY}.")
            limit = (_SMALL_BODY, "the most for a token that does not submit")
            if access.token.purpose == Purpose.SUBMIT:
                # Arguments come escaped, inside a response or a stream's events.
                limit = (4 * backend.settings.max_turn_bytes, "4 times max_turn_bytes")
            received = await bodies.receive(request, "application/json", *limit)
            if received.content:
                received.parsed = await run_in_threadpool(parse, received.content)
            return await handle(received)

        return guarded


def authenticate(request: Request) -> Access:
    """Finds the request's token, and counts the request against that token's rate. It blocks."""
    backend = backend_of(request)
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    detail = "Send a token, as Authorization: Bearer <token>. `toolfleet tokens create` makes one."
    if scheme.lower() == "bearer":
        if token := backend.database.query(tokens.find, backend.registry.name, secret.strip()):
            request.state.access = access = Access(backend, token)
            access.count_request()
            return access
        detail = "This token is unknown, has expired or was revoked."
    raise Refusal(401, "UNAUTHENTICATED", detail, {"WWW-Authenticate": "Bearer"})


def parse(content: bytes) -> Any:
    try:
        return exact_json.loads(content.decode("utf-8-sig"))
    except UnicodeError:
        raise Refusal(400, "INVALID_JSON", "The body is not UTF-8.") from None
    except ValueError as error:
        raise Refusal(400, "INVALID_JSON", f"The body is not valid JSON: {error}.") from None
