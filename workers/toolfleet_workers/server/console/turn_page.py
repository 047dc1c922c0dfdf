"""A turn's calls on one timeline."""

import time
from collections import defaultdict

from fastapi import APIRouter, Request, Response

from toolfleet_workers.server.api.shapes import TurnId
from toolfleet_workers.server.console import sessions, timeline
from toolfleet_workers.server.console.forms import Reader, Start
from toolfleet_workers.server.console.rendering import page

router = APIRouter(route_class=sessions.SessionRoute)

ROWS = 50


@router.get("/turns/{id}")
def turn_page(request: Request, access: Reader, id: TurnId, start: Start = 0) -> Response:
    turn, options_of = access.queries.turn(id), access.backend.registry.options_of
    history, entries = access.queries.history(turn), defaultdict(list)
    for entry in history:
        entries[entry.position].append(entry)
    scale, calls = timeline.scale_of(turn, turn.calls, history, time.time()), turn.calls[start : start + ROWS]
    tracks = [
        (call, timeline.spans(entries[call.position], view.waiting, scale, options_of(call.tool)))
        for call, view in zip(calls, access.queries.views([(turn, call) for call in calls]), strict=True)
    ]
    next = start + ROWS if start + ROWS < len(turn.calls) else None
    return page(request, "turn", turn=turn, tracks=tracks, scale=scale, next=next)
