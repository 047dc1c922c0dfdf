"""How a worker's slots are used at one moment, and which lanes may take another."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.extra_slots import MOST_BYTES, ExtraSlots
from toolfleet_workers.scheduling.routes import Route


class Load:
    """`Lanes` explains the parameters."""

    def __init__(
        self,
        running: Sequence[Claim],
        route_of: Callable[[str], Route],
        capacity: int,
        reserve: int,
        most_at_once: Mapping[str, int],
        extra: ExtraSlots,
    ) -> None:
        self._reserve, self._most_at_once = reserve, most_at_once
        in_extra = [claim for claim in running if claim.extra_bytes]
        self._room = capacity - len(running) + len(in_extra)
        if self._room < reserve:
            lent = sum([claim.slow_hooks > 0 and not claim.extra_bytes for claim in running])
            self._room = min(self._room + lent, reserve)
        self._earned = extra.earned(time.monotonic())
        self._extra_used = Counter([claim.tool.name for claim in in_extra])
        self._extra_room = extra.most - len(in_extra)
        self._bytes_left = MOST_BYTES - sum([claim.extra_bytes for claim in in_extra])
        self.by_lane = Counter([claim.lane for claim in running])
        self.by_tenant: Counter[str] = Counter()
        self._has_suspect = False
        for lane, count in self.by_lane.items():
            route = route_of(lane)
            self.by_tenant[route.tenant] += count
            self._has_suspect |= route.suspect

    def room_for(self, route: Route) -> int:
        """Returns at most how many more claims the route's lanes can have."""
        return max(self._room, 0) + self._extra_for(route)

    def admits(self, lane: str, route: Route) -> bool:
        """For a backlog's name, it says whether a lane of it with nothing running would be admitted."""
        if route.step is Step.FOLLOW:  # this step is done within the transaction, and takes no slot
            return True
        if (route.suspect and self._has_suspect) or self.by_lane[lane] >= self._most_at_once.get(lane, math.inf):
            return False
        return self._room > self._reserve or (self._room > 0 and not self.by_lane[lane]) or self._extra_for(route) > 0

    def add(self, claim: Claim, route: Route, argument_bytes: int) -> None:
        """Gives the claim an extra slot if there is one, which leaves the others for other tools."""
        if self._extra_for(route):
            claim.extra_bytes = argument_bytes + self._earned[route.tool_name][1] + 1
            self._extra_used[route.tool_name] += 1
            self._extra_room -= 1
            self._bytes_left -= claim.extra_bytes
        else:
            self._room -= 1
        self.by_lane[claim.lane] += 1
        self._has_suspect |= route.suspect

    def _extra_for(self, route: Route) -> int:
        earned = self._earned.get(route.tool_name)
        if not earned or route.step is not Step.RUN or route.suspect or self._bytes_left <= 0:
            return 0
        return max(min(earned[0] - self._extra_used[route.tool_name], self._extra_room), 0)
