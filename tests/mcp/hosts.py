"""A host that takes tasks. It reads them as plain JSON, and shares no model with the code under test."""

import asyncio
from typing import Any, Literal

import mcp
from mcp import types
from mcp.client.extension import ClientExtension, ResultClaim
from pydantic import ConfigDict, RootModel

TASKS = "io.modelcontextprotocol/tasks"


class Created(types.Result):
    model_config = ConfigDict(extra="allow")
    result_type: Literal["task"]


class TakesTasks(ClientExtension):
    """`call_tool` gives a task as its structured content."""

    identifier = TASKS

    def claims(self):
        async def resolve(task, context):
            return types.CallToolResult(content=[], structured_content=task.model_dump(by_alias=True))

        return [ResultClaim(result_type="task", model=Created, resolve=resolve)]


def task_host(server, **options):
    return mcp.Client(server, extensions=[TakesTasks()], **options)


async def start(host, tool, **arguments):
    task = (await host.call_tool(tool, arguments)).structured_content
    assert (task["resultType"], task["status"]) == ("task", "working")
    return task


async def ask(host, verb, task_id, **params):
    plain = RootModel[dict[str, Any]]
    method = mcp.Method(f"tasks/{verb}", plain, plain, name_param="taskId")
    return (await host.request(method, plain({"taskId": task_id, **params}))).root


async def ended(host, task_id):
    async with asyncio.timeout(60):
        while (task := await ask(host, "get", task_id))["status"] == "working":
            await asyncio.sleep(0.02)
    return task
