"""Matching a schema's regular expressions within a budget.

Most patterns run on a linear-time engine. One with a look-around or a back reference needs backtracking, and runs on
an engine that can be stopped and that releases the GIL.
"""

import contextlib
import math
import re
from functools import cached_property
from typing import TYPE_CHECKING

import jsonschema_rs

from toolfleet_contracts.budget import Budget, OutOfTime

if TYPE_CHECKING:
    import regex

#: The linear engine's worst case, for each character of the text and each state of the pattern.
SECONDS_PER_STATE = 4e-9
#: Backtracking can take most of a megabyte for each millisecond, so this bounds its memory too.
_MAX_BACKTRACKING_SECONDS = 0.1
#: A short text is first tried with the GIL held, since it is usually matched sooner than the GIL could be taken back.
_HOLDS_GIL_SECONDS = 0.0002
#: About how long the backtracking engine may go without looking at its clock.
_CLOCK_SECONDS = 0.005

_TOKEN = re.compile(r"\\(?:u\{\w+\}|c[A-Za-z]|k<\w+>|.)|\[\^?\]|.", re.DOTALL)
_COUNT = re.compile(r"(\)?)\{(?:\d*,)?(\d+),?\}")
_SPACE = r"\t-\r\p{Zs}\u2028\u2029\ufeff"
#: Where ECMAScript, which JSON Schema uses, differs from Python: inside a character class, and outside one.
_INSIDE = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9A-Za-z_",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
    r"\s": _SPACE,
}
_OUTSIDE = {name: f"[{members}]" for name, members in _INSIDE.items()} | {
    r"\S": f"[^{_SPACE}]",
    "$": r"\Z",
    "[]": "(?!)",
    "[^]": "(?s:.)",
}


class Pattern:
    def __init__(self, source: str) -> None:
        """Raises `ValueError` if neither engine can read the pattern."""
        self.source = source
        self._linear: jsonschema_rs.Validator | None = None
        #: An estimate from above of the linear engine's states. It is infinite if the pattern needs backtracking.
        self.states = math.inf
        with contextlib.suppress(ValueError):
            self._linear = jsonschema_rs.validator_for(
                {"pattern": source}, pattern_options=jsonschema_rs.RegexOptions()
            )
            counts = _COUNT.findall(source)
            of_groups = math.prod(int(count) or 1 for group, count in counts if group)
            self.states = (len(source) // 4 + 1 + sum(int(count) for group, count in counts if not group)) * of_groups
        if not self._linear and not self._backtracking:
            raise ValueError(f"the pattern {source!r} is not supported")

    def is_in(self, text: str, budget: Budget) -> bool:
        seconds = self.states * len(text) * SECONDS_PER_STATE
        if self._linear and (seconds < 1e-4 or seconds < budget.seconds_left() or not self._backtracking):
            return self._linear.is_valid(text)
        assert self._backtracking is not None
        return search(self._backtracking, text, budget)

    @cached_property
    def _backtracking(self) -> "regex.Pattern[str] | None":
        import regex

        try:
            return regex.compile(_in_python_syntax(self.source))
        except regex.error:
            return None


def search(pattern: "regex.Pattern[str]", text: str, budget: Budget) -> bool:
    """Whether the pattern is in the text. Raises `OutOfTime` if finding out takes too long."""
    if len(text) < 1000:
        with contextlib.suppress(TimeoutError):
            budget.check()
            return bool(pattern.search(text, timeout=_HOLDS_GIL_SECONDS, concurrent=False))
    budget.afford(_CLOCK_SECONDS)
    try:
        seconds = min(budget.seconds_left(), _MAX_BACKTRACKING_SECONDS)
        return bool(pattern.search(text, timeout=seconds, concurrent=True))
    except (TimeoutError, MemoryError):
        raise OutOfTime from None


def _in_python_syntax(source: str) -> str:
    tokens, inside = [], False
    outside = _OUTSIDE if "(?s" in source else _OUTSIDE | {".": r"[^\n\r\u2028\u2029]"}
    for token in _TOKEN.findall(source):
        if token.startswith(r"\u{"):
            tokens.append(rf"\U{token[3:-1]:0>8}")
        elif token.startswith(r"\c") and len(token) == 3:
            tokens.append(rf"\x{ord(token[2]) % 32:02x}")
        elif token.startswith(r"\k<"):
            tokens.append(rf"\g{token[2:]}")
        else:
            tokens.append((_INSIDE if inside else outside).get(token, token))
        inside = token == "[" or (inside and token not in ("]", "[]", "[^]"))
    return "".join(tokens)
