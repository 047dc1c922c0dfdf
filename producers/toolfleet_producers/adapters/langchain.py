"""A fleet's tools in LangChain and LangGraph.

`fleet_node` is the tools node of a graph, and `FleetMiddleware` is for `create_agent`. In both, the fleet's calls in
one message of the model are one turn.
"""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Unpack

from toolfleet_contracts import Actor, FleetError, InvalidRequest, Result, formats
from toolfleet_contracts.formats.property_names import with_aliases
from toolfleet_producers.adapters.link import AdapterClient, OnApproval, missing_extra
from toolfleet_producers.adapters.response import Response
from toolfleet_producers.adapters.turn_series import TurnSeries
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client, block_on

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
    from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
    from langchain_core.runnables import Runnable, RunnableLambda
    from langchain_core.tools import BaseTool
    from langchain_core.tracers.context import register_configure_hook
    from langgraph.types import Command

    from toolfleet_producers.adapters.langchain_agent import PlaceholderTool, Route
    from toolfleet_producers.adapters.langchain_messages import ExactArguments, cut_off
    from toolfleet_producers.adapters.langgraph_step import ActorOf, Step, actor_of, pause, tool_message
except ModuleNotFoundError as error:
    raise missing_extra("langchain") from error

__all__ = ["ExactArguments", "FleetMiddleware", "fleet_node"]

_exact_arguments: ContextVar[ExactArguments | None] = ContextVar("toolfleet_exact_arguments", default=None)
register_configure_hook(_exact_arguments, inheritable=True)

_instances = itertools.count(1)


def fleet_node(
    client: Client | AsyncClient,
    actor: ActorOf,
    *,
    on_approval: OnApproval = "report",
    **options: Unpack[TurnOptions],
) -> Runnable[Any, dict[str, Any]]:
    """In place of `ToolNode`: answers the calls of the last `AIMessage` in the state's `messages`."""
    link = AdapterClient(client, on_approval, **options)

    def finish(results: list[Result]) -> dict[str, Any]:
        if waiting := link.calls_to_pause_for(results):
            pause(waiting)
        return {"messages": list(map(tool_message, results))}

    def node(state: Any) -> dict[str, Any]:
        step = Step(state, blocking=True)
        return finish(block_on(_run_message(link, actor_of(actor, step.context), step)))

    async def async_node(state: Any) -> dict[str, Any]:
        step = Step(state, blocking=False)
        return finish(await _run_message(link, actor_of(actor, step.context), step))

    return RunnableLambda(node, async_node, name="tools")


async def _run_message(link: AdapterClient, actor: Actor, step: Step) -> list[Result]:
    calls, scope = step.unanswered_calls(), step.scope
    if not calls:
        return []
    await step.wait_until_safe(link, actor, calls)
    try:
        # The first release named a turn without a thread in this way, and the application may have kept its messages.
        if not step.thread and await link.find(actor, step.first_message_id, step.message_id):
            scope = replace(scope, conversation=step.first_message_id, first_turn=step.message_id)
    except FleetError as error:
        return link.outage_results(actor, calls, error)
    response = Response(dict(enumerate(calls)), set(range(len(calls))), cut_off(step.message))
    series = TurnSeries(actor, scope, send_first=not step.run.state_was_edited)
    return list((await series.run(link, response)).values())


class FleetMiddleware(AgentMiddleware[Any, Any]):
    """Gives an agent the tools that the actor may use, beside its own and those of other fleets."""

    def __init__(
        self,
        client: Client | AsyncClient,
        actor: ActorOf,
        *,
        on_approval: OnApproval = "report",
        **options: Unpack[TurnOptions],
    ) -> None:
        self._route = Route(AdapterClient(client, on_approval, **options), actor)
        self._number = next(_instances)

    @property
    def name(self) -> str:
        """`create_agent` refuses two middlewares of one name."""
        return f"{type(self).__name__}-{self._number}"

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        with _keeping_arguments():
            return self._remember_new(handler(block_on(self._with_tools(request))))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        with _keeping_arguments():
            return self._remember_new(await handler(await self._with_tools(request)))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolMessage | Command[Any]]
    ) -> ToolMessage | Command[Any]:
        return handler(self._with_tool(request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolMessage | Command[Any]]]
    ) -> ToolMessage | Command[Any]:
        return await handler(self._with_tool(request))

    async def _with_tools(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        link, actor = self._route.link, actor_of(self._route.actor, request.runtime.context)
        specs = await (link.specs_or_last(actor) if _has_called_tools(request.messages) else link.specs(actor))
        for tool in request.tools:
            if isinstance(tool, BaseTool) and tool.name in specs:
                raise InvalidRequest(
                    f"The agent and the fleet both have a tool named {tool.name!r}; remove the agent's."
                )
            if isinstance(tool, dict) and (name := tool.get("function", tool).get("name")) in specs:
                raise InvalidRequest(
                    f"The fleet {link.client.fleet!r} and another fleet or middleware of this agent both have a tool "
                    f"named {name!r}; rename one."
                )
        aliased = [spec.model_copy(update={"parameters": with_aliases(spec.parameters)}) for spec in specs.values()]
        declared = formats.named("openai-chat").declare(aliased, False)  # LangChain converts these for any provider
        return request.override(tools=[*request.tools, *declared])

    def _remember_new(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        """A message that was only just written has no turn yet, which saves searching the ledger for one."""
        new = self._route.new_messages
        if len(new) > 1000:
            new.clear()
        new.update(message.id for message in response.result if getattr(message, "tool_calls", None))
        return response

    def _with_tool(self, request: ToolCallRequest) -> ToolCallRequest:
        if isinstance(tool := request.tool, PlaceholderTool):
            return request.override(tool=tool.model_copy(update={"routes": (*tool.routes, self._route)}))
        if tool:
            return request
        name, routes = request.tool_call["name"], (self._route,)
        return request.override(
            tool=PlaceholderTool(
                name=name, description="", request=request, routes=routes, middleware_class=FleetMiddleware
            )
        )


def _has_called_tools(messages: Sequence[BaseMessage]) -> bool:
    """Whether the model has called tools since its last final answer."""
    last = next((message for message in reversed(messages) if isinstance(message, AIMessage)), None)
    return bool(last and last.tool_calls)


@contextlib.contextmanager
def _keeping_arguments() -> Iterator[None]:
    token = _exact_arguments.set(ExactArguments())
    try:
        yield
    finally:
        _exact_arguments.reset(token)
