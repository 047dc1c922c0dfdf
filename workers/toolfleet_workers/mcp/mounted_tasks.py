"""A mounted server's task as a deferred call. The job is the task's id, so any worker can poll or cancel it."""

import asyncio
import contextlib
from typing import Any, TypeVar

from mcp import MCPError, Method, types
from pydantic import ValidationError

from toolfleet_workers.execution.deferred import Unknown
from toolfleet_workers.mcp import tasks
from toolfleet_workers.mcp.connection import LOST, Connection
from toolfleet_workers.mcp.failures import REFUSALS, Trust, failure, is_unsettled, text_of
from toolfleet_workers.mcp.results import error_text, output_of
from toolfleet_workers.mcp.task_claim import deferral_of
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry

R = TypeVar("R", bound=types.Result)

#: The pauses before each look at a task after a cancel. They are short, because its turn is not ready meanwhile.
_LOOKS_AFTER_CANCEL = (0, 0.1, 0.3, 0.6)


class TaskHooks:
    def __init__(self, connection: Connection, name: str, trust: Trust) -> None:
        self._connection = connection
        self._name = name
        self._trust = trust

    async def poll(self, ctx: Context, args: Any, job: str) -> Any:
        try:
            task = await self._request(tasks.GET, job)
        except MCPError as error:
            if error.code != types.INVALID_PARAMS:
                raise
            return self._end("TASK_FORGOTTEN", "The server no longer knows this task.", reported=False)
        match task.status:
            case "completed":
                return self._completed(task)
            case "failed":
                fault = task.error or {}
                text = text_of(fault.get("message") or task.status_message or "", fault.get("data"))
                return self._end("TASK_FAILED", text, reported=fault.get("code") in REFUSALS)
            case "cancelled":
                return self._end("TASK_CANCELLED", task.status_message or "The task was cancelled.", reported=True)
            case "input_required":
                with contextlib.suppress(MCPError):
                    await self._request(tasks.CANCEL, job)
                return self._end("TASK_NEEDS_INPUT", "The tool asked for input, which nobody can give.", reported=False)
        raise deferral_of(task)

    async def cancel(self, ctx: Context, args: Any, job: str) -> bool:
        """A server acknowledges every cancel, so only the task's status shows whether it has stopped."""
        try:
            await self._request(tasks.CANCEL, job)
            if self._trust.reads or not self._trust.trust_errors:
                return self._trust.reads
            for pause in _LOOKS_AFTER_CANCEL:
                await asyncio.sleep(pause)
                if (status := (await self._request(tasks.GET, job)).status) != "working":
                    return status == "cancelled"
        except MCPError as error:
            if error.code not in REFUSALS:
                raise
        return False

    def _completed(self, task: tasks.DetailedTask) -> Any:
        try:
            result = types.CallToolResult.model_validate(task.result)
        except ValidationError:
            return self._end("TASK_UNREADABLE", "The task's result is malformed.", reported=False)
        if (unsettled := is_unsettled(result)) or result.is_error:
            return self._end("TASK_ERROR", error_text(result), reported=not unsettled)
        output = output_of(result)
        return "" if output is None else output  # None would leave the call pending

    def _end(self, cause: str, text: str, reported: bool) -> Unknown:
        """Ends a call that has not succeeded. `reported`: the server says so, in a way that `trust_errors` covers."""
        if self._trust.error_is_harmless if reported else self._trust.reads:
            raise failure(text)
        return Unknown(cause)

    async def _request(self, method: Method[tasks.TaskParams, R], task_id: str) -> R:
        client = await self._connection.reach(self._name)
        try:
            return await client.request(method, tasks.TaskParams(task_id=task_id))
        except LOST:
            self._connection.drop(client)
            raise Retry from None
