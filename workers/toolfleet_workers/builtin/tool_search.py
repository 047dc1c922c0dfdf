"""The tool with which a model finds other tools."""

from typing import Annotated, Any

from pydantic import Field

from toolfleet_workers.builtin import OwnWorker, own_worker
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.dependencies import Depends


def search_tools(
    ctx: Context,
    worker: Annotated[OwnWorker, Depends(own_worker)],
    query: Annotated[str, Field(description="A few words on what is to be done, such as 'refund an order'.")],
    limit: Annotated[int, Field(ge=1, le=20)] = 5,
) -> list[dict[str, Any]]:
    """Find tools for a task, when none of those that you have fits it. If none is found, try other words."""
    registry = worker.registry
    own = {name for name, tool in registry.tools.items() if tool.handler is search_tools}
    found = [
        spec for spec in registry.specs_for(ctx.actor, query=query, limit=limit + len(own)) if spec.name not in own
    ]
    return [spec.model_dump(include={"name", "description", "parameters"}) for spec in found[:limit]]
