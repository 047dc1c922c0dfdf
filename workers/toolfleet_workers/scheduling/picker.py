"""Reading due calls from the ledger for one transaction, and afterwards telling `Lanes` what is left."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from toolfleet_workers.ledger import backlog, parked, turns
from toolfleet_workers.ledger.parked import Wake
from toolfleet_workers.lifecycle.advance import advance
from toolfleet_workers.scheduling.lanes import WINDOW, Lanes
from toolfleet_workers.scheduling.limits.base import TurnAndCall
from toolfleet_workers.scheduling.quarantine import Allowance
from toolfleet_workers.scheduling.transaction import Transaction

_TIMERS_AT_ONCE = 100
_RELEASED_AT_ONCE = 500
#: A lane whose due calls could not be had, as when another transaction has them locked, is tried again this soon.
_LOOK_AGAIN = 0.02
#: After this long, the calls that stand behind those in a line are let past, and again as often.
_PASS_AFTER = 0.25


class Picker:
    """However many lanes it reads, it uses one statement for each method that is called."""

    def __init__(self, transaction: Transaction, lanes: Lanes, allowance: Allowance) -> None:
        self._transaction = transaction
        self._lanes = lanes
        self._allowance = allowance
        self._now = transaction.now
        #: The lanes that were read, and those among them that had fewer due calls than were asked for.
        self._read: set[str] = set()
        self.drained: set[str] = set()
        #: The lanes that had their turn: a call of theirs was claimed, passed, parked or ended, or none could be had.
        self.had_turn: set[str] = set()
        self._found: dict[str, list[TurnAndCall]] = {}
        self._released = False

    def fire_timers(self) -> bool:
        """Advances turns whose deadline or approval has run out. Returns whether there were any."""
        transaction, allowance = self._transaction, self._allowance
        count = min(_TIMERS_AT_ONCE, allowance.left)
        waking = turns.lock_waking(transaction.tx, transaction.registry.name, count, allowance.avoid)
        allowance.spend((turn.identity, None) for turn in waking)
        transaction.adopt(waking)
        for turn in waking:
            if record := transaction.turns.get(turn.identity):
                transaction.turns_to_report.add(turn.identity)
                advance(record, self._now)
        return bool(waking)

    def release_parked(self) -> None:
        """Moves parked calls to their lanes if their time has come, or a slot that they wait for has been released."""
        transaction, lanes = self._transaction, self._lanes
        if lanes.parked_due_at <= self._now:
            self._released = True
            released = parked.release_due(transaction.tx, transaction.registry.name, _RELEASED_AT_ONCE)
            transaction.woken += [(lane, self._now) for lane in released]
        # Otherwise this is left for when the transaction is saved, where it shares a statement.
        if lanes.contended and any(hold.name in lanes.contended for hold in transaction.released):
            transaction.wake_waiters()
        for lane in dict.fromkeys(lane for lane, at in transaction.woken if at <= self._now):
            lanes.hint(lane)

    def find_lanes(self, backlogs: Iterable[str]) -> None:
        if cursors := self._lanes.cursors(backlogs):
            for name, lanes in backlog.lanes_after(self._transaction.tx, cursors, WINDOW).items():
                self._lanes.read(name, lanes)

    def pick(self, counts: Mapping[str, int], filling: bool = False) -> dict[str, list[TurnAndCall]]:
        """Returns up to so many due calls of each lane, with their turns locked and loaded.

        filling: return the calls that wait for their batch to fill instead.
        """
        transaction, asked, left = self._transaction, {}, self._allowance.left
        for lane, count in counts.items():
            if left > 0:
                asked[lane] = count if self._lanes.route(lane).batch else min(count, left)
                left -= asked[lane]
        picked = backlog.pick(transaction.tx, asked, self._allowance.avoid, filling)
        found = self._load(picked, filling)
        if not filling:
            got = Counter(each.lane for each in picked)
            self._read.update(asked)
            self.drained.update(lane for lane, count in asked.items() if got[lane] < count)
            self.had_turn.update(lane for lane in asked if not got[lane])
            self._found |= found
        return found

    def pick_above(self, wanted: Sequence[tuple[str, str, int, int]]) -> dict[str, list[TurnAndCall]]:
        """Returns the calls that outrank some others, by lane. `wanted` is as `backlog.pick_above` takes it."""
        if self._allowance.left <= 0:
            return {}
        return self._load(backlog.pick_above(self._transaction.tx, wanted, self._allowance.avoid), filling=False)

    def _load(self, picked: Sequence[backlog.Picked], filling: bool) -> dict[str, list[TurnAndCall]]:
        transaction = self._transaction
        self._allowance.spend((each.turn.identity, each.position) for each in picked)
        # A batch in doubt runs whole or not at all, so all of its turns are loaded, however large they are.
        needed = {each.turn.identity for each in picked if self._lanes.route(each.lane).batch}
        transaction.adopt([each.turn for each in picked], needed)
        found: dict[str, list[TurnAndCall]] = defaultdict(list)
        for lane, position, locked in picked:
            if not (turn := transaction.turns.get(locked.identity)):
                continue
            if turn.wake_at is not None and turn.wake_at <= self._now:  # its deadline may have passed
                advance(turn, self._now)
            call = turn.calls[position]
            if call.lane != lane or call.due_at is None:
                continue
            if not filling and call.waits_for and position not in turn.changed:
                call.due_at = min(call.due_at, self._now)  # it was woken in the ledger, and not in a cached record
            if filling or call.due_at <= self._now:
                found[lane].append((turn, call))
        return found

    def next_due(self) -> dict[str, float | None]:
        """Reads when the drained lanes and the parked calls are due again. Call it after the transaction is saved."""
        parked_place = [self._transaction.registry.name] if self._released else []
        due = backlog.next_due(self._transaction.tx, [*self.drained, *parked_place])
        if self._now > self._lanes.passed_at + _PASS_AFTER:
            late = self._now - _PASS_AFTER
            self._pass([lane for lane in self.drained - self._found.keys() if (due[lane] or math.inf) < late])
        return due

    def _pass(self, locked: Collection[str]) -> None:
        """Wakes the calls that are in line behind those of these lanes, which cannot move while they are locked."""
        if locked:
            self._lanes.passed_at, transaction = self._now, self._transaction
            stuck = parked.lines_of_due(transaction.tx, locked, _RELEASED_AT_ONCE)
            wakes = {line: Wake(self._now, count) for line, count in stuck.items()}
            transaction.woken += parked.wake(transaction.tx, transaction.registry.name, wakes)

    def update_hints(self, next_due: dict[str, float | None]) -> Collection[str]:
        """Tells `Lanes` what is due now that the transaction has committed. Returns the lanes that got due calls."""
        transaction, lanes, now = self._transaction, self._lanes, self._now
        if self._released:
            at = next_due[transaction.registry.name]
            lanes.parked_due_at = math.inf if at is None else at if at > now or transaction.woken else now + _LOOK_AGAIN
        for lane in self._read:
            moved = any(call.position in turn.changed for turn, call in self._found.get(lane, ()))
            at = next_due.get(lane, now)
            if at is not None and lane in self.drained and not moved and lanes.opens_at(lanes.route(lane)) <= now:
                at = max(at, now + _LOOK_AGAIN)
            lanes.looked_at(lane, at, moved or lane in self.had_turn)
        # The ledger's word on a drained lane is newer than the waking of calls that have since been claimed.
        planned = [(lane, at) for lane, at in transaction.woken if at > now or next_due.get(lane, now) is not None]
        for turn in transaction.turns.values():
            planned += [(call.lane, call.due_at) for call in turn.changed.values() if call.lane and call.due_at]
        due = dict.fromkeys(lane for lane, at in planned if at <= now)
        for lane in due:
            lanes.hint(lane)
        lanes.parked_due_at = min([lanes.parked_due_at, *(at for _, at in planned if at > now)])
        return due
