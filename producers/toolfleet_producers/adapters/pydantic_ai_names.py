"""Names a pydantic-ai response's turn, so that it is found again in a history that has lost its ids and times.

A UI adapter keeps little but the calls. So the name is made of the calls' ids and tools, with a number that counts
the responses of the conversation that were alike in those: providers reuse ids. The name is also written into the
response's metadata, which is exact wherever that is kept. Arguments are no part of it, since they may be secret.
"""

import itertools
from collections.abc import Sequence
from datetime import UTC
from typing import NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_ai import ModelMessage, ModelResponse, ToolCallPart

from toolfleet_contracts import Actor, Call, TurnForgotten
from toolfleet_contracts.text import Label, digest
from toolfleet_producers.adapters.link import AdapterClient
from toolfleet_producers.adapters.matching import StoredCall, is_same_turn
from toolfleet_producers.handle import AsyncHandle


class TurnName(BaseModel):
    conversation: Label
    #: A digest of the calls' ids and tools, a hyphen, and how many earlier responses of the history have the same.
    prefix: Label
    number: int = 0
    #: Why the response is incomplete, if it is. A UI adapter drops the finish reason.
    cut_off: str | None = None

    @property
    def turn(self) -> str:
        return f"{self.prefix}-{self.number}"


class FoundTurn(NamedTuple):
    handle: AsyncHandle
    #: False if it was found by its calls alone, so that it may be that of another response with other secrets.
    is_certain: bool


class TurnNames:
    """Chooses, stores and finds the names of one actor's turns."""

    def __init__(self, link: AdapterClient, actor: Actor) -> None:
        self._link = link
        self._actor = actor
        self._key = f"toolfleet.{link.client.fleet}"

    async def unused(self, name: TurnName) -> TurnName:
        """The first name, counting up from `name`, that no turn has."""
        used, step = name.number - 1, 1
        while await self._is_used(name, used + step):
            used, step = used + step, step * 2
        while step := step // 2:
            if await self._is_used(name, used + step):
                used += step
        return name.model_copy(update={"number": used + 1})

    def write(self, response: ModelResponse, name: TurnName) -> None:
        response.metadata = {**(response.metadata or {}), self._key: name.model_dump()}

    def read(self, response: ModelResponse, messages: Sequence[ModelMessage]) -> TurnName | None:
        """The written name. A UI holds several responses as one message, and may move it to another of them."""
        prefix, own = prefix_of(response, messages), self._read_metadata(response)
        if response.run_id or (own and own.prefix.partition("-")[0] == prefix.partition("-")[0]):
            return own  # the count of earlier responses may have changed, if the history was trimmed
        return next(
            (name for name in map(self._read_metadata, reversed(messages)) if name and name.prefix == prefix), None
        )

    async def search(
        self, response: ModelResponse, messages: Sequence[ModelMessage], conversation: str | None
    ) -> FoundTurn | None:
        """The turn of a response without a written name, if it was sent."""
        if response.run_id and (handle := await self._link.find(self._actor, *name_by_time(response))):
            return FoundTurn(handle, is_certain=True)
        written = [name.conversation for name in map(self._read_metadata, reversed(messages)) if name]
        prefix = prefix_of(response, messages)
        for each in dict.fromkeys(filter(None, [response.conversation_id, conversation, *written])):
            free = await self.unused(TurnName(conversation=each, prefix=prefix))
            for number in reversed(range(free.number)):
                if (handle := await self._find(free, number)) and await self._is_turn_of(response, handle):
                    return FoundTurn(handle, is_certain=False)
        return None

    async def _is_turn_of(self, response: ModelResponse, handle: AsyncHandle) -> bool:
        """The turn holds only the fleet's calls, under the fleet's names for the tools."""
        parts, calls = iter(response.tool_calls), []
        for stored in map(StoredCall.of_view, await self._link.calls_of(self._actor, handle)):
            renamed = (call_of(part, stored.tool) for part in parts)
            if not (call := next(filter(stored.may_be, renamed), None)):
                return False
            calls.append(call)
        return await is_same_turn(self._link, self._actor, handle, calls)

    async def _is_used(self, name: TurnName, number: int) -> bool:
        try:
            return await self._find(name, number) is not None
        except TurnForgotten:
            return True

    async def _find(self, name: TurnName, number: int) -> AsyncHandle | None:
        return await self._link.find(self._actor, name.conversation, name.model_copy(update={"number": number}).turn)

    def _read_metadata(self, message: ModelMessage) -> TurnName | None:
        try:
            return TurnName.model_validate((message.metadata or {}).get(self._key))
        except ValidationError:
            return None


def prefix_of(response: ModelResponse, messages: Sequence[ModelMessage]) -> str:
    def shape(message: ModelResponse) -> list[str]:
        return [repr((call.tool_call_id, call.tool_name)) for call in message.tool_calls]

    own, earlier = shape(response), itertools.takewhile(lambda message: message is not response, messages)
    return f"{digest(*own)}-{sum(isinstance(each, ModelResponse) and shape(each) == own for each in earlier)}"


def name_by_time(response: ModelResponse) -> tuple[str, str]:
    """The conversation and turn of a response that has no written name, such as one from the first release."""
    moment = response.timestamp.astimezone(UTC).isoformat()
    ids = (repr(call.tool_call_id) for call in response.tool_calls)
    turn = digest(response.run_id or "", response.provider_response_id or "", moment, *ids)
    return response.conversation_id or "pydantic-ai", turn


def call_of(part: ToolCallPart, tool: str) -> Call:
    """`tool` is the fleet's name for the tool, without any prefix that the agent has added."""
    arguments = part.args
    # The Vercel adapter wraps arguments that do not parse. The fleet needs the model's own text.
    if isinstance(arguments, dict) and list(arguments) == ["INVALID_JSON"]:
        arguments = str(arguments["INVALID_JSON"])
    return Call(tool, arguments, part.tool_call_id)
