"""A fleet's tools in the OpenAI Agents SDK.

The SDK hands over one call at a time, after its own guardrails and approvals. The calls of a response that get
through those are gathered into one turn.
"""

import asyncio
import inspect
import threading
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Unpack
from weakref import WeakKeyDictionary, WeakValueDictionary

from toolfleet_contracts import Actor, Call, Result, ToolSpec
from toolfleet_contracts.formats.base import data_url
from toolfleet_contracts.formats.declarations import portable
from toolfleet_contracts.formats.lost_calls import MID_JSON, stops_mid_json
from toolfleet_contracts.text import digest
from toolfleet_producers.adapters.collector import CallCollector
from toolfleet_producers.adapters.link import AdapterClient, missing_extra
from toolfleet_producers.adapters.response import Response
from toolfleet_producers.adapters.turn_series import Scope, TurnSeries
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client

try:
    from agents import Agent, FunctionTool, RunContextWrapper, ToolOutputImage, ToolOutputText
    from agents.tool_context import ToolContext
    from openai.types.responses import ResponseFunctionToolCall

    from toolfleet_producers.adapters.openai_agents_internals import Batch, running_batch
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
    scope = Scope(conversation, run, digest("run", str(run), actor.id))
    with _lock:
        series = _series.setdefault((link.client, actor, scope), TurnSeries(actor, scope))
    toolset = _Toolset(link, actor, specs, series)
    return [toolset.make(spec) for spec in specs.values()]


@dataclass(eq=False)
class _Toolset:
    """What the tools from one call of `fleet_tools` have in common."""

    link: AdapterClient
    actor: Actor
    specs: dict[str, ToolSpec]
    series: TurnSeries

    def make(self, spec: ToolSpec) -> FunctionTool:
        async def invoke(ctx: ToolContext[Any], arguments: str) -> str | list[ToolOutputText | ToolOutputImage]:
            result = await self._answer(ctx, Call(spec.name, arguments, ctx.tool_call_id))
            images = [ToolOutputImage(image_url=data_url(image)) for image in result.images]
            return [ToolOutputText(text=result.text()), *images] if images else result.text()

        def timed_out(ctx: RunContextWrapper[Any], error: Exception) -> str:
            """For a `timeout_seconds` that the application sets. The SDK's own words would invite a second try."""
            return self.link.outage_results(self.actor, [Call(spec.name)], error)[0].text()

        _invokers[invoke] = _FleetTool(self, spec.name)
        return FunctionTool(
            spec.name,
            spec.description,
            portable(spec.parameters),
            invoke,
            strict_json_schema=False,  # in strict mode the SDK would make optional arguments required
            timeout_error_function=timed_out,
        )

    def shares_turn_with(self, other: "_Toolset") -> bool:
        return self.series is other.series and self.link.options == other.link.options

    async def _answer(self, ctx: ToolContext[Any], call: Call) -> Result:
        # An application may have wrapped `on_invoke_tool`, and then only the name shows that a tool is the fleet's.
        batch = running_batch(ctx, lambda tool: _fleet_tool(tool) is not None or tool.name in self.specs)
        position = batch.position(ctx) if batch else None
        if batch is None or position is None:
            cut_off = self.cut_off(ctx, [ctx.tool_call] if ctx.tool_call else [])
            return (await self.series.run(self.link, Response({0: call}, {0}, cut_off)))[0]
        state = _batches.setdefault(batch.key, _BatchState(CallCollector(), {}))
        state.toolsets[position] = self
        tasks = _Tasks(ctx, batch, state.toolsets)
        return await state.collector.answer(position, call, tasks, tasks.send)

    def cut_off(self, ctx: ToolContext[Any], items: list[ResponseFunctionToolCall]) -> str | None:
        """The SDK drops a Chat Completions finish reason, so other signs have to show that a response was cut off."""
        if any(item.status == "incomplete" for item in items):
            return "a call is incomplete"
        if _used_every_token(ctx):
            return "max_tokens"
        if not items:
            return None
        last, spec = items[-1].arguments.strip(), self.specs.get(items[-1].name)
        if not last:
            return "no arguments came; write {} for none" if spec and spec.parameters.get("properties") else None
        return MID_JSON if stops_mid_json(last) else None


class _FleetTool(NamedTuple):
    toolset: _Toolset
    #: The fleet's name for it. An application may have renamed the `FunctionTool`.
    name: str


class _BatchState(NamedTuple):
    collector: CallCollector[Result]
    #: The toolset of each call that has been handed over, by position.
    toolsets: dict[int, _Toolset]


#: Each tool's `on_invoke_tool`.
_invokers: WeakKeyDictionary[object, _FleetTool] = WeakKeyDictionary()
#: One for each response that is running, whichever toolsets its calls belong to.
_batches: WeakKeyDictionary[object, _BatchState] = WeakKeyDictionary()
#: Toolsets for the same run share a series, which remembers exactly what this process has sent, secrets included.
_series: WeakValueDictionary[tuple[AsyncClient, Actor, Scope], TurnSeries] = WeakValueDictionary()
_lock = threading.Lock()


class _Tasks:
    """A batch as `collector.Tasks`."""

    def __init__(self, ctx: ToolContext[Any], batch: Batch, toolsets: dict[int, _Toolset]) -> None:
        self._ctx = ctx
        self._batch = batch
        self._toolsets = toolsets
        self.concurrency = batch.concurrency

    def unfinished(self) -> set[int]:
        return self._batch.unfinished()

    def unguarded(self) -> dict[int, Call]:
        tools = self._batch.unguarded_tools()
        known = {position: own for position, tool in tools.items() if (own := _fleet_tool(tool))}
        if len(known) < len(tools):  # a wrapper around `on_invoke_tool` may stop or change a call
            return {}
        self._toolsets |= {position: own.toolset for position, own in known.items()}
        return {position: _call(tool, self._batch.items[position]) for position, tool in tools.items()}

    async def send(self, calls: dict[int, Call], answered: dict[int, Result], late: set[int]) -> dict[int, Result]:
        """Sends one turn for each fleet, actor and set of options."""
        batch, toolsets, whole = self._batch, self._toolsets, self._batch.whole_response()
        items = [item for _, item in whole]
        # `place` is a call's position in the whole response, and `position` is that in the batch.
        places = list(range(len(items))) if items == batch.items else list(map(items.index, batch.items))
        known = {place: _call(*each) for place, each in enumerate(whole)} | {places[n]: c for n, c in calls.items()}
        cut_off = next(filter(None, (toolsets[n].cut_off(self._ctx, batch.items) for n in calls)), None)
        groups: dict[_Toolset, list[int]] = {}
        for position in calls:
            first = next(filter(toolsets[position].shares_turn_with, groups), toolsets[position])
            groups.setdefault(first, []).append(position)

        async def send_group(toolset: _Toolset, positions: list[int]) -> dict[int, Result]:
            waiting = (toolsets[n].link for n in positions if toolsets[n].link.on_approval == "wait")
            response = Response(known, {places[n] for n in positions}, cut_off)
            response.results = {places[n]: r for n, r in answered.items() if toolsets[n].series is toolset.series}
            response.skipped = {places[n] for n in batch.ended() - answered.keys()}
            response.late = {places[n] for n in late}
            results = await toolset.series.run(next(waiting, toolset.link), response)
            return {n: results[places[n]] for n in positions}

        sent = await asyncio.gather(*(send_group(*group) for group in groups.items()))
        return {position: result for results in sent for position, result in results.items()}


def _fleet_tool(tool: FunctionTool) -> _FleetTool | None:
    return _invokers.get(tool.on_invoke_tool) if inspect.isfunction(tool.on_invoke_tool) else None


def _call(tool: FunctionTool, item: ResponseFunctionToolCall) -> Call:
    return Call((_fleet_tool(tool) or tool).name, item.arguments, item.call_id)


def _used_every_token(ctx: ToolContext[Any]) -> bool:
    if not isinstance(ctx.agent, Agent) or not ctx.usage.request_usage_entries:
        return False
    limit = ctx.agent.model_settings.resolve(ctx.run_config.model_settings if ctx.run_config else None).max_tokens
    return ctx.usage.request_usage_entries[-1].output_tokens == limit
