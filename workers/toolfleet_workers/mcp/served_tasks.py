"""Undecided calls as MCP tasks. A task's id is its call's ref, so the ledger holds all of its state."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from toolfleet_contracts import Actor, CallView, FleetError, InvalidRequest, NotFound, State
from toolfleet_contracts.states import UNDECIDED
from toolfleet_producers import AsyncClient, AsyncHandle
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.mcp import REF_KEY, tasks
from toolfleet_workers.mcp.answers import answer_of

#: A host is asked to pause between polls for a tenth of the task's age, within these milliseconds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 250, 30_000


def takes_tasks(ctx: ServerRequestContext[Any]) -> bool:
    """Whether this request declares the extension. The protocol's older versions cannot carry a task."""
    declared = ctx.session.client_capabilities
    extensions = (declared and declared.extensions) or {}
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS and tasks.EXTENSION in extensions


class ServedTasks:
    """The tasks of one actor in one conversation. Any other call looks as if it did not exist."""

    def __init__(self, client: AsyncClient, actor: Actor, conversation: str) -> None:
        self._client = client
        self._actor = actor
        self._conversation = conversation

    def add_to(self, server: Server[Any]) -> None:
        server.extensions[tasks.EXTENSION] = {}
        server.add_method(tasks.GET, self._get)
        server.add_method(tasks.UPDATE, self._update)
        server.add_method(tasks.CANCEL, self._cancel)

    async def new(self, ref: str) -> dict[str, Any]:
        """Returns the answer to a `tools/call` whose call is undecided."""
        task = _working(await self._client.call(ref, actor=self._actor))
        fields = task.model_dump(mode="json", by_alias=True, exclude_none=True)
        return fields | {"resultType": "task", "ttlMs": task.ttl_ms, "_meta": {REF_KEY: ref}}

    async def _get(self, ctx: ServerRequestContext[Any], params: tasks.TaskParams) -> tasks.DetailedTask:
        with _protocol_errors():
            call = await self._find(ctx, params)
            task = _working(call)
            if call.result is None or call.result.status in UNDECIDED:
                return task
            # The view has the whole output, and the turn has as much of it as a model is shown.
            turn = await (await self._handle(call)).peek()
        if not turn or (result := turn.results[call.position]).status in UNDECIDED:
            return task
        task.status_message, task.poll_interval_ms = result.message, None
        if result.status is State.CANCELLED:
            task.status = "cancelled"
        else:  # `failed` is only for protocol errors, so the result says that a call has failed or is unknown
            task.status = "completed"
            task.result = answer_of(result).model_dump(mode="json", by_alias=True, exclude_none=True)
        return task

    async def _update(self, ctx: ServerRequestContext[Any], params: tasks.TaskParams) -> types.Result:
        """No task asks the host for input, and answers to what was not asked are to be ignored."""
        with _protocol_errors():
            await self._find(ctx, params)
        return types.Result()

    async def _cancel(self, ctx: ServerRequestContext[Any], params: tasks.TaskParams) -> types.Result:
        """The answer only acknowledges the request. `tasks/get` tells whether anything has stopped."""
        with _protocol_errors():
            await (await self._handle(await self._find(ctx, params))).cancel()
        return types.Result()

    async def _find(self, ctx: ServerRequestContext[Any], params: tasks.TaskParams) -> CallView:
        if not takes_tasks(ctx):
            required: dict[str, Any] = {"requiredCapabilities": {"extensions": {tasks.EXTENSION: {}}}}
            raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "Declare the Tasks extension.", required)
        call = await self._client.call(params.task_id, actor=self._actor)
        if call.conversation != self._conversation:
            raise NotFound
        return call

    async def _handle(self, call: CallView) -> AsyncHandle:
        return await self._client.attach(actor=self._actor, conversation=call.conversation, turn=call.turn)


@contextlib.contextmanager
def _protocol_errors() -> Iterator[None]:
    try:
        yield
    except (NotFound, InvalidRequest):
        raise MCPError(types.INVALID_PARAMS, "There is no such task.") from None
    except FleetError:  # any other code would tell the host that the task is gone
        raise MCPError(types.INTERNAL_ERROR, "The fleet did not answer. Ask again.") from None


def _working(call: CallView) -> tasks.DetailedTask:
    now = datetime.now(UTC)
    pause = int((now - call.created_at).total_seconds() * 1000 / 10)
    return tasks.DetailedTask(
        task_id=call.ref,
        status="working",
        status_message=_note(call),
        created_at=call.created_at.isoformat(),
        last_updated_at=max(now, call.created_at).isoformat(),  # a view does not say when its call last changed
        poll_interval_ms=min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE),
    )


def _note(call: CallView) -> str:
    if call.waiting and call.waiting.reason == "confirmation":
        return "The call awaits its user's confirmation."
    if call.state is State.PENDING_APPROVAL:
        return "The call awaits a person's approval."
    told = call.result.message if call.result and call.result.status is State.PENDING else None
    return (told or "").removeprefix(problems.STARTED.message).strip() or "The call is in progress."
