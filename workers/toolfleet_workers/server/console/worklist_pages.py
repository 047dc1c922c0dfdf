"""The lists that people work through: the approval inbox, outcomes in doubt, and pending calls."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server.access import Access, Granted
from toolfleet_workers.server.console import forms, sessions
from toolfleet_workers.server.console.cards import cards
from toolfleet_workers.server.console.rendering import page
from toolfleet_workers.service.worklists import MOST_COUNTED, Wanted, Worklist, Worklists

router = APIRouter(route_class=sessions.SessionRoute)

CARDS = 20


class Asked(BaseModel):
    show: Literal["", "all", "contradicted", "undos"] = ""
    after: str | None = None
    #: The calls that the reader has had before them. Each stays in its place, to show what became of it.
    keep: list[str] = []


@router.get("/")
def approvals_page(request: Request, access: Granted, asked: Annotated[Asked, Query()]) -> Response:
    if access.caller.purposes.isdisjoint((Purpose.VIEW, Purpose.APPROVE)):
        return RedirectResponse("/overview", 303)
    tabs = {"": Wanted("approvals")}
    if Purpose.APPROVE in access.caller.purposes:
        tabs["all"] = Wanted("approvals", everyones=True)
    return _list(request, access, asked, "approvals", tabs)


@router.get("/unknown")
def unknown_page(request: Request, access: Granted, asked: Annotated[Asked, Query()]) -> Response:
    tabs = {"": Wanted("unknown"), "contradicted": Wanted("contradicted"), "undos": Wanted("undos")}
    return _list(request, access, asked, "unknown", tabs)


@router.get("/pending")
def pending_page(request: Request, access: Granted, asked: Annotated[Asked, Query()]) -> Response:
    return _list(request, access, asked, "pending", {"": Wanted("pending")})


def _list(request: Request, access: Access, asked: Asked, template: str, tabs: dict[str, Wanted]) -> Response:
    lists = Worklists(access.backend.database, access.backend.registry, access.caller)
    fields = forms.Fields(request.query_params)
    filters = {name: fields.text(name) or fields.given.get(name, "") for name in ("text", "tool", "tenant")}
    show, errors = asked.show if asked.show in tabs else "", fields.errors
    wanted = Wanted(tabs[show].name, filters["text"], filters["tool"], filters["tenant"], tabs[show].everyones)
    listed = Worklist([], None, None) if errors else lists.page(wanted, asked.after, CARDS, asked.keep[-2 * CARDS :])
    counts = {name: _shown(lists.count(tab)) for name, tab in tabs.items()}
    matching = _shown(lists.count(wanted)) if any(filters.values()) and not errors else None
    return page(
        request,
        template,
        422 if errors else 200,
        cards=cards(access, listed.found),
        listed=listed,
        counts=counts,
        matching=matching,
        filters=filters,
        show=show,
        errors=errors,
        is_contradicted=template == "approvals" and lists.count(Wanted("contradicted")) > 0,
    )


def _shown(count: int) -> str:
    return f"{MOST_COUNTED}+" if count > MOST_COUNTED else str(count)
