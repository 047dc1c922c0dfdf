"""What the pages' routes share: who may read them, and how their fields are checked."""

import re
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, Query

from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server.access import Access, Granted

#: For each field that is at fault, a sentence to show beside it.
Errors = dict[str, str]

Start = Annotated[int, Query(ge=0, lt=2**31)]

_CONTROL = re.compile("[\x00-\x1f\x7f]")
_LISTS = ("/", "/unknown", "/pending")


async def _reader(access: Granted) -> Access:
    access.caller.require(Purpose.VIEW, Purpose.APPROVE)
    return access


#: A route's parameter that receives the `Access` of someone who may read calls.
Reader = Annotated[Access, Depends(_reader)]


def check_filters(**given: str) -> Errors:
    errors = {name: "Use at most 256 characters." for name, value in given.items() if len(value) > 256}
    odd = "This holds a control character, such as a tab. Type it again."
    return errors | {name: odd for name, value in given.items() if _CONTROL.search(value)}


def check_words(name: str, words: str, if_missing: str) -> Errors:
    """Checks what a person must write to explain a decision."""
    if len(words) > 2000:
        return {name: "Use at most 2,000 characters."}
    return {} if words.strip() else {name: if_missing}


def return_to(back: str, *refs: str) -> str:
    """Returns where a decision leads: to these calls' places in the list `back`, or else to the call's own page."""
    path, _, query = back.partition("?")
    if path not in _LISTS:
        return f"/calls/{refs[0]}"
    return f"{path}?{urlencode([*parse_qsl(query), *(('keep', ref) for ref in refs)])}#call-{refs[0]}"
