"""A fleet's tools in the OpenAI Agents SDK.

The SDK hands over one call at a time, after its own guardrails and approvals. The calls of a response that get
through those are gathered into one turn.
"""

from typing import Any, Literal, Unpack
from weakref import WeakKeyDictionary

from pydantic_core import from_json

from toolfleet_contracts import Actor, Call, Result, ToolSpec
from toolfleet_contracts.formats.base import data_url
from toolfleet_contracts.text import digest
from toolfleet_producers.adapters.collector import CallCollector
from toolfleet_producers.adapters.link import AdapterClient, missing_extra
from toolfleet_producers.adapters.turn_series import Rest, TurnSeries
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client

try:
    from agents import Agent, FunctionTool, RunContextWrapper, ToolOutputImage, ToolOutputText
    from agents.tool_context import ToolContext
    from openai.types.responses import ResponseFunctionToolCall

    from toolfleet_producers.adapters.openai_agents_internals import running_batch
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
    link = AdapterClient(client, on_approval, ("report", "wait"), **options)
    specs = await link.specs(actor)
    # The actor is part of the name, because the agents of one run may act for different people.
    series = TurnSeries(link, actor, conversation, run, digest("run", str(run), actor.id))
    tools = _Tools(link, actor, specs, series)
    return [tools.make(spec) for spec in specs.values()]


class _Tools:
    def __init__(self, link: AdapterClient, actor: Actor, specs: dict[str, ToolSpec], series: TurnSeries) -> None:
        self._link = link
        self._actor = actor
        self._specs = specs
        self._series = series
        self._invokers: dict[str, object] = {}
        self._collectors: WeakKeyDictionary[object, CallCollector[Result]] = WeakKeyDictionary()

    def make(self, spec: ToolSpec) -> FunctionTool:
        async def invoke(ctx: ToolContext[Any], arguments: str) -> str | list[ToolOutputText | ToolOutputImage]:
            result = await self._answer(ctx, Call(spec.name, arguments, ctx.tool_call_id))
            images = [ToolOutputImage(image_url=data_url(image)) for image in result.images]
            return [ToolOutputText(text=result.text()), *images] if images else result.text()

        def timed_out(ctx: RunContextWrapper[Any], error: Exception) -> str:
            """For a `timeout_seconds` that the application sets. The SDK's own words would invite a second try."""
            return self._link.outage_results(self._actor, [Call(spec.name)], error)[0].text()

        self._invokers[spec.name] = invoke
        return FunctionTool(
            spec.name,
            spec.description,
            spec.parameters,
            invoke,
            strict_json_schema=False,  # in strict mode the SDK would make optional arguments required
            timeout_error_function=timed_out,
        )

    async def _answer(self, ctx: ToolContext[Any], call: Call) -> Result:
        batch = running_batch(ctx, self._invokers)
        position = batch.position(ctx) if batch else None
        if batch is None or position is None:
            cut_off = self._cut_off(ctx, [ctx.tool_call] if ctx.tool_call else [])
            return (await self._series.run([call], cut_off, Rest()))[0]
        cut_off = self._cut_off(ctx, batch.items)

        async def send(calls: dict[int, Call], answered: dict[int, Result], late: set[int]) -> dict[int, Result]:
            absent = sorted(batch.ended() - answered.keys())
            rest = Rest(list(answered.values()), list(map(batch.call, absent)), bool(late))
            return dict(zip(calls, await self._series.run(list(calls.values()), cut_off, rest), strict=True))

        return await self._collectors.setdefault(batch.key, CallCollector()).answer(position, call, batch, send)

    def _cut_off(self, ctx: ToolContext[Any], items: list[ResponseFunctionToolCall]) -> str | None:
        """The SDK drops a Chat Completions finish reason, so a cut is told by the marks that it leaves."""
        if any(item.status == "incomplete" for item in items):
            return "a call is incomplete"
        if _used_every_token(ctx):
            return "max_tokens"
        if not items:
            return None
        last, spec = items[-1].arguments.strip(), self._specs.get(items[-1].name)
        if not last:
            return "no arguments came; write {} for none" if spec and spec.parameters.get("properties") else None
        try:
            from_json(last.encode(errors="replace"))
        except ValueError as error:
            return "its last call stops mid-JSON" if str(error).startswith("EOF") else None
        return None


def _used_every_token(ctx: ToolContext[Any]) -> bool:
    if not isinstance(ctx.agent, Agent) or not ctx.usage.request_usage_entries:
        return False
    limit = ctx.agent.model_settings.resolve(ctx.run_config.model_settings if ctx.run_config else None).max_tokens
    return ctx.usage.request_usage_entries[-1].output_tokens == limit
