"""Reading a form's fields, with a sentence for each one that is wrong."""

import re
from collections.abc import Collection, Mapping
from datetime import date

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Fields:
    def __init__(self, sent: Mapping[str, object]) -> None:
        self._sent = sent
        #: What was typed into each field that has been read, unless it is blank.
        self.given: dict[str, str] = {}
        self.errors: dict[str, str] = {}

    def text(self, name: str, longest: int = 256) -> str | None:
        if not (value := str(self._sent.get(name, "")).strip()):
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
