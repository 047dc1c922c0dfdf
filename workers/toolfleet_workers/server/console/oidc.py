"""Signing in through an OpenID Connect provider: the code flow, with PKCE, state and nonce.

What a sign-in must remember is in a cookie that is named after its state. So any replica can finish it, only the
browser that began it can, and each tab has its own. Authlib is imported only if a provider is configured.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from toolfleet_contracts import ConfigurationError, NotFound
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.server.access import backend_of
from toolfleet_workers.server.console import claims, sessions
from toolfleet_workers.server.console.signing_in import form, signed_in
from toolfleet_workers.server.problems import Refusal
from toolfleet_workers.settings import Settings

log = logging.getLogger("toolfleet.server")

router = APIRouter(route_class=sessions.OpenRoute)

CALLBACK = "/login/oidc/callback"
_SECONDS_TO_SIGN_IN = 900
#: Proxies allow about 8 KB of cookies, so only a few sign-ins may be under way, each with a short path to go on to.
_AT_ONCE, _LONGEST_NEXT = 5, 400
_ERROR_CODE = re.compile(r"[a-z_]{1,40}")


def client_for(settings: Settings) -> Any:
    """Returns Authlib's client for the provider, or None if there is no provider. It sends nothing yet."""
    names = ("oidc_issuer", "oidc_client_id", "oidc_console_url")
    missing = [f"TOOLFLEET_{name.upper()}" for name in names if not getattr(settings, name)]
    if len(missing) == len(names):
        return None
    if missing:
        raise ConfigurationError(f"Sign-in by OpenID Connect also needs {' and '.join(missing)}.")
    issuer, console = str(settings.oidc_issuer), str(settings.oidc_console_url)
    for name, url in (("ISSUER", issuer), ("CONSOLE_URL", console)):
        if not re.match(r"https://\w", url) and not (url.startswith("http://") and sessions.is_loopback(url)):
            raise ConfigurationError(f"TOOLFLEET_OIDC_{name} must start with https://, except on localhost.")
    if not re.fullmatch(r"\w+://[^/?#]+/?", console):
        raise ConfigurationError("TOOLFLEET_OIDC_CONSOLE_URL has no path: it is like https://fleet.example.com.")
    if not all(map(find_spec, ("authlib", "httpx2"))):
        raise ConfigurationError(
            'OpenID Connect needs an extra. In your clone of toolfleet, run: pip install ".[oidc]"'
        )
    from authlib.integrations.starlette_client import OAuth

    logging.getLogger("authlib").setLevel(logging.INFO)  # its debug lines hold the code verifier
    scopes = " ".join(dict.fromkeys(["openid", *settings.oidc_scopes.split()]))
    return OAuth().register(
        "provider",
        client_id=settings.oidc_client_id,
        client_secret=settings.oidc_client_secret,
        server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={"scope": scopes, "code_challenge_method": "S256", "timeout": 10},
    )


@router.get("/login/oidc")
async def begin_sign_in(request: Request, next: str = "/") -> Response:
    client, (prefix, secure) = _client(request), _cookies(request)
    try:
        with _asking_the_provider():
            begun = await client.create_authorization_url(_redirect_uri(request))
    except Refusal as refusal:
        return form(request, next, str(refusal), refusal.status)
    response = RedirectResponse(begun["url"], 303)
    for name in [name for name in request.cookies if name.startswith(prefix)][: 1 - _AT_ONCE]:
        response.delete_cookie(name, secure=secure)
    then = next if len(next) <= _LONGEST_NEXT else "/"
    kept = urlencode({"nonce": begun["nonce"], "verifier": begun["code_verifier"], "next": then})
    response.set_cookie(prefix + begun["state"], kept, _SECONDS_TO_SIGN_IN, secure=secure, httponly=True)
    return response


@router.get(CALLBACK)
async def finish_sign_in(request: Request, state: str = "", code: str = "", error: str = "") -> Response:
    """A failure shows the sign-in page, and never goes back to the provider by itself. So there can be no loop."""
    client, (prefix, secure), settings = _client(request), _cookies(request), backend_of(request).settings
    kept = dict(parse_qsl(request.cookies.get(prefix + state, "")))
    if not kept.keys() >= {"nonce", "verifier"}:
        if await run_in_threadpool(sessions.admit, request):  # the back button has led here
            return RedirectResponse("/", 303)
        where = f"{settings.oidc_console_url}, with cookies allowed"
        return form(request, "/", f"That sign-in is over, or was begun elsewhere. Start again at {where}.", 400)
    next = kept.get("next", "/")
    try:
        if error or not code:
            raise Forbidden(f"Your identity provider did not sign you in{_told(error)}.")
        with _asking_the_provider():
            answer = await client.fetch_access_token(_redirect_uri(request), code=code, code_verifier=kept["verifier"])
            said = await client.parse_id_token({"id_token": answer["id_token"], **answer}, kept["nonce"])
        person = claims.person_of(said, settings)
        response = await run_in_threadpool(signed_in, request, person, settings.oidc_session_seconds, secure, next)
    except (Forbidden, Refusal) as refusal:
        response = form(request, next, str(refusal), refusal.status if isinstance(refusal, Refusal) else 403)
    response.delete_cookie(prefix + state, secure=secure)
    return response


@contextlib.contextmanager
def _asking_the_provider() -> Iterator[None]:
    """An exception's text may quote a token, so only its class and its OAuth code are logged."""
    try:
        yield
    except Exception as error:
        log.warning("Sign-in by OpenID Connect failed: %s%s", type(error).__name__, _told(getattr(error, "error", "")))
        detail = "Your identity provider could not be reached, or its answer was not valid. Try again."
        raise Refusal(502, "UNAVAILABLE", f"{detail} The server's log has the cause.") from None


def _told(code: object) -> str:
    return f" ({code})" if _ERROR_CODE.fullmatch(str(code or "")) else ""


def _client(request: Request) -> Any:
    if (client := request.app.state.oidc) is None:
        raise NotFound("This console has no identity provider. Sign in with a token.")
    return client


def _redirect_uri(request: Request) -> str:
    return str(backend_of(request).settings.oidc_console_url).rstrip("/") + CALLBACK


def _cookies(request: Request) -> tuple[str, bool]:
    """Returns how the names of the cookies start, and whether the browser is on HTTPS."""
    secure = urlsplit(_redirect_uri(request)).scheme == "https"
    return f"{sessions.cookie_name(request, secure)}.", secure
