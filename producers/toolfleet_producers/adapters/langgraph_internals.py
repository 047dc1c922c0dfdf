"""Every use of LangGraph's internals.

It has no public way for a node to learn whether its checkpoint is stored, or how the step's other tasks are doing.
All of that is read from the loop that runs the graph, and nothing in the loop is changed.
"""

import inspect
import os
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

#: The channel to which a `@task` writes its result.
TASK_RESULT = "__return__"
_RESUME = "__resume__"


class GraphLoop:
    """One invocation of a graph or an `@entrypoint`, and its current checkpoint."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.saver: BaseCheckpointSaver[Any] | None = loop.checkpointer or None
        self.saves_only_on_exit: bool = loop.durability == "exit"
        self.checkpoint_config: RunnableConfig = loop.checkpoint_config

    def is_stored(self) -> bool:
        """Whether the current checkpoint is stored. Raises the checkpointer's error if that failed."""
        if self.saves_only_on_exit:
            return bool(self._loop.checkpoint["id"] == self._loop.checkpoint_id_saved)
        storing = getattr(self._loop, "_put_checkpoint_fut", None)  # absent on the step that was resumed
        if storing and storing.done():
            storing.result()
        return not storing or storing.done()

    def finished_tasks(self) -> set[str]:
        """The ids of the `@task`s that have returned. Their results are stored apart from the checkpoint."""
        return {task for task, channel, _ in list(self._loop.checkpoint_pending_writes) if channel == TASK_RESULT}

    def checkpointed_values(self) -> list[object]:
        """The state that the current step began with, and what its nodes were given."""
        nodes = [task for task in self._loop.tasks.copy().values() if not _is_function_task(task)]
        return [self._loop.checkpoint["channel_values"], *(task.input for task in nodes)]


class GraphRun:
    """The graph's current step, as one of its tasks sees it."""

    def __init__(self, config: RunnableConfig) -> None:
        self._loop = loop = _loop_of(config)
        self._task = loop.tasks[config["configurable"]["__pregel_task_id"]]
        self._tasks = [task for task in loop.tasks.copy().values() if task.name == self._task.name]
        #: Lives as long as this invocation of the graph does.
        self.key: object = loop
        #: What the node or task was given.
        self.input: object = self._task.input
        self.in_function_task = _is_function_task(self._task)
        loops = [loop]
        while "__pregel_call" in loops[-1].config["configurable"]:
            loops.append(_loop_of(loops[-1].config))
        #: Whether `update_state` made the current checkpoint of this graph, or of one around it.
        self.state_was_edited = any(each.checkpoint_metadata.get("source") == "update" for each in loops)
        while loops and not loops[-1].checkpointer:
            loops.pop()
        #: This graph and those around it, out to the last that has a checkpointer.
        self.resumable_loops = list(map(GraphLoop, loops))

    # The rest is for `create_agent`, whose tools node has one task for each call.

    @property
    def position(self) -> int:
        return [task.id for task in self._tasks].index(self._task.id)

    @property
    def concurrency(self) -> int | None:
        """How many tasks run at once. A blocking invocation uses a thread pool of Python's default size."""
        if limit := self._loop.config.get("max_concurrency"):
            return int(limit)
        cores = getattr(os, "process_cpu_count", os.cpu_count)() or 1
        return min(32, cores + 4) if hasattr(self._loop, "__enter__") else None

    def tool_calls(self) -> list[ToolCall]:
        return [task.input[0] for task in self._tasks]

    def ended(self) -> set[int]:
        """The tasks that have a result, or have failed or been interrupted in this invocation."""
        written = self._loop._written_task_ids
        return {place for place, task in enumerate(self._tasks) if task.id in written or _has_outcome(task)}

    def interrupted(self) -> set[int]:
        written = self._loop._written_task_ids
        return {place for place, task in enumerate(self._tasks) if task.id in written and not _has_outcome(task)}

    def resumed(self) -> set[int]:
        """The tasks whose `interrupt` call has returned a resume value."""
        return {place for place, task in enumerate(self._tasks) if _RESUME in dict(task.writes.copy())}

    def tool_middleware(self) -> list[object]:
        """The middleware that wraps tool calls, outermost first."""
        return list(_wrappers(self._loop.nodes[self._task.name].bound._wrap_tool_call))


def _loop_of(config: RunnableConfig) -> Any:
    """The loop that runs the task which has this config. A subgraph's loop keeps the config of its parent's task."""
    return config["configurable"]["__pregel_call"].keywords["schedule_task"].__self__


def _is_function_task(task: Any) -> bool:
    return task.path[-1] is True


def _has_outcome(task: Any) -> bool:
    return any(channel != _RESUME for channel, _ in task.writes.copy())


def _wrappers(wrapper: Any) -> Iterator[object]:
    wrapper = inspect.unwrap(wrapper)
    if inspect.ismethod(wrapper):
        yield wrapper.__self__
    elif (composed := inspect.getclosurevars(wrapper).nonlocals).keys() >= {"outer", "inner"}:
        yield from _wrappers(composed["outer"])
        yield from _wrappers(composed["inner"])
    else:
        yield wrapper
