"""Every use of the Agents SDK's internals. It has no public way for a tool to learn of the response's other calls."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from agents import FunctionTool
from agents.lifecycle import RunHooksBase
from agents.run_internal.tool_execution import _FunctionToolBatchExecutor
from agents.run_internal.turn_resolution import resolve_interrupted_turn
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall


class Batch:
    """The function calls of one response that the SDK is running."""

    def __init__(self, executor: _FunctionToolBatchExecutor, is_fleets: Callable[[FunctionTool], bool]) -> None:
        self._executor = executor
        self._runs = {place: run for place, run in enumerate(executor.tool_runs) if is_fleets(run.function_tool)}
        #: Lives as long as the batch does.
        self.key: object = executor
        self.concurrency = executor.max_function_tool_concurrency
        #: The agent's own calls too.
        self.items: list[ResponseFunctionToolCall] = [run.tool_call for run in executor.tool_runs]

    def whole_response(self) -> list[tuple[FunctionTool, ResponseFunctionToolCall]]:
        """After a pause for the SDK's approval, the batch holds only the calls that have been approved since."""
        runs = self._executor.tool_runs
        if any(run.function_tool.needs_approval for run in runs):
            resumed = (frame.f_locals for frame in _frames() if frame.f_code is resolve_interrupted_turn.__code__)
            for variables in resumed:
                whole = variables["processed_response"].functions
                items = [run.tool_call for run in whole]
                if variables["context_wrapper"] is self._executor.context_wrapper and all(
                    item in items for item in self.items
                ):
                    runs = whole
        return [(run.function_tool, run.tool_call) for run in runs]

    def position(self, ctx: ToolContext[Any]) -> int | None:
        return next((place for place, run in self._runs.items() if run.tool_call.call_id == ctx.tool_call_id), None)

    def unfinished(self) -> set[int]:
        return self._runs.keys() - self._ended().keys()

    def unguarded_tools(self) -> dict[int, FunctionTool]:
        """The fleet's tools by position, if no hook, guardrail or approval stands before any of them.

        Only under a limit on concurrency is it worth sending a call before the SDK has started it.
        """
        executor = self._executor
        if not self.concurrency or type(executor.hooks) is not RunHooksBase or executor.public_agent.hooks:
            return {}
        tools = {place: run.function_tool for place, run in self._runs.items()}
        return {} if any(tool.needs_approval or tool.tool_input_guardrails for tool in tools.values()) else tools

    def ended(self) -> set[int]:
        """The calls that the SDK has finished with. One that awaits the SDK's approval is not among them."""
        return {place for place, task in self._ended().items() if place in self._runs and not _awaits_approval(task)}

    def _ended(self) -> dict[int, asyncio.Task[Any]]:
        return {state.order: task for task, state in self._executor.task_states.items() if task.done()}


def running_batch(ctx: ToolContext[Any], is_fleets: Callable[[FunctionTool], bool]) -> Batch | None:
    """None if the tool was not invoked by a `Runner`."""
    for frame in _frames():
        if frame.f_code is _FunctionToolBatchExecutor._invoke_tool_and_run_post_invoke.__code__:
            variables = frame.f_locals
            if variables["tool_context"] is ctx:
                return Batch(variables["self"], is_fleets)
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
