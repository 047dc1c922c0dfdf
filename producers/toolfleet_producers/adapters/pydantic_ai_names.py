"""Names a pydantic-ai response's turn, so that it is found again in a history that has lost its ids and times.

A UI adapter keeps little but the calls. So the name is made of the calls' ids and tools, with a number that counts
the responses of the conversation that were alike in those: providers reuse ids. The name is also written into the
response's metadata, which is exact wherever that is kept. Arguments are no part of it, since they may be secret.
"""

import itertools
from collections.abc import Sequence
from datetime import UTC

from pydantic import BaseModel, ValidationError
from pydantic_ai import ModelMessage, ModelResponse, ToolCallPart

from toolfleet_contracts import Actor, Call
from toolfleet_contracts.text import Label, digest
from toolfleet_producers.adapters.link import AdapterClient
from toolfleet_producers.adapters.matching import StoredCall
from toolfleet_producers.handle import AsyncHandle


class TurnName(BaseModel):
    conversation: Label
    #: A digest of the calls' ids and tools, a hyphen, and how many responses before this one have the same.
    stem: Label
    number: int = 0
    #: A UI adapter drops the finish reason too.
    cut_off: str | None = None
    streamed: bool = False

    @property
    def turn(self) -> str:
        return f"{self.stem}-{self.number}"


class TurnNames:
    def __init__(self, link: AdapterClient, actor: Actor) -> None:
        self._link = link
        self._actor = actor
        self._key = f"toolfleet.{link.client.fleet}"

    async def unused(self, name: TurnName) -> TurnName:
        """The first name from `name` on that no turn has."""
        used, step = name.number - 1, 1
        while await self._find(name, used + step):
            used, step = used + step, step * 2
        while step := step // 2:
            if await self._find(name, used + step):
                used += step
        return name.model_copy(update={"number": used + 1})

    def write(self, response: ModelResponse, name: TurnName) -> None:
        response.metadata = {**(response.metadata or {}), self._key: name.model_dump()}

    def read(self, response: ModelResponse, messages: Sequence[ModelMessage]) -> TurnName | None:
        """A UI holds several responses as one message, and may give one's metadata back on another."""
        stem, own = stem_of(response, messages), self._written(response)
        if response.run_id or (own and own.stem.partition("-")[0] == stem.partition("-")[0]):
            return own  # the count of earlier responses may have changed, if the history was trimmed
        return next((name for name in map(self._written, reversed(messages)) if name and name.stem == stem), None)

    async def search(
        self, response: ModelResponse, messages: Sequence[ModelMessage], conversation: str | None
    ) -> tuple[str, str] | None:
        """The conversation and turn of a response without a written name, if it was sent."""
        if response.run_id and await self._link.find(self._actor, *(name := name_by_time(response))):
            return name
        written = [name.conversation for name in map(self._written, reversed(messages)) if name]
        calls, stem = list(map(call_of, response.tool_calls)), stem_of(response, messages)
        for each in dict.fromkeys(filter(None, [response.conversation_id, conversation, *written])):
            free = await self.unused(TurnName(conversation=each, stem=stem))
            for number in reversed(range(free.number)):
                if handle := await self._find(free, number):
                    stored = map(StoredCall.of_view, await self._link.calls_of(self._actor, handle))
                    if all(any(map(call.is_same, calls)) for call in stored):
                        return handle.conversation, handle.turn
        return None

    async def _find(self, name: TurnName, number: int) -> AsyncHandle | None:
        return await self._link.find(self._actor, name.conversation, name.model_copy(update={"number": number}).turn)

    def _written(self, message: ModelMessage) -> TurnName | None:
        try:
            return TurnName.model_validate((message.metadata or {}).get(self._key))
        except ValidationError:
            return None


def stem_of(response: ModelResponse, messages: Sequence[ModelMessage]) -> str:
    def shape(message: ModelResponse) -> list[str]:
        return [repr((call.tool_call_id, call.tool_name)) for call in message.tool_calls]

    own, earlier = shape(response), itertools.takewhile(lambda message: message is not response, messages)
    return f"{digest(*own)}-{sum(isinstance(each, ModelResponse) and shape(each) == own for each in earlier)}"


def name_by_time(response: ModelResponse) -> tuple[str, str]:
    """For a whole response that was given no name: one from the first release, or from a cache."""
    moment = response.timestamp.astimezone(UTC).isoformat()
    ids = (repr(call.tool_call_id) for call in response.tool_calls)
    turn = digest(response.run_id or "", response.provider_response_id or "", moment, *ids)
    return response.conversation_id or "pydantic-ai", turn


def call_of(part: ToolCallPart) -> Call:
    """The Vercel adapter wraps arguments that do not parse, and this gives the model's text back."""
    arguments = part.args
    if isinstance(arguments, dict) and list(arguments) == ["INVALID_JSON"]:
        arguments = str(arguments["INVALID_JSON"])
    return Call(part.tool_name, arguments, part.tool_call_id)
