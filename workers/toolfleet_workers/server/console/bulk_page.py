"""The list of bulk calls, and downloading or retrying the items of one."""

import time
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse, StreamingResponse

from toolfleet_contracts import InvalidRequest, State
from toolfleet_workers.ledger.audit import Filter, Found
from toolfleet_workers.lifecycle.verdicts import verdict
from toolfleet_workers.server.access import Access
from toolfleet_workers.server.api.shapes import Ref
from toolfleet_workers.server.console import forms, sessions, spreadsheet
from toolfleet_workers.server.console.call_page import show_call
from toolfleet_workers.server.console.forms import Reader
from toolfleet_workers.server.console.rendering import page
from toolfleet_workers.service import bulk_items, commands

router = APIRouter(route_class=sessions.SessionRoute)

RUNS = 20

_COLUMNS = ("item", "page", "status", "code", "message", "request_id", "arguments", "output")


@router.get("/bulk")
def bulk_page(request: Request, access: Reader, after: Ref | None = None) -> Response:
    listed = access.queries.search(Filter(bulk=True), after, RUNS)
    runs = [(turn, call, access.queries.progress(turn.ref(call))) for turn, call in listed.found]
    return page(request, "bulk", runs=runs, next=listed.next, after=after)


@router.get("/calls/{ref}/items.csv")
def download_items(access: Reader, ref: Ref, status: State | None = None, code: str = "") -> Response:
    fields = forms.Fields({"code": code})
    if code and not fields.text("code", exact=True):
        raise InvalidRequest(fields.errors["code"])
    found = bulk_items.scan(access.backend.database, access.queries, ref, status, code)
    headers = {"Content-Disposition": f'attachment; filename="items-{ref}.csv"'}
    return StreamingResponse(spreadsheet.chunks(_COLUMNS, _rows(found)), media_type="text/csv", headers=headers)


@router.post("/calls/{ref}/retry")
async def retry_form(request: Request, access: Reader, ref: Ref, sure: Annotated[bool, Form()] = False) -> Response:
    if refused := await run_in_threadpool(_refusal_to_retry, request, access, ref, sure):
        return refused
    asked = await run_in_threadpool(access.run, commands.ask_for_retry(access.caller, ref))
    # Only a worker has the code that admits the new turn. It is checked and approved like any other.
    await access.backend.client.retry_failed(ref, actor=asked.actor)
    return RedirectResponse(f"/calls/{ref}#items", 303)


def _refusal_to_retry(request: Request, access: Access, ref: str, sure: bool) -> Response | None:
    turn, call = access.queries.call(ref)
    if why := access.queries.objection(turn, call):
        return show_call(request, access, ref, 403, refusal=why)
    if why := bulk_items.why_not_retried(access.queries, turn, call):
        return show_call(request, access, ref, 409, refusal=why)
    return None if sure else show_call(request, access, ref, 422, errors={"sure": "Tick this first."})


def _rows(found: Iterator[Found]) -> Iterator[tuple[int | str | None, ...]]:
    now = time.time()
    for turn, item in found:
        about = (bulk_items.index_of(turn, item) + 1, f"/calls/{turn.ref(item)}", verdict(item, now).label)
        yield (*about, item.code, item.message, item.request_id, item.shown_arguments, item.output)
