"""Another server's tools as a fleet's own.

Nothing that the server says about its tools is believed: neither that one only reads, nor that an
error changed nothing.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, cast

from mcp import MCPError, types

from toolfleet_contracts import ConfigurationError, Effect
from toolfleet_workers.mcp import TURN_KEY
from toolfleet_workers.mcp.connection import LOST, Connection, innermost
from toolfleet_workers.mcp.failures import REFUSALS, Trust, failure, is_unsettled, text_of
from toolfleet_workers.mcp.listing import SCHEMA_KEY
from toolfleet_workers.mcp.mounted_tasks import TaskHooks
from toolfleet_workers.mcp.results import error_text, output_of
from toolfleet_workers.mounts import Incomplete, Mounts
from toolfleet_workers.tools.catalog import Listing
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry
from toolfleet_workers.tools.signatures import PlainSignature
from toolfleet_workers.tools.tool import Tool, portable

log = logging.getLogger("toolfleet")


class McpToolError(Exception):
    """A mounted tool reported an error, which does not say whether it had changed anything by then."""


def mount(
    add_tool: Callable[..., Tool[..., Any]],
    mounts: Mounts,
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
    source = mounts.new_source(f"{prefix} {connection.name}")
    offered, is_complete = _offered(connection, mounts, source)
    # A misspelled name would leave a tool without its approval or its roles.
    if is_complete and (unknown := {*(only or ()), *overrides} - offered.keys()):
        raise ValueError(f"The MCP server has no tool {min(unknown)!r}. It has: {', '.join(offered)}.")
    mounted: dict[str, Tool[..., Any]] = {} if is_complete else Incomplete()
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
        trust = Trust(given.get("effect") == Effect.READ, trust_errors)
        mounted[name] = added = add_tool(prefix + name, signature, _handler(connection, name, trust), **given)
        added.source = (source, name)
        added.prepare = partial(_connect, connection, name, probe=not trust.reads)
        hooks = TaskHooks(connection, name, trust)
        added.poll(hooks.poll)
        added.cancel(hooks.cancel)
    return mounted


def _offered(connection: Connection, mounts: Mounts, source: str) -> tuple[dict[str, types.Tool], bool]:
    """Returns the server's tools, and whether it has listed them itself."""
    if mounts.prefers_memory and (remembered := mounts.remembered(source)):
        return dict(map(_as_offered, remembered)), False
    try:
        return {tool.name: tool for tool in connection.tools()}, True
    except Exception as error:
        cause = innermost(error)
        if isinstance(cause, FileNotFoundError | PermissionError | TypeError):  # waiting would not mend these
            raise ConfigurationError(f"Cannot list the MCP server's tools: {type(cause).__name__}: {cause}") from error
    mounts.faults.append(f"Cannot list the tools of the MCP server {connection.label} ({type(cause).__name__}).")
    remembered = mounts.remembered(source)
    log.warning("%s %s", mounts.faults[-1], "Using those it had before." if remembered else "Restart once it is back.")
    return dict(map(_as_offered, remembered)), False


def _as_offered(listing: Listing) -> tuple[str, types.Tool]:
    assert listing.source is not None
    spec, name = listing.spec, listing.source[1]
    meta = {SCHEMA_KEY: spec.parameters}
    return name, types.Tool(name=name, description=spec.description, input_schema={"type": "object"}, _meta=meta)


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


def _handler(connection: Connection, name: str, trust: Trust) -> Callable[..., Any]:
    def reported(text: str) -> Exception:
        return failure(text) if trust.error_is_harmless else McpToolError(text)

    async def call(ctx: Context, arguments: dict[str, Any]) -> Any:
        async def pass_on(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress(progress, total, message)

        if not (client := connection.ready()):  # lost since `_connect`
            raise Retry
        try:
            # The SDK replaces this progress token with its own, but gives none to a server in this process.
            meta = cast("types.RequestParamsMeta", {TURN_KEY: ctx.idempotency_key, "progress_token": ctx.ref})
            # This raises `Deferred` if the server answers with a task.
            result = await client.call_tool(name, arguments, progress_callback=pass_on, meta=meta)
        except LOST as error:
            connection.drop(client)
            raise ConnectionError("The connection to the MCP server was lost.") from error
        except MCPError as error:
            if error.code in REFUSALS:
                raise reported(text_of(error.message, error.data)) from None
            raise
        if is_unsettled(result):
            raise McpToolError("The call has not ended in the fleet that serves it.")
        if result.is_error:
            raise reported(error_text(result))
        return output_of(result)

    return call


async def _connect(connection: Connection, name: str, probe: bool) -> None:
    await connection.reach(name, probe)
