"""The barriers that a turn's unfinished calls set for the calls after them.

Two calls conflict if at least one of them writes and they may touch the same resource. A call's barrier holds for the
later calls that conflict with it, depend on it or repeat it. From weakest to strongest, the barriers are CLEAR (the
later call may start), APPROVAL (it waits for a person's decision), PENDING (it waits for deferred work), BUSY (it
waits for the earlier call to end) and UNKNOWN (it is cancelled, as the earlier call's outcome is unknown).

When a barrier changes, only the calls that it can matter to become stale. So all the steps of a turn together cost
about as much as its calls and their dependencies.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush

from toolfleet_contracts.merge import run_order
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord

CLEAR, APPROVAL, PENDING, BUSY, UNKNOWN = range(5)
_STRONGEST_FIRST = (UNKNOWN, BUSY, PENDING, APPROVAL)
#: What a dependency shows in place of its barrier, once it is clear that it has not gone well.
_FAILED = 5
#: In the name of a group: the calls of every resource.
_ANY = "*"


def in_order(calls: list[CallRecord]) -> Sequence[CallRecord]:
    """Return the calls in call order, except that each comes after the calls that it depends on."""
    if len(calls) == 1 or not any("after" in call.policy for call in calls):
        return calls
    return [calls[position] for position in run_order([call.policy.get("after", ()) for call in calls])]


class Worklist:
    """The calls to look at again. Iterating takes them out in run order, along with any that are added meanwhile."""

    __slots__ = ("_heap", "_ordered", "_waiting")

    def __init__(self, ordered: Sequence[CallRecord], places: Iterable[int]) -> None:
        self._ordered = ordered
        self._heap = list(places)
        self._waiting = set(self._heap)

    def add(self, place: int) -> None:
        if place not in self._waiting:
            self._waiting.add(place)
            heappush(self._heap, place)

    def __iter__(self) -> Iterator[CallRecord]:
        while self._heap:
            self._waiting.remove(place := heappop(self._heap))
            yield self._ordered[place]


class _Group:
    """The calls, or only the writes, of a resource, and the calls that conflict with them. All are known by place."""

    __slots__ = ("conflicting", "members")

    def __init__(self) -> None:
        self.members: dict[int, list[int]] = {UNKNOWN: [], BUSY: [], PENDING: [], APPROVAL: []}
        self.conflicting: list[int] = []

    def barrier_before(self, place: int) -> int:
        for barrier, members in self.members.items():
            if members and members[0] < place:
                return barrier
        return CLEAR

    def hidden_by(self, barrier: int, place: int) -> Sequence[int]:
        """Returns the conflicting calls for which this member is the only earlier one with its barrier."""
        members, conflicting = self.members[barrier], self.conflicting
        if members[0] != place:
            return ()
        end = bisect_right(conflicting, members[1]) if len(members) > 1 else None
        return conflicting[bisect_right(conflicting, place) : end]


class Barriers:
    """A call's place is its index in run order. Every list here is by position."""

    def __init__(self, turn: TurnRecord) -> None:
        calls = turn.calls
        self.ordered = ordered = in_order(calls)
        self.places: Sequence[int] = range(len(calls))
        #: The calls whose barrier has to be worked out again.
        self.stale = Worklist(ordered, self.places)
        self.of = [CLEAR] * len(calls)
        #: For each call that has any: the duplicates of it in this turn, and the calls that depend on it.
        self.repeats: dict[int, list[int]] = {}
        self.dependents: dict[int, list[int]] = {}
        #: What each dependency shows, and for each dependent how many of its dependencies show what.
        self._shown: dict[int, int] = {}
        self._counts: dict[int, list[int]] = {}
        self._member_of: dict[int, list[_Group]] = {}
        self._conflicts_with: dict[int, list[_Group]] = {}
        if len(calls) > 1:
            if ordered is not calls:
                self.places = sorted(self.places, key=lambda place: ordered[place].position)
            self._link(turn)
            resources = {call.policy.get("resource") for call in calls}
            if (None in resources or len(resources) < len(calls)) and any(call.writes for call in calls):
                self._group(unordered=turn.parent is not None)

    def of_conflicts(self, call: CallRecord) -> int:
        """Returns the strongest barrier among the earlier calls that conflict with this one."""
        strongest = CLEAR
        for group in self._conflicts_with.get(call.position, ()):
            strongest = max(strongest, group.barrier_before(self.places[call.position]))
        return strongest

    def of_dependencies(self, call: CallRecord) -> tuple[int, int | None]:
        """Returns the strongest barrier among the call's dependencies, and the position of one that has failed."""
        if not (counts := self._counts.get(call.position)):
            return CLEAR, None
        if counts[_FAILED]:
            return CLEAR, next(each for each in reversed(call.policy["after"]) if self._shown[each] == _FAILED)
        return next((barrier for barrier in _STRONGEST_FIRST if counts[barrier]), CLEAR), None

    def set(self, call: CallRecord, barrier: int) -> None:
        position = call.position
        if position in self.dependents:
            failed = barrier in (CLEAR, UNKNOWN) and (not call.went_well or call.mixed)
            self._show(position, _FAILED if failed else barrier)
        if (before := self.of[position]) == barrier:
            return
        self.of[position], place = barrier, self.places[position]
        affected = [self.places[each] for each in self.repeats[position]] if position in self.repeats else []
        for group in self._member_of.get(position, ()):
            if before:
                affected += group.hidden_by(before, place)
                del group.members[before][bisect_left(group.members[before], place)]
            if barrier:
                insort(group.members[barrier], place)
                affected += group.hidden_by(barrier, place)
        for each in affected:
            self.stale.add(each)

    def _show(self, position: int, shown: int) -> None:
        if (before := self._shown[position]) != shown:
            self._shown[position] = shown
            for dependent in self.dependents[position]:
                counts = self._counts[dependent]
                counts[before] -= 1
                counts[shown] += 1
                if not counts[before] or counts[shown] == 1:
                    self.stale.add(self.places[dependent])

    def _link(self, turn: TurnRecord) -> None:
        for call in turn.calls:
            if call.duplicate_of and (original := turn.own_original(call)):
                self.repeats.setdefault(original.position, []).append(call.position)
            if after := call.policy.get("after"):
                self._counts[call.position] = [len(after), *[0] * _FAILED]
                for earlier in after:
                    self.dependents.setdefault(earlier, []).append(call.position)
        self._shown = dict.fromkeys(self.dependents, CLEAR)

    def _group(self, unordered: bool) -> None:
        """unordered: the calls are a bulk call's items, which are independent unless they name the same resource."""
        groups: defaultdict[tuple[str | None, bool], _Group] = defaultdict(_Group)
        calls = [(call, call.policy.get("resource"), call.writes) for call in self.ordered]
        unnamed = () if unordered or all(resource for _, resource, _ in calls) else (None,)
        for place, (call, resource, writes) in enumerate(calls):
            if resource or not unordered:
                names = (resource, *unnamed) if resource else (_ANY,)
                self._conflicts_with[call.position] = conflicts = [groups[name, not writes] for name in names]
                for group in conflicts:
                    group.conflicting.append(place)
        for call, resource, writes in calls:
            keys = [(resource, False), (_ANY, False)]
            if writes:
                keys += [(resource, True), (_ANY, True)]
            self._member_of[call.position] = [groups[key] for key in keys if key in groups]
