"""A job's URL is kept in the ledger, so a credential in it is stored as a mark, and put back for each poll."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from toolfleet_workers.upstream.credentials import SHORTEST

_ORIGIN = re.compile(r"[^/]*//[^/?]*")


def without_credentials(url: str, credentials: Mapping[str, str]) -> str:
    origin: str = _ORIGIN.findall(url)[0]
    rest = url.removeprefix(origin)
    for mark, token in sorted(_tokens(credentials), key=lambda each: -len(each[1])):
        if len(token) >= SHORTEST:
            spellings = "".join(f"(?:{re.escape(each)}|(?i:%{ord(each):02x}))" for each in token)
            rest = re.sub(f"<[^>]*>|({spellings})", lambda found: mark if found[1] else found[0], rest)  # noqa: B023
    return origin + rest


def with_credentials(url: str, credentials: Mapping[str, str]) -> str:
    for mark, token in _tokens(credentials):
        url = url.replace(mark, quote(token, safe=":@"))
    return url


def _tokens(credentials: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each credential's mark, and its value without a scheme such as `Bearer`. A URL has no `<` of its own."""
    return ((f"<{name}>", value.rpartition(" ")[2]) for name, value in credentials.items())
