"""Choosing which calls to start, inside the scheduler's transaction.

The candidates are the calls that the transaction itself made due, and the first calls of the lanes whose turn it is.
A candidate is claimed if it then passes the limits.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest

from toolfleet_contracts.text import random_hex
from toolfleet_workers.ledger import backlog
from toolfleet_workers.lifecycle import deploys, problems, settling
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.scheduling.lanes import WINDOW, Lanes
from toolfleet_workers.scheduling.limits.base import Candidate, TurnAndCall
from toolfleet_workers.scheduling.limits.chain import Limits
from toolfleet_workers.scheduling.limits.rate_stores import HORIZON
from toolfleet_workers.scheduling.load import Load
from toolfleet_workers.scheduling.picker import Picker
from toolfleet_workers.scheduling.priorities import Priorities, in_turn
from toolfleet_workers.scheduling.routes import Route
from toolfleet_workers.scheduling.transaction import Transaction

#: The most calls that one transaction follows, moves or gives up. No slots bound these steps.
_CALLS_WITHOUT_SLOTS = 100
_CALLS_PER_LANE = 1000
_WHOLE_BATCH = 10_000
#: The audit trail notes a due call's wait if it is longer than this, in seconds.
_NOTED_WAIT, _NOTED_WAIT_FOR_WORKER = 0.02, 1.0

CallsByLane = Mapping[str, list[TurnAndCall]]


class Claimer:
    def __init__(self, transaction: Transaction, picker: Picker, lanes: Lanes, limits: Limits, worker: str) -> None:
        self._transaction = transaction
        self._picker = picker
        self._lanes = lanes
        self._limits = limits
        self._worker = worker
        self._now = transaction.now
        self._priorities = Priorities(transaction.registry, lanes, self._now)

    def claim(self, stranded: Mapping[str, str | None]) -> list[Claim]:
        """Returns the new claims. `stranded` are the backlogs that no worker serves, as `Poller` found them."""
        transaction, lanes = self._transaction, self._lanes
        for hold in transaction.released:
            lanes.unblock(hold.name)
        for name in transaction.breakers.passable:
            lanes.reopen(name)
        load = lanes.load(transaction.exited)
        self._picker.release_parked()
        backlogs = lanes.open_backlogs((), load, self._now)
        self._picker.find_lanes([*backlogs, *stranded])
        # The calls of a batch in doubt cannot be retried if their tool no longer takes batches.
        unbatched = [name for name in backlogs if lanes.route(name).batch and not _takes_batches(lanes.route(name))]
        if stranded or unbatched:
            self._move_or_give_up({**stranded, **dict.fromkeys(unbatched)})
        fresh = self._fresh()
        # Duplicates and bulk calls only look at other calls, so that step is done here and needs no slot.
        if following := [name for name in (*backlogs, *fresh) if lanes.route(name).step is Step.FOLLOW]:
            self._follow(following, fresh)
            fresh = self._fresh()
        candidates = []
        for candidate in self._in_order(self._due_by_lane(fresh, load), load):
            route = lanes.route(candidate.claim.lane)
            if load.admits(candidate.claim.lane, route):
                load.add(candidate.claim, route, sum([len(call.arguments or "") for _, call in candidate.calls]))
                candidates.append(candidate)
        admitted = self._limits.admit(transaction, candidates)
        claims = [self._start(candidate) for candidate in admitted]
        if lanes.has_priorities:
            self._priorities.started(admitted)
        if transaction.to_advance:
            transaction.advance(transaction.to_advance)
        return claims

    def _fresh(self) -> CallsByLane:
        """Returns the calls that this transaction has made due."""
        fresh = defaultdict(list)
        for turn in self._transaction.turns.values():
            for call in turn.changed.values():
                if call.lane and call.due_at is not None and call.due_at <= self._now:
                    fresh[call.lane].append((turn, call))
                    if call.priority:
                        self._lanes.has_priorities = True
        return fresh

    def _pick_some(self, backlogs: Iterable[str]) -> CallsByLane:
        """Picks calls for a step that takes no slot, from one lane of each backlog after another."""
        rows = zip_longest(*(self._lanes.due_lanes(name, self._now) for name in backlogs))
        lanes = list(islice((lane for row in rows for lane in row if lane), _CALLS_WITHOUT_SLOTS))
        return self._picker.pick({lane: _CALLS_WITHOUT_SLOTS // len(lanes) for lane in lanes})

    def _follow(self, names: Sequence[str], fresh: CallsByLane) -> None:
        picked = self._pick_some(dict.fromkeys(self._lanes.route(name).backlog for name in names))
        due = [*picked.values(), *(fresh[name] for name in names if name in fresh)]
        self._transaction.follow(_once_each(*due))

    def _move_or_give_up(self, stranded: Mapping[str, str | None]) -> None:
        for lane, found in self._pick_some(stranded).items():
            queue = stranded[self._lanes.route(lane).backlog]
            for turn, call in found:
                if call.lane != lane:  # its turn has been stopped meanwhile
                    continue
                if queue:
                    deploys.move(turn, call, queue, self._now)
                else:
                    deploys.give_up(turn, call, problems.not_available(call.tool), self._now)
            self._transaction.advance(dict.fromkeys(turn for turn, _ in found))

    def _lanes_in_turn(self, fresh: CallsByLane, load: Load) -> list[str]:
        lanes, fresh_lanes = self._lanes, defaultdict(list)
        for lane in fresh:
            fresh_lanes[lanes.route(lane).backlog].append(lane)
        most = {
            name: min(_most_at_once(route), load.room_for(route), WINDOW)
            for name in lanes.open_backlogs(fresh_lanes, load, self._now)
            if (route := lanes.route(name)).step is not Step.FOLLOW and (not route.batch or _takes_batches(route))
        }
        return lanes.in_turn(most, fresh_lanes, load, self._now)[: min(self._room(most, load), WINDOW)]

    def _room(self, names: Iterable[str], load: Load) -> int:
        return max([load.room_for(self._lanes.route(name)) for name in names], default=0)

    def _due_by_lane(self, fresh: CallsByLane, load: Load) -> dict[str, list[TurnAndCall]]:
        """Returns the first calls of the lanes whose turn it is."""
        lanes, picker = self._lanes, self._picker
        if not (routes := {lane: lanes.route(lane) for lane in self._lanes_in_turn(fresh, load)}):
            return {}
        due = [lane for lane, route in routes.items() if route.batch or lanes.is_due(lane, self._now)]
        shares = {lane: math.ceil(load.room_for(routes[lane]) / len(routes)) for lane in due}
        weights = {lane: lanes.weights.get(routes[lane].tenant, 1) for lane in due}
        counts = {lane: _calls_to_pick(routes[lane], shares[lane] * weights[lane]) for lane in due}
        if (controls := self._transaction.registry.controls).in_force:  # no limit bounds how many calls can be parked
            for lane in due:
                if controls.pauses_all_of(routes[lane].tool_name, routes[lane].tenant):
                    counts[lane] = max(counts[lane], shares[lane])
        picked = picker.pick(counts)
        sizes = {lane: route.batch_size for lane, route in routes.items() if route.batch_size > 1 and not route.batch}
        filling = picker.pick({lane: max(size, _CALLS_PER_LANE // len(sizes)) for lane, size in sizes.items()}, True)
        by_lane = {}
        for lane in routes:
            by_lane[lane] = fresh.get(lane, [])
            if picked or filling:  # reading a turn may have ended some of its calls, by its deadline
                found = _once_each(filling.get(lane, ()), picked.get(lane, ()), by_lane[lane])
                by_lane[lane] = [(turn, call) for turn, call in found if call.lane == lane]
            if lane in filling:
                by_lane[lane].sort(key=lambda pair: (pair[0].id, pair[1].position))
        return by_lane

    def _in_order(self, due: dict[str, list[TurnAndCall]], load: Load) -> Iterable[Candidate]:
        lanes, transaction = self._lanes, self._transaction
        batches = [batch for lane in due if (batch := lanes.route(lane).batch)]
        whole = backlog.batch_sizes(transaction.tx, batches)
        lanes.has_priorities |= any(call.priority for calls in due.values() for _, call in calls)
        if not lanes.has_priorities:
            return in_turn([self._candidates(lane, calls, whole, load) for lane, calls in due.items()], lanes.weights)
        self._priorities.find_overdue(due)
        urgent, places, more = self._picker.pick_above(self._priorities.rivals(due, self._room(due, load))), [], []
        for lane in {**due, **urgent}:
            calls = [pair for pair in _once_each(due.get(lane, ()), urgent.get(lane, ())) if pair[1].lane == lane]
            if (size := lanes.route(lane).batch_size) > 1 and not lanes.route(lane).batch:
                calls.sort(key=lambda pair: self._priorities.rank(pair[1]), reverse=True)
            found, count = self._candidates(lane, calls, whole, None), math.ceil(len(due.get(lane, ())) / size)
            places.append(found[:count])
            more += found[count:]
        return self._priorities.reordered(list(in_turn(places, lanes.weights)), more)

    def _candidates(
        self, lane: str, calls: list[TurnAndCall], whole: Mapping[str, int], load: Load | None
    ) -> list[Candidate]:
        """whole: the size of each batch in doubt. load: if given, no more are made than it has room for."""
        route = self._lanes.route(lane)
        if route.batch:
            is_whole = calls and len(calls) >= whole.get(route.batch, 0)
            return [self._candidate(lane, route, calls, route.batch)] if is_whole else []
        if _takes_batches(route):
            return list(self._batches(lane, route, calls))
        return [self._candidate(lane, route, [pair]) for pair in calls[: load.room_for(route) if load else None]]

    def _batches(self, lane: str, route: Route, due: Sequence[TurnAndCall]) -> Iterator[Candidate]:
        """Groups calls into batches. Those of a batch that is neither full nor overdue are parked until it is."""
        assert route.tool and route.tool.options.batch
        size, wait, groups = route.batch_size, route.tool.options.batch.wait, defaultdict(list)
        for turn, call in due:
            groups[tuple(call.policy.get("scopes", {}).values())].append((turn, call))
        for group in groups.values():
            for start in range(0, len(group), size):
                calls = group[start : start + size]
                # A call that has waited already, for its batch or for a limit, does not wait the batch's time again.
                full_at = min((call.due_at or 0) + (0 if call.waits_for else wait) for _, call in calls)
                if len(calls) == size or full_at <= self._now:
                    yield self._candidate(lane, route, calls, f"b{random_hex(16)}")
                    continue
                for turn, call in calls:
                    if not call.waits_for:
                        turn.plan(call, Step.RUN, full_at, waits_for=lane)

    def _candidate(self, lane: str, route: Route, calls: list[TurnAndCall], batch: str | None = None) -> Candidate:
        assert route.tool is not None
        limits = route.limits_of(self._transaction.registry.name, calls[0][1])
        claim = Claim(random_hex(12), self._worker, lane, route.tenant, route.tool, route.step, limits)
        claim.batch = batch
        return Candidate(claim, calls, whole=route.batch is not None)

    def _start(self, candidate: Candidate) -> Claim:
        claim = candidate.claim
        for turn, call in candidate.calls:
            if (seconds := self._now - (call.due_at or self._now)) > _NOTED_WAIT:
                reason, name = self._lanes.held_up_by(self._lanes.route(claim.lane))
                if name or seconds > _NOTED_WAIT_FOR_WORKER:
                    turn.note(call, "waited", reason=reason, name=name, seconds=round(seconds, 3))
            token = settling.start(turn, call, claim.tool.options.effect, claim.token, claim.worker, self._now)
            if "receipt" in call.policy and claim.step is Step.RUN and not claim.tool.has_receipts:
                deploys.drop_receipt(turn, call)
            call.batch = claim.batch
            claim.calls.append(ClaimedCall(turn, call, token, claim.tool))
        if place := self._priorities.place_of.get(candidate):
            self._picker.had_turn.add(place)
        self._lanes.served(self._lanes.route(place or claim.lane), self._now)
        return claim


def _once_each(*lists: Iterable[TurnAndCall]) -> list[TurnAndCall]:
    return list({id(pair[1]): pair for pairs in lists for pair in pairs}.values())


def _takes_batches(route: Route) -> bool:
    return bool(route.tool and route.tool.options.batch and route.step is Step.RUN)


def _calls_to_pick(route: Route, share: int) -> int:
    if route.batch:
        return _WHOLE_BATCH
    return min(share, _most_at_once(route), max(_CALLS_PER_LANE // route.batch_size, 1)) * route.batch_size


def _most_at_once(route: Route) -> int:
    """Returns how many claims the limits that all tenants share could allow. Locking more calls would be wasted."""
    most = [limit.concurrency for limit, _ in route.shared if limit.concurrency]
    most += [limit.burst + int(HORIZON / limit.interval) + 1 for limit, _ in route.shared if limit.interval]
    return min(most, default=_CALLS_PER_LANE)
