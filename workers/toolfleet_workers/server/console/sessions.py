"""The session cookie, and the defences against requests that another site has forged."""

import hmac
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode, urlsplit

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from toolfleet_workers.ledger import sessions
from toolfleet_workers.ledger.sessions import Person
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server import bodies
from toolfleet_workers.server.access import Access, backend_of
from toolfleet_workers.server.problems import Refusal, forbidden

SESSION_SECONDS = 12 * 3600

#: The only paths for someone who may operate and do nothing else.
_WITHOUT_CALLS = ("/overview", "/logout")
_FORM_BYTES = 256 * 1024
_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1"})

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def is_secure(request: Request) -> bool:
    """Whether the browser that sent this form is on HTTPS. Plain HTTP is allowed on loopback alone.

    The browser's own `Origin` says so through any proxy, so no forwarded header has to be trusted.
    """
    origin = request.headers.get("origin", f"http://{request.headers.get('host', '')}")
    if origin.startswith("https://"):
        return True
    if is_loopback(origin) and is_loopback(f"//{request.headers.get('host', '')}"):
        return False
    raise forbidden("The console needs HTTPS, except on localhost. Open it at an https:// address.")


def set_cookie(request: Request, response: Response, secret: str, seconds: int, secure: bool) -> None:
    """Lax lets a link from a chat or an email open a call."""
    response.set_cookie(cookie_name(request, secure), secret, seconds, secure=secure, httponly=True, samesite="lax")


def secret_of(request: Request) -> str:
    secret = request.cookies.get(cookie_name(request, True))
    if not secret and is_loopback(f"//{request.headers.get('host', '')}"):
        secret = request.cookies.get(cookie_name(request, False))
    return secret or ""


def cookie_name(request: Request, secure: bool) -> str:
    # A sibling domain cannot set a __Host- cookie. Ports share cookies, so each fleet has its own.
    return f"{'__Host-' if secure else ''}toolfleet-{backend_of(request).registry.name}"


def is_loopback(url: str) -> bool:
    try:
        return urlsplit(url).hostname in _LOOPBACK
    except ValueError:
        return False


async def _receive_form(request: Request) -> Request:
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    ours = site == "same-origin" if site else not origin or origin.partition("://")[2] == request.headers.get("host")
    if not ours:
        raise forbidden("This form was sent from another site, so nothing was done.")
    return await bodies.receive(request, "application/x-www-form-urlencoded", _FORM_BYTES, "the most for a form")


class OpenRoute(APIRoute):
    """Needs no session. A form must still come from the console's own pages."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            return await handle(await _receive_form(request) if request.method == "POST" else request)

        return guarded


class SessionRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            if not await run_in_threadpool(admit, request):
                return _to_sign_in(request)
            await run_in_threadpool(request.state.access.count_request)
            reads_calls = request.state.access.caller.purposes & {Purpose.VIEW, Purpose.APPROVE}
            if not (reads_calls or self.path.startswith(_WITHOUT_CALLS)):
                if self.path == "/":
                    return RedirectResponse("/overview", 303)
                raise forbidden("You may operate this fleet, but not read its calls.")
            if request.method == "POST":
                request = await _receive_form(request)
                given = str((await request.form()).get("csrf", ""))
                if not hmac.compare_digest(given.encode(), request.state.csrf.encode()):
                    raise Refusal(403, "FORBIDDEN", "This form is from an earlier session. Reload it and try again.")
            return await handle(request)

        return guarded


def admit(request: Request) -> bool:
    """Gives the request the access of its session, and returns whether it has one."""
    backend, secret = backend_of(request), secret_of(request)
    if not (owner := secret and backend.database.query(sessions.owner_of, backend.registry.name, secret)):
        return False
    request.state.access = Access.of_person(backend, owner) if isinstance(owner, Person) else Access(backend, owner)
    # Derived from the session, so every replica agrees on it without a shared key.
    request.state.csrf = hmac.new(secret.encode(), b"csrf", "sha256").hexdigest()
    return True


def end(request: Request, response: Response) -> None:
    with backend_of(request).database.transaction() as tx:
        sessions.end(tx, secret_of(request))
    set_cookie(request, response, "", 0, is_secure(request))


def _to_sign_in(request: Request) -> Response:
    path, query = request.scope["path"], request.scope["query_string"].decode("latin-1")
    if request.method == "POST":
        ref = request.path_params.get("ref")
        back = f"/calls/{ref}" if ref else "/overview" if path.startswith("/overview") else "/"
        then = {} if path == "/logout" else {"next": back, "ended": "true"}
    else:
        then = {"next": f"{path}?{query}" if query else path} if path != "/" else {}
    return RedirectResponse(f"/login?{urlencode(then)}" if then else "/login", 303)
