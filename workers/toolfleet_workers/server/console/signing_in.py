"""The routes that are open: the sign-in form."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from toolfleet_workers.ledger import tokens
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server.access import backend_of
from toolfleet_workers.server.console import sessions
from toolfleet_workers.server.console.rendering import page

router = APIRouter(route_class=sessions.OpenRoute)

#: A path on this server. Browsers read `//host` and `/\host` as other sites.
_OWN_PATH = re.compile(r"/[a-z][!-~]{0,2000}")


@router.get("/login")
def sign_in_form(request: Request, next: str = "/", ended: bool = False) -> Response:
    complaint = "Your session had ended, so nothing was decided. Sign in and try again." if ended else None
    return page(request, "login", next=next, complaint=complaint)


@router.post("/login")
def sign_in(request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/") -> Response:
    sessions.is_secure(request)  # refuses plain HTTP before a session exists
    backend = backend_of(request)
    with backend.database.direct() as tx:
        found = tokens.find(tx, backend.registry.name, token.strip())
    if not found or found.purpose not in (Purpose.APPROVE, Purpose.VIEW):
        complaint = (
            "That token is for a program that submits calls. The console takes one to approve or to view."
            if found
            else "That token is unknown, has expired or was revoked."
        )
        return page(request, "login", 403, next=next, complaint=complaint)
    with backend.database.transaction() as tx:
        tokens.close_session(tx, sessions.secret_of(request))
        secret = tokens.open_session(tx, found, sessions.SESSION_SECONDS)
    response = RedirectResponse(next if _OWN_PATH.fullmatch(next) else "/", 303)
    sessions.set_cookie(request, response, secret)
    return response
