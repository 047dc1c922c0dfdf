"""A fleet's tools in a pydantic-ai agent. The fleet's calls in one model response are one turn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from toolfleet_contracts import Actor, Call, FleetError, InvalidRequest, NotFound, Result, TurnConflict
from toolfleet_contracts.formats.base import NO_FINISH
from toolfleet_contracts.formats.openai_chat import NATIVE_CUTS
from toolfleet_producers.adapters.link import AdapterClient, OnApproval, missing_extra
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client

try:
    from pydantic_ai import (
        BinaryContent,
        DeferredToolRequests,
        DeferredToolResults,
        ExternalToolset,
        ModelMessage,
        ModelRequestContext,
        ModelResponse,
        RunContext,
        ToolDefinition,
        ToolFailed,
        ToolReturn,
        ToolsetTool,
    )
    from pydantic_ai.capabilities import AbstractCapability

    from toolfleet_producers.adapters.pydantic_ai_names import TurnName, TurnNames, call_of, name_by_time, stem_of
except ModuleNotFoundError as error:
    raise missing_extra("pydantic-ai") from error

#: pydantic-ai's own offline models, which give no finish reason.
_SCRIPTED = (None, "test", "function")
#: Providers whose own finish reason pydantic-ai does not always keep, and for which it invents none.
_NO_RAW_FINISH_REASON = ("xai", "google")
_TURN_NOT_FOUND = (
    "No turn was found for the last response of these messages, and they no longer say whether it was sent. "
    "Nothing ran. Pass the conversation_id of the run that made them; with a UI adapter, it is the chat's id."
)


class FleetTools(AbstractCapability[Any]):
    """The tools that `actor` may use: `agent.run(prompt, capabilities=[FleetTools(client, actor)])`."""

    def __init__(
        self,
        client: Client | AsyncClient,
        actor: Actor,
        *,
        on_approval: OnApproval = "report",
        **options: Unpack[TurnOptions],
    ) -> None:
        self._link = AdapterClient(client, on_approval, **options)
        self._actor = actor
        self._toolset = _Toolset(self._link, actor)
        self._names = TurnNames(self._link, actor)

    @classmethod
    def get_serialization_name(cls) -> None:
        """It holds a connection, so it cannot be part of an agent's spec."""

    def get_toolset(self) -> "_Toolset":
        return self._toolset

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """Names the turn before the response is in any history that could be stored."""
        if any(call.tool_name in self._toolset.names for call in response.tool_calls):
            stem, conversation = stem_of(response, ctx.messages), ctx.conversation_id or "pydantic-ai"
            name = TurnName(
                conversation=conversation, stem=stem, cut_off=_cut_off(response), streamed=request_context.streaming
            )
            response = replace(response)
            self._names.write(response, await self._names.unused(name))
        return response

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        calls = [call_of(part) for part in requests.calls if part.tool_name in self._toolset.names]
        if not calls:
            return None
        response = _last_response(ctx.messages)
        name = self._names.read(response, ctx.messages)
        try:
            results = await self._run(ctx, calls, response, name)
        except (InvalidRequest, NotFound, TurnConflict):
            raise
        except FleetError as error:
            if response.run_id and not (name and name.streamed):
                raise  # resuming the run sends the same turn
            # A UI adapter would close the calls as interrupted, and the model would later take them for not done.
            results = self._link.outage_results(self._actor, calls, error)
        return None if self._link.calls_to_pause_for(results) else _answers(results)

    async def resume(
        self, messages: Sequence[ModelMessage], *, conversation_id: str | None = None
    ) -> DeferredToolResults | None:
        """The `deferred_tool_results` for a run that paused with these messages, or None while it still has to.

        conversation_id: the run's, for messages that have lost it and their metadata, as AG-UI's have.
        """
        response = _last_response(messages)
        name = self._names.read(response, messages)
        found = (
            (name.conversation, name.turn) if name else await self._names.search(response, messages, conversation_id)
        )
        if not found:
            raise NotFound(_TURN_NOT_FOUND)
        handle = await self._link.client.attach(actor=self._actor, conversation=found[0], turn=found[1])
        results = (await handle.result()).results
        return None if self._link.calls_to_pause_for(results) else _answers(results)

    async def _run(
        self, ctx: RunContext[Any], calls: list[Call], response: ModelResponse, name: TurnName | None
    ) -> list[Result]:
        link, actor, cut_off = self._link, self._actor, _cut_off(response)
        while name:
            try:
                return await link.run(calls, name.cut_off or cut_off, actor, name.conversation, name.turn)
            except TurnConflict:
                if response.run_id != ctx.run_id:
                    raise
                # The response is new, so another run of the conversation has taken the name in the meantime.
                name = await self._names.unused(name.model_copy(update={"number": name.number + 1}))
                self._names.write(response, name)
        is_new = response.run_id == ctx.run_id
        found = None if is_new else await self._names.search(response, ctx.messages, ctx.conversation_id)
        if not found and not response.run_id and await link.has_write(actor, calls):
            raise NotFound(_TURN_NOT_FOUND)
        return await link.run(calls, cut_off, actor, *(found or name_by_time(response)))


class _AcceptAnyArguments:
    """Lets every call through, so that broken JSON is refused and audited like any other fault."""

    def validate_json(self, input: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    validate_python = validate_json


class _Toolset(ExternalToolset[Any]):
    def __init__(self, link: AdapterClient, actor: Actor) -> None:
        super().__init__([], id="toolfleet")
        self._link = link
        self._actor = actor
        self.names: set[str] = set()

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        self.tool_defs = [
            # Not strict: left unset, pydantic-ai would choose, and rewrite the schema.
            ToolDefinition(name=s.name, description=s.description, parameters_json_schema=s.parameters, strict=False)
            for s in (await self._link.specs(self._actor)).values()
        ]
        tools = await super().get_tools(ctx)
        self.names.update(tools)
        return {name: replace(tool, args_validator=_AcceptAnyArguments()) for name, tool in tools.items()}


def _last_response(messages: Sequence[ModelMessage]) -> ModelResponse:
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return message
    raise InvalidRequest("These messages hold no response of a model.")


def _cut_off(response: ModelResponse) -> str | None:
    if response.state != "complete":
        return response.state
    if response.finish_reason not in (None, "stop", "tool_call"):
        return response.finish_reason
    if response.provider_name in _SCRIPTED:
        return None
    # pydantic-ai says `stop` of a stream that just ended, so the provider's own word decides.
    own = (response.provider_details or {}).get("finish_reason")
    if own is None:
        return (
            None
            if response.finish_reason and str(response.provider_name).startswith(_NO_RAW_FINISH_REASON)
            else NO_FINISH
        )
    return str(own) if response.finish_reason is None or str(own).lower() in NATIVE_CUTS else None


def _answers(results: Sequence[Result]) -> DeferredToolResults:
    return DeferredToolResults(calls={result.call_id: _answer(result) for result in results})


def _answer(result: Result) -> ToolFailed | ToolReturn[Any]:
    if result.is_error:
        return ToolFailed(result.text())  # never ModelRetry, which would ask for an unknown write again
    images = [BinaryContent(image.data, media_type=image.media_type) for image in result.images]
    value = [result.text(), *images] if images else result.text()
    return ToolReturn(value, metadata={"ref": result.ref, "status": result.status.value})
