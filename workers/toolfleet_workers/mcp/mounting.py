"""Another server's tools as a fleet's own.

Nothing that the server says about its tools is believed: neither that one only reads, nor that an
error changed nothing.
"""

import base64
import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, cast

from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from toolfleet_contracts import Code, ConfigurationError, Effect, Image, NextStep, State
from toolfleet_workers.mcp import STATUS_KEY, TURN_KEY
from toolfleet_workers.mcp.connection import Connection
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry, ToolError
from toolfleet_workers.tools.tool import Tool

log = logging.getLogger("toolfleet")


class McpToolError(Exception):
    """A mounted tool reported an error, which does not say whether it had changed anything by then."""


def mount(
    add_tool: Callable[..., Tool[..., Any]],
    server: Any,
    prefix: str,
    only: Collection[str] | None,
    overrides: Mapping[str, Mapping[str, Any]],
    trust_errors: bool,
    options: Mapping[str, Any],
) -> dict[str, Tool[..., Any]]:
    """Implements `Fleet.mount`. `add_tool` registers one tool, and takes the arguments of `Fleet.add_tool`."""
    if isinstance(only, str):
        raise TypeError("only= is a list of names, not one string.")
    if any(given.keys() & {"batch", "isolation"} for given in (options, *overrides.values())):
        raise ValueError("A mounted tool runs in its server, so it takes neither batch nor isolation.")
    connection = Connection(server)
    try:
        offered = {tool.name: tool for tool in connection.tools()}
    except Exception as error:
        cause = _innermost(error)
        raise ConfigurationError(f"Cannot list the MCP server's tools: {type(cause).__name__}: {cause}") from error
    # A misspelled name would leave a tool without its approval or its roles.
    if unknown := {*(only or ()), *overrides} - offered.keys():
        raise ValueError(f"The MCP server has no tool {min(unknown)!r}. It has: {', '.join(offered)}.")
    mounted = {}
    for name, tool in offered.items():
        if only is None or name in only:
            given = {"description": tool.description or tool.title, **options, **overrides.get(name, {})}
            reads = given.get("effect") == Effect.READ
            handler = _handler(connection, name, reads, trust_errors)
            mounted[name] = add_tool(name=prefix + name, schema=tool.input_schema, handler=handler, **given)
            mounted[name].prepare = partial(_connect, connection, name, probe=not reads)
    return mounted


def _handler(connection: Connection, name: str, reads: bool, trust_errors: bool) -> Callable[..., Any]:
    def failure(text: str) -> Exception:
        if reads or trust_errors:
            return ToolError(Code.TOOL_FAILED, text or "The tool reported an error.", NextStep.ASK_USER)
        return McpToolError(text)

    async def call(ctx: Context, arguments: dict[str, Any]) -> Any:
        if not (client := connection.ready()):  # lost since `_connect`
            raise Retry
        try:
            meta = cast("types.RequestParamsMeta", {TURN_KEY: ctx.idempotency_key})
            result = await client.call_tool(name, arguments, meta=meta)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            connection.drop(client)
            raise ConnectionError("The connection to the MCP server was lost.") from error
        except MCPError as error:
            if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
                raise failure(error.message) from None
            raise
        # The server may be another fleet, whose answer is not final in these states.
        if (result.meta or {}).get(STATUS_KEY) in (State.PENDING_APPROVAL, State.UNKNOWN):
            raise McpToolError("The call has not ended in the fleet that serves it.")
        if result.is_error:
            raise failure("\n".join(block.text for block in result.content if isinstance(block, types.TextContent)))
        return _output(result)

    return call


async def _connect(connection: Connection, name: str, probe: bool) -> None:
    """Connects before an attempt. `probe` also checks the connection, since a write to a dead one would be unknown."""
    client = None
    try:
        client = await connection.client()
        if probe:
            await client.list_tools(cache_mode="bypass")
    except Exception as error:
        log.warning("Cannot reach the MCP server of %s: %s", name, type(_innermost(error)).__name__)
        if client and isinstance(error, ConnectionClosedError | SessionNotFoundError):
            connection.drop(client)
        raise Retry from None


def _output(result: types.CallToolResult) -> Any:
    values = list(map(_value, result.content))
    if result.structured_content is not None:  # the text repeats it
        others = (
            v for v, block in zip(values, result.content, strict=True) if not isinstance(block, types.TextContent)
        )
        values = [result.structured_content, *others]
    return values[0] if len(values) == 1 else values or None


def _value(block: types.ContentBlock) -> Any:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            try:
                return Image.from_bytes(base64.b64decode(block.data), block.mime_type)
            except ValueError:
                return "[an image was left out: models do not take its encoding]"
        case types.ResourceLink() | types.EmbeddedResource(resource=types.TextResourceContents()):
            return block.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta", "annotations"})
    return f"[binary content was left out: {block.type}]"


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
