"""Holds back a write until a restart would find the model's message that asked for it.

Otherwise the model would be asked again after a crash, and its new message would be a new turn and a second write.
"""

import asyncio
import time

from langgraph.checkpoint.base import CheckpointTuple

from toolfleet_producers.adapters.langgraph_internals import TASK_RESULT, GraphLoop, GraphRun

#: How long the checkpointer may take to store the results of finished `@task`s.
TASK_RESULTS_SECONDS = 30.0

_EXIT_ONLY = 'durability="exit" stores nothing while it runs', 'Pass durability="async" or "sync"'
_NO_CHECKPOINTER = "a subgraph has checkpointer=False", "Compile the subgraph without that argument"
_TASKS_NOT_STORED = "the results of earlier tasks have not been stored", "Check the checkpointer"
_MESSAGE_NOT_STORED = (
    "the model's message is in no checkpoint",
    "Call the model in an earlier node or @task, which returns the message",
)


async def wait_until_stored(run: GraphRun, message_id: str | None, blocking: bool) -> tuple[str, str] | None:
    """None once a write is safe. If it never will be, the cause and the remedy.

    message_id: of a message that is not known to have come from the graph's state.
    blocking: whether the graph runs without an event loop, so that its checkpointer may have no async methods.
    """
    stored: list[object] = []
    for loop in run.resumable_loops:
        if not loop.saver:
            return _NO_CHECKPOINTER
        while not loop.is_stored():
            if loop.saves_only_on_exit:
                return _EXIT_ONLY
            await asyncio.sleep(0.002)
        if tasks := loop.finished_tasks():
            until = time.monotonic() + (0 if loop.saves_only_on_exit else TASK_RESULTS_SECONDS)
            while not tasks <= (results := _task_results(await _load(loop, blocking))).keys():
                if time.monotonic() >= until:
                    return _EXIT_ONLY if loop.saves_only_on_exit else _TASKS_NOT_STORED
                await asyncio.sleep(0.02)
            stored.append(results)
        stored.append(loop.checkpointed_values())
    # The message may be held in any shape, such as a dict or the application's own class, so its id is searched for.
    if stored and message_id and not any(message_id in repr(each) for each in stored):
        return _MESSAGE_NOT_STORED
    return None


async def _load(loop: GraphLoop, blocking: bool) -> CheckpointTuple | None:
    saver, config = loop.saver, loop.checkpoint_config
    assert saver is not None
    return await (asyncio.to_thread(saver.get_tuple, config) if blocking else saver.aget_tuple(config))


def _task_results(checkpoint: CheckpointTuple | None) -> dict[str, object]:
    writes = (checkpoint and checkpoint.pending_writes) or ()
    return {task: value for task, channel, value in writes if channel == TASK_RESULT}
