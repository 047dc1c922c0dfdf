"""Telling credentials by their names, so that an upstream which quotes one does not show it to the model."""

import base64
import contextlib
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

import httpx

from toolfleet_workers.tools.masking import Secrets

_HEADER = re.compile(r"auth(?!or(?!i[sz]))|token|secret|passw|signature|credential|session|csrf|jwt|cookie|key$")
#: These end in `token` or `key`, and are ordinary values.
_ORDINARY = re.compile(
    r"(\b|_)((page|next|continuation|sync|lock)[-_]?token|(idempotency|partition|routing|sort)[-_]?key)$"
)
#: A query has many more ordinary names than headers have, so only the unmistakable ones count there.
_QUERY = re.compile(r"x?(api(key|token|secret)|(access|o?auth|private)token|(subscription|auth|app)key|clientsecret)")
#: A shorter value would match all over ordinary text.
SHORTEST = 6


def is_credential(name: str, location: str) -> bool:
    """Whether a parameter's name says that it is a credential. `location` is as OpenAPI's `in`."""
    name = name.lower()
    if location in ("header", "cookie"):
        return bool(_HEADER.search(name)) and not _ORDINARY.search(name)
    return location == "query" and bool(_QUERY.fullmatch(re.sub(r"[-_.]", "", name)))


def secrets_of(request: httpx.Request, others: Iterable[str] = ()) -> Secrets:
    """The credentials that a request carries, and `others`, in each form in which an upstream may quote them."""
    values = [*others, *(value for name, value in request.url.params.multi_items() if is_credential(name, "query"))]
    for name, value in request.headers.multi_items():
        if name == "cookie":
            cookies = (each.strip().partition("=") for each in value.split(";"))
            values += (text for cookie, _, text in cookies if is_credential(cookie, "cookie"))
        elif is_credential(name, "header"):
            values.append(value)
    return Secrets(values=frozenset(form for value in values for form in _forms(value) if len(form) >= SHORTEST))


def _forms(value: str) -> Iterator[str]:
    yield value
    yield quote(value, safe="")
    scheme, _, token = value.partition(" ")
    yield token
    yield from (pair.partition("=")[2].strip('" ') for pair in re.split("[;,]", value))  # cookies, and OAuth 1
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(token).decode().partition(":")
            # Some APIs take their key as the user, with a placeholder for the password. Otherwise the user is an id.
            yield password if len(password) >= SHORTEST else user
