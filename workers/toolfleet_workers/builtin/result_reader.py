"""The tool with which a model reads the rest of an output that was cut."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

from pydantic import Field
from pydantic_core import to_json

from toolfleet_contracts import NextStep, NotFound
from toolfleet_workers.builtin import OwnWorker, own_worker
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.cutting import cut_value, fitting_length, pointer_to
from toolfleet_workers.tools.dependencies import Depends
from toolfleet_workers.tools.signals import ToolError

#: The bytes of a page that are kept free for what it says about itself.
_FRAME = 1500


def read_result(
    ctx: Context,
    worker: Annotated[OwnWorker, Depends(own_worker)],
    ref: Annotated[str, Field(description="The ref that the cut result gave.", pattern=r"^[!-~]{1,80}$")],
    pointer: Annotated[str, Field(description="A JSON pointer, such as /orders/3. Empty for the whole output.")] = "",
    page: Annotated[int, Field(ge=1)] = 1,
) -> dict[str, Any]:
    """Read an earlier call's output that was too long to show: a page of it, or of the part that a pointer names."""
    queries = Queries(worker.database, worker.registry, Caller.of_actor(ctx.actor))
    try:
        result = queries.with_whole_output(*queries.call(ref)).result
    except NotFound:
        result = None
    if not (result and result.output_json):
        raise ToolError("NO_SUCH_RESULT", "No output is kept under this ref.", NextStep.FIX_ARGUMENTS)
    most = worker.settings.max_shown_bytes
    value, room = _at(result.output, pointer), max(most - _FRAME, most // 3)
    bounds = list(_bounds(value, room))
    if page >= len(bounds):
        raise ToolError("NO_SUCH_PAGE", f"The last page is {len(bounds) - 1}.", NextStep.FIX_ARGUMENTS)
    shown = {"page": page, "pages": len(bounds) - 1, **_page(value, pointer, bounds[page - 1], bounds[page], room)}
    return shown | {"note": "The end of this output was too long to keep."} if result.truncated else shown


def _at(value: Any, pointer: str) -> Any:
    if pointer and not pointer.startswith("/"):
        raise ToolError("NO_SUCH_PART", "A pointer starts with a slash, as in /orders/3.", NextStep.FIX_ARGUMENTS)
    for step in pointer.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        if isinstance(value, dict) and name in value:
            value = value[name]
        elif isinstance(value, list) and name.isdecimal() and len(name) < 10 and int(name) < len(value):
            value = value[int(name)]
        else:
            there = f" Its names start with: {', '.join(islice(value, 20))}." if isinstance(value, dict) else ""
            there = f" It has {len(value)} items." if isinstance(value, list) else there
            raise ToolError("NO_SUCH_PART", f"That part has no {name[:100]!r}.{there}", NextStep.FIX_ARGUMENTS)
    return value


def _bounds(value: Any, room: int) -> Iterator[int]:
    """Yields the character, item or member at which each page starts, and then where the last one ends."""
    yield (place := 0)
    if isinstance(value, str):
        while (place := place + max(fitting_length(value[place : place + room], room), 1)) < len(value):
            yield place
    elif isinstance(value, list | dict):
        used = 0
        for place, item in enumerate(value.items() if isinstance(value, dict) else value):
            if (used := used + (size := len(to_json(item)) + 1)) >= room and place:
                yield place
                used = size
    yield len(value) if isinstance(value, str | list | dict) else 1


def _page(value: Any, pointer: str, start: int, end: int, room: int) -> dict[str, Any]:
    if isinstance(value, dict):
        text, left_out = cut_value(part := dict(islice(value.items(), start, end)), room, pointer)
        shown = {"value": json.loads(text) if end - start == 1 else part}
    elif not isinstance(value, list):
        return {"value": value[start:end] if isinstance(value, str) else value}
    elif end - start == 1:
        text, left_out = cut_value(value[start], room - 2, pointer_to(pointer, start))
        shown = {"first_item": start, "value": [json.loads(text)]}
    else:
        return {"first_item": start, "value": value[start:end]}
    return shown | {"left_out": f"{left_out} Read those by their pointers."} if left_out and end - start == 1 else shown
