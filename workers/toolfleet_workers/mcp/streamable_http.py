"""Answering one HTTP request with a server that was made for it, so that nothing is kept between requests."""

import logging
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from pydantic import ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from toolfleet_workers.observing.exceptions import describe

log = logging.getLogger("toolfleet.server")


def app_of(server: Server[Any], max_body_bytes: int, log_exception_text: bool) -> ASGIApp:
    async def hide_exceptions(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        """The SDK would log an exception's text, which may quote a payload."""
        try:
            return await call_next(ctx)
        except (MCPError, ValidationError):
            raise
        except Exception as error:
            log.error("An MCP request failed\n%s", describe(error, log_exception_text))
            raise MCPError(types.INTERNAL_ERROR, "The server failed on this request; see its log.") from None

    server.middleware = [hide_exceptions]  # instead of the SDK's tracing, which would export errors' text

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        manager = StreamableHTTPSessionManager(server, stateless=True, max_request_body_size=max_body_bytes)
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    return app
