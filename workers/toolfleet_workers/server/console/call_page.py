"""One call: how it stands, its arguments, what the model was told, and where its time went."""

import time
from dataclasses import replace
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response

from toolfleet_contracts import State
from toolfleet_workers.lifecycle import told
from toolfleet_workers.server.access import Access
from toolfleet_workers.server.api.shapes import Ref
from toolfleet_workers.server.console import forms, sessions, timeline
from toolfleet_workers.server.console.cards import Card, cards
from toolfleet_workers.server.console.forms import Reader, Start
from toolfleet_workers.server.console.rendering import page
from toolfleet_workers.service import bulk_items

router = APIRouter(route_class=sessions.SessionRoute)

ROWS = 50


@router.get("/calls/{ref}")
def call_page(
    request: Request, access: Reader, ref: Ref, status: State | None = None, code: str = "", start: Start = 0
) -> Response:
    return show_call(request, access, ref, item_filter=(status, code, start))


def show_call(
    request: Request,
    access: Access,
    ref: str,
    status: int = 200,
    *,
    item_filter: tuple[State | None, str, int] = (None, "", 0),
    errors: forms.Errors | None = None,
    typed: dict[str, str] | None = None,
    refusal: str | None = None,
) -> Response:
    """The page also answers a form that was not carried out: it then has what was `typed`, and why."""
    queries = access.queries
    head, found = queries.call(ref)
    turn = queries.turn(head.identity)
    call = turn.calls[found.position]
    card = replace(cards(access, [(turn, call)])[0], view=queries.view(turn, call))
    now = time.time()
    scale = timeline.scale_of(turn, [call], card.entries, now)
    return page(
        request,
        "call",
        status,
        card=card,
        told=told.histories(turn, [call])[0],
        spans=timeline.spans(card.entries, card.view.waiting, scale, access.backend.registry.options_of(call.tool)),
        scale=scale,
        bulk=_items(access, card, *item_filter) if call.frozen else None,
        errors=errors or {},
        typed=typed or {},
        refusal=refusal,
    )


def _items(access: Access, card: Card, state: State | None, code: str, start: int) -> dict[str, Any]:
    queries, fields = access.queries, forms.Fields({"code": code})
    fields.text("code", exact=True)
    found = bulk_items.scan(access.backend.database, queries, card.ref, state, code, start, ROWS + 1)
    rows = [] if fields.errors else [(bulk_items.index_of(*each), *each) for each in islice(found, ROWS + 1)]
    return {
        "progress": queries.progress(card.ref),
        "rows": rows[:ROWS],
        "next": rows[ROWS][0] if len(rows) > ROWS else None,
        "filters": {"status": state, "code": code},
        "errors": fields.errors,
        "retry": bulk_items.retry_of(queries, card.turn, card.call),
        "why_not_retried": bulk_items.why_not_retried(queries, card.turn, card.call),
    }
