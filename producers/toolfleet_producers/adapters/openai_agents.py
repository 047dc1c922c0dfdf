"""A fleet's tools in the OpenAI Agents SDK.

The SDK hands over one call at a time, after its own guardrails and approvals, so each call is a turn.
"""

from typing import Any, Literal, Unpack

from toolfleet_contracts import Actor, Call, FleetUnavailable, ToolSpec
from toolfleet_contracts.formats.base import data_url
from toolfleet_producers.adapters.link import Link, missing_extra, turn_of_call, unanswered
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client

try:
    from agents import FunctionTool, ToolOutputImage, ToolOutputText
    from agents.tool_context import ToolContext
except ModuleNotFoundError as error:
    raise missing_extra("openai-agents") from error


async def fleet_tools(
    client: Client | AsyncClient,
    actor: Actor,
    *,
    conversation: str | int,
    run: str | int,
    on_approval: Literal["report", "wait"] = "report",
    **options: Unpack[TurnOptions],
) -> list[FunctionTool]:
    """The tools that `actor` may use, for one run of an agent.

    run: names that run for good, such as by the id of the user's message that started it. Give the
        same again to resume it, and no effect is repeated.
    """
    link = Link(client, on_approval, ("report", "wait"), **options)

    def invoker(spec: ToolSpec) -> Any:
        async def invoke(ctx: ToolContext[Any], arguments: str) -> str | list[ToolOutputText | ToolOutputImage]:
            call = Call(spec.name, arguments, ctx.tool_call_id)
            cut_off = _cut_off(ctx, spec, arguments)
            try:
                (result,) = await link.run([call], cut_off, actor, conversation, turn_of_call(run, call))
            except FleetUnavailable:  # raised, it would end the run and lose the results of the other calls
                result = unanswered(ctx.tool_call_id, spec.name)
            images = [ToolOutputImage(image_url=data_url(image)) for image in result.images]
            return [ToolOutputText(text=result.text()), *images] if images else result.text()

        return invoke

    return [
        # In strict mode the SDK would make optional arguments required.
        FunctionTool(spec.name, spec.description, spec.parameters, invoker(spec), strict_json_schema=False)
        for spec in await link.client.specs(actor)
    ]


def _cut_off(ctx: ToolContext[Any], spec: ToolSpec, arguments: str) -> str | None:
    if ctx.tool_call and ctx.tool_call.status == "incomplete":
        return "the call is incomplete"
    # The SDK drops a Chat Completions finish reason, so this may be a call cut off before its arguments.
    return (
        "no arguments came; write {} for none" if spec.parameters.get("properties") and not arguments.strip() else None
    )
