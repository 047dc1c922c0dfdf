"""The list of calls, and searching it."""

from datetime import datetime, time, timedelta

from fastapi import APIRouter, Request, Response

from toolfleet_contracts import InvalidRequest, NotFound, State
from toolfleet_workers.ledger.audit import Filter
from toolfleet_workers.server.access import Granted
from toolfleet_workers.server.console import sessions
from toolfleet_workers.server.console.forms import Fields
from toolfleet_workers.server.console.rendering import page, zone_of
from toolfleet_workers.service.searching import LONGEST_TEXT, Results

router = APIRouter(route_class=sessions.SessionRoute)

ROWS = 50


@router.get("/calls")
def search_page(request: Request, access: Granted, after: str | None = None) -> Response:
    fields, results = Fields(request.query_params), Results([], None, None)
    text, wanted = fields.text("q", LONGEST_TEXT) or "", _filter(request, fields)
    if not fields.errors:
        try:
            results = access.queries.find(wanted, text, after, ROWS)
        except (InvalidRequest, NotFound):
            fields.errors["after"] = "This link to older calls is not valid. Search again to start from the newest."
    return page(
        request,
        "search",
        422 if fields.errors else 200,
        q=fields.given.get("q"),
        given=fields.given,
        errors=fields.errors,
        results=results,
        is_first=not after,
        states=[("", "any"), *((state, state.replace("_", " ")) for state in State)],
    )


def _filter(request: Request, fields: Fields) -> Filter:
    """The days are the reader's, and both are included."""
    first, last, zone = fields.day("since"), fields.day("until"), zone_of(request)
    if first and last and last < first:
        fields.errors["until"] = "This day is before the first one."
    state = fields.choice("state", list(State))
    return Filter(
        tenant=fields.text("tenant"),
        actor=fields.text("actor"),
        conversation=fields.text("conversation"),
        tool=fields.text("tool"),
        code=fields.text("code"),
        state=State(state) if state else None,
        since=datetime.combine(first, time.min, zone) if first else None,
        until=datetime.combine(last + timedelta(days=1), time.min, zone) if last else None,
        grouped=True,
    )
