"""The pages and forms behind the sign-in."""

import time
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import StringConstraints

from toolfleet_contracts import CallView, InvalidRequest, State
from toolfleet_workers.ledger.audit import Filter, Found
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.server.access import Access, Granted
from toolfleet_workers.server.api.shapes import Ref, TurnId
from toolfleet_workers.server.console import sessions, timeline
from toolfleet_workers.server.console.rendering import page
from toolfleet_workers.service import commands

router = APIRouter(route_class=sessions.SessionRoute)

CARDS, ROWS = 20, 50

Start = Annotated[int, Query(ge=0, lt=2**31)]
Explanation = Annotated[str, StringConstraints(strip_whitespace=True, max_length=2000), Form()]


@dataclass(frozen=True, slots=True)
class Card:
    call: CallView
    #: Why the person who is looking cannot decide on it.
    objection: str | None


@router.get("/")
def approvals_page(request: Request, access: Granted, after: str | None = None) -> Response:
    found, next = access.queries.inbox(after, CARDS)
    return page(request, "approvals", cards=_cards(access, found), next=next)


@router.get("/unknown")
def unknown_page(request: Request, access: Granted, after: str | None = None) -> Response:
    found, next = access.queries.unknown(after, CARDS)
    return page(request, "unknown", cards=_cards(access, found), next=next)


@router.get("/bulk")
def bulk_page(request: Request, access: Granted, after: str | None = None) -> Response:
    found, next = access.queries.search(Filter(bulk=True), after, CARDS)
    runs = [(view_of(turn, call), access.queries.progress(turn.ref(call))) for turn, call in found]
    return page(request, "bulk", runs=runs, next=next)


@router.get("/calls/{ref}")
def call_page(request: Request, access: Granted, ref: Ref, status: State | None = None, start: Start = 0) -> Response:
    turn, call = access.queries.call(ref)
    items = access.queries.items(ref, status, start, ROWS + 1) if call.frozen else []
    return page(
        request,
        "call",
        card=_cards(access, [(turn, call)])[0],
        turn=turn,
        entries=access.queries.history(turn, call),
        progress=access.queries.progress(ref) if call.frozen else None,
        items=[(item.index, item.call) for item in items],
        item_status=status,
        rows=ROWS,
    )


@router.get("/turns/{id}")
def turn_page(request: Request, access: Granted, id: TurnId, start: Start = 0) -> Response:
    turn = access.queries.turn(id)
    tracks, length = timeline.lay_out(turn, access.queries.history(turn), time.time())
    shown = [(view_of(turn, call), tracks[call.position]) for call in turn.calls[start : start + ROWS]]
    next = start + ROWS if start + ROWS < len(turn.calls) else None
    return page(request, "turn", turn=turn, tracks=shown, length=length, next=next)


@router.post("/calls/{ref}/approve")
def approve_form(
    access: Granted, ref: Ref, read: Annotated[bool, Form()] = False, version: Annotated[int, Form()] = 0
) -> Response:
    # Someone who may not decide on this call is told that, by `decide`.
    if not read and not access.queries.objection(*access.queries.call(ref)):
        raise InvalidRequest('Go back and tick "I have read this": it keeps a stray tap from approving a call.')
    access.run(commands.decide(access.caller, ref, True, "", version))
    return _decided(ref)


@router.post("/calls/{ref}/deny")
def deny_form(access: Granted, ref: Ref, reason: Explanation = "") -> Response:
    if not reason:
        raise InvalidRequest("Go back and give a reason: it is passed on to the assistant that asked.")
    access.run(commands.decide(access.caller, ref, False, reason))
    return _decided(ref)


@router.post("/calls/{ref}/resolve")
def resolve_form(
    access: Granted, ref: Ref, outcome: Annotated[Literal["succeeded", "failed"], Form()], note: Explanation = ""
) -> Response:
    if not note:
        raise InvalidRequest("Go back and say how you know: it is kept in the audit trail.")
    access.run(commands.resolve(access.caller, ref, outcome == "succeeded", None, note))
    return _decided(ref)


def _decided(ref: str) -> Response:
    """The call's own page says what was decided, and by whom."""
    return RedirectResponse(f"/calls/{ref}", 303)


def _cards(access: Access, found: list[Found]) -> list[Card]:
    return [Card(view_of(turn, call), access.queries.objection(turn, call)) for turn, call in found]
