"""Every use of LangGraph's internals.

It has no public way for a node to learn whether its checkpoint is stored, or how the step's other tasks are doing.
All of that is read from the loop that runs the graph, which is never changed.
"""

import inspect
import os
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

_RESUME = "__resume__"


class GraphRun:
    """The graph's current step, as one of its tasks sees it."""

    def __init__(self, config: RunnableConfig) -> None:
        configurable = config["configurable"]
        self._loop = loop = configurable["__pregel_call"].keywords["schedule_task"].__self__
        self._task = loop.tasks[configurable["__pregel_task_id"]]
        self._tasks = [task for task in loop.tasks.copy().values() if task.name == self._task.name]
        #: Lives as long as this invocation of the graph does.
        self.key: object = loop
        #: This graph's checkpointer, or else that of a graph around it.
        self.saver: BaseCheckpointSaver[Any] | None = configurable.get("__pregel_checkpointer") or None
        self.saves = bool(loop.checkpointer)
        self.saves_only_on_exit: bool = loop.durability == "exit"
        #: The current checkpoints of the graphs around this one, by namespace.
        self.parents: dict[str, str] = {
            namespace: checkpoint
            for namespace, checkpoint in configurable["checkpoint_map"].items()
            if configurable["checkpoint_ns"].startswith(namespace) and checkpoint != loop.checkpoint["id"]
        }
        #: Whether something else invoked this graph, such as another graph or a tool.
        self.nested = bool(loop.is_nested or (loop.manager and loop.manager.parent_run_id))

    def is_stored(self) -> bool:
        """Whether this graph's current checkpoint is stored. Raises the checkpointer's error if that failed."""
        if self.saves_only_on_exit:
            return bool(self._loop.checkpoint["id"] == self._loop.checkpoint_id_saved)
        storing = getattr(self._loop, "_put_checkpoint_fut", None)  # absent on the step that was resumed
        if storing and storing.done():
            storing.result()
        return not storing or storing.done()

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
        """The tasks that have used up the answer to an interrupt."""
        return {place for place, task in enumerate(self._tasks) if _RESUME in dict(task.writes.copy())}

    def tool_middleware(self) -> list[object]:
        """The middleware that wraps tool calls, outermost first."""
        return list(_wrappers(self._loop.nodes[self._task.name].bound._wrap_tool_call))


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
