"""The messages of MCP's Tasks extension, which the SDK lacks. They are lenient, since a mounted server sends them."""

from typing import Any, Literal

from mcp import Method, types
from pydantic import Field

EXTENSION = "io.modelcontextprotocol/tasks"


class Task(types.Result):
    task_id: str
    #: `working`, `input_required`, `completed`, `failed` or `cancelled`.
    status: str
    status_message: str | None = None
    created_at: str | None = None
    last_updated_at: str | None = None
    #: Null means unlimited, and must be sent. The SDK would leave out a field whose plain default is None.
    ttl_ms: int | float | None = Field(default_factory=lambda: None)
    poll_interval_ms: int | float | None = None


class NewTask(Task):
    """The answer to a `tools/call` whose result comes later."""

    result_type: Literal["task"] = "task"


class DetailedTask(Task):
    #: For a completed task, what `tools/call` would have returned.
    result: dict[str, Any] | None = None
    #: For a failed task, its JSON-RPC error.
    error: dict[str, Any] | None = None


class TaskParams(types.RequestParams):
    task_id: str


GET = Method("tasks/get", TaskParams, DetailedTask, name_param="taskId")
UPDATE = Method("tasks/update", TaskParams, types.Result, name_param="taskId")
CANCEL = Method("tasks/cancel", TaskParams, types.Result, name_param="taskId")
