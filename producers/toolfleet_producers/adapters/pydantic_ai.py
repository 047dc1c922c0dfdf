"""A fleet's tools in a pydantic-ai agent. The fleet's calls in one model response are one turn."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from toolfleet_contracts import Actor, Call, FleetError, InvalidRequest, NotFound, Result, Turn, TurnConflict
from toolfleet_contracts.formats.base import NATIVE_CUTS, NO_FINISH
from toolfleet_contracts.formats.declarations import portable
from toolfleet_contracts.formats.lost_calls import MID_JSON, stops_mid_json
from toolfleet_contracts.formats.property_names import with_aliases
from toolfleet_producers.adapters.link import AdapterClient, OnApproval, log, missing_extra, without_effect
from toolfleet_producers.adapters.matching import StoredCall, unless_secret_differs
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

    from toolfleet_producers.adapters.pydantic_ai_names import (
        FoundTurn,
        TurnName,
        TurnNames,
        call_of,
        name_by_time,
        prefix_of,
    )
except ModuleNotFoundError as error:
    raise missing_extra("pydantic-ai") from error

#: pydantic-ai's own offline models, which give no finish reason.
_SCRIPTED = (None, "test", "function")
#: Providers whose raw finish reason pydantic-ai may drop. It reports a finish reason for them only if one came.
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
        tools = self._toolset.fleet_names(request_context.model_request_parameters.function_tools)
        if any(call.tool_name in tools for call in response.tool_calls):
            response = replace(response)
            with contextlib.suppress(FleetError):  # naming is tried again before the calls are sent
                await self._name(ctx, response)
        return response

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        tools = self._toolset.fleet_names(ctx.tools.values())
        calls = [call_of(part, tools[part.tool_name]) for part in requests.calls if part.tool_name in tools]
        if not calls:
            return None
        try:
            results = await self._run(ctx, calls, _last_response(ctx.messages))
        except (InvalidRequest, NotFound, TurnConflict):
            raise
        except FleetError as error:
            # Raising would invite a repeat: this run may be another agent's tool, or a UI may show the calls as failed.
            results = self._link.outage_results(self._actor, calls, error)
        for result in (waiting := self._link.calls_to_pause_for(results)):
            requests.metadata.setdefault(result.call_id, {}).update(ref=result.ref, status=result.status.value)
        return None if waiting else _answers(results)

    async def resume(
        self, messages: Sequence[ModelMessage], *, conversation_id: str | None = None
    ) -> DeferredToolResults | None:
        """The `deferred_tool_results` for a run that paused with these messages, or None while it still has to.

        conversation_id: the run's, for messages that have lost it and their metadata, as AG-UI's have.
        """
        response = _last_response(messages)
        if name := self._names.read(response, messages):
            handle = await self._link.client.attach(actor=self._actor, conversation=name.conversation, turn=name.turn)
            found = FoundTurn(handle, is_certain=True)
        elif searched := await self._names.search(response, messages, conversation_id):
            found = searched
        else:
            raise NotFound(_TURN_NOT_FOUND)
        results = await self._results(await found.handle.result(), found.is_certain)
        return None if self._link.calls_to_pause_for(results) else _answers(results)

    async def _name(self, ctx: RunContext[Any], response: ModelResponse, number: int = 0) -> TurnName:
        """Gives a new response the first free name from `number` on."""
        conversation, prefix = ctx.conversation_id or "pydantic-ai", prefix_of(response, ctx.messages)
        name = TurnName(conversation=conversation, prefix=prefix, number=number, cut_off=_cut_off(response))
        name = await self._names.unused(name)
        self._names.write(response, name)
        return name

    async def _run(self, ctx: RunContext[Any], calls: list[Call], response: ModelResponse) -> list[Result]:
        link, actor, cut_off = self._link, self._actor, _cut_off(response)
        name, is_new = self._names.read(response, ctx.messages), response.run_id == ctx.run_id
        if is_new and not name:
            try:
                name = await self._name(ctx, response)
            except FleetError as error:
                log.warning("The fleet %r did not answer, so no call was sent: %s", link.client.fleet, error)
                return list(map(without_effect, calls))
        while name:
            try:
                turn = await link.run(calls, name.cut_off or cut_off, actor, name.conversation, name.turn)
            except TurnConflict:
                if not is_new:
                    raise
                # Another run of the conversation has taken the name in the meantime.
                name = await self._name(ctx, response, name.number + 1)
            else:
                return await self._results(turn, is_certain=not (is_new and turn.replayed))
        if found := await self._names.search(response, ctx.messages, ctx.conversation_id):
            turn = await link.run(calls, cut_off, actor, found.handle.conversation, found.handle.turn)
            return await self._results(turn, found.is_certain)
        if not response.run_id and await link.has_write(actor, calls):
            raise NotFound(_TURN_NOT_FOUND)
        return (await link.run(calls, cut_off, actor, *name_by_time(response))).results

    async def _results(self, turn: Turn, is_certain: bool) -> list[Result]:
        """is_certain: the turn is known to be this response's, and not that of one which looks the same."""
        if is_certain:
            return turn.results
        views = await asyncio.gather(*(self._link.client.call(r.ref, actor=self._actor) for r in turn.results))
        return list(map(unless_secret_differs, turn.results, map(StoredCall.of_view, views)))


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
        #: Marks this toolset's tools, which a wrapper such as `PrefixTools` may rename.
        self._metadata_key = f"toolfleet.{uuid.uuid4().hex}"

    def fleet_names(self, tools: Iterable[ToolDefinition]) -> dict[str, str]:
        """For this toolset's tools among `tools`, the fleet's name by the name that the model sees."""
        return {tool.name: name for tool in tools if (name := (tool.metadata or {}).get(self._metadata_key))}

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        link, actor = self._link, self._actor
        # Without an earlier list, this process has sent nothing, and pydantic-ai would refuse a history's open calls.
        may_have_sent = link.last_specs(actor) and (ctx.run_step > 1 or _ends_with_calls(ctx.messages))
        self.tool_defs = [
            ToolDefinition(
                name=spec.name,
                description=spec.description,
                parameters_json_schema=portable(with_aliases(spec.parameters)),
                strict=False,  # left unset, pydantic-ai would choose, and rewrite the schema
                metadata={self._metadata_key: spec.name},
            )
            for spec in (await (link.specs_or_last(actor) if may_have_sent else link.specs(actor))).values()
        ]
        tools = await super().get_tools(ctx)
        return {name: replace(tool, args_validator=_AcceptAnyArguments()) for name, tool in tools.items()}


def _ends_with_calls(messages: Sequence[ModelMessage]) -> bool:
    responses = [message for message in messages if isinstance(message, ModelResponse)]
    return bool(responses and responses[-1].tool_calls)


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
    if response.tool_calls and stops_mid_json(response.tool_calls[-1].args):
        return MID_JSON
    if response.provider_name in _SCRIPTED:
        return None
    # pydantic-ai reports `stop` for a stream that broke off, so the provider's raw finish reason decides.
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
