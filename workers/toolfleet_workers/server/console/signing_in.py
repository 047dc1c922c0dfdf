"""The sign-in page, and signing in with a token."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from toolfleet_workers.ledger.sessions import Person
from toolfleet_workers.ledger.tokens import Token
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.server.access import backend_of
from toolfleet_workers.server.console import sessions
from toolfleet_workers.server.console.rendering import page
from toolfleet_workers.service import signing_in

router = APIRouter(route_class=sessions.OpenRoute)

#: A path on this server, other than the sign-in's own. Browsers read `//host` and `/\host` as other sites.
_OWN_PATH = re.compile(r"/(?!log(in|out))[a-z?][!-~]{0,2000}")


@router.get("/login")
def sign_in_form(request: Request, next: str = "/", ended: bool = False) -> Response:
    if not ended and sessions.admit(request):  # in another tab
        return _go_on(next)
    complaint = "Your session had ended, so nothing was decided. Sign in and try again." if ended else None
    return form(request, next, complaint)


@router.post("/login")
def sign_in(request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/") -> Response:
    secure, backend = sessions.is_secure(request), backend_of(request)
    try:
        found = signing_in.token_for_console(backend.database, backend.registry.name, token.strip())
    except Forbidden as refusal:
        return form(request, next, None, 403, str(refusal))
    return signed_in(request, found, sessions.SESSION_SECONDS, secure, next)


def form(
    request: Request, next: str, complaint: str | None, status: int = 200, bad_token: str | None = None
) -> Response:
    has_provider = request.app.state.oidc is not None
    return page(request, "login", status, next=next, complaint=complaint, bad_token=bad_token, provider=has_provider)


def signed_in(request: Request, owner: Token | Person, seconds: int, secure: bool, next: str) -> Response:
    backend = backend_of(request)
    secret = signing_in.sign_in(backend.database, backend.registry.name, owner, seconds, sessions.secret_of(request))
    response = _go_on(next)
    sessions.set_cookie(request, response, secret, seconds, secure)
    return response


def _go_on(next: str) -> Response:
    return RedirectResponse(next if _OWN_PATH.fullmatch(next) else "/", 303)
