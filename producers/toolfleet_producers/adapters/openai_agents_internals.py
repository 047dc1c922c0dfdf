"""Every use of the Agents SDK's internals. It has no public way for a tool to learn of the response's other calls."""

import asyncio
import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from agents.lifecycle import RunHooksBase
from agents.run_internal.tool_execution import _FunctionToolBatchExecutor
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from toolfleet_contracts import Call


class Batch:
    """The function calls of one response that the SDK is running, as `collector.Tasks`."""

    def __init__(self, executor: _FunctionToolBatchExecutor, invokers: Mapping[str, object]) -> None:
        """`invokers` has the `on_invoke_tool` of each of the fleet's tools, which an application may have wrapped."""
        self._executor = executor
        self._invokers = invokers
        self._runs = {place: run for place, run in enumerate(executor.tool_runs) if run.function_tool.name in invokers}
        #: Lives as long as the batch does.
        self.key: object = executor
        self.concurrency = executor.max_function_tool_concurrency
        #: The agent's own calls too.
        self.items: list[ResponseFunctionToolCall] = [run.tool_call for run in executor.tool_runs]

    def call(self, position: int) -> Call:
        item = self.items[position]
        return Call(self._runs[position].function_tool.name, item.arguments, item.call_id)

    def position(self, ctx: ToolContext[Any]) -> int | None:
        return next((place for place, run in self._runs.items() if run.tool_call.call_id == ctx.tool_call_id), None)

    def unfinished(self) -> set[int]:
        return self._runs.keys() - self._ended().keys()

    def unguarded(self) -> dict[int, Call]:
        """Only under a limit on concurrency is it worth sending a call before the SDK has started it."""
        executor = self._executor
        if not self.concurrency or type(executor.hooks) is not RunHooksBase or executor.public_agent.hooks:
            return {}
        tools = {place: run.function_tool for place, run in self._runs.items()}
        for tool in tools.values():
            if (
                tool.needs_approval
                or tool.tool_input_guardrails
                or tool.on_invoke_tool is not self._invokers[tool.name]
            ):
                return {}
        return {place: self.call(place) for place in tools}

    def ended(self) -> set[int]:
        """The calls that the SDK has finished with. One that awaits the SDK's approval is not among them."""
        return {place for place, task in self._ended().items() if place in self._runs and not _awaits_approval(task)}

    def _ended(self) -> dict[int, asyncio.Task[Any]]:
        return {state.order: task for task, state in self._executor.task_states.items() if task.done()}


def running_batch(ctx: ToolContext[Any], invokers: Mapping[str, object]) -> Batch | None:
    """None if the tool was not invoked by a `Runner`."""
    for frame in _frames():
        if frame.f_code is _FunctionToolBatchExecutor._invoke_tool_and_run_post_invoke.__code__:
            variables = frame.f_locals
            if variables["tool_context"] is ctx:
                return Batch(variables["self"], invokers)
    return None


def _frames() -> Iterator[FrameType]:
    """This task's frames, and then the others': a tool with a timeout is invoked in a task of its own."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
    for task in asyncio.all_tasks():
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            yield frame
            awaited = awaited.cr_await


def _awaits_approval(task: asyncio.Task[Any]) -> bool:
    if task.cancelled() or task.exception():
        return False
    return getattr(getattr(task.result(), "run_item", None), "type", None) == "tool_approval_item"
