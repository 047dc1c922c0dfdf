"""How a turn's calls stand, kept up to date call by call, so that a step need not look at the whole turn.

None of it is stored. It is worked out when a turn that has just been made or loaded is first advanced.
"""

from collections.abc import Sequence

from toolfleet_contracts import State
from toolfleet_contracts.merge import Tally
from toolfleet_contracts.states import FINAL, UNDECIDED
from toolfleet_workers.lifecycle.barriers import Barriers, Worklist
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step


class Standing:
    """The dictionaries are by position."""

    def __init__(self, turn: TurnRecord) -> None:
        self.barriers = barriers = Barriers(turn)
        #: The duplicates of the turn's own calls that may have something to follow.
        self.stale_repeats = Worklist(barriers.ordered, ())
        #: Whether every call that has not started waits for approval.
        self.all_held = False
        #: The calls that have not started and wait only for undecided ones, each with the status to report for it.
        self.held: dict[int, State] = {}
        #: The calls whose reported status may have to change, and those that keep the turn from being ready.
        self.to_report: dict[int, CallRecord] = {}
        self.unready: set[int] = set()
        self.unfinished: dict[int, CallRecord] = {}
        self.undecided: dict[int, CallRecord] = {}
        #: The successful writes that have not been undone, each with when it ended and its position.
        self.undoable: dict[int, tuple[float, int]] = {}
        self._counted_as: dict[int, str] = {}
        self._counts = dict.fromkeys(Tally.__slots__, 0)
        self._by_key: dict[str | None, list[CallRecord]] | None = None
        #: For each call, the places of the duplicates that are it, repeat it or depend on it.
        self._followers: dict[int, list[int]] = {}
        for original, repeats in barriers.repeats.items():
            for position in repeats:
                for followed in (position, original, *turn.calls[position].policy.get("after", ())):
                    self._followers.setdefault(followed, []).append(barriers.places[position])

    @property
    def tally(self) -> Tally:
        return Tally(**self._counts)

    def with_key(self, key: str) -> Sequence[CallRecord]:
        if self._by_key is None:
            self._by_key = {}
            for call in self.barriers.ordered:
                self._by_key.setdefault(call.key, []).append(call)
        return self._by_key.get(key, ())

    def follow_later(self, call: CallRecord) -> None:
        for place in self._followers.get(call.position, ()):
            self.stale_repeats.add(place)

    def take_in(self, call: CallRecord) -> None:
        position, state = call.position, call.state
        self.to_report[position] = call
        self.barriers.stale.add(self.barriers.places[position])
        if self._followers:
            self.follow_later(call)
        if (before := self._counted_as.get(position)) != (kind := _kind(call)):
            self._counted_as[position] = kind
            self._counts[kind] += 1
            if before:
                self._counts[before] -= 1
        if state in UNDECIDED:
            self.undecided[position] = call
        elif self.undecided:
            self.undecided.pop(position, None)
        if state not in FINAL:
            self.unfinished[position] = call
            return
        self.unfinished.pop(position, None)
        if state is State.SUCCEEDED and call.writes and not (call.undo or call.duplicate_of):
            self.undoable[position] = (call.settled_at or 0, position)
        else:
            self.undoable.pop(position, None)


def standing_of(turn: TurnRecord) -> Standing:
    """Returns the turn's standing, with every change so far taken in."""
    standing: Standing | None = turn.standing
    if standing is None:
        turn.standing = standing = Standing(turn)
        for call in turn.calls:
            standing.take_in(call)
    else:
        for call in turn.unseen.values():
            standing.take_in(call)
    turn.unseen.clear()
    return standing


def _kind(call: CallRecord) -> str:
    """Returns the field of `Tally` that counts the call."""
    if call.in_doubt:
        return "unknown"
    if call.state not in FINAL or call.step is Step.UNDO:
        return "open"
    if not call.went_well:
        return "failed"
    if call.undo == "done":
        return "undone"
    return "mixed" if call.undo or call.mixed else "succeeded"
