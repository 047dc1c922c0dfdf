"""Another server's tools as a fleet's own.

Nothing that the server says about its tools is believed: neither that one only reads, nor that an
error changed nothing.
"""

import json
import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, cast

from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from toolfleet_contracts import Code, ConfigurationError, Effect, NextStep, State
from toolfleet_workers.mcp import STATUS_KEY, TURN_KEY
from toolfleet_workers.mcp.connection import Connection
from toolfleet_workers.mcp.listing import SCHEMA_KEY
from toolfleet_workers.mcp.results import error_text, output_of
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry, ToolError
from toolfleet_workers.tools.signatures import PlainSignature
from toolfleet_workers.tools.tool import Tool, portable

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
    """Implements `Fleet.mount`. `add_tool` registers one tool, and takes its signature and its options."""
    if isinstance(only, str):
        raise TypeError("only= is a list of names, not one string.")
    if any(given.keys() & {"batch", "isolation", "database"} for given in (options, *overrides.values())):
        raise ValueError("A mounted tool runs in its server, so it takes neither batch, isolation nor database.")
    connection = Connection(server)
    try:
        offered = {tool.name: tool for tool in connection.tools()}
    except Exception as error:
        cause = _innermost(error)
        raise ConfigurationError(f"Cannot list the MCP server's tools: {type(cause).__name__}: {cause}") from error
    # A misspelled name would leave a tool without its approval or its roles.
    if unknown := {*(only or ()), *overrides} - offered.keys():
        raise ValueError(f"The MCP server has no tool {min(unknown)!r}. It has: {', '.join(offered)}.")
    mounted: dict[str, Tool[..., Any]] = {}
    taken: dict[str, str] = {}
    for name, tool in offered.items():
        if only is not None and name not in only:
            continue
        # What the server got wrong costs only this tool. A mistake in the options is the caller's, and is raised.
        try:
            signature = _signature(tool)
            if (first := taken.setdefault(portable(prefix + name), name)) != name:
                raise ValueError(f"models would see it under the same name as {first!r}")
        except Exception as error:
            log.warning("The MCP tool %r is not mounted: %s", name, str(error).partition("\n")[0][:300])
            continue
        given = {**options, **overrides.get(name, {})}
        if "description" not in given:
            given["description"] = _description(tool)
        reads = given.get("effect") == Effect.READ
        mounted[name] = add_tool(prefix + name, signature, _handler(connection, name, reads, trust_errors), **given)
        mounted[name].prepare = partial(_connect, connection, name, probe=not reads)
    return mounted


def _signature(tool: types.Tool) -> PlainSignature:
    if not tool.name.strip():
        raise ValueError("it has no name")
    if not isinstance(schema := (tool.meta or {}).get(SCHEMA_KEY), dict):
        raise ValueError("its input schema is not an object")
    # Servers declare `date-time` for types that take a local time, so the server decides about the offset.
    return PlainSignature(schema, local_times=True)


def _description(tool: types.Tool) -> str:
    for text in (tool.description, tool.title):
        if text and text.strip():
            return text
    log.warning("The MCP tool %r has no description, so models see only its name. Give it one in tools=.", tool.name)
    return tool.name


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
                raise failure(
                    error.message if error.data in (None, "") else f"{error.message}\n{json.dumps(error.data)}"
                ) from None
            raise
        # The server may be another fleet, whose answer is not final in these states.
        if (result.meta or {}).get(STATUS_KEY) in (State.PENDING_APPROVAL, State.PENDING, State.UNKNOWN):
            raise McpToolError("The call has not ended in the fleet that serves it.")
        if result.is_error:
            raise failure(error_text(result))
        return output_of(result)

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


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
