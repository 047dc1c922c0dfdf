"""A fleet's tools in LangChain and LangGraph.

`fleet_node` is the tools node of a graph, and sends a model's calls as one turn. `FleetMiddleware` is
for `create_agent`, which hands over one call at a time, after other middleware has had its say; there
each call is a turn.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Unpack

from toolfleet_contracts import Actor, Call, InvalidRequest, Result
from toolfleet_producers.adapters.link import Link, OnApproval, missing_extra, turn_of_call
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client, block_on

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
    from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
    from langchain_core.runnables import Runnable, RunnableLambda
    from langchain_core.tools import BaseTool
    from langchain_core.tracers.context import register_configure_hook
    from langgraph.runtime import get_runtime
    from langgraph.types import Command, interrupt

    from toolfleet_producers.adapters.langchain_messages import ExactArguments, call_of, cut_off
except ModuleNotFoundError as error:
    raise missing_extra("langchain") from error

__all__ = ["ExactArguments", "FleetMiddleware", "fleet_node"]

#: An actor, or a function from the run's `context` to one.
ActorOf = Actor | Callable[[Any], Actor]

_exact: ContextVar[ExactArguments | None] = ContextVar("toolfleet_exact_arguments", default=None)
register_configure_hook(_exact, inheritable=True)


def fleet_node(
    client: Client | AsyncClient,
    actor: ActorOf,
    *,
    on_approval: OnApproval = "report",
    **options: Unpack[TurnOptions],
) -> Runnable[Any, dict[str, Any]]:
    """In place of `ToolNode`: answers the calls of the last `AIMessage` in the state's `messages`."""
    link = Link(client, on_approval, **options)

    def node(state: Any) -> dict[str, Any]:
        step = _Step(link, actor, state)
        return {"messages": step.answer(step.calls(), step.turn)}

    async def async_node(state: Any) -> dict[str, Any]:
        step = _Step(link, actor, state)
        return {"messages": await step.answer_async(step.calls(), step.turn)}

    return RunnableLambda(node, async_node, name="tools")


class FleetMiddleware(AgentMiddleware[Any, Any]):
    """Gives an agent the tools that the actor may use, beside its own."""

    def __init__(
        self,
        client: Client | AsyncClient,
        actor: ActorOf,
        *,
        on_approval: OnApproval = "report",
        **options: Unpack[TurnOptions],
    ) -> None:
        self._link = Link(client, on_approval, **options)
        self._actor = actor

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        with _keeping_arguments():
            return handler(block_on(self._with_tools(request)))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        with _keeping_arguments():
            return await handler(await self._with_tools(request))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolMessage | Command[Any]]
    ) -> ToolMessage | Command[Any]:
        return handler(self._with_tool(request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolMessage | Command[Any]]]
    ) -> ToolMessage | Command[Any]:
        return await handler(self._with_tool(request))

    async def _with_tools(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        declared = await self._link.client.tools(_actor(self._actor, request.runtime.context))
        own = {tool.name for tool in request.tools if isinstance(tool, BaseTool)}
        if both := own.intersection(tool["function"]["name"] for tool in declared):
            raise InvalidRequest(f"The agent and the fleet both have a tool named {min(both)!r}; remove the agent's.")
        return request.override(tools=[*request.tools, *declared])

    def _with_tool(self, request: ToolCallRequest) -> ToolCallRequest:
        """A stand-in tool, not an answer, so that middleware further in still sees the call first."""
        if request.tool:
            return request
        step = _Step(self._link, self._actor, request.state)
        return request.override(tool=_StandIn(name=request.tool_call["name"], description="", step=step))


class _Step:
    """The model's last message in a graph's state, and whose it is."""

    def __init__(self, link: Link, actor: ActorOf, state: Any) -> None:
        messages: Sequence[BaseMessage] = state["messages"] if isinstance(state, Mapping) else state.messages
        said = [(place, message) for place, message in enumerate(messages) if isinstance(message, AIMessage)]
        if not said:
            raise InvalidRequest("The state's messages hold no AIMessage.")
        place, self._message = said[-1]
        self._answered = {each.tool_call_id for each in messages[place:] if isinstance(each, ToolMessage)}
        runtime = get_runtime()
        info = runtime.execution_info
        assert info is not None
        self._link, self._actor = link, _actor(actor, runtime.context)
        # Both are stored in the checkpoint, so they are the same however often it is resumed.
        self.turn = self._message.id or info.checkpoint_id
        self._conversation = str(info.thread_id or messages[0].id or info.checkpoint_id)

    def calls(self) -> list[Call]:
        broken = [Call(call["name"] or "", call["args"], call["id"]) for call in self._message.invalid_tool_calls]
        return [call for call in (*map(self.call, self._message.tool_calls), *broken) if call.id not in self._answered]

    def call(self, given: Mapping[str, Any]) -> Call:
        return call_of(self._message, given)

    def answer(self, calls: list[Call], turn: str) -> list[ToolMessage]:
        while self._paused(results := block_on(self._send(calls, turn))):
            pass
        return list(map(_tool_message, results))

    async def answer_async(self, calls: list[Call], turn: str) -> list[ToolMessage]:
        while self._paused(results := await self._send(calls, turn)):
            pass
        return list(map(_tool_message, results))

    async def _send(self, calls: list[Call], turn: str) -> list[Result]:
        return await self._link.run(calls, cut_off(self._message), self._actor, self._conversation, turn)

    def _paused(self, results: Sequence[Result]) -> bool:
        """The value that resumes the graph is ignored: only the fleet knows what was approved."""
        if waiting := self._link.pausing_for(results):
            interrupt({"awaiting_approval": [{"ref": r.ref, "tool": r.tool, "call_id": r.call_id} for r in waiting]})
        return bool(waiting)


class _StandIn(BaseTool):
    step: _Step

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> ToolMessage:
        call = self.step.call(input)
        return self.step.answer([call], turn_of_call(self.step.turn, call))[0]

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> ToolMessage:
        call = self.step.call(input)
        return (await self.step.answer_async([call], turn_of_call(self.step.turn, call)))[0]

    def _run(self) -> None:
        raise TypeError("A fleet's tool is invoked with a whole tool call.")


@contextlib.contextmanager
def _keeping_arguments() -> Iterator[None]:
    token = _exact.set(ExactArguments())
    try:
        yield
    finally:
        _exact.reset(token)


def _actor(actor: ActorOf, context: Any) -> Actor:
    return actor if isinstance(actor, Actor) else actor(context)


def _tool_message(result: Result) -> ToolMessage:
    images = [{"type": "image", "base64": image.base64, "mime_type": image.media_type} for image in result.images]
    return ToolMessage(
        [{"type": "text", "text": result.text()}, *images] if images else result.text(),
        tool_call_id=result.call_id,
        name=result.tool,
        status="error" if result.is_error else "success",
        artifact={"ref": result.ref, "status": result.status.value, "code": result.code},
    )
