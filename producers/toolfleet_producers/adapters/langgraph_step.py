"""The model's last message in a graph's state: its calls, its turn's name, and when it is safe to send them."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from toolfleet_contracts import Actor, Call, ConfigurationError, InvalidRequest, Result
from toolfleet_contracts.text import digest
from toolfleet_producers.adapters.langchain_messages import call_of
from toolfleet_producers.adapters.langgraph_internals import GraphRun
from toolfleet_producers.adapters.link import AdapterClient

#: An actor, or a function from the run's `context` to one.
ActorOf = Actor | Callable[[Any], Actor]

#: How long the graphs around a subgraph may take to store their checkpoints.
PARENTS_SECONDS = 30.0


class UnsafeRunError(ConfigurationError, GraphBubbleUp):
    """Ends the run. Middleware lets a `GraphBubbleUp` through, where it would tell the model to try again."""


class Step:
    def __init__(self, state: Any, blocking: bool) -> None:
        """Made within a node. `blocking`: the node was invoked without an event loop."""
        messages: Sequence[BaseMessage] = state["messages"] if isinstance(state, Mapping) else state.messages
        said = [(place, message) for place, message in enumerate(messages) if isinstance(message, AIMessage)]
        if not said:
            raise InvalidRequest("The state's messages hold no AIMessage.")
        place, self.message = said[-1]
        self.answered = {each.tool_call_id for each in messages[place:] if isinstance(each, ToolMessage)}
        runtime = get_runtime()
        info = runtime.execution_info
        assert info is not None
        self.run, self.context, self.checkpoint = GraphRun(get_config()), runtime.context, info.checkpoint_id
        self._blocking = blocking
        self.thread = info.thread_id
        # These are stored in the checkpoint, so they are the same however often it is resumed.
        self.message_id = self.message.id or info.checkpoint_id
        self.first_id = messages[0].id or info.checkpoint_id
        # Without a thread, an actor's invocations are one conversation, so a write in doubt is known in the next.
        self.conversation = str(self.thread or "langgraph")
        self.turn = self.message_id if self.thread else digest(self.first_id, self.message_id)

    def call(self, given: Mapping[str, Any]) -> Call:
        return call_of(self.message, given)

    def invalid_calls(self) -> list[Call]:
        return [Call(call["name"] or "", call["args"], call["id"]) for call in self.message.invalid_tool_calls]

    def unanswered_calls(self) -> list[Call]:
        calls = [*map(self.call, self.message.tool_calls), *self.invalid_calls()]
        return [call for call in calls if call.id not in self.answered]

    async def wait_until_stored(self, link: AdapterClient, actor: Actor, calls: Sequence[Call]) -> None:
        """A write may be sent only once a restart would find the message that asked for it.

        Otherwise the model would be asked again after a crash, and its new message would be a new turn.
        """
        run = self.run
        if not run.saver:
            return
        while run.saves and not run.saves_only_on_exit and not run.is_stored():
            await asyncio.sleep(0.002)
        if run.saves and run.is_stored() and await self._parents_are_stored():
            return
        if not await link.has_write(actor, calls):
            return
        if run.saves_only_on_exit:
            _refuse('durability="exit" stores nothing while it runs', 'Pass durability="async" or "sync"')
        if not run.saves:
            _refuse("its subgraph has checkpointer=False", "Compile the subgraph without that argument")
        until = time.monotonic() + PARENTS_SECONDS
        while not await self._parents_are_stored():
            if time.monotonic() > until:
                _refuse(
                    "a graph around its subgraph has not stored its checkpoint",
                    'Check the checkpointer, and that no graph has checkpointer=False or durability="exit"',
                )
            await asyncio.sleep(0.02)

    async def _parents_are_stored(self) -> bool:
        saver = self.run.saver
        assert saver is not None
        for namespace, checkpoint in self.run.parents.items():
            config: RunnableConfig = {
                "configurable": {"thread_id": str(self.thread), "checkpoint_ns": namespace, "checkpoint_id": checkpoint}
            }
            stored = await (asyncio.to_thread(saver.get, config) if self._blocking else saver.aget(config))
            if not stored or stored["id"] < checkpoint:  # a saver that keeps only the newest ignores the id
                return False
        return True


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise UnsafeRunError(f"A write was not sent: {cause}, so a crash could repeat it. {remedy}.")


def actor_of(actor: ActorOf, context: Any) -> Actor:
    return actor if isinstance(actor, Actor) else actor(context)


def pause(waiting: Sequence[Result]) -> NoReturn:
    """The values that resumed the graph are used up and ignored: only the fleet knows what was approved."""
    while True:
        interrupt({"awaiting_approval": [{"ref": r.ref, "tool": r.tool, "call_id": r.call_id} for r in waiting]})


def tool_message(result: Result) -> ToolMessage:
    images = [{"type": "image", "base64": image.base64, "mime_type": image.media_type} for image in result.images]
    return ToolMessage(
        [{"type": "text", "text": result.text()}, *images] if images else result.text(),
        tool_call_id=result.call_id,
        name=result.tool,
        status="error" if result.is_error else "success",
        artifact={"ref": result.ref, "status": result.status.value, "code": result.code},
    )
