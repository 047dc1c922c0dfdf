"""The route that `Client(url=...)` uses. `toolfleet_contracts.http_messages` describes what it carries."""

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from toolfleet_contracts.http_messages import MEDIA_TYPE, PATH, Batch
from toolfleet_workers.server.access import Granted
from toolfleet_workers.server.api.gate import PREFIX, TokenRoute
from toolfleet_workers.server.api.relay import Relay
from toolfleet_workers.server.problems import Refusal

router = APIRouter(route_class=TokenRoute)


@router.post(PATH.removeprefix(PREFIX), include_in_schema=False)
async def post_messages(request: Request, access: Granted, batch: Batch) -> Response:
    if batch.fleet != (fleet := access.backend.registry.name):
        raise Refusal(409, "WRONG_FLEET", f"This server is for the fleet {fleet!r}, not {batch.fleet!r}.")
    relay = Relay(access, request.app.state.due_results)
    await run_in_threadpool(relay.prepare, batch.messages)
    return StreamingResponse(relay.stream(), media_type=MEDIA_TYPE, headers={"X-Accel-Buffering": "no"})
