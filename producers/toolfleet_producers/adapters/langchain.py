"""A fleet's tools in LangChain and LangGraph.

`fleet_node` is the tools node of a graph, and `FleetMiddleware` is for `create_agent`. In both, the fleet's calls in
one message of the model are one turn.
"""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Unpack

from toolfleet_contracts import Actor, FleetError, InvalidRequest, Result, formats
from toolfleet_producers.adapters.link import AdapterClient, OnApproval, missing_extra
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client, block_on

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
    from langchain_core.messages import BaseMessage, ToolMessage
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

_exact: ContextVar[ExactArguments | None] = ContextVar("toolfleet_exact_arguments", default=None)
register_configure_hook(_exact, inheritable=True)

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
    calls, name = step.unanswered_calls(), (step.conversation, step.turn)
    await step.wait_until_stored(link, actor, calls)
    try:
        # The first release named a turn without a thread in this way, and the application may have kept its messages.
        if calls and not step.thread and await link.find(actor, step.first_id, step.message_id):
            name = (step.first_id, step.message_id)
        return await link.run(calls, cut_off(step.message), actor, *name)
    except InvalidRequest:
        raise
    except FleetError as error:
        if step.run.saves and not step.run.nested:
            raise  # this ends the run, and resuming it sends the same turn
        # Nothing can resume this run, or it may be the tool of an agent whose middleware would try it again.
        return link.outage_results(actor, calls, error)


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
        try:
            specs = await link.specs(actor)
        except FleetError:
            # The model still has to hear that the fleet did not answer its last calls.
            if not (specs := link.last_specs(actor)) or not _ends_unanswered(request.messages):
                raise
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
        declared = formats.named("openai-chat").declare(list(specs.values()), False)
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


def _ends_unanswered(messages: Sequence[BaseMessage]) -> bool:
    last = itertools.takewhile(lambda message: isinstance(message, ToolMessage), reversed(messages))
    artifacts = (getattr(message, "artifact", None) for message in last)
    return any(isinstance(artifact, dict) and artifact.get("ref") == "" for artifact in artifacts)


@contextlib.contextmanager
def _keeping_arguments() -> Iterator[None]:
    token = _exact.set(ExactArguments())
    try:
        yield
    finally:
        _exact.reset(token)
