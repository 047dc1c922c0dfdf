"""Approving a call with some of its arguments changed.

It has a page of its own, so that nobody types a new amount and then presses a button that approves the old one.
"""

import json
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Form, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from toolfleet_contracts import InvalidRequest, NotAllowed
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.server import exact_json
from toolfleet_workers.server.access import Access
from toolfleet_workers.server.api.shapes import Ref
from toolfleet_workers.server.console import forms, sessions
from toolfleet_workers.server.console.call_page import show_call
from toolfleet_workers.server.console.cards import Card, cards
from toolfleet_workers.server.console.decisions import Typed
from toolfleet_workers.server.console.forms import Reader
from toolfleet_workers.server.console.rendering import page

router = APIRouter(route_class=sessions.SessionRoute)

#: How the name of an argument's field starts. The rest is the argument's own name in hex, which may be any text.
_PREFIX = "argument-"


class Field(NamedTuple):
    argument: str
    text: str
    #: Whether it is typed as it reads. Anything else is typed as JSON, since a browser alters line breaks.
    is_plain: bool


@router.get("/calls/{ref}/edit")
def edit_page(request: Request, access: Reader, ref: Ref, back: str = "") -> Response:
    card = _card(access, ref)
    return _show(request, card, back) if card.editable_arguments else RedirectResponse(f"/calls/{ref}", 303)


@router.post("/calls/{ref}/edit")
async def edit_form(request: Request, access: Reader, ref: Ref, typed: Annotated[Typed, Form()]) -> Response:
    card, sent = await run_in_threadpool(_card, access, ref), await request.form()
    fields = _fields(card)
    changes, errors = _changes(fields, sent)
    if not typed.read:
        errors["read"] = "Tick this first: it keeps a stray tap from approving a call."
    status, refusal = 422, None
    is_repeated = access.caller.id in card.approvers and not card.awaits_approval
    if not is_repeated and any(name.startswith(_PREFIX) and name not in fields for name in sent):
        # Going on would approve the call without a change that was typed.
        status, refusal = (403, card.objection) if card.objection else (409, "You cannot make this edit now.")
    elif not errors:
        try:
            await access.edit(ref, changes, "", typed.version)
        except (NotAllowed, InvalidRequest) as error:
            status, refusal = 403 if isinstance(error, Forbidden) else 409, str(error)
        else:
            return RedirectResponse(forms.return_to(typed.back, ref), 303)
        card = await run_in_threadpool(_card, access, ref)
    if not card.editable_arguments:
        return await run_in_threadpool(show_call, request, access, ref, status, refusal=refusal)
    # What was typed over an earlier version would undo another person's edit.
    kept = sent if typed.version == card.view.version else {}
    return _show(request, card, typed.back, status, kept, errors, refusal)


def _card(access: Access, ref: str) -> Card:
    return cards(access, [access.queries.call(ref)])[0]


def _fields(card: Card) -> dict[str, Field]:
    """Returns the form's fields by their names."""
    fields = {}
    for argument, value in card.editable_arguments.items():
        is_plain = isinstance(value, str) and value.isprintable()
        fields[_PREFIX + argument.encode().hex()] = Field(
            argument, value if is_plain else exact_json.dumps(value), is_plain
        )
    return fields


def _changes(fields: Mapping[str, Field], sent: Mapping[str, object]) -> tuple[str, forms.Errors]:
    """Returns the changed arguments as a JSON object, in which numbers have the digits that were typed."""
    members, errors = [], {}
    for name, field in fields.items():
        if (text := str(sent.get(name, field.text))) == field.text:
            continue
        text = json.dumps(text) if field.is_plain else text
        try:
            exact_json.loads(text)
        except ValueError:
            errors[name] = 'Write a number like 1250.50, a text in "double quotes", or other JSON.'
        members.append(f"{json.dumps(field.argument)}:{text}")
    return f"{{{','.join(members)}}}", errors


def _show(
    request: Request,
    card: Card,
    back: str,
    status: int = 200,
    typed: Mapping[str, object] | None = None,
    errors: forms.Errors | None = None,
    refusal: str | None = None,
) -> Response:
    shown = {"fields": _fields(card), "typed": typed or {}, "errors": errors or {}, "refusal": refusal}
    return page(request, "edit", status, card=card, back=back, **shown)
