"""Deciding on several calls at once. Each is shown whole first, and approved only as it was shown."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field, StringConstraints

from toolfleet_contracts import NotAllowed, NotFound
from toolfleet_workers.server.access import Access
from toolfleet_workers.server.console import forms, sessions
from toolfleet_workers.server.console.cards import cards
from toolfleet_workers.server.console.decisions import NO_REASON
from toolfleet_workers.server.console.forms import Reader
from toolfleet_workers.server.console.rendering import page
from toolfleet_workers.service import commands

router = APIRouter(route_class=sessions.SessionRoute)

_MOST = 60

#: A call's ref, a colon, and the version of its arguments that was shown.
Shown = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}-[0-9]{1,9}:[0-9]{1,3}$")]


class Typed(BaseModel):
    decision: Literal["approve", "deny"]
    shown: list[Shown] = Field(min_length=1, max_length=_MOST)
    back: str = "/"
    read: bool = False
    reason: str = ""


@router.get("/review")
def review_page(
    request: Request, access: Reader, ref: Annotated[list[str] | None, Query(max_length=_MOST)] = None, back: str = "/"
) -> Response:
    return _show(request, access, ref or [], back)


@router.post("/review")
def review_form(request: Request, access: Reader, typed: Annotated[Typed, Form()]) -> Response:
    versions = {ref: int(version) for ref, version in (each.split(":") for each in typed.shown)}
    if approve := typed.decision == "approve":
        errors = {} if typed.read else {"read": "Tick this first: it keeps a stray tap from approving them."}
    else:
        errors = forms.check_words("reason", typed.reason, NO_REASON)
    if errors:
        return _show(request, access, list(versions), typed.back, 422, errors=errors, reason=typed.reason)
    refusals = {}
    for ref, version in versions.items():
        try:
            access.run(commands.decide(access.caller, ref, approve, typed.reason.strip(), version))
        except (NotAllowed, NotFound) as refusal:
            refusals[ref] = str(refusal)
    if refusals:
        return _show(request, access, list(versions), typed.back, 409, refusals=refusals)
    return RedirectResponse(forms.return_to(typed.back, *versions), 303)


def _show(
    request: Request,
    access: Access,
    refs: Sequence[str],
    back: str,
    status: int = 200,
    *,
    errors: forms.Errors | None = None,
    refusals: dict[str, str] | None = None,
    reason: str = "",
) -> Response:
    found = []
    for ref in dict.fromkeys(refs):
        with suppress(NotFound):
            found.append(access.queries.call(ref))
    shown = cards(access, found)
    return page(
        request,
        "review",
        status,
        cards=shown,
        open=[card for card in shown if card.may_be_approved and access.caller.id not in card.approvers],
        back=back,
        errors=errors or {},
        refusals=refusals or {},
        reason=reason,
    )
