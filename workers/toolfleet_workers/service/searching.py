"""The one search for calls. It looks a text up as an id in the indexes, and scans for it in arguments.

Ids are found however old they are, while a scan gets only so far for each page. So a page's `next` holds a place for
each of the two.
"""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from toolfleet_contracts import InvalidRequest
from toolfleet_workers.ledger import search, turns
from toolfleet_workers.ledger.audit import Filter, Found
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.search import Place, Stretch
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import matching
from toolfleet_workers.lifecycle.reports import moment
from toolfleet_workers.service.caller import Caller

LONGEST_TEXT = 256
#: About how many small calls one page may look at: if it reads their arguments; if it does so though it has found the
#: text as an id, which is likely all that was wanted; and if the database alone judges them.
READ, READ_BESIDE_IDS, FILTERED = 20_000, 1_000, 50_000

_REF = r"[0-9a-f]{32}-[0-9]{1,9}"
_PLACE = r"([0-9]{1,11}\.[0-9]{1,20})_([0-9a-f]{32})-([0-9]{1,9})"
#: What `after` may be: a ref, or the places of the two walks. A walk that has ended has none.
CURSOR = rf"^({_REF}|({_PLACE})?~({_PLACE})?)$"
#: It comes before every call.
_START = Place(99_999_999_999.0, "f" * 32, 0)


@dataclass(frozen=True, slots=True)
class Match:
    found: Found
    #: For a bulk call: those of its items that match, with their indexes. The bulk call itself then need not.
    items: list[tuple[int, Found]] = field(default_factory=list)


class Results(NamedTuple):
    matches: list[Match]
    #: The `after` with which to go on, unless every call has been looked at.
    next: str | None
    #: If the page ended before it was full: calls older than this have yet to be scanned.
    looked_back_to: datetime | None
    #: Whether a text has been looked up as an id in all calls, however old.
    has_all_ids: bool = False


def find(
    database: Database, fleet: str, caller: Caller, wanted: Filter, text: str, after: str | None, limit: int
) -> Results:
    """Returns up to `limit` matching calls that the caller may see, newest first. An item counts as a call."""
    caller.require(Purpose.VIEW, Purpose.APPROVE)
    text, wanted = text.strip(), replace(wanted, within=caller.tenants)
    if len(text) > LONGEST_TEXT:
        raise InvalidRequest(f"The text to search for may have at most {LONGEST_TEXT} characters.")
    if wanted.since and wanted.until and wanted.until <= wanted.since:
        raise InvalidRequest("`until` must be later than `since`.")
    if caller.own_turns_only:
        wanted = replace(wanted, actor=caller.id)

    def keep(found: Found) -> bool:
        turn, call = found
        if turn.parent and text and not wanted.takes_items:
            return matching.in_arguments(call, text)
        return matching.matches(turn, call, text)

    with database.direct() as tx:
        starts = _places(tx, fleet, caller, after)
        ids = scanned = Stretch([], None)
        if text and starts[0]:
            ids = search.by_id(tx, fleet, wanted, text, starts[0], limit + 1, FILTERED)
        # A ref names one call, so there is nothing more to look for once that is found.
        if starts[1] and not (ids.found and re.fullmatch(_REF, text.lower())):
            budget = READ_BESIDE_IDS if ids.found else READ if text else FILTERED
            scanned = search.scan(tx, fleet, wanted, text, keep, starts[1], limit + 1, budget)
        shown = sorted([*ids.found, *scanned.found], key=Place.of, reverse=True)[:limit]
        matches = _loaded(tx, shown, wanted.grouped)
    ends = [_resumed(stretch, start, shown) for stretch, start in zip((ids, scanned), starts, strict=True)]
    left = [end.created_at for end in ends if end]
    stopped = moment(max(left)) if left and len(shown) < limit else None
    next = "~".join(f"{end.created_at!r}_{end.ref}" if end else "" for end in ends) if left else None
    return Results(matches, next, stopped, bool(text) and ends[0] is None)


def _places(tx: Tx, fleet: str, caller: Caller, after: str | None) -> list[Place | None]:
    if not after:
        return [_START, _START]
    if not re.fullmatch(CURSOR, after):
        raise InvalidRequest("`after` must be the `next` of the page before.")
    if "~" in after:
        parts = (re.fullmatch(_PLACE, part) for part in after.split("~"))
        return [Place(float(part[1]), part[2], int(part[3])) if part else None for part in parts]
    found = turns.load_call(tx, fleet, after)
    if not caller.sees(found[0]):
        raise turns.no_such_call(after)
    return [Place.of(found)] * 2


def _resumed(stretch: Stretch, start: Place | None, shown: list[Found]) -> Place | None:
    """Returns where a walk goes on: before the first call that it found and the page had no room for."""
    taken = [place for place in map(Place.of, stretch.found) if place >= Place.of(shown[-1])]
    if len(taken) == len(stretch.found):
        return stretch.reached
    return taken[-1] if taken else start


def _loaded(tx: Tx, shown: list[Found], grouped: bool) -> list[Match]:
    """Loads the whole records. A turn that has been deleted meanwhile is left out."""
    parents = {turn.parent for turn, _ in shown if turn.parent and grouped}
    whole = turns.load_calls(tx, {*parents, *(turn.ref(call) for turn, call in shown)})
    matches: dict[str, Match] = {}
    for turn, call in shown:
        if not (found := whole.get(ref := turn.ref(call))):
            continue
        if grouped and turn.parent and turn.parent in whole:
            index = (turn.first_item or 0) + call.position
            matches.setdefault(turn.parent, Match(whole[turn.parent])).items.append((index, found))
        else:
            matches.setdefault(ref, Match(found))
    for match in matches.values():
        match.items.sort(key=lambda item: item[0])
    return list(matches.values())
