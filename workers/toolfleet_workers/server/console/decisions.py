"""The forms that approve, deny or resolve one call. One that is not carried out comes back on the call's own page."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from toolfleet_contracts import CallView, NotAllowed
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.server import exact_json
from toolfleet_workers.server.access import Access
from toolfleet_workers.server.api.shapes import Ref
from toolfleet_workers.server.console import forms, sessions
from toolfleet_workers.server.console.call_page import show_call
from toolfleet_workers.server.console.forms import Reader
from toolfleet_workers.service import commands

router = APIRouter(route_class=sessions.SessionRoute)

NO_REASON = "Give a reason: it is passed on to the assistant that asked."


class Typed(BaseModel):
    #: The list that the form was in.
    back: str = ""
    read: bool = False
    version: int = 0
    reason: str = ""
    outcome: str = ""
    output: str = ""
    note: str = ""
    contradiction: bool = False


@router.post("/calls/{ref}/approve")
def approve_form(request: Request, access: Reader, ref: Ref, typed: Annotated[Typed, Form()]) -> Response:
    errors = {} if typed.read else {"read": "Tick this first: it keeps a stray tap from approving a call."}
    return _carry_out(
        request, access, ref, typed, errors, lambda: commands.decide(access.caller, ref, True, "", typed.version)
    )


@router.post("/calls/{ref}/deny")
def deny_form(request: Request, access: Reader, ref: Ref, typed: Annotated[Typed, Form()]) -> Response:
    errors, reason = forms.check_words("reason", typed.reason, NO_REASON), typed.reason.strip()
    return _carry_out(request, access, ref, typed, errors, lambda: commands.decide(access.caller, ref, False, reason))


@router.post("/calls/{ref}/resolve")
def resolve_form(request: Request, access: Reader, ref: Ref, typed: Annotated[Typed, Form()]) -> Response:
    errors = forms.check_words("note", typed.note, "Say how you know: it is kept in the audit trail.")
    stands, output = typed.outcome == "succeeded", None
    if typed.outcome not in ("succeeded", "failed"):
        errors["outcome"] = "Choose what you found."
    elif typed.output.strip() and not stands:
        errors["output"] = "Only a call that took effect has an output. Empty this, or change your answer."
    try:
        output = _output_of(typed.output.strip())
    except ValueError:
        errors["output"] = 'This starts like JSON but is not valid. Write plain text, or JSON such as {"id": "R-7"}.'
    return _carry_out(
        request,
        access,
        ref,
        typed,
        errors,
        lambda: commands.resolve(access.caller, ref, stands, output, typed.note.strip(), typed.contradiction),
    )


def _output_of(text: str) -> Any:
    """A clerk's `00123` or `12.50` stays text. Only an object or a list is read as JSON."""
    return exact_json.loads(text) if text.startswith(("{", "[")) else text or None


def _carry_out(
    request: Request,
    access: Access,
    ref: str,
    typed: Typed,
    errors: forms.Errors,
    command: Callable[[], Change[CallView]],
) -> Response:
    # Someone who may not decide on this call is told that, by the command.
    if errors and not access.queries.objection(*access.queries.call(ref)):
        return show_call(request, access, ref, 422, errors=errors, typed=typed.model_dump())
    try:
        access.run(command())
    except NotAllowed as refusal:
        status = 403 if isinstance(refusal, Forbidden) else 409
        return show_call(request, access, ref, status, typed=typed.model_dump(), refusal=str(refusal))
    return RedirectResponse(forms.return_to(typed.back, ref), 303)
