"""Choosing the loop on which a claimed step runs: the tool loop only if its tool has async code."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from toolfleet_workers.execution.runner import Runner
from toolfleet_workers.hooks.loop import Loop
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.tool import Tool


class Runners:
    """A runner for each loop. Any thread may call its methods."""

    def __init__(self, registry: Registry, tool_loop: Loop, worker_loop: Loop, new: Callable[[Loop], Runner]) -> None:
        self._runners = {loop: new(loop) for loop in (tool_loop, worker_loop)}
        self._loop_of = {name: tool_loop if _is_async(tool) else worker_loop for name, tool in registry.tools.items()}

    def start(self, claims: Sequence[Claim]) -> None:
        for loop, runner in self._runners.items():
            if its_own := [claim for claim in claims if self._loop_of[claim.tool.name] is loop]:
                runner.start(its_own)
                loop.stalls.expect_work()

    def interrupt(self, tokens: Collection[str]) -> None:
        for runner in self._runners.values():
            runner.interrupt(tokens)


def _is_async(tool: Tool[..., Any]) -> bool:
    """Whether every call needs the tool loop. Other async hooks, and awaitables that are returned, are sent there."""
    if tool.options.isolation:  # the pipes of child processes belong to the worker loop
        return False
    hooks = (*tool.hooks.get("check", ()), *tool.hooks.get("read_back", ()))
    is_wrapped = bool(tool.middleware or tool.needs or tool.prepare)
    return (
        is_wrapped
        or tool.is_async
        or inspect.isasyncgenfunction(tool.handler)
        or any(each.needs_tool_loop for each in hooks)
    )
