"""Finding calls, and deciding on them."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.concurrency import run_in_threadpool

from toolfleet_contracts import Progress, State
from toolfleet_contracts.arguments import to_text
from toolfleet_workers.ledger.audit import Filter
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.server import exact_json
from toolfleet_workers.server.access import Access, Granted
from toolfleet_workers.server.api.gate import Json, TokenRoute
from toolfleet_workers.server.api.shapes import (
    Approving,
    CallBody,
    CallPage,
    Confirmation,
    Decision,
    History,
    ItemPage,
    Paging,
    Ref,
    Resolution,
    Search,
    SearchPage,
    call_body,
)
from toolfleet_workers.service import commands
from toolfleet_workers.service.queries import Page

router = APIRouter(route_class=TokenRoute, tags=["calls"])


@router.get("/approvals", response_model=CallPage)
def list_approvals(access: Granted, query: Annotated[Paging, Query()]) -> Response:
    """The calls that the token's holder may decide on, oldest first. A token to view gets all that wait."""
    return _listed(access, access.queries.inbox(query.after, query.limit))


@router.get("/calls", response_model=SearchPage)
def search_calls(access: Granted, query: Annotated[Search, Query()]) -> Response:
    """Calls, newest first. With `q`, a bulk call's items are listed under it."""
    wanted = Filter(**query.model_dump(exclude={"q", "after", "limit"}), grouped=bool(query.q.strip()))
    matches, next, looked_back_to, _ = access.queries.find(wanted, query.q, query.after, query.limit)
    calls = [call_body(view) for view in access.queries.views([match.found for match in matches])]
    for body, match in zip(calls, matches, strict=True):
        if match.items:
            body["matching_items"] = [
                {"index": index, "call": call_body(view_of(*item))} for index, item in match.items
            ]
    return Json({"calls": calls, "next": next, "looked_back_to": looked_back_to and looked_back_to.isoformat()})


@router.get("/calls/{ref}", response_model=CallBody)
def get_call(access: Granted, ref: Ref) -> Response:
    """One call, with its whole output."""
    return Json(call_body(access.queries.with_whole_output(*access.queries.call(ref))))


@router.get("/calls/{ref}/history", response_model=History)
def get_history(access: Granted, ref: Ref) -> Response:
    """A call's audit trail."""
    entries = access.queries.history(*access.queries.call(ref))
    return Json({"events": [{"at": e.at.isoformat(), "what": e.what, "detail": e.detail} for e in entries]})


@router.get("/calls/{ref}/progress")
def get_progress(access: Granted, ref: Ref) -> Progress:
    """How far a bulk call has come."""
    return access.queries.progress(ref)


@router.get("/calls/{ref}/items", response_model=ItemPage)
def list_items(
    access: Granted,
    ref: Ref,
    status: State | None = None,
    start: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Response:
    """A bulk call's items, from the index `start`. An empty page is the end."""
    found = access.queries.items(ref, status, start, limit)
    items = [{"index": item.index, "call": call_body(item.call)} for item in found]
    return Json({"items": items})


@router.post("/calls/{ref}/approve", response_model=CallBody)
async def approve_call(access: Granted, ref: Ref, body: Approving | None = None) -> Response:
    """Let a call run. The approver is the token's holder. Sending it twice is safe."""
    body = body or Approving()
    decision = commands.decide(access.caller, ref, True, body.reason, body.version)
    if body.arguments is None:
        return Json(call_body(await run_in_threadpool(access.run, decision)))
    changes = to_text(exact_json.dumps(body.arguments))
    return Json(call_body(await access.edit(ref, changes, body.reason, body.version or 0)))


@router.post("/calls/{ref}/confirm", response_model=CallBody)
def confirm_call(access: Granted, ref: Ref, body: Confirmation) -> Response:
    """Pass on the yes or no of the call's own actor, with a token that submits."""
    access.require_to_confirm(body.actor, ref)
    return Json(call_body(access.run(commands.confirm(body.actor, ref, body.confirmed, body.reason, body.version))))


@router.post("/calls/{ref}/deny", response_model=CallBody)
def deny_call(access: Granted, ref: Ref, body: Decision | None = None) -> Response:
    """Refuse a call. The model is shown the reason."""
    return Json(call_body(access.run(commands.decide(access.caller, ref, False, body.reason if body else ""))))


@router.post("/calls/{ref}/resolve", response_model=CallBody)
def resolve_call(access: Granted, ref: Ref, body: Resolution) -> Response:
    """Settle an unknown call or undo, or a contradicted result, once you have looked upstream."""
    resolution = commands.resolve(access.caller, ref, body.succeeded, body.output, body.note, body.contradiction)
    return Json(call_body(access.run(resolution)))


def _listed(access: Access, page: Page) -> Response:
    return Json({"calls": list(map(call_body, access.queries.views(page.found))), "next": page.next})
