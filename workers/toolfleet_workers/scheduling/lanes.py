"""What this worker believes is due, and how its slots are shared between lanes.

These are hints that save queries. A wrong one costs a little time, and never breaks a promise. Their size grows with
the number of tools and not of tenants: of a backlog with many lanes, only a window is known, which moves round it.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice

from toolfleet_contracts.input_limits import MIB
from toolfleet_contracts.views import Reason
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.extra_slots import ExtraSlots
from toolfleet_workers.scheduling.load import Load
from toolfleet_workers.scheduling.routes import Route
from toolfleet_workers.tools.registry import Registry

#: The most lanes that are known of one backlog.
WINDOW = 256
#: A lane runs only as many calls at once as would return this much, if each returned as much as its last.
OUTPUT_BYTES_A_LANE = 32 * MIB


@dataclass(slots=True)
class _Window:
    #: The last lane that was read from the ledger.
    cursor: str
    #: When to look at each lane next. The lane that has waited longest for its turn comes first.
    lanes: dict[str, float] = field(default_factory=dict)
    #: Whether the ledger may have lanes that are missing here, and whether it has more than fit.
    stale: bool = False
    partial: bool = False

    @property
    def needs_reading(self) -> bool:
        return len(self.lanes) < WINDOW // 2 if self.partial else self.stale


class Lanes:
    def __init__(
        self, registry: Registry, queues: Collection[str], capacity: int, weights: Mapping[str, int], extra: int = 0
    ) -> None:
        self.extra = ExtraSlots(registry, extra)
        self.queues = queues
        #: How many turns some tenants get for each of another's.
        self.weights = weights
        #: Whether waiting calls differ in their priority, and since when the first of each line has been passed.
        self.has_priorities = False
        self.passed_since: dict[tuple[str, ...], float] = {}
        #: The claims that each lane of a tenant with a weight has had in its current turn.
        self._turns_had: Counter[str] = Counter()
        #: What last blocked each count, for the audit trail.
        self.blocked_for: dict[str, Reason] = {}
        self.capacity = capacity
        #: Slots kept for lanes with nothing running, so that a backlog of slow calls cannot take them all.
        self.reserve = capacity // 10
        #: When the first parked call is due.
        self.parked_due_at = math.inf
        #: When calls were last let past locked ones in their line.
        self.passed_at = 0.0
        #: This worker's claims, by token, from their commit until their handler's exit is recorded.
        self.claims: dict[str, Claim] = {}
        #: The slots and resources for which calls have lately waited, and when.
        self.contended: dict[str, float] = {}
        #: The lanes whose outputs are so large that they may not take every slot, each with how many it may take.
        self.most_at_once: dict[str, int] = {}
        self._windows: dict[str, _Window] = {}
        #: Until when each count is known to be used up, and those among them that another worker may free sooner.
        self._blocked: dict[str, float] = {}
        self._may_open: set[str] = set()
        #: For the backlog of a batch in doubt: the count that it last waited for.
        self._blocked_by: dict[str, str] = {}
        self._polled_at = 0.0
        self._served_at: dict[str, float] = {}
        self.route = lru_cache(maxsize=4096)(partial(Route.of, registry))

    @property
    def backlogs(self) -> Collection[str]:
        return self._windows.keys()

    def hint(self, lane: str) -> None:
        """Notes that a lane has due calls."""
        window = self._window(self.route(lane).backlog)
        if lane in window.lanes or (len(window.lanes) < WINDOW and not window.partial):
            window.lanes[lane] = 0.0
        else:
            window.partial = True

    def polled(self, backlogs: Collection[str], complete: bool, now: float) -> None:
        """Takes note of the backlogs that have due calls. If that list is `complete`, the others are forgotten."""
        self._polled_at = now
        for backlog in backlogs:
            self._window(backlog).stale = True
        if complete:
            self._windows = {backlog: self._windows[backlog] for backlog in backlogs}
        for name in self._may_open:
            self._blocked[name] = min(now, self._blocked.get(name, 0))
        self._may_open = set()
        self._blocked = {name: until for name, until in self._blocked.items() if until > now - 5}
        self.blocked_for = {name: reason for name, reason in self.blocked_for.items() if name in self._blocked}
        self.passed_since = {line: at for line, at in self.passed_since.items() if at > now - 600}
        self._blocked_by = {backlog: name for backlog, name in self._blocked_by.items() if name in self._blocked}
        self._served_at = {backlog: at for backlog, at in self._served_at.items() if at > now - 60}
        self.contended = {name: at for name, at in self.contended.items() if at > now - 60}

    def cursors(self, backlogs: Iterable[str]) -> dict[str, str]:
        """Returns those of the backlogs whose lanes should be read from the ledger, each with where to go on from."""
        windows = {backlog: self._window(backlog) for backlog in backlogs}
        return {backlog: window.cursor for backlog, window in windows.items() if window.needs_reading}

    def read(self, backlog: str, lanes: Sequence[str]) -> None:
        """Takes the lanes that follow the backlog's cursor in the ledger."""
        window = self._window(backlog)
        window.stale, window.partial = False, len(lanes) == WINDOW
        window.cursor = lanes[-1] if window.partial else backlog
        for lane in lanes:
            window.lanes.setdefault(lane, 0.0)

    def looked_at(self, lane: str, again_at: float | None, had_turn: bool) -> None:
        """Notes when to look at a lane again, or None if it is empty. One that had its turn goes behind the others."""
        window = self._window(self.route(lane).backlog)
        if had_turn and lane in self._turns_had:
            had_turn = again_at is None or self._turns_had[lane] >= self.weights[self.route(lane).tenant]
            if had_turn:
                del self._turns_had[lane]
        if had_turn or again_at is None:
            window.lanes.pop(lane, None)
        if again_at is not None and (lane in window.lanes or not window.partial):
            window.lanes[lane] = again_at

    def returned(self, lane: str, size: int) -> None:
        """Notes the bytes of a lane's newest output. Any thread may call this."""
        if size * self.capacity > OUTPUT_BYTES_A_LANE:
            if len(self.most_at_once) > WINDOW * self.capacity:
                self.most_at_once = {}
            self.most_at_once[lane] = max(OUTPUT_BYTES_A_LANE // size, 1)
        elif self.most_at_once:
            self.most_at_once.pop(lane, None)

    def has_returned_enough(self, lane: str) -> bool:
        """Whether as many of a lane's large outputs as it may have are waiting to be stored."""
        most = self.most_at_once.get(lane)
        return (
            most is not None
            and sum(each.has_output for each in list(self.claims.values()) if each.lane == lane) >= most
        )

    def served(self, route: Route, now: float) -> None:
        self._served_at[route.backlog] = now
        if route.tenant in self.weights:
            self._turns_had[route.backlog + route.tenant] += 1

    def start_afresh(self) -> None:
        """Forgets what it has learnt of limits, since an operator may have changed them."""
        self.route.cache_clear()
        self._blocked, self._may_open = {}, set()

    def held_up_by(self, route: Route) -> tuple[Reason, str | None]:
        """Returns why a due call of this route is likely to have waited."""
        if not (
            blocked := [
                (self._blocked[name], name, limit.name) for limit, name in route.shared if name in self._blocked
            ]
        ):
            return "worker", None
        _, name, limit = max(blocked)
        return self.blocked_for.get(name, "limit"), limit

    def block(self, route: Route, name: str, until: float, may_open: bool = False) -> None:
        """Holds up the route's whole backlog, and every other that shares the count `name` among all tenants."""
        self._blocked[name], self.blocked_for[name] = until, "limit"
        if may_open:
            self._may_open.add(name)
        if route.batch:
            self._blocked_by[route.backlog] = name

    def blocked_until(self, name: str) -> float:
        return self._blocked.get(name, 0.0)

    def reopen(self, name: str) -> None:
        self._blocked[name] = min(self._blocked.get(name, 0.0), self._polled_at)

    def unblock(self, name: str) -> None:
        if name in self._may_open:
            self.reopen(name)

    def serves(self, route: Route) -> bool:
        if route.step is Step.FOLLOW:  # it runs none of the tool's code
            return True
        return route.queue in self.queues and route.tool is not None and route.tool.options.queue == route.queue

    def opens_at(self, route: Route) -> float:
        if not self._blocked:
            return 0.0
        names = [self._blocked_by.get(route.backlog, ""), *(name for _, name in route.shared)]
        return max([self._blocked.get(name, 0.0) for name in names])

    def held(self, now: float) -> set[str]:
        """Returns the backlogs that have lately waited for a limit."""
        return {backlog for backlog in self._windows if self.opens_at(self.route(backlog)) > now - 2}

    def load(self, exited: Collection[str] = ()) -> Load:
        running = [claim for token, claim in self.claims.items() if not (claim.overdue or token in exited)]
        return Load(running, self.route, self.capacity, self.reserve, self.most_at_once, self.extra)

    def next_due(self) -> float:
        """Returns when this worker can next claim or release a call, as far as it knows."""
        soonest, load = self.parked_due_at, None
        for backlog, window in self._windows.items():
            if (window.lanes or window.needs_reading) and self.serves(route := self.route(backlog)):
                load, opens_at = load or self.load(), self.opens_at(route)
                if opens_at < soonest and load.admits(backlog, route):
                    for at in [0.0] if window.needs_reading else self._look_times(window, route, load):
                        soonest = min(soonest, max(at, opens_at))
                        if at <= opens_at:
                            break
        return soonest

    def open_backlogs(self, others: Iterable[str], load: Load, now: float) -> list[str]:
        """Returns the backlogs, known ones and `others`, from which this worker could claim now."""
        known = [backlog for backlog, window in self._windows.items() if window.lanes or window.needs_reading]
        routes = {backlog: self.route(backlog) for backlog in (*known, *others)}
        return [
            backlog
            for backlog, route in routes.items()
            if self.serves(route) and load.admits(backlog, route) and self.opens_at(route) <= now
        ]

    def due_lanes(self, backlog: str, now: float) -> Iterator[str]:
        window = self._windows.get(backlog)
        return (lane for lane, at in (window.lanes.items() if window else ()) if at <= now)

    def is_due(self, lane: str, now: float) -> bool:
        """Whether the ledger may have due calls in this lane."""
        window = self._windows.get(self.route(lane).backlog)
        return window is not None and window.lanes.get(lane, 0.0 if window.partial else math.inf) <= now

    def in_turn(self, most: Mapping[str, int], fresh: Mapping[str, Sequence[str]], load: Load, now: float) -> list[str]:
        """Returns the lanes to claim from: first those of tenants with least running, and then one backlog by another.

        most: the backlogs, each with the most lanes that are worth looking at.
        fresh: by backlog, the lanes with calls that the ledger does not have as due yet.
        """
        ranked = []
        for backlog, count in most.items():
            route, served_at = self.route(backlog), self._served_at.get(backlog, 0.0)
            known = islice(self.due_lanes(backlog, now), count + len(load.by_lane))
            lanes = [lane for lane in dict.fromkeys([*known, *fresh.get(backlog, ())]) if load.admits(lane, route)]
            tenants = [lane[len(backlog) :] for lane in lanes]
            shares = [load.by_tenant[tenant] // self.weights.get(tenant, 1) for tenant in tenants]
            running = list(zip(shares, range(len(lanes)), lanes, strict=True))
            ranked += [(busy, turn, served_at, lane) for turn, (busy, _, lane) in enumerate(sorted(running)[:count])]
        return [lane for *_, lane in sorted(ranked)]

    def queues_for_others(self, lanes: Iterable[str], may_claim: bool) -> set[str]:
        """Returns the queues of those of the lanes that this worker cannot take from now."""
        load, routes = self.load(), {lane: self.route(lane) for lane in lanes}
        return {
            route.queue
            for lane, route in routes.items()
            if not (may_claim and self.serves(route) and load.admits(lane, route))
        }

    def _window(self, backlog: str) -> _Window:
        return self._windows.get(backlog) or self._windows.setdefault(backlog, _Window(backlog))

    def _look_times(self, window: _Window, route: Route, load: Load) -> Iterator[float]:
        return (at for lane, at in window.lanes.items() if load.admits(lane, route))
