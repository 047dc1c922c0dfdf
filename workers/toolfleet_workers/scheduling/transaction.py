"""One transaction: lock the turns that some operations name, change their records, and write them back."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from toolfleet_contracts import Progress, State
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.states import FINAL
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger import backlog, bulk, holds, keys, notices, turns
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import approval, duplicates, erasure, repeated_failures
from toolfleet_workers.lifecycle.advance import advance
from toolfleet_workers.lifecycle.bulk import sum_up
from toolfleet_workers.lifecycle.order import in_order
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.scheduling.cache import TurnCache
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.limit import count_name

_EVERY_WAITER = 1000


class Operation:
    """A change to the ledger. It may be applied more than once, in transactions that fail or only seem to."""

    #: The turns to lock.
    identities: Collection[str] = ()
    #: Roughly, in calls. It bounds the size of a transaction.
    weight = 1

    def new_turn(self, transaction: "Transaction") -> TurnRecord | None:
        """A turn to record, unless the ledger has it."""
        return None

    def apply(self, transaction: "Transaction") -> None:
        raise NotImplementedError

    def committed(self, transaction: "Transaction") -> None:
        pass

    def failed(self, error: Exception) -> None:
        """Even alone, it could not be recorded."""


class Transaction:
    def __init__(self, tx: Tx, fleet: Fleet, settings: Settings, cache: TurnCache) -> None:
        self.tx = tx
        self.now = tx.now
        #: `now`, on the monotonic clock.
        self.began = time.monotonic()
        self.fleet = fleet
        self.settings = settings
        self._cache = cache
        #: The turns that are locked.
        self.turns: dict[str, TurnRecord] = {}
        self.created: set[str] = set()
        #: Turns whose watchers hear of them even if no call has news.
        self.announce: set[str] = set()
        self.released: list[holds.Hold] = []
        #: Slots that pass straight from a released hold to a new claim.
        self.handed_over: list[holds.Hold] = []
        self.pauses: dict[str, float] = {}
        #: The tokens of this worker's claims that are over.
        self.exited: set[str] = set()
        #: After `save`: the lanes of the calls that it woke, and whether it left notices.
        self.woken: Sequence[str] = ()
        self.has_notices = False
        self._as_locked: dict[str, Any] = {}

    def apply(self, operations: Sequence[Operation], timers: bool = False) -> None:
        new: dict[str, TurnRecord] = {}
        for operation in operations:
            if turn := operation.new_turn(self):
                new.setdefault(turn.identity, turn)
        self.created = turns.create(self.tx, new.values())
        for identity, turn in new.items():
            if identity in self.created:
                self._add(turn)
        named = {identity for operation in operations for identity in operation.identities}
        self.adopt(turns.lock(self.tx, self.fleet.name, named - self.created))
        if timers:
            waking = turns.lock_waking(self.tx, self.fleet.name)
            self.adopt(waking)
            self.announce.update(waking)
        for operation in operations:
            operation.apply(self)
        self._admit([turn for turn in self.turns.values() if turn.identity in self.created])
        for turn in self.turns.values():
            advance(turn, self.now)
        self._count_failures()

    def adopt(self, revisions: Mapping[str, int]) -> None:
        """Bring in turns that have just been locked."""
        missing = []
        for identity, revision in revisions.items():
            if identity not in self.turns:
                if turn := self._cache.take(identity, revision):
                    self._add(turn)
                else:
                    missing.append(identity)
        for turn in turns.load(self.tx, self.fleet.name, missing):
            self._add(turn)

    def find(self, ref: str) -> tuple[TurnRecord, CallRecord] | None:
        """The call, if its turn is locked."""
        identity, position = split_ref(ref)
        turn = self.turns.get(identity)
        return (turn, turn.calls[position]) if turn and position < len(turn.calls) else None

    def follow(self, due: Iterable[tuple[TurnRecord, CallRecord]]) -> None:
        """Bring duplicates up to date with their originals, and bulk calls with their items."""
        moved = {}
        for turn, call in due:
            if ref := call.duplicate_of:
                first_turn, first = self.find(ref) or turns.load_call(self.tx, self.fleet.name, ref)
                duplicates.follow(turn, call, first_turn, first, self.now, self.settings.duplicate_wait_seconds)
            else:
                sum_up(turn, call, self._progress(turn.ref(call), call), self.now, self.settings.max_shown_bytes)
            moved[turn.identity] = turn
        for turn in moved.values():
            advance(turn, self.now)

    def _progress(self, ref: str, call: CallRecord) -> Progress | None:
        """None while an item waits or runs, or has a change in this transaction that the ledger lacks so far."""
        unsaved = any(turn.parent == ref and turn.changed for turn in self.turns.values())
        return None if unsaved or bulk.is_open(self.tx, ref) else bulk.progress(self.tx, ref, call.items)

    def save(self, worker: str = "") -> list[TurnRecord]:
        """Write every change. Returns the turns that changed."""
        created, changed, rewritten = [], [], []
        for identity, turn in self.turns.items():
            moved = turns.mutable_state(turn) != self._as_locked[identity]
            if identity in self.created:
                created.append(turn)
                if moved:
                    rewritten.append(turn)
            elif moved or turn.changed:
                turn.revision += 1
                changed.append(turn)
                rewritten.append(turn)
        tx, saved = self.tx, created + changed
        holds.pause(tx, self.pauses)
        to_wake = self._settle_keys(saved)
        closed = [turn for turn in rewritten if turn.closed_at]
        secret_counts = [count_name(turn.fleet, *count) for turn in closed for count in erasure.erase(turn)]
        turns.save(tx, created, changed, rewritten)
        holds.drop_pauses(tx, secret_counts)
        bulk.drop_lists(tx, [turn.ref(call) for turn in closed for call in turn.calls if "bulk" in call.policy])
        if owed := [notice for turn in saved if turn.reply_queue or turn.listeners for notice in _notices(turn)]:
            notices.add(tx, self.fleet.name, owed)
            self.has_notices = True
        to_wake |= {
            turn.parent: 1 for turn in changed if turn.parent and turn.new_results and (turn.ready or turn.stop)
        }
        holds.release(tx, self.released)
        if len(holds.take(tx, self.handed_over, worker)) < len(self.handed_over):
            raise LedgerUnavailable("A slot went to another worker while it was being handed over.")
        freed = Counter(hold.name for hold in self.released) - Counter(hold.name for hold in self.handed_over)
        self.woken = backlog.wake(tx, to_wake | freed)
        return saved

    def close(self) -> None:
        """After the commit, and after everyone has seen what it did."""
        for turn in self.turns.values():
            if not turn.ready:
                turn.forget_changes()
                self._cache.put(turn)

    def _add(self, turn: TurnRecord) -> None:
        self.turns[turn.identity] = turn
        self._as_locked[turn.identity] = turns.mutable_state(turn)

    def _admit(self, new: Sequence[TurnRecord]) -> None:
        """The last steps of admission: duplicates, then approval."""
        keyed = [(turn, call) for turn in new for call in in_order(turn.calls) if call.key]
        firsts: dict[str, tuple[TurnRecord, CallRecord]] = {}
        for turn, call in keyed:
            if not turn.dry_run:
                firsts.setdefault(call.key or "", (turn, call))
        if keyed:
            firsts |= keys.take(self.tx, {key: turn.identity for key, (turn, _) in firsts.items()})
            firsts |= keys.find(self.tx, {call.key or "" for turn, call in keyed if turn.dry_run})
            for turn in new:
                duplicates.recognise(turn, firsts, self.now)
        for turn in new:
            for call in turn.calls:
                asks = "approval_ttl" in call.policy and not (turn.dry_run or call.policy.get("bulk"))
                if asks and call.state is State.REQUESTED and not call.duplicate_of:
                    approval.request(turn, call, self.now)
        # An all_or_nothing turn must know of an approval that it waits for before anything in it starts.
        for turn, call in keyed:
            if call.duplicate_of and not (turn.repeats_own(call) or turn.parent):
                duplicates.share_approval(turn, call, firsts[call.key or ""][1])

    def _count_failures(self) -> None:
        failures = repeated_failures.new_failures(self.turns.values())
        counts = keys.count_failures(self.tx, {name for name, _, _ in failures})
        repeated_failures.warn(failures, counts, self.settings.max_repeated_failures)

    def _settle_keys(self, saved: Sequence[TurnRecord]) -> dict[str, int]:
        """Free keys and start their clocks. Returns the keys whose duplicates should look again."""
        free, keep = [], []
        to_wake: dict[str, int] = {}
        for turn in saved:
            to_wake |= {call.key: _EVERY_WAITER for call in turn.to_follow if call.key and not call.duplicate_of}
            just_ended = turn.ready and turn.new_results and turn.merge == "all_or_nothing"
            owners = [
                call for call in (turn.calls if just_ended else turn.new_results) if call.key and not call.duplicate_of
            ]
            held = {call.key for call in turn.calls if call.holds_key} if owners else ()
            for call in owners:
                key = call.key or ""
                to_wake[key] = _EVERY_WAITER
                if key not in held:
                    free.append((key, turn.identity))
                elif call.state in FINAL and "key_ttl" in call.policy and not call.unknown_items:
                    keep.append((key, turn.identity, (call.settled_at or self.now) + call.policy["key_ttl"]))
        keys.free(self.tx, free)
        keys.keep_until(self.tx, keep)
        return to_wake


def _notices(turn: TurnRecord) -> Iterable[tuple[str, str, str | None]]:
    listeners = turn.listeners or ()
    for call in turn.new_results:
        if turn.reply_queue:
            yield notices.RESULT, turn.ref(call), turn.reply_queue
        if notices.SETTLED in listeners and call.reported is not State.PENDING_APPROVAL:
            yield notices.SETTLED, turn.ref(call), None
    if notices.APPROVAL in listeners:
        for position, what, _ in turn.events:
            call = turn.calls[position]
            if what == call.state == State.PENDING_APPROVAL and not call.duplicate_of:
                yield notices.APPROVAL, turn.ref(call), None
