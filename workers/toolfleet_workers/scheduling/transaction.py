"""One transaction: lock the turns that some operations name, change their records, and write them back."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from toolfleet_contracts import Progress
from toolfleet_contracts.identity import split_ref
from toolfleet_workers.ledger import backlog, bulk, holds, keys, notices, turns
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import admitting, duplicates, erasure, repeated_failures
from toolfleet_workers.lifecycle import keys as key_rules
from toolfleet_workers.lifecycle import notices as notice_rules
from toolfleet_workers.lifecycle.advance import advance
from toolfleet_workers.lifecycle.bulk import sum_up
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.scheduling.cache import TurnCache
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.limit import count_name
from toolfleet_workers.tools.registry import Registry

_EVERY_WAITER = 1000


class Operation:
    """A change to the ledger. `apply` may run more than once, since a transaction may fail, or only seem to."""

    #: The turns to lock.
    identities: Collection[str] = ()
    #: How much of a transaction it takes up. See `weight.py` for the unit.
    weight = 1

    def new_turn(self, transaction: "Transaction") -> TurnRecord | None:
        """Returns a turn to insert, unless the ledger already has one with its identity."""
        return None

    def apply(self, transaction: "Transaction") -> None:
        raise NotImplementedError

    def committed(self, transaction: "Transaction") -> None:
        pass

    def failed(self, error: Exception) -> None:
        """Is called if the operation could not be committed, even in a transaction of its own."""


class Transaction:
    def __init__(self, tx: Tx, registry: Registry, settings: Settings, cache: TurnCache) -> None:
        self.tx = tx
        self.now = tx.now
        #: The same moment as `now`, on the monotonic clock.
        self.began = time.monotonic()
        self.registry = registry
        self.settings = settings
        self._cache = cache
        #: The turns that are locked.
        self.turns: dict[str, TurnRecord] = {}
        self.created: set[str] = set()
        #: The turns whose watchers get a report even if no call has a new result.
        self.turns_to_report: set[str] = set()
        self.released: list[holds.Hold] = []
        #: Slots that pass straight from a released hold to a new claim.
        self.handed_over: list[holds.Hold] = []
        #: Until when upstreams have asked for a pause, by the name of a limit's count.
        self.pauses: dict[str, float] = {}
        #: The tokens of this worker's claims that are over.
        self.exited: set[str] = set()
        #: Set by `save`: the lanes of the waiting calls that it made due, and the kinds of notice that it added.
        self.woken: Sequence[str] = ()
        self.notice_kinds: set[str] = set()
        self._as_locked: dict[str, Any] = {}

    def apply(self, operations: Sequence[Operation], timers: bool = False) -> None:
        """Inserts or locks the operations' turns and changes them in memory. `timers` adds turns whose time is up."""
        new: dict[str, TurnRecord] = {}
        for operation in operations:
            if turn := operation.new_turn(self):
                new.setdefault(turn.identity, turn)
        self.created = turns.create(self.tx, new.values())
        for identity, turn in new.items():
            if identity in self.created:
                self._add(turn)
        named = {identity for operation in operations for identity in operation.identities}
        self.adopt(turns.lock(self.tx, self.registry.name, named - self.created))
        if timers:
            waking = turns.lock_waking(self.tx, self.registry.name)
            self.adopt(waking)
            self.turns_to_report.update(waking)
        for operation in operations:
            operation.apply(self)
        if self.created:
            self._admit([turn for turn in self.turns.values() if turn.identity in self.created])
        for turn in self.turns.values():
            advance(turn, self.now)
        self._count_failures()

    def adopt(self, revisions: Mapping[str, int]) -> None:
        """Adds turns that have just been locked, from the cache or else from the ledger."""
        missing = []
        for identity, revision in revisions.items():
            if identity not in self.turns:
                if turn := self._cache.take(identity, revision):
                    self._add(turn)
                else:
                    missing.append(identity)
        for turn in turns.load(self.tx, self.registry.name, missing):
            self._add(turn)

    def find(self, ref: str) -> tuple[TurnRecord, CallRecord] | None:
        """Returns the call and its turn, if that turn is locked."""
        identity, position = split_ref(ref)
        turn = self.turns.get(identity)
        return (turn, turn.calls[position]) if turn and position < len(turn.calls) else None

    def follow(self, due: Iterable[tuple[TurnRecord, CallRecord]]) -> None:
        """Bring duplicates up to date with their originals, and bulk calls with their items."""
        moved = {}
        for turn, call in due:
            if ref := call.duplicate_of:
                first_turn, first = self.find(ref) or turns.load_call(self.tx, self.registry.name, ref)
                duplicates.follow(turn, call, first_turn, first, self.now, self.settings.duplicate_wait_seconds)
            else:
                sum_up(turn, call, self._progress(turn.ref(call), call), self.now, self.settings.max_shown_bytes)
            moved[turn.identity] = turn
        for turn in moved.values():
            advance(turn, self.now)

    def _progress(self, ref: str, call: CallRecord) -> Progress | None:
        """Counts a bulk call's items. Returns None while one waits, runs or has a change that is not yet saved."""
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
        to_wake = dict.fromkeys(self._save_keys(saved), _EVERY_WAITER)
        closed = [turn for turn in rewritten if turn.closed_at]
        secret_counts = [count_name(turn.fleet, *count) for turn in closed for count in erasure.erase(turn)]
        turns.save(tx, created, changed, rewritten)
        holds.drop_pauses(tx, secret_counts)
        bulk.drop_lists(tx, [turn.ref(call) for turn in closed for call in turn.calls if "bulk" in call.policy])
        self._save_notices(saved)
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
        """Puts the open turns back in the cache. Call it last, after the commit has been acted on."""
        for turn in self.turns.values():
            if not turn.ready:
                turn.forget_changes()
                self._cache.put(turn)

    def _add(self, turn: TurnRecord) -> None:
        self.turns[turn.identity] = turn
        self._as_locked[turn.identity] = turns.mutable_state(turn)

    def _admit(self, new: Sequence[TurnRecord]) -> None:
        """Takes the last steps of admission, which need the ledger: duplicates, and then approval."""
        owners = admitting.first_with_each_key(new)
        owners |= keys.take(self.tx, {key: turn.identity for key, (turn, _) in owners.items()})
        owners |= keys.find(self.tx, {call.key for turn in new if turn.dry_run for call in turn.calls if call.key})
        admitting.admit(new, owners, self.now)

    def _count_failures(self) -> None:
        failures = repeated_failures.new_failures(self.turns.values())
        counts = keys.count_failures(self.tx, {name for name, _, _ in failures})
        repeated_failures.warn(failures, counts, self.settings.max_repeated_failures)

    def _save_keys(self, saved: Sequence[TurnRecord]) -> set[str]:
        """Frees keys and sets their expiry. Returns the keys whose duplicates should look again."""
        changes = key_rules.changes(saved, self.now)
        keys.free(self.tx, changes.freed)
        keys.keep_until(self.tx, changes.expiring)
        return changes.changed

    def _save_notices(self, saved: Sequence[TurnRecord]) -> None:
        owed = [notice for turn in saved if turn.reply_queue or turn.listeners for notice in notice_rules.owed(turn)]
        notices.add(self.tx, self.registry.name, owed)
        self.notice_kinds = {notice.kind for notice in owed}
