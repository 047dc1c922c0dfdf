"""Turns the calls of one message into one turn for each fleet, though `create_agent` runs a task for each call."""

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    ToolCallRequest,
    ToolErrorMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt

from toolfleet_contracts import Actor, Call, Code, InvalidRequest, NextStep, Result, State
from toolfleet_producers.adapters.collector import CallCollector
from toolfleet_producers.adapters.langchain_messages import cut_off
from toolfleet_producers.adapters.langgraph_step import ActorOf, Step, UnsafeRunError, actor_of, pause, tool_message
from toolfleet_producers.adapters.link import AdapterClient, local_result, unanswered
from toolfleet_producers.adapters.response import Response
from toolfleet_producers.adapters.turn_series import TurnSeries
from toolfleet_producers.client import block_on

#: Stock middleware that hands every call on as it is, and acts only on what comes back.
_PASS_THROUGH = (ToolRetryMiddleware, ToolErrorMiddleware, PIIMiddleware)


@dataclass(eq=False)
class Route:
    """One `FleetMiddleware`'s fleet and actor."""

    link: AdapterClient
    actor: ActorOf
    #: The ids of messages that the model wrote in this process, and whose calls have not been sent yet.
    new_messages: set[str | None] = field(default_factory=set)


class _Answer(NamedTuple):
    call: Call
    result: Result
    route: Route | None = None
    #: If the run pauses for this call, all the calls that it pauses for.
    pausing: Sequence[Result] = ()


@dataclass
class _StepState:
    """What the tasks of one step have in common."""

    checkpoint: str
    collector: CallCollector[_Answer] = field(default_factory=CallCollector)
    series: dict[Route, TurnSeries] = field(default_factory=dict)


_step_states: WeakKeyDictionary[object, _StepState] = WeakKeyDictionary()
_step_states_lock = threading.Lock()


class PlaceholderTool(BaseTool):
    """Takes the place of a tool that the agent does not have, so that all other middleware sees the call first."""

    request: Any
    routes: tuple[Any, ...]
    #: `FleetMiddleware`, which this module cannot import. Unlike a subclass, it is known to change no call.
    middleware_class: type

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> ToolMessage:
        task = _Task(self, blocking=True)
        return task.finish(block_on(task.answer(input)))

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> ToolMessage:
        task = _Task(self, blocking=False)
        return task.finish(await task.answer(input))

    def _run(self) -> None:
        raise TypeError("A fleet's tool is invoked with a whole tool call.")


class _Task:
    """One call's task, and its view of the others as `collector.Tasks`."""

    def __init__(self, tool: PlaceholderTool, blocking: bool) -> None:
        self._request: ToolCallRequest = tool.request
        self._middleware_class = tool.middleware_class
        self._step = step = Step(self._request.state, blocking)
        try:
            self._actors: dict[Route, Actor] = {route: actor_of(route.actor, step.context) for route in tool.routes}
        except Exception as error:  # an attempt that had its context may have sent the calls already
            raise UnsafeRunError(
                f"The run's context gives no actor ({error!r}). Pass it when you resume, too."
            ) from error
        self._own_tools = {each.name for each in self._request.runtime.tools}
        self._tool_calls = {
            n: call for n, call in enumerate(step.run.tool_calls()) if call["name"] not in self._own_tools
        }
        self.concurrency = step.run.concurrency
        with _step_states_lock:
            shared = _step_states.get(step.run.key)
            if not shared or shared.checkpoint != step.checkpoint:
                shared = _step_states[step.run.key] = _StepState(step.checkpoint)
        self._step_state = shared

    async def answer(self, given: ToolCall) -> _Answer:
        return await self._step_state.collector.answer(
            self._step.run.position, self._step.call(given), self, self._send
        )

    def finish(self, answer: _Answer) -> ToolMessage:
        if not answer.pausing:
            return tool_message(answer.result)
        # Only the first call raises an interrupt, so that `Command(resume=...)` needs no ids. A task that other
        # middleware has already resumed must raise one too, or LangGraph would forget that resume value.
        if answer.result is answer.pausing[0] or self._step.run.position in self._step.run.resumed():
            pause(answer.pausing)
        raise GraphInterrupt

    def unfinished(self) -> set[int]:
        return self._tool_calls.keys() - self._step.run.ended()

    def unguarded(self) -> dict[int, Call]:
        calls = self._tool_calls
        for middleware in self._step.run.tool_middleware():
            if type(middleware) is HumanInTheLoopMiddleware and middleware.interrupt_mode == "batched":
                calls = {position: self._as_edited(middleware, call) for position, call in calls.items()}
                if any(call["name"] != self._tool_calls[position]["name"] for position, call in calls.items()):
                    return {}
            elif type(middleware) not in (self._middleware_class, *_PASS_THROUGH):
                return {}
        return {position: self._step.call(call) for position, call in calls.items()}

    def _as_edited(self, reviewer: AgentMiddleware[Any, Any], call: ToolCall) -> ToolCall:
        """The reviewer has decided before the step began, so this asks nobody and only applies an edit."""
        seen = []

        def note(request: ToolCallRequest) -> ToolMessage:
            seen.append(request.tool_call)
            return ToolMessage("", tool_call_id="")

        try:
            reviewer.wrap_tool_call(self._request.override(tool_call=call), note)
        except ValueError:  # it was given the name of a tool that the agent lacks, which its own task reports
            return {**call, "name": ""}
        return seen[0]

    async def _send(self, calls: dict[int, Call], answered: dict[int, _Answer], late: set[int]) -> dict[int, _Answer]:
        """Its arguments and its answers are keyed by the tasks' positions."""
        step, run = self._step, self._step.run
        interrupted = (run.interrupted() & self._tool_calls.keys()) - calls.keys()
        if interrupted and run.resumed().isdisjoint(calls):
            raise GraphInterrupt  # the graph is stopping to ask about another call, so these wait to go with it
        # LangChain answers the calls that did not parse, but the fleet audits them and counts them in the merge.
        invalid = [] if answered else [call for call in step.invalid_calls() if call.name not in self._own_tools]
        # A `Response` is keyed by position in the message, which also holds the calls that got no task.
        places = self._places_in_message()
        known = {place: step.call(call) for place, call in enumerate(step.message.tool_calls)}
        ready = {places[position]: call for position, call in calls.items()}
        ready |= {len(known) + len(places) + n: call for n, call in enumerate(invalid)}
        known |= {places[position]: answer.call for position, answer in answered.items()} | ready
        coming = {places[position] for position in late | interrupted}
        skipped = known.keys() - ready.keys() - coming - {places[position] for position in answered}

        owners, unreachable = await self._owners(list(ready.values()))
        results = {n: _no_fleet_result(call, unreachable) for n, call in ready.items() if call.name not in owners}
        responses: dict[Route, Response] = {}
        for route in dict.fromkeys(owners[call.name] for call in ready.values() if call.name in owners):
            own = {place for place, call in ready.items() if owners.get(call.name) is route}
            earlier = {places[n]: answer.result for n, answer in answered.items() if answer.route is route}
            responses[route] = Response(known, own, cut_off(step.message), earlier, skipped, coming)
            await step.wait_until_safe(route.link, self._actors[route], [known[n] for n in own], from_state=True)
        for sent in await asyncio.gather(*(self._series(r).run(r.link, each) for r, each in responses.items())):
            results |= sent

        answers = {n: _Answer(call, results[places[n]], owners.get(call.name)) for n, call in calls.items()}
        stopping = [
            n for n, each in answers.items() if each.route and each.route.link.calls_to_pause_for([each.result])
        ]
        pausing = [answers[position].result for position in stopping]
        return answers | {n: answers[n]._replace(pausing=pausing) for n in stopping}

    def _places_in_message(self) -> dict[int, int]:
        """For each task's position, the position of its call in the message."""
        free = dict(enumerate(self._step.message.tool_calls))
        size = len(free)
        places: dict[int, int] = {}
        for position, call in self._tool_calls.items():
            places[position] = next((n for n, each in free.items() if each["id"] == call["id"]), size + len(places))
            free.pop(places[position], None)
        return places

    def _series(self, route: Route) -> TurnSeries:
        step, series = self._step, self._step_state.series
        if route not in series:
            is_new = step.message_id in route.new_messages
            route.new_messages.discard(step.message_id)
            series[route] = TurnSeries(self._actors[route], step.scope, send_first=is_new)
        return series[route]

    async def _owners(self, calls: list[Call]) -> tuple[dict[str, Route], bool]:
        """Each tool's fleet, and whether some fleet could not be asked. A lone fleet gets unknown names too."""
        if len(self._actors) == 1:
            return {call.name: route for route in self._actors for call in calls}, False
        unreachable = False
        if not {call.name for call in calls} <= self._listed().keys():
            asked = (route.link.specs(actor) for route, actor in self._actors.items())
            unreachable = any(
                isinstance(each, Exception) for each in await asyncio.gather(*asked, return_exceptions=True)
            )
        return self._listed(), unreachable

    def _listed(self) -> dict[str, Route]:
        owners: dict[str, Route] = {}
        for route, actor in self._actors.items():
            for name in route.link.last_specs(actor):
                if (other := owners.setdefault(name, route)) is not route:
                    fleets = f"{other.link.client.fleet!r} and {route.link.client.fleet!r}"
                    raise InvalidRequest(f"The fleets {fleets} both have a tool named {name!r}; rename one.")
        return owners


def _no_fleet_result(call: Call, unreachable: bool) -> Result:
    if unreachable:  # an earlier attempt may have sent it to the fleet that does not answer now
        return unanswered(call.id or "", call.name)
    message = f"No tool is named {call.name!r}. Use only the tools that you were given."
    return local_result(call, State.REJECTED, Code.TOOL_NOT_AVAILABLE, message, NextStep.DO_NOT_RETRY)
