"""A turn's events, as server-sent events."""

import json
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from toolfleet_contracts import NotFound
from toolfleet_contracts.events import EventId, EventPage
from toolfleet_producers.event_stream import EventStream
from toolfleet_producers.goals import still_open
from toolfleet_producers.handle import Until
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.server.access import Access, Granted
from toolfleet_workers.server.api.gate import TokenRoute
from toolfleet_workers.server.api.shapes import Strict, TurnId
from toolfleet_workers.server.waiting import TurnChanges

router = APIRouter(route_class=TokenRoute, tags=["turns"])

#: A stream is closed after this many seconds, so that its token is checked again and a server can stop in time.
LONGEST_STREAM = 20.0
_MEDIA_TYPE = "text/event-stream"


class Following(Strict):
    after: EventId | None = Field(default=None, description="An event's `id`. The header `Last-Event-ID` beats it.")
    until: Until = Field(default="decided", description="When the stream ends, as for reading a turn.")


@router.get(
    "/turns/{id}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {_MEDIA_TYPE: {}}}, 204: {"description": "`until` holds, and no event is left."}},
)
async def follow_turn(
    request: Request,
    access: Granted,
    id: TurnId,
    query: Annotated[Following, Query()],
    last_event_id: Annotated[EventId | None, Header()] = None,
) -> Response:
    """Each call's changes of state, progress and results. Connect again with `Last-Event-ID` until the event `end`."""
    stream = EventStream(last_event_id or query.after, still_open(query.until))
    turn, page = await run_in_threadpool(access.queries.events, id, stream.after)
    first = _text_of(stream, page)
    if stream.ended and not page.events:
        return Response(status_code=204)  # which tells a browser's EventSource not to connect again
    rest = _follow(request.app.state.turn_changes, access, stream, turn, page, first)
    return StreamingResponse(rest, media_type=_MEDIA_TYPE, headers={"X-Accel-Buffering": "no"})


async def _follow(
    changes: TurnChanges, access: Access, stream: EventStream, turn: TurnRecord, page: EventPage, text: str
) -> AsyncIterator[str]:
    yield f"retry: 250\n\n{text}"
    close_at = time.monotonic() + LONGEST_STREAM
    while not stream.ended and (now := time.monotonic()) < close_at:
        try:
            if not page.more:
                await changes.wait(turn, now, min(now + stream.pause, close_at) if page.counts else close_at)
            turn, page = await run_in_threadpool(access.queries.events, turn.identity, stream.after)
        except (LedgerUnavailable, NotFound):  # the next connection is told which
            return
        if text := _text_of(stream, page):
            yield text


def _text_of(stream: EventStream, page: EventPage) -> str:
    # JSON that is escaped to ASCII has no line break, so nothing in it can start another field.
    parts = [f"id: {e.id}\nevent: {e.kind}\ndata: {json.dumps(e.to_dict())}\n\n" for e in stream.take(page)]
    return "".join(parts) + (f"id: {stream.after}\nevent: end\ndata: {{}}\n\n" if stream.ended else "")
