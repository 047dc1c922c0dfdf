"""Renders text from models and tools for people: whole, exact, and with invisible characters made visible."""

import re
import time
import unicodedata
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from markupsafe import Markup, escape

from toolfleet_workers.server import exact_json

#: Controls, formatting (the bidirectional overrides among it), unassigned and private code points, odd spaces.
_UNSEEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp", "Zs"})
#: Letters, marks and symbols that draw nothing: joiners, fillers, variation selectors, the empty Braille cell.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U0001d159\U000e0100-\U000e01ef]"
)
_UNUSUAL = re.compile(r"([^\n -~]+)")
_RTL = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]+"
#: Unless it is isolated, a right-to-left letter reverses the order of the numbers that follow it.
_RTL_PHRASE = re.compile(f"{_RTL}(?:[ ,.-]{{1,3}}{_RTL})*")


class Member(NamedTuple):
    name: str | None
    text: str
    #: A string is shown as it reads. Anything else is shown as JSON.
    is_string: bool


def _is_unseen(character: str) -> bool:
    return unicodedata.category(character) in _UNSEEN_CATEGORIES or bool(_BLANK.match(character))


def hides(text: str | None) -> bool:
    """Whether the text has a character that a reader would not see."""
    return any(map(_is_unseen, set("".join(_UNUSUAL.findall(text or "")))))


def visible(value: object) -> object:
    """Escape a string for HTML, and show its invisible characters as code points.

    Every value that a template prints passes through here. Markup is left as it is.
    """
    if not isinstance(value, str) or isinstance(value, Markup):
        return "" if value is None else value
    parts = []
    for index, piece in enumerate(_UNUSUAL.split(value)):
        for unseen, run in groupby(piece, _is_unseen) if index % 2 else [(False, iter([piece]))]:
            if unseen:
                parts.append(Markup("<mark>{}</mark>").format(" ".join(f"U+{ord(each):04X}" for each in run)))
            else:
                parts.append(escape("".join(run)))
    return Markup(_RTL_PHRASE.sub(r"<bdi>\g<0></bdi>", "".join(parts)))


def members(json_text: str) -> list[Member]:
    """Split a JSON object into its members for display; any other value is one member. Numbers keep their digits."""
    try:
        value = exact_json.loads(json_text)
    except ValueError:  # a tool's output may be deeper than any argument
        return [Member(None, json_text, False)]
    pairs = value.items() if isinstance(value, dict) else [(None, value)]
    return [
        Member(name, item, True) if isinstance(item, str) else Member(name, _laid_out(item), False)
        for name, item in pairs
    ]


def _laid_out(value: object) -> str:
    short = exact_json.dumps(value)
    # Indenting multiplies the size of deep values, so a large one stays as it is.
    return exact_json.dumps(value, "") if 60 < len(short) < 20_000 else short


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    if seconds >= 1:
        return f"{seconds:.0f} seconds" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms"


def from_now(moment: datetime) -> str:
    ahead = moment.timestamp() - time.time()
    if abs(ahead) < 10:
        return "in a moment" if ahead > 0 else "just now"
    return f"in {duration(ahead)}" if ahead > 0 else f"{duration(-ahead)} ago"
