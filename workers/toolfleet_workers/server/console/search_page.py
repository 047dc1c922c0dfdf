"""The list of calls, and searching it."""

from datetime import UTC, date, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, model_validator

from toolfleet_contracts import State
from toolfleet_contracts.text import Label
from toolfleet_workers.ledger.audit import Filter
from toolfleet_workers.server.access import Granted
from toolfleet_workers.server.console import sessions
from toolfleet_workers.server.console.rendering import page

router = APIRouter(route_class=sessions.SessionRoute)

ROWS = 50


class Search(BaseModel):
    state: State | None = None
    tool: Label | None = None
    actor: Label | None = None
    tenant: Label | None = None
    conversation: Label | None = None
    code: Label | None = None
    since: date | None = None
    after: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value != ""}


@router.get("/calls")
def search_page(request: Request, access: Granted, query: Annotated[Search, Query()]) -> Response:
    since = datetime.combine(query.since, datetime.min.time(), UTC) if query.since else None
    wanted = Filter(**query.model_dump(exclude={"since", "after"}), since=since)
    found, next = access.queries.search(wanted, query.after, ROWS)
    given = query.model_dump(mode="json", exclude={"after"}, exclude_none=True)
    return page(request, "search", found=found, next=next, given=given, states=State)
