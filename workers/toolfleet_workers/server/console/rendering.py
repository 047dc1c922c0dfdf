"""Templates, and the words that they use for states and events."""

import time
from collections.abc import Mapping
from datetime import UTC, tzinfo
from typing import Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from toolfleet_contracts.identity import split_ref
from toolfleet_workers.lifecycle.reports import moment
from toolfleet_workers.lifecycle.verdicts import verdict
from toolfleet_workers.server.access import backend_of
from toolfleet_workers.server.console import showing, words
from toolfleet_workers.server.problems import Refusal

_WORDS = {"pending_approval": "awaits approval", "unknown": "outcome unknown"}
_HEADINGS = {
    403: "You cannot do that",
    404: "There is nothing here",
    409: "That was not done",
    500: "Something went wrong",
    503: "The fleet is out of reach",
}


def _in_words(name: str) -> str:
    return _WORDS.get(name, name.replace("_", " "))


def _link(path: str, query: Mapping[str, object] | None = None, **more: object) -> str:
    given = {name: value for name, value in {**(query or {}), **more}.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=showing.visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"link": _link, "verdict": lambda call: verdict(call, time.time()), "words": words}
_templates.tests["hiding"] = showing.hides
_templates.filters |= {
    "duration": showing.duration,
    "from_now": showing.from_now,
    "in_words": _in_words,
    "members": showing.members,
    "moment": moment,
    "number": "{:,}".format,
    "turn_id": lambda ref: split_ref(ref)[0],
}


def zone_of(request: Request) -> tzinfo:
    """The reader's time zone, which the script keeps in a cookie. Without it, times are in UTC."""
    try:
        return ZoneInfo(request.cookies["toolfleet-zone"])
    except (KeyError, ValueError, OSError):
        return UTC


def page(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    access = getattr(request.state, "access", None)
    text = _templates.get_template(f"{template}.html").render(
        fleet=backend_of(request).registry.name,
        caller=access and access.caller,
        zone=zone_of(request),
        answers_form=request.method == "POST",
        csrf=getattr(request.state, "csrf", None),
        **values,
    )
    return HTMLResponse(text, status)


def error_page(request: Request, refusal: Refusal, error: Exception | None = None) -> Response:
    detail = str(refusal)
    if isinstance(error, RequestValidationError):  # the validator's own text is for programmers
        names = dict.fromkeys(f'"{fault["loc"][1]}"' for fault in error.errors() if len(fault["loc"]) > 1)
        detail = f"The {' and '.join(names) or 'content'} in this address or form is not valid, so nothing was done."
    heading = _HEADINGS.get(refusal.status, "That request was not understood")
    # After a decision that was refused, the call's own page shows how things stand.
    ref = request.path_params.get("ref") if request.method == "POST" and refusal.status in (403, 409, 503) else None
    response = page(request, "error", refusal.status, heading=heading, detail=detail, ref=ref)
    response.headers.update(refusal.headers or {})
    return response
