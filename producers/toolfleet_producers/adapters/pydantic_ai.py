"""A fleet's tools in a pydantic-ai agent. The fleet's calls in one model response are one turn."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC
from typing import Any, Unpack

from toolfleet_contracts import Actor, Call, InvalidRequest, Result
from toolfleet_contracts.formats.base import NO_FINISH
from toolfleet_contracts.formats.openai_chat import NATIVE_CUTS
from toolfleet_contracts.text import digest
from toolfleet_producers.adapters.link import Link, OnApproval, missing_extra
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client

try:
    from pydantic_ai import (
        BinaryContent,
        DeferredToolRequests,
        DeferredToolResults,
        ExternalToolset,
        ModelMessage,
        ModelResponse,
        RunContext,
        ToolDefinition,
        ToolFailed,
        ToolReturn,
        ToolsetTool,
    )
    from pydantic_ai.capabilities import AbstractCapability
except ModuleNotFoundError as error:
    raise missing_extra("pydantic-ai") from error

#: pydantic-ai's own offline models, which give no finish reason.
_SCRIPTED = (None, "test", "function")
#: Providers whose own finish reason pydantic-ai does not always keep, and for which it invents none.
_WITHOUT_OWN_WORD = ("xai", "google")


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
        self._link = Link(client, on_approval, **options)
        self._actor = actor
        self._toolset = _Toolset(self._link.client, actor)

    @classmethod
    def get_serialization_name(cls) -> None:
        """It holds a connection, so it cannot be part of an agent's spec."""

    def get_toolset(self) -> "_Toolset":
        return self._toolset

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        calls = [
            Call(c.tool_name, c.args, c.tool_call_id) for c in requests.calls if c.tool_name in self._toolset.names
        ]
        if not calls:
            return None
        response = _last_response(ctx.messages)
        results = await self._link.run(calls, _cut_off(response), self._actor, *_identity(response))
        return None if self._link.pausing_for(results) else _answers(results)

    async def resume(self, messages: Sequence[ModelMessage]) -> DeferredToolResults | None:
        """The `deferred_tool_results` for a run that paused with these messages, or None while it still has to."""
        conversation, turn = _identity(_last_response(messages))
        handle = await self._link.client.attach(actor=self._actor, conversation=conversation, turn=turn)
        results = (await handle.result()).results
        return None if self._link.pausing_for(results) else _answers(results)


class _Unjudged:
    """Lets every call through, so that broken JSON is refused and audited like any other fault."""

    def validate_json(self, input: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    validate_python = validate_json


class _Toolset(ExternalToolset[Any]):
    def __init__(self, client: AsyncClient, actor: Actor) -> None:
        super().__init__([], id="toolfleet")
        self._client = client
        self._actor = actor
        self.names: set[str] = set()

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        self.tool_defs = [
            # Not strict: left unset, pydantic-ai would choose, and rewrite the schema.
            ToolDefinition(name=s.name, description=s.description, parameters_json_schema=s.parameters, strict=False)
            for s in await self._client.specs(self._actor)
        ]
        tools = await super().get_tools(ctx)
        self.names.update(tools)
        return {name: replace(tool, args_validator=_Unjudged()) for name, tool in tools.items()}


def _last_response(messages: Sequence[ModelMessage]) -> ModelResponse:
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return message
    raise InvalidRequest("These messages hold no response of a model.")


def _identity(response: ModelResponse) -> tuple[str, str]:
    """From the stored message alone, and so the same in whichever run or process it is taken up again."""
    moment = response.timestamp.astimezone(UTC).isoformat()
    ids = (repr(call.tool_call_id) for call in response.tool_calls)
    turn = digest(response.run_id or "", response.provider_response_id or "", moment, *ids)
    return response.conversation_id or "pydantic-ai", turn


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
            None if response.finish_reason and str(response.provider_name).startswith(_WITHOUT_OWN_WORD) else NO_FINISH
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
