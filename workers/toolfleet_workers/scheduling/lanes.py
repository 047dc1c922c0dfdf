"""What this worker believes is due in each lane, and how its slots are shared between lanes.

These are hints that save queries. A wrong one costs a little time, and never breaks a promise.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from toolfleet_workers.lifecycle.steps import SUSPECT, Lane, Step
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.tools.limit import Limit, count_name
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.tool import Tool

_STEPS = {step.value: step for step in Step}
#: The steps that enter the tool's own code upstream, and so come under its limits.
_LIMITED = (Step.RUN, Step.UNDO, Step.LIST_ITEMS)


class Route(NamedTuple):
    """What a lane's name means on this worker."""

    queue: str
    tenant: str
    tool_name: str
    #: The tool, or None if this worker lacks it.
    tool: Tool[..., Any] | None
    step: Step
    suspect: bool
    #: The key of the batch that this lane's calls must be retried as.
    batch: str | None
    #: The limits under which all of the lane's calls share one count, each with that count's name.
    wide: tuple[tuple[Limit, str], ...]
    #: The limits that count the lane's calls apart, by actor or by argument.
    narrow: tuple[Limit, ...]

    @property
    def batch_size(self) -> int:
        batch = self.tool and self.tool.options.batch
        return batch.size if batch and self.step is Step.RUN and not self.suspect else 1


class Lanes:
    def __init__(self, registry: Registry, queues: Collection[str], capacity: int) -> None:
        self._registry = registry
        self._queues = queues
        self.capacity = capacity
        #: Slots kept for lanes with nothing running, so that a backlog of slow calls cannot take them all.
        self.reserve = capacity // 10
        #: When each lane's first call is due.
        self.due: dict[str, float] = {}
        #: Until when each of a limit's counts is known to be used up.
        self.blocked: dict[str, float] = {}
        #: This worker's claims, by token, from their commit until their handler's exit is recorded.
        self.claims: dict[str, Claim] = {}
        self._served_at: dict[str, float] = {}
        self.route = lru_cache(maxsize=4096)(self._route)

    def hint(self, lane: str, at: float) -> None:
        if at < self.due.get(lane, math.inf):
            self.due[lane] = at

    def served(self, lane: str, now: float) -> None:
        self._served_at[lane] = now

    def tidy(self, now: float) -> None:
        self.blocked = {name: until for name, until in self.blocked.items() if until > now - 5}
        self._served_at = {lane: at for lane, at in self._served_at.items() if at > now - 60}

    def serves(self, route: Route) -> bool:
        if route.step is Step.FOLLOW:  # it runs none of the tool's code
            return True
        return route.queue in self._queues and route.tool is not None and route.tool.options.queue == route.queue

    def opens_at(self, route: Route) -> float:
        return max((self.blocked.get(name, 0.0) for _, name in route.wide), default=0.0)

    def held(self, now: float) -> set[str]:
        """Returns the lanes that have lately waited for a limit."""
        return {lane for lane in list(self.due) if self.opens_at(self.route(lane)) > now - 2}

    def load(self, exited: Collection[str] = ()) -> "Load":
        return Load(self, (claim for token, claim in self.claims.items() if token not in exited))

    def next_due(self) -> float:
        """Returns when this worker can next claim a call, as far as it knows."""
        if not self.due:
            return math.inf
        load, soonest = self.load(), math.inf
        for lane, at in self.due.items():
            route = self.route(lane)
            if at < soonest and self.serves(route) and load.admits(lane, route):
                soonest = min(soonest, max(at, self.opens_at(route)))
        return soonest

    def in_turn(self, lanes: Iterable[str], load: "Load", now: float) -> list[str]:
        """Returns the claimable lanes, first those of tenants with least running, and then the longest unserved."""
        routes = {lane: self.route(lane) for lane in lanes}
        takeable = [
            lane
            for lane, route in routes.items()
            if self.serves(route) and load.admits(lane, route) and self.opens_at(route) <= now
        ]
        return sorted(takeable, key=lambda lane: (load.by_tenant[routes[lane].tenant], self._served_at.get(lane, 0)))

    def queues_for_others(self, lanes: Iterable[str], may_claim: bool) -> set[str]:
        """Returns the queues of those of the lanes that this worker cannot take from now."""
        load, routes = self.load(), {lane: self.route(lane) for lane in lanes}
        return {
            route.queue
            for lane, route in routes.items()
            if not (may_claim and self.serves(route) and load.admits(lane, route))
        }

    def _route(self, name: str) -> Route:
        lane = Lane.parse(name)
        tool, step = self._registry.tools.get(lane.tool), _STEPS.get(lane.kind, Step.RUN)
        limits = tool.options.limits if tool and step in _LIMITED else ()
        wide = tuple(
            (limit, count_name(lane.fleet, limit.name, limit.scope_of_tenant(lane.tenant)))
            for limit in limits
            if not limit.narrow
        )
        batch = None if lane.kind in _STEPS or lane.kind == SUSPECT else lane.kind
        narrow = tuple(limit for limit in limits if limit.narrow)
        return Route(lane.queue, lane.tenant, lane.tool, tool, step, lane.kind == SUSPECT, batch, wide, narrow)


class Load:
    """How this worker's slots are used."""

    def __init__(self, lanes: Lanes, claims: Iterable[Claim]) -> None:
        running = list(claims)
        self._reserve = lanes.reserve
        self.room = lanes.capacity - len(running)
        self.by_lane = Counter([claim.lane for claim in running])
        self.by_tenant: Counter[str] = Counter()
        self._has_suspect = False
        for lane, count in self.by_lane.items():
            route = lanes.route(lane)
            self.by_tenant[route.tenant] += count
            self._has_suspect |= route.suspect

    def admits(self, lane: str, route: Route) -> bool:
        if route.step is Step.FOLLOW:  # this step is done within the transaction, and takes no slot
            return True
        if route.suspect and self._has_suspect:
            return False
        return self.room > self._reserve or (self.room > 0 and not self.by_lane[lane])

    def add(self, lane: str, route: Route) -> None:
        self.room -= 1
        self.by_lane[lane] += 1
        self._has_suspect |= route.suspect
