"""What the pages' routes share: who may read them, and how their fields are checked."""

import re
from collections.abc import Collection, Mapping
from datetime import date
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


class Fields:
    """Reads a form's fields, and has a sentence for each one that is wrong."""

    def __init__(self, sent: Mapping[str, object]) -> None:
        self._sent = sent
        #: What was typed into each field that has been read, unless it is blank.
        self.given: dict[str, str] = {}
        self.errors: Errors = {}

    def text(self, name: str, longest: int = 256, *, exact: bool = False) -> str | None:
        """`exact` keeps outer spaces, for an id that comes from one of the console's own links."""
        value = str(self._sent.get(name, ""))
        if not (value := value if exact else value.strip()):
            return None
        self.given[name] = _CONTROL.sub(" ", value[:longest])
        if len(value) > longest:
            self.errors[name] = f"Use at most {longest:,} characters."
        elif _CONTROL.search(value):
            self.errors[name] = "Leave out tabs, line breaks and other control characters."
        return None if name in self.errors else value

    def choice(self, name: str, options: Collection[str]) -> str | None:
        if (value := self.text(name)) is None or value in options:
            return value
        self.errors[name] = "Choose one from the list."
        return None

    def day(self, name: str) -> date | None:
        if (value := self.text(name)) is None:
            return None
        try:
            if 1970 <= (day := date.fromisoformat(value)).year < 9999:
                return day
        except ValueError:
            pass
        self.errors[name] = "Give a day since 1970, as in 2026-01-31."
        return None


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
