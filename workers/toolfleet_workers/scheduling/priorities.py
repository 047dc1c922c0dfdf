"""Giving a tenant's places to its most urgent calls.

Lanes and lines know no priorities, and so decide alone how many places each tenant gets. A call whose turn has come
then gives its place to any call of the same tenant with a higher priority that waits for the same thing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from toolfleet_workers.lifecycle.steps import Lane, Step
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.limits.base import Candidate, TurnAndCall
from toolfleet_workers.tools.registry import Registry

#: Once a tenant's oldest calls have been passed for this long, they keep their place once.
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
            if route.step is not Step.RUN or route.batch or route.suspect or self._keeps_order(route.tenant):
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
        best = {}
        for tenant, its_own in by_tenant.items():
            ranked = its_own if self._keeps_order(tenant) else sorted(its_own, key=_priority, reverse=True)
            if ranked != its_own:
                self._lanes.passed_since.setdefault(tenant, self._now)
            best[tenant] = iter(ranked)
        first = [next(best[candidate.claim.tenant]) for candidate in places]
        return first + [candidate for rest in best.values() for candidate in rest]

    def started(self, admitted: Iterable[Candidate]) -> None:
        for tenant in {candidate.claim.tenant for candidate in admitted}:
            if self._keeps_order(tenant):
                del self._lanes.passed_since[tenant]

    def _keeps_order(self, tenant: str) -> bool:
        return self._now > self._lanes.passed_since.get(tenant, self._now) + LONGEST_PASSING

    def _rival_lanes(self, lane: str) -> Iterator[str]:
        parts = Lane.parse(lane)
        for tool in self._registry.sharing_limits[parts.tool]:
            yield "|".join(parts._replace(queue=tool.options.queue, tool=tool.name))

    def _is_open(self, lane: str) -> bool:
        route = self._lanes.route(lane)
        return self._lanes.serves(route) and self._lanes.opens_at(route) <= self._now


def _priority(candidate: Candidate) -> int:
    return max(call.priority for _, call in candidate.calls)
