"""Giving a tenant's places to its most urgent calls.

Lanes and lines know no priorities, and so decide alone how many places each tenant gets. A call whose turn has come
then gives its place to any call of the same tenant with a higher priority that waits for the same thing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from toolfleet_workers.lifecycle.records import CallRecord
from toolfleet_workers.lifecycle.steps import Lane, Step
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.limits.base import Candidate, TurnAndCall
from toolfleet_workers.tools.registry import Registry

#: Once the first call of a lane or a line has been passed for this long, it keeps its place.
LONGEST_PASSING = 10.0
_MOST_BACKLOGS = 32


def in_turn(by_lane: Iterable[Sequence[Candidate]], weights: Mapping[str, int]) -> Iterator[Candidate]:
    """Takes one candidate from each lane after another, or as many as its tenant's weight."""
    if not weights:
        return (candidate for row in zip_longest(*by_lane) for candidate in row if candidate)
    placed = [(n // weights.get(each.claim.tenant, 1), each) for lane in by_lane for n, each in enumerate(lane)]
    return (candidate for _, candidate in sorted(placed, key=lambda pair: pair[0]))


class Priorities:
    """It serves one transaction."""

    def __init__(self, registry: Registry, lanes: Lanes, now: float) -> None:
        self._registry = registry
        self._lanes = lanes
        self._now = now
        #: The first call of each lane, or of each of its lines, and those among them that may be passed no longer.
        self._firsts: dict[tuple[str, ...], TurnAndCall] = {}
        self._overdue: set[CallRecord] = set()
        #: For each candidate that has been given a place, the lane whose turn that uses up.
        self.place_of: dict[Candidate, str] = {}

    def find_overdue(self, due: Mapping[str, Sequence[TurnAndCall]]) -> None:
        for lane, calls in due.items():
            for turn, call in calls:
                self._firsts.setdefault((lane, *call.policy.get("scopes", {}).values()), (turn, call))
        since, long_ago = self._lanes.passed_since, self._now - LONGEST_PASSING
        self._overdue = {call for line, (_, call) in self._firsts.items() if since.get(line, self._now) < long_ago}

    def rank(self, call: CallRecord) -> tuple[bool, int]:
        return call in self._overdue, call.priority

    def rivals(self, due: Mapping[str, Sequence[TurnAndCall]], room: int) -> list[tuple[str, str, int, int]]:
        """Returns where to look for calls that outrank these, as `backlog.pick_above` takes it.

        room: the worker's free slots. If they are too few, all of a tenant's calls compete for them.
        """
        is_full = sum(map(len, due.values())) >= room
        routes = map(self._lanes.route, self._lanes.backlogs if is_full else ())
        backlogs = [each.backlog for each in routes if each.step is Step.RUN and not (each.batch or each.suspect)]
        wanted: dict[tuple[str, str], list[int]] = defaultdict(list)
        for lane, calls in due.items():
            route = self._lanes.route(lane)
            if route.step is not Step.RUN or route.batch or route.suspect:
                continue
            others = [each for each in self._rival_lanes(lane) if self._is_open(each)]
            unrelated = {each + route.tenant for each in backlogs[:_MOST_BACKLOGS]}.difference(others)
            for other in sorted(filter(self._is_open, unrelated)):
                wanted[other, ""] += [call.priority for _, call in calls]
            for turn, call in calls:
                for name in ("", *(name for _, name in route.limits_of(turn.fleet, call)[len(route.shared) :])):
                    for other in others:
                        wanted[other, name].append(call.priority)
        return [(lane, name, min(found), len(found)) for (lane, name), found in wanted.items() if found]

    def reordered(self, places: Sequence[Candidate], more: Iterable[Candidate]) -> list[Candidate]:
        """Fills each tenant's places with its most urgent candidates. Those that are left over come last."""
        by_tenant = defaultdict(list)
        for candidate in (*places, *more):
            by_tenant[candidate.claim.tenant].append(candidate)
        best = {
            tenant: iter(sorted(its_own, key=lambda each: max(self.rank(call) for _, call in each.calls), reverse=True))
            for tenant, its_own in by_tenant.items()
        }
        self.place_of = {next(best[candidate.claim.tenant]): candidate.claim.lane for candidate in places}
        return [*self.place_of, *(candidate for rest in best.values() for candidate in rest)]

    def started(self, admitted: Iterable[Candidate]) -> None:
        """Notes which of the first calls have been passed. Call it once the admitted ones are claimed."""
        highest: dict[str, int] = {}
        for candidate in admitted:
            for turn, call in candidate.calls:
                highest[turn.tenant] = max(call.priority, highest.get(turn.tenant, call.priority))
        for line, (turn, call) in self._firsts.items():
            if call.token:
                self._lanes.passed_since.pop(line, None)
            elif highest.get(turn.tenant, call.priority) > call.priority:
                self._lanes.passed_since.setdefault(line, self._now)

    def _rival_lanes(self, lane: str) -> Iterator[str]:
        parts = Lane.parse(lane)
        for tool in self._registry.sharing_limits[parts.tool]:
            yield "|".join(parts._replace(queue=tool.options.queue, tool=tool.name))

    def _is_open(self, lane: str) -> bool:
        route = self._lanes.route(lane)
        return self._lanes.serves(route) and self._lanes.opens_at(route) <= self._now
