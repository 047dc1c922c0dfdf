"""Whether a call is one that a person is searching for. Only what the call's page shows can match, so no secret can."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from toolfleet_workers.lifecycle import edits
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.masking import MASK

_NUMBER = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")


def matches(turn: TurnRecord, call: CallRecord, text: str) -> bool:
    """Whether `text` is one of the call's ids, or a value in its arguments. Case and outer spaces are ignored.

    The ids are its ref, its turn's id, its conversation, its actor and its upstream request id. A blank text matches
    every call.
    """
    wanted = _folded(text)
    ids = (turn.ref(call), turn.identity, turn.conversation, turn.actor_id, call.request_id or "")
    return not wanted or wanted in map(_folded, ids) or in_arguments(call, text)


def in_arguments(call: CallRecord, text: str) -> bool:
    """Whether a value at any depth is `text`, has it as whole words, or is the same amount.

    The arguments as they were before an approver edited them count too. The names of fields do not.
    """
    pattern = _pattern(_folded(text))
    versions = [call.shown_arguments or "", *(() if call.duplicate_of else edits.versions(call))]
    return any(pattern.search(_folded(part)) for each in versions for part in _shown_values(each, pattern))


def _folded(text: str) -> str:
    return text.strip().casefold()


@lru_cache(64)
def _pattern(wanted: str) -> re.Pattern[str]:
    if not _NUMBER.fullmatch(wanted):
        # Only ASCII continues a word, since many scripts put no spaces between theirs.
        before, after = (bool(re.fullmatch("[0-9a-z]", edge)) for edge in (wanted[:1], wanted[-1:]))
        return re.compile("(?<![0-9a-z])" * before + re.escape(wanted) + "(?![0-9a-z])" * after)
    whole, _, fraction = wanted.partition(".")
    fraction = fraction.rstrip("0")
    rest = rf"\.{fraction}0*" if fraction else r"(\.0+)?"
    return re.compile(rf"(?<![0-9a-z])(?<![0-9]\.){whole}{rest}(?![0-9a-z]|\.[0-9])")


def _shown_values(arguments: str, pattern: re.Pattern[str]) -> Iterator[str]:
    """Yields the strings and numbers of some JSON, without their masks. It skips JSON that cannot match."""
    if "\\" not in arguments and not pattern.search(arguments.casefold()):
        return
    try:
        left = [json.loads(arguments, parse_int=str, parse_float=str)]
    except (ValueError, RecursionError):
        return
    while left:
        value = left.pop()
        if isinstance(value, dict | list):
            left += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            yield from filter(None, value.split(MASK))
