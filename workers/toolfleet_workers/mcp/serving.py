"""A fleet as an MCP server for one actor. Each `tools/call` is a turn of one call."""

import asyncio
import contextlib
import uuid
from importlib.metadata import version
from typing import Any, TextIO

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from toolfleet_contracts import (
    Actor,
    Call,
    Code,
    Effect,
    FleetError,
    FleetUnavailable,
    Result,
    ResultTimeout,
    State,
    ToolSpec,
)
from toolfleet_producers import AsyncClient, AsyncHandle
from toolfleet_producers.adapters.link import unanswered
from toolfleet_workers.mcp import REF_KEY, STATUS_KEY, TURN_KEY


def server_for(
    client: AsyncClient, actor: Actor, *, name: str = "toolfleet", conversation: str = "mcp", approval_wait: float = 0
) -> Server[Any]:
    """Build an MCP server that runs the fleet's tools as `actor`.

    A call that needs approval waits `approval_wait` seconds for a decision before it is reported as pending.
    """

    async def list_tools(ctx: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        try:
            return types.ListToolsResult(tools=list(map(_declared, await client.specs(actor))))
        except FleetError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None

    async def call_tool(ctx: ServerRequestContext[Any], params: types.CallToolRequestParams) -> types.CallToolResult:
        # The request's id cannot name the turn, because ids start again with each connection.
        named: Any = dict(ctx.meta or {}).get(TURN_KEY)
        calls = [Call(params.name, params.arguments)]
        try:
            turn = uuid.uuid4().hex if named is None else named
            handle = await client.submit(calls, actor=actor, conversation=conversation, turn=turn)
            result = await _outcome(handle, approval_wait, comes_back=named is not None)
        except FleetUnavailable:
            result = unanswered("", params.name)
        except FleetError as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None
        if result.code == Code.TOOL_NOT_AVAILABLE:
            raise MCPError(types.INVALID_PARAMS, result.message or "")
        return _answer(result)

    return Server(name, version=version("toolfleet"), on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio(server: Server[Any], stdout: TextIO) -> None:
    """Serve until standard input ends. `stdout` is the process's real output, as `sys.stdout` may be redirected."""
    async with contextlib.AsyncExitStack() as stack:
        with contextlib.redirect_stdout(stdout):
            incoming, outgoing = await stack.enter_async_context(stdio_server())
        await server.run(incoming, outgoing, server.create_initialization_options())


async def _outcome(handle: AsyncHandle, approval_wait: float, comes_back: bool) -> Result:
    try:
        (result,) = (await handle.result()).results
        if approval_wait and result.status in (State.PENDING_APPROVAL, State.PENDING):
            with contextlib.suppress(ResultTimeout):
                await handle.result(approval_wait, until="decided")
            (result,) = (await handle.result()).results
    except asyncio.CancelledError:
        if not comes_back:  # nobody can ask for this result again, so cancel the call if it has not started
            with anyio.move_on_after(2, shield=True), contextlib.suppress(FleetError):
                await handle.cancel()
        raise
    return result


def _declared(spec: ToolSpec) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=spec.effect == Effect.READ,
        # False would promise the host that the tool only adds data, and no write declares that.
        destructive_hint=spec.effect != Effect.READ,
        # The effect `idempotent` covers the attempts of one call. MCP's hint is about sending a second call.
        idempotent_hint=spec.effect == Effect.READ,
    )
    return types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters, annotations=hints)


def _answer(result: Result) -> types.CallToolResult:
    images = [types.ImageContent(data=image.base64, mime_type=image.media_type) for image in result.images]
    answer = types.CallToolResult(content=[types.TextContent(text=result.text()), *images], is_error=result.is_error)
    answer.meta = {REF_KEY: result.ref, STATUS_KEY: result.status.value}
    if isinstance(shown := result.for_model(), dict):
        answer.structured_content = shown
    return answer
