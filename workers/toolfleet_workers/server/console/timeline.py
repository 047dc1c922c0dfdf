"""A turn's audit trail as bars on one scale: what each call was doing, and for how long."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from toolfleet_contracts import State
from toolfleet_workers.ledger.audit import Entry
from toolfleet_workers.lifecycle.records import TurnRecord

#: What a call is doing once it reaches each state. The states that are not listed are final.
_DOING: dict[str, str] = {
    State.REQUESTED: "waiting",
    State.APPROVED: "waiting",
    State.PENDING_APPROVAL: "approval",
    State.RUNNING: "running",
    State.PENDING: "running",
    State.UNKNOWN: "unknown",
}
_STATES = frozenset(State)
#: The minimum width of a bar, in percent, so that a millisecond's attempt shows beside an hour's wait for approval.
_THINNEST = 0.8


@dataclass(frozen=True, slots=True)
class Span:
    doing: str
    seconds: float
    #: `left` and `width` are percentages of the turn's duration.
    left: float
    width: float


@dataclass(slots=True)
class Track:
    entries: list[Entry] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


def lay_out(turn: TurnRecord, history: Sequence[Entry], now: float) -> tuple[dict[int, Track], float]:
    """Return each call's track, by position, and the turn's duration in seconds."""
    tracks: dict[int, Track] = defaultdict(Track)
    for entry in history:
        tracks[entry.position].entries.append(entry)
    last = max([turn.created_at, *(entry.at.timestamp() for entry in history)])
    end = max(last, now) if any(call.state in _DOING for call in turn.calls) else last
    scale = 100 / max(end - turn.created_at, 0.001)
    for track in tracks.values():
        moves = [(entry.what, entry.at.timestamp()) for entry in track.entries if entry.what in _STATES]
        for (state, start), (_, stop) in zip(moves, [*moves[1:], ("", end)], strict=False):
            if state in _DOING and (stop > start or state == State.RUNNING):
                width = max((stop - start) * scale, _THINNEST)
                left = min(max(start - turn.created_at, 0) * scale, 100 - width)
                track.spans.append(Span(_DOING[state], max(stop - start, 0), round(left, 2), round(width, 2)))
    return tracks, end - turn.created_at
