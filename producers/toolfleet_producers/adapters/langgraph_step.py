"""The model's last message in a graph's state: its calls, its turn's name, and when it is safe to send them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from toolfleet_contracts import Actor, Call, ConfigurationError, InvalidRequest, Result, State
from toolfleet_contracts.text import digest
from toolfleet_producers.adapters.langchain_messages import call_of
from toolfleet_producers.adapters.langgraph_durability import wait_until_stored
from toolfleet_producers.adapters.langgraph_internals import GraphRun
from toolfleet_producers.adapters.link import AdapterClient
from toolfleet_producers.adapters.turn_series import Scope

#: An actor, or a function from the run's `context` to one.
ActorOf = Actor | Callable[[Any], Actor]


class UnsafeRunError(ConfigurationError, GraphBubbleUp):
    """Ends the run. Retry middleware lets a `GraphBubbleUp` through, and would tell the model to retry other errors."""


class Step:
    """The last `AIMessage` of a state, as the node that runs its calls sees it."""

    def __init__(self, state: Any, blocking: bool) -> None:
        """Made within a node. `blocking`: the node was invoked without an event loop."""
        messages: Sequence[BaseMessage] = state["messages"] if isinstance(state, Mapping) else state.messages
        from_model = [(place, message) for place, message in enumerate(messages) if isinstance(message, AIMessage)]
        if not from_model:
            raise InvalidRequest("The state's messages hold no AIMessage.")
        place, self.message = from_model[-1]
        self.answered = {each.tool_call_id for each in messages[place:] if isinstance(each, ToolMessage)}
        runtime = get_runtime()
        info = runtime.execution_info
        assert info is not None
        self.run, self.context, self.checkpoint = GraphRun(get_config()), runtime.context, info.checkpoint_id
        self._blocking = blocking
        self.thread = info.thread_id
        self._state = state
        # These ids are the same however often the run is resumed. All `@task`s of a run share one checkpoint.
        fallback_id = info.task_id if self.run.in_function_task else info.checkpoint_id
        self.message_id = self.message.id or fallback_id
        self.first_message_id = messages[0].id or fallback_id
        self.scope = Scope(
            # Without a thread, an actor's invocations are one conversation, so a write in doubt is known in the next.
            conversation=str(self.thread or "langgraph"),
            id=self.message_id,
            first_turn=self.message_id if self.thread else digest(self.first_message_id, self.message_id),
            is_message=bool(self.message.id),
            secrets_are_fixed=not self.run.state_was_edited,
        )

    def call(self, given: Mapping[str, Any]) -> Call:
        return call_of(self.message, given)

    def invalid_calls(self) -> list[Call]:
        return [Call(call["name"] or "", call["args"], call["id"]) for call in self.message.invalid_tool_calls]

    def unanswered_calls(self) -> list[Call]:
        calls = [*map(self.call, self.message.tool_calls), *self.invalid_calls()]
        return [call for call in calls if call.id not in self.answered]

    async def wait_until_safe(
        self, link: AdapterClient, actor: Actor, calls: Sequence[Call], from_state: bool = False
    ) -> None:
        """Raises if the calls hold a write that a crash could repeat.

        from_state: the message is known to have come from the graph's state.
        """
        from_state = from_state or self._state is self.run.input
        problem = await wait_until_stored(self.run, None if from_state else self.message.id, self._blocking)
        if problem and await link.has_write(actor, calls):
            cause, remedy = problem
            raise UnsafeRunError(f"A write was not sent: {cause}, so a crash could repeat it. {remedy}.")


def actor_of(actor: ActorOf, context: Any) -> Actor:
    return actor if isinstance(actor, Actor) else actor(context)


def pause(waiting: Sequence[Result]) -> NoReturn:
    """Interrupts the graph. Earlier resume values are skipped, because only the fleet knows what was approved."""
    named: dict[str, list[dict[str, str]]] = {"awaiting_approval": []}
    for result in waiting:
        listed = named.setdefault("pending" if result.status is State.PENDING else "awaiting_approval", [])
        listed.append({"ref": result.ref, "tool": result.tool, "call_id": result.call_id})
    while True:
        interrupt(named)


def tool_message(result: Result) -> ToolMessage:
    images = [{"type": "image", "base64": image.base64, "mime_type": image.media_type} for image in result.images]
    return ToolMessage(
        [{"type": "text", "text": result.text()}, *images] if images else result.text(),
        tool_call_id=result.call_id,
        name=result.tool,
        status="error" if result.is_error else "success",
        artifact={"ref": result.ref, "status": result.status.value, "code": result.code},
    )
