"""A turn's events, made from its audit trail and its calls' newest progress."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from toolfleet_contracts import Event, Progress, State
from toolfleet_contracts.events import CallProgress, place_of
from toolfleet_workers.lifecycle import records
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import moment, result_of

_STATES = frozenset(State)
#: The notes in the audit trail with which a call can get a new result, and no new state.
_RESULT_NOTES = frozenset(
    {
        "contradicted",
        "followed",
        "held",
        "items_settled",
        "read_back",
        "undo_done",
        "undo_failed",
        "undo_unknown",
        "upheld",
    }
)
#: Within a revision, progress comes first, by position. Each line of the trail then has two places: state and result.
_FIRST_LINE = 10_000_000


class Revision(NamedTuple):
    """What one transaction did to a turn."""

    number: int
    at: float
    lines: Sequence[records.Event]
    #: By position, the progress that it recorded and that has not been replaced since. See `progress_record`.
    progress: Mapping[int, str]


def events_after(
    after: str, turn: TurnRecord, calls: Mapping[int, CallRecord], revisions: Sequence[Revision]
) -> list[Event]:
    """Only a call's current result is kept, so it follows the last line that gave the call a result."""
    places: list[tuple[int, int, float, CallRecord, dict[str, Any]]] = []
    results = {}
    for number, at, lines, progress in revisions:
        for position, text in progress.items():
            made = {"kind": "progress", **orjson.loads(text)}
            places.append((number, position + 1, at, calls[position], made))
        for index, (position, what, _) in enumerate(lines):
            call, place = calls[position], _FIRST_LINE + 2 * index
            if what in _STATES:
                places.append((number, place, at, call, {"kind": "state", "state": what}))
            if call.reported and (what == call.reported or what in _RESULT_NOTES):
                results[position] = (number, place + 1, at, call)
    for number, place, at, call in results.values():
        places.append(
            (number, place, at, call, {"kind": "result", "state": call.state, "result": result_of(turn, call)})
        )
    seen = place_of(after)
    return [
        _event(f"{number}-{place}", at, turn, call, **made)
        for number, place, at, call, made in sorted(places, key=lambda each: each[:2])
        if (number, place) > seen
    ]


def progress_record(call: CallRecord, progress: str) -> str:
    """Returns what is stored of a call's progress, which is given as JSON."""
    return f'{{"state":"{call.state}","progress":{progress}}}'


def end_of(revision: int) -> str:
    """Returns an id that is past all of a revision's events."""
    return f"{revision + 1}-0"


def count_of(turn: TurnRecord, call: CallRecord, items: Progress, at: float) -> Event:
    """Returns a bulk call's counts as progress."""
    message = f"{items.succeeded} succeeded, {items.failed} failed"
    progress = CallProgress(done=(items.total or 0) - items.remaining, total=items.total, message=message)
    return _event("0-0", at, turn, call, kind="progress", state=call.state, progress=progress)


def _event(id: str, at: float, turn: TurnRecord, call: CallRecord, **made: Any) -> Event:
    about: dict[str, Any] = {"ref": turn.ref(call), "position": call.position, "call_id": call.call_id}
    return Event(id=id, at=moment(at), tool=call.tool, **about, **made)
