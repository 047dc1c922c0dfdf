"""Declares the Tasks extension to a mounted server, and makes `call_tool` raise `Deferred` when it gets a task."""

from collections.abc import Sequence
from typing import Any, NoReturn

from mcp.client.extension import ClaimContext, ClientExtension, ResultClaim

from toolfleet_workers.lifecycle.deferrals import LONGEST_PAUSE
from toolfleet_workers.mcp import tasks
from toolfleet_workers.tools.signals import Deferred

#: A pending call holds its key and its resource, so it ends even if its task may live for ever.
_LONGEST_LIFE = 7 * 24 * 3600.0
_SHORTEST_LIFE, _SHORTEST_PAUSE = 1.0, 0.1


class DeferTasks(ClientExtension):
    identifier = tasks.EXTENSION

    def claims(self) -> Sequence[ResultClaim[Any]]:
        return [ResultClaim(result_type="task", model=tasks.NewTask, resolve=_defer)]


def deferral_of(task: tasks.Task) -> Deferred:
    """The time to live counts from now and not from the task's creation, so the server's clock does not matter."""
    within = _LONGEST_LIFE if task.ttl_ms is None else _seconds(task.ttl_ms, _SHORTEST_LIFE, _LONGEST_LIFE)
    pause = None
    if task.status in ("completed", "failed", "cancelled", "input_required"):
        pause = 0.0
    elif task.poll_interval_ms is not None:  # several polls must come before the server may forget the task
        pause = _seconds(task.poll_interval_ms, _SHORTEST_PAUSE, min(LONGEST_PAUSE, within / 4))
    return Deferred(task.task_id, within=within, note=task.status_message, poll_after=pause)


async def _defer(task: tasks.NewTask, context: ClaimContext) -> NoReturn:
    raise deferral_of(task)


def _seconds(milliseconds: float, least: float, most: float) -> float:
    return min(most * 1000, max(least * 1000, milliseconds)) / 1000
