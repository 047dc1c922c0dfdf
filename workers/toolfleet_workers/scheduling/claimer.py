"""Choosing which calls to start, inside the scheduler's transaction.

The candidates are the calls that the transaction itself made due, and the first calls of each lane's backlog.
Lanes take turns for the free slots. A candidate is claimed if it then passes the limits.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from toolfleet_contracts.text import random_hex
from toolfleet_workers.ledger import backlog
from toolfleet_workers.lifecycle import deploys, settling
from toolfleet_workers.lifecycle.advance import advance
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.scheduling.lanes import Lanes, Load, Route
from toolfleet_workers.scheduling.limits.base import Candidate, TurnAndCall
from toolfleet_workers.scheduling.limits.chain import Limits
from toolfleet_workers.scheduling.limits.rate_stores import HORIZON
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.tools.limit import count_name

_LANES_PER_TRANSACTION = 32
_CALLS_PER_LANE = 1000
_WHOLE_BATCH = 10_000
_LOOK_AGAIN = 0.02


class Claimer:
    def __init__(self, transaction: Transaction, lanes: Lanes, limits: Limits, worker: str) -> None:
        self._transaction = transaction
        self._lanes = lanes
        self._limits = limits
        self._worker = worker
        self._now = transaction.now
        #: The lanes that had fewer due calls than were asked for.
        self._drained: set[str] = set()
        #: The lanes whose due calls wait for a batch to fill, each with the time at which it goes anyway.
        self._filling: dict[str, float] = {}

    def claim(self, stranded: Mapping[str, str | None]) -> list[Claim]:
        """Returns the new claims. `stranded` are the lanes that no worker serves, as `Poller` found them."""
        transaction, lanes = self._transaction, self._lanes
        for hold in transaction.released:
            lanes.blocked.pop(hold.name, None)
        lanes.blocked |= transaction.pauses
        load = lanes.load(transaction.exited)
        self._move_or_give_up(stranded)
        fresh = self._fresh()
        # Duplicates and bulk calls only look at other calls, so that step is done here and needs no slot.
        if joins := [lane for lane in self._claimable_lanes(fresh, load) if lanes.route(lane).step is Step.FOLLOW]:
            transaction.follow([pair for lane in joins for pair in self._due_calls(lane, fresh, _CALLS_PER_LANE // 4)])
            fresh = self._fresh()
        open_lanes = [lane for lane in self._claimable_lanes(fresh, load) if lanes.route(lane).step is not Step.FOLLOW]
        open_lanes = open_lanes[: min(_LANES_PER_TRANSACTION, max(load.room, 0))]
        share = math.ceil(load.room / len(open_lanes)) if open_lanes else 0
        queues = [list(self._candidates(lane, fresh, share)) for lane in open_lanes]
        candidates = []
        for candidate in (candidate for row in zip_longest(*queues) for candidate in row if candidate):
            route = lanes.route(candidate.claim.lane)
            if load.admits(candidate.claim.lane, route):
                load.add(candidate.claim.lane, route)
                candidates.append(candidate)
        return [self._start(candidate) for candidate in self._limits.admit(transaction, candidates)]

    def next_due(self) -> dict[str, float | None]:
        """Reads when the drained lanes are due again. Call it after the transaction is saved."""
        return backlog.next_due(self._transaction.tx, self._drained)

    def update_hints(self, next_due: dict[str, float | None]) -> set[str]:
        """Tells `Lanes` what is due now that the transaction has committed. Returns the lanes with calls still due."""
        transaction, lanes, now = self._transaction, self._lanes, self._now
        for lane, at in next_due.items():
            if at is None:
                lanes.due.pop(lane, None)
            else:
                lanes.due[lane] = max(at, now + _LOOK_AGAIN)
        left = set(transaction.woken)
        for turn in transaction.turns.values():
            for call in turn.changed.values():
                if call.lane and call.due_at is not None:
                    lanes.hint(call.lane, call.due_at)
                    if call.due_at <= now:
                        left.add(call.lane)
        for lane in transaction.woken:
            lanes.hint(lane, now)
        lanes.due |= self._filling
        return left - self._filling.keys()

    def _fresh(self) -> dict[str, list[TurnAndCall]]:
        """Returns, by lane, the calls that this transaction has made due."""
        fresh = defaultdict(list)
        for turn in self._transaction.turns.values():
            for call in turn.changed.values():
                if call.lane and call.due_at is not None and call.due_at <= self._now:
                    fresh[call.lane].append((turn, call))
        return fresh

    def _claimable_lanes(self, fresh: dict[str, list[TurnAndCall]], load: Load) -> list[str]:
        due = [lane for lane, at in self._lanes.due.items() if at <= self._now and lane not in fresh]
        return self._lanes.in_turn([*due, *fresh], load, self._now)

    def _due_calls(self, lane: str, fresh: dict[str, list[TurnAndCall]], count: int) -> list[TurnAndCall]:
        """Returns the lane's due calls: up to `count` from its backlog, and then those that have just become due."""
        route = self._lanes.route(lane)
        found: dict[int, TurnAndCall] = {}
        if self._lanes.due.get(lane, math.inf) <= self._now or route.batch_size > 1 or route.batch:
            picked = backlog.pick(self._transaction.tx, lane, count)
            if len(picked) < count:
                self._drained.add(lane)
            self._transaction.adopt({identity: revision for identity, revision, _ in picked})
            for identity, _, position in picked:
                turn = self._transaction.turns[identity]
                if turn.wake_at is not None and turn.wake_at <= self._now:  # its deadline may have passed
                    advance(turn, self._now)
                call = turn.calls[position]
                # A call that was woken is due in the ledger, and not yet in a cached record.
                if call.lane == lane and call.due_at is not None and (call.due_at <= self._now or call.waits_for):
                    found[id(call)] = (turn, call)
        for turn, call in fresh.get(lane, ()):
            found.setdefault(id(call), (turn, call))
        return list(found.values())

    def _candidates(self, lane: str, fresh: dict[str, list[TurnAndCall]], share: int) -> Iterator[Candidate]:
        route = self._lanes.route(lane)
        if route.batch and not (route.tool and route.tool.options.batch):
            self._move_or_give_up({lane: None})  # its tool no longer takes batches
            return
        if route.batch:
            calls = self._due_calls(lane, fresh, _WHOLE_BATCH)
            if calls and len(calls) >= backlog.batch_size(self._transaction.tx, route.batch):
                yield self._candidate(lane, route, calls, route.batch)
            return
        size, most = route.batch_size, _most_at_once(route)
        count = min(share, most, max(_CALLS_PER_LANE // size, 1)) * size
        due_calls = self._due_calls(lane, fresh, count)
        if not (route.tool and route.tool.options.batch and route.step is Step.RUN):
            yield from (self._candidate(lane, route, [pair]) for pair in due_calls[: self._lanes.capacity])
            return
        groups = defaultdict(list)
        for turn, call in due_calls:
            groups[tuple(call.policy.get("scopes", {}).values())].append((turn, call))
        for group in groups.values():
            for start in range(0, len(group), size):
                calls = group[start : start + size]
                full_at = min(call.due_at or 0 for _, call in calls) + route.tool.options.batch.wait
                if len(calls) == size or full_at <= self._now or any(call.waits_for for _, call in calls):
                    yield self._candidate(lane, route, calls, f"b{random_hex(16)}")
                elif lane in self._drained or len(groups) > 1:
                    self._filling[lane] = min(full_at, self._filling.get(lane, math.inf))

    def _candidate(self, lane: str, route: Route, calls: list[TurnAndCall], batch: str | None = None) -> Candidate:
        assert route.tool is not None
        limits = route.wide
        if route.narrow:
            # A limit added since the call was admitted counts it with the rest of its tenant's.
            scopes, fleet = calls[0][1].policy.get("scopes", {}), self._transaction.registry.name
            limits += tuple(
                (
                    limit,
                    count_name(fleet, limit.name, scopes.get(limit.name) or limit.scope_of_tenant(route.tenant)),
                )
                for limit in route.narrow
            )
        claim = Claim(random_hex(12), self._worker, lane, route.tenant, route.tool, route.step, limits)
        claim.batch = batch
        return Candidate(claim, calls, whole=route.batch is not None)

    def _start(self, candidate: Candidate) -> Claim:
        claim = candidate.claim
        for turn, call in candidate.calls:
            token = settling.start(turn, call, claim.tool.options.effect, claim.token, claim.worker, self._now)
            call.batch = claim.batch
            claim.calls.append(ClaimedCall(turn, call, token, claim.tool))
        self._lanes.served(claim.lane, self._now)
        return claim

    def _move_or_give_up(self, stranded: Mapping[str, str | None]) -> None:
        for lane, queue in stranded.items():
            self._lanes.hint(lane, self._now)
            found = self._due_calls(lane, {}, _CALLS_PER_LANE)
            for turn, call in found:
                if call.lane != lane:  # its turn's deadline has passed
                    continue
                if queue:
                    deploys.move(turn, call, queue, self._now)
                else:
                    deploys.give_up(turn, call, self._now)
            for turn in dict.fromkeys(turn for turn, _ in found):
                advance(turn, self._now)


def _most_at_once(route: Route) -> int:
    """Returns how many calls the lane's limits could let start. Locking more would be wasted."""
    most = [limit.concurrency for limit, _ in route.wide if limit.concurrency]
    most += [limit.burst + int(HORIZON / limit.interval) + 1 for limit, _ in route.wide if limit.interval]
    return min(most, default=_CALLS_PER_LANE)
