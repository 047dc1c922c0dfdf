"""A fleet as an MCP server for one actor. Each `tools/call` is a turn of one call."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any, TextIO, Unpack

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.context import HandlerResult
from mcp.server.stdio import stdio_server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from toolfleet_contracts import Actor, Call, Code, Effect, FleetError, FleetUnavailable, ToolSpec
from toolfleet_contracts.states import UNDECIDED
from toolfleet_producers import AsyncClient, AsyncHandle
from toolfleet_producers.adapters.link import unanswered
from toolfleet_producers.async_client import Narrowing
from toolfleet_workers.mcp import TURN_KEY, confirming
from toolfleet_workers.mcp.answers import answer_of
from toolfleet_workers.mcp.served_tasks import ServedTasks, takes_tasks
from toolfleet_workers.mcp.waiting import CallWaiter

_VERSION = version("toolfleet")


def server_for(
    client: AsyncClient,
    actor: Actor,
    *,
    name: str = "toolfleet",
    conversation: str = "mcp",
    approval_wait: float = 0,
    **narrowing: Unpack[Narrowing],
) -> Server[Any]:
    """Build an MCP server that runs the fleet's tools as `actor`.

    A call that needs approval waits `approval_wait` seconds for a decision before it is reported as pending, or
    as a task to a host that takes tasks. `narrowing` shortens the list of tools, as for `client.tools`.
    """
    tasks = ServedTasks(client, actor, conversation)
    confirmations = confirming.Confirmations(client, actor, conversation)

    async def list_tools(ctx: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        try:
            return types.ListToolsResult(tools=list(map(_declared, await client.specs(actor, **narrowing))))
        except FleetUnavailable:  # its text names servers, which is not for a host
            raise MCPError(types.INTERNAL_ERROR, "No worker answered. Ask again.") from None
        except FleetError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None

    async def call_tool(ctx: ServerRequestContext[Any], params: types.CallToolRequestParams) -> HandlerResult:
        # The request's id cannot name the turn, because ids start again with each connection.
        named: Any = dict(ctx.meta or {}).get(TURN_KEY)
        calls, answer = [Call(params.name, params.arguments)], None
        try:
            if params.request_state is not None:  # the host is back with its user's answer, so this is no new call
                answer = confirming.answer_in(params)
                handle = await confirmations.pass_on(await confirmations.asked_in(params), answer)
            else:
                turn = uuid.uuid4().hex if named is None else named
                handle = await client.submit(calls, actor=actor, conversation=conversation, turn=turn)
            async with _cancelling(handle, comes_back=named is not None):
                result = await (waiter := CallWaiter(ctx, handle)).ready()
                if not answer and (question := await confirmations.question_about(ctx, result)):
                    if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
                        return question.as_result()
                    answer = await question.ask(ctx)
                    waiter.handle = await confirmations.pass_on(question, answer)
                    result = await waiter.ready()
                if answer == "cancel":  # nobody is about to decide, so neither a wait nor a task would end
                    return answer_of(result)
                result = await waiter.decided(result, approval_wait)
        except FleetUnavailable:
            result = unanswered("", params.name)
        except FleetError as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None
        if result.code == Code.TOOL_NOT_AVAILABLE:
            raise MCPError(types.INVALID_PARAMS, result.message or "")
        if result.status in UNDECIDED and takes_tasks(ctx):
            with contextlib.suppress(FleetError):  # the plain answer is true as well
                return await tasks.new(result.ref)
        return answer_of(result)

    server: Server[Any] = Server(name, version=_VERSION, on_list_tools=list_tools)
    server.add_request_handler("tools/call", types.CallToolRequestParams, call_tool)
    tasks.add_to(server)
    return server


async def serve_stdio(server: Server[Any], stdout: TextIO) -> None:
    """Serve until standard input ends. `stdout` is the process's real output, as `sys.stdout` may be redirected."""
    async with contextlib.AsyncExitStack() as stack:
        with contextlib.redirect_stdout(stdout):
            incoming, outgoing = await stack.enter_async_context(stdio_server())
        await server.run(incoming, outgoing, server.create_initialization_options())


@contextlib.asynccontextmanager
async def _cancelling(handle: AsyncHandle, comes_back: bool) -> AsyncIterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        if not comes_back:  # nobody can ask for this result again, so cancel the call if it has not started
            with anyio.move_on_after(2, shield=True), contextlib.suppress(FleetError):
                await handle.cancel()
        raise


def _declared(spec: ToolSpec) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=spec.effect == Effect.READ,
        # False would promise the host that the tool only adds data, and no write declares that.
        destructive_hint=spec.effect != Effect.READ,
        # The effect `idempotent` covers the attempts of one call. MCP's hint is about sending a second call.
        idempotent_hint=spec.effect == Effect.READ,
    )
    return types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters, annotations=hints)
