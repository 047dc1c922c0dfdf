"""One transaction: lock the turns that some operations name, change their records, and write them back."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from toolfleet_contracts import NotAllowed
from toolfleet_contracts.identity import split_ref
from toolfleet_workers.drafts import Draft
from toolfleet_workers.ledger import bulk, holds, keys, notices, parked, retention, turns
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.ledger.guesses import WrongGuess
from toolfleet_workers.ledger.parked import Line, Wake
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import admitting, duplicates, erasure, late_admission, pausing, repeated_failures, told
from toolfleet_workers.lifecycle import keys as key_rules
from toolfleet_workers.lifecycle import notices as notice_rules
from toolfleet_workers.lifecycle.advance import advance
from toolfleet_workers.lifecycle.bulk import sum_up, wait_for_items
from toolfleet_workers.lifecycle.records import FORGOTTEN, CallRecord, TurnRecord
from toolfleet_workers.scheduling.breaker_news import BreakerNews
from toolfleet_workers.scheduling.cache import TurnCache
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.scheduling.result_cache import ResultCache
from toolfleet_workers.scheduling.spending import Spending
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.limit import count_name
from toolfleet_workers.tools.registry import Registry

#: How many duplicates a change of their original wakes. Each that then ends wakes more.
_DUPLICATES_WOKEN = 1000
#: The most weight of stored turns that one transaction loads, unless a single turn is larger.
MAX_LOADED_WEIGHT = 2000


class Operation:
    """A change to the ledger. `apply` may run more than once, since a transaction may fail, or only seem to."""

    #: The turns to lock.
    identities: Collection[str] = ()
    #: How much of a transaction it takes up. See `weight.py` for the unit.
    weight = 1
    #: The bytes of payload that it writes.
    size = 0
    #: Whether it tells of a claim's work. Such operations go first, in their order.
    is_result = False
    #: Whether it seldom meets a surprise in the ledger, and a clock that is a little behind does it no harm.
    is_routine = False
    #: The turn that it admits, if any.
    draft: Draft | None = None

    def new_turn(self, transaction: "Transaction") -> TurnRecord | None:
        """Returns a turn to insert, unless the ledger already has one with its identity."""
        return self.draft.record(transaction.registry, transaction.now) if self.draft else None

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
        self.registry = registry
        self.settings = settings
        self._cache = cache
        #: The turns that are locked.
        self.turns: dict[str, TurnRecord] = {}
        self.created: set[str] = set()
        #: The turns of reads that it starts and does not record. See `early_reads.py`.
        self.started_early: list[TurnRecord] = []
        #: The turns whose watchers get a report even if no call has a new result.
        self.turns_to_report: set[str] = set()
        #: The holds of claims that are over, and those that were taken for a claim which was not made after all.
        self.released: list[holds.Hold] = []
        self.unused: list[holds.Hold] = []
        #: Slots that pass straight from a released hold to a new claim.
        self.handed_over: list[holds.Hold] = []
        #: The calls that have just become pending, and are to keep the resource of their claim.
        self.keeping: list[tuple[TurnRecord, CallRecord]] = []
        #: Until when upstreams have asked for a pause, by the name of a limit's count.
        self.pauses: dict[str, float] = {}
        #: The tokens of this worker's claims that are over.
        self.exited: set[str] = set()
        #: When the first calls of some lines are to be due, as the limits' checks have found.
        self.wakes: dict[Line, Wake] = {}
        #: For each parked call that was brought forward: its lane, and when it is now due.
        self.woken: list[tuple[str, float]] = []
        #: The queues whose workers are to be told that a limit is theirs to take.
        self.queues_to_wake: set[str] = set()
        #: The operations that were not applied, because their turns were too large to load as well.
        self.put_off: list[Operation] = []
        #: Set by `save`: the kinds of notice that it added.
        self.notice_kinds: set[str] = set()
        self.spending, self.breakers = Spending(tx), BreakerNews(tx)
        #: The turns in which a limit's check has ended a call.
        self.to_advance: dict[TurnRecord, None] = {}
        self._has_cache, self._results = registry.catalog.has_cache, ResultCache(tx, self.turns)
        self._duplicates_to_wake: Counter[str] = Counter()
        self._loaded_weight = self._announced_releases = 0
        self._unrecorded: set[str] = set()
        self._as_locked: dict[str, Any] = {}
        #: The results that turns had already given when they were locked.
        self._given: dict[TurnRecord, told.Results] = {}

    def apply(self, operations: Sequence[Operation], early: Collection[str] = ()) -> None:
        """Inserts or locks the operations' turns and changes them in memory.

        early: new turns that are not to be inserted yet. `leave_out_started` must then be called before `save`.
        """
        new: dict[str, TurnRecord] = {}
        for operation in operations:
            if turn := operation.new_turn(self):
                new.setdefault(turn.identity, turn)
        if self.tx.guesses:  # a turn that is in the cache has been sent again
            for identity, _, _ in self._cache.as_left(new):
                del new[identity]
        self._unrecorded = turns.never_sent(self.tx, new.keys() & early) if early else set()
        self.created = turns.create(self.tx, [new[each] for each in new if each not in early]) | self._unrecorded
        for identity, turn in new.items():
            if identity in self.created:
                self._add(turn)
        named = {identity for operation in operations for identity in operation.identities}
        left_out: set[str] = set()
        if stored := named - self.created:
            expected = self._cache.as_left(stored) if self.tx.guesses else ()
            left_out = self.adopt(turns.lock(self.tx, self.registry.name, stored, expected), operations[0].identities)
        for operation in operations:
            if left_out and not left_out.isdisjoint(operation.identities):
                self.put_off.append(operation)
            else:
                operation.apply(self)
        self.breakers.save()
        self.spending.settle(self.turns.values())
        if self._has_cache:
            self._results.outdate(self.turns.values())
        self.advance(self.turns.values(), self.created)
        self._count_failures()

    def advance(self, changed: Collection[TurnRecord], new: Collection[str] = ()) -> None:
        """Lets these turns go on. Those that are `new`, or have just got their last verdict, are admitted first."""
        if checked := [t for t in changed if (late_admission.finish(t) if t.admitting else t.identity in new)]:
            self._admit(checked)
        while changed:
            for turn in changed:
                advance(turn, self.now)
                if turn.resources_left:
                    self._release_resources(turn)
            advanced, changed = changed, self._results.serve(changed) if self._has_cache else ()
            if (controls := self.registry.controls).in_force:  # so that they never count as work for an autoscaler
                pausing.hold_new(controls, advanced, self.now)

    def adopt(self, locked: Iterable[turns.Locked], needed: Collection[str] = ()) -> set[str]:
        """Adds turns that have just been locked, from the cache or else from the ledger.

        It loads the smallest first, and those that are `needed` in any case. Returns the ones that it had no room for.
        """
        missing = {}
        for identity, revision, weight in locked:
            if identity not in self.turns and identity not in missing:
                if turn := self._cache.take(identity, revision):
                    self._add(turn)
                else:
                    missing[identity] = weight
        if not missing:
            return set()
        first, left_out = next(iter(missing)), set()
        for identity in sorted(missing, key=missing.__getitem__):
            if self._loaded_weight < MAX_LOADED_WEIGHT or identity in needed or identity == first:
                self._loaded_weight += missing[identity]
            else:
                left_out.add(identity)
        for turn in turns.load(self.tx, self.registry.name, [each for each in missing if each not in left_out]):
            self._add(turn)
        return left_out

    def find(self, ref: str) -> tuple[TurnRecord, CallRecord] | None:
        """Returns the call and its turn, if that turn is locked."""
        identity, position = split_ref(ref)
        turn = self.turns.get(identity)
        return (turn, turn.calls[position]) if turn and position < len(turn.calls) else None

    def call_of(self, claimed: ClaimedCall) -> tuple[TurnRecord, CallRecord] | None:
        """Returns a claim's call, if its turn is locked.

        While a read ran early, another worker may have recorded a turn of that name, and perhaps with other calls.
        """
        if not (turn := self.turns.get(claimed.identity)):
            return None
        call = turn.calls[claimed.position] if claimed.position < len(turn.calls) else None
        return (turn, call) if call and (not claimed.is_early or call.last_token == claimed.token.value) else None

    def leave_out_started(self) -> None:
        """Of the `early` turns, it takes out those whose calls are all claimed, and inserts the others."""
        unrecorded = [self.turns[identity] for identity in self._unrecorded]
        self.started_early = [turn for turn in unrecorded if all(call.token for call in turn.calls)]
        for turn in self.started_early:
            del self.turns[turn.identity]
            self.created.remove(turn.identity)
        rest = [turn for turn in unrecorded if turn.identity in self.turns]
        if len(turns.create(self.tx, rest)) < len(rest):
            raise WrongGuess

    def has_changed(self, turn: TurnRecord) -> bool:
        """Whether anything has happened that a reader of the turn's events could see, or has a new reader missed."""
        return bool(turn.events or turn.progress) or turns.mutable_state(turn)[1:] != self._as_locked[turn.identity][1:]

    def follow(self, due: Sequence[tuple[TurnRecord, CallRecord]]) -> None:
        """Brings duplicates up to date with their originals, and bulk calls with their items."""
        followed = dict.fromkeys(turn for turn, _ in due)
        for turn, call in due:
            if "cache_key" in call.policy:
                self._results.look_again(turn, call)
        due = [(turn, call) for turn, call in due if call not in self._results.followers]
        bulk_calls = [(turn, call) for turn, call in due if not call.duplicate_of]
        refs = {call.duplicate_of for _, call in due if call.duplicate_of}
        elsewhere = [ref for ref in refs if not self.find(ref)]
        still = {*turns.hold_still(self.tx, {split_ref(ref)[0] for ref in elsewhere}), *self.turns}
        originals = turns.load_calls(self.tx, elsewhere)
        for turn, call in due:
            if ref := call.duplicate_of:
                first_turn, first = self.find(ref) or originals.get(ref, FORGOTTEN)
                patience, key = self.settings.duplicate_wait_seconds, call.waits_for
                duplicates.follow(turn, call, first_turn, first, self.now, patience, first_turn.identity in still)
                if key and not call.waits_for:
                    self._duplicates_to_wake[key] += 1
        self._follow_items(bulk_calls)
        self.advance(followed)

    def change_key(self, turn: TurnRecord, call: CallRecord, key: str | None) -> None:
        """Takes a call's new key, and frees its old one. Raises `NotAllowed` if another call has the new one."""
        if key == call.key:
            return
        if key and keys.take(self.tx, {key: turn.identity}):
            raise NotAllowed("With these arguments it would repeat another call.")
        if call.key:
            self._duplicates_to_wake[call.key] = _DUPLICATES_WOKEN
            if not any(each.holds_key for each in turn.calls if each.key == call.key and each is not call):
                keys.free(self.tx, [(call.key, turn.identity)])

    def wake_waiters(self, names: Mapping[str, int] | None = None, wakes: Mapping[Line, Wake] | None = None) -> None:
        """Wakes one claim's worth of calls for each slot that has been released since this was last called.

        names: other names whose waiters are woken now, each with how many.
        wakes: further lines to bring forward, in the same statement.
        """
        counts = Counter(names)
        if len(self.released) > self._announced_releases:
            freed = [hold.name for hold in self.released[self._announced_releases :]]
            self._announced_releases = len(self.released)
            counts.update(freed)
            if self.handed_over:
                counts -= Counter([hold.name for hold in self.handed_over])
        unlikely = bool(self.tx.guesses) and names is not None
        unlikely = unlikely and not any(c.waits_for for turn in self.turns.values() for c in turn.changed.values())
        lines = parked.lines(self.tx, counts, unlikely)
        if not (lines or wakes):
            return
        claims = {**(wakes or {}), **{line: Wake(self.now, counts[line.name]) for line in lines}}
        calls = {line: Wake(at, count * self._batch_size(line.tool)) for line, (at, count) in claims.items() if count}
        self.woken += parked.wake(self.tx, self.registry.name, calls)

    def save(self, worker: str = "") -> list[TurnRecord]:
        """Write every change. Returns the turns that changed."""
        self.spending.settle(self.turns.values())
        if self.registry.controls.version:
            pausing.free_changed(self.registry.controls, self.turns.values(), self.now)
        for turn, results in self._given.items():
            if turn.changed:
                told.keep_replaced(turn, results, self.now)
        created, changed, rewritten = [], [], []
        for identity, turn in self.turns.items():
            moved = turns.mutable_state(turn) != self._as_locked[identity]
            if identity in self.created:
                created.append(turn)
                if moved:
                    rewritten.append(turn)
            elif moved or turn.changed or turn.progress:
                if turn.resources_left:
                    self._release_resources(turn)
                turn.revision += 1
                changed.append(turn)
                rewritten.append(turn)
        tx, saved = self.tx, created + changed
        holds.pause(tx, self.pauses)
        to_wake = dict(self._duplicates_to_wake) | dict.fromkeys(
            self._save_keys(saved) | self._results.ended, _DUPLICATES_WOKEN
        )
        closed = [turn for turn in rewritten if turn.closed_at]
        secret_counts = [count_name(turn.fleet, *count) for turn in closed for count in erasure.erase(turn)]
        turns.save(tx, created, changed, rewritten)
        holds.drop_pauses(tx, secret_counts)
        retention.plan_early_purges(tx, closed)
        bulk.drop_lists(tx, [turn.ref(call) for turn in closed for call in turn.calls if "bulk" in call.policy])
        self._save_notices(saved)
        to_wake |= dict.fromkeys(self.breakers.passable, 1)
        to_wake |= {
            turn.parent: 1 for turn in changed if turn.parent and turn.new_results and (turn.ready or turn.stop)
        }
        holds.release(tx, self.released + self.unused)
        if len(holds.take(tx, self.handed_over, worker)) < len(self.handed_over):
            raise LedgerUnavailable("A slot went to another worker while it was being handed over.")
        kept = [holds.Hold(name, 0, turn.ref(call)) for turn, call in self.keeping if (name := call.kept_resource)]
        holds.take(tx, kept, "")
        self.wake_waiters(to_wake, self._lines_that_moved(saved) | self.wakes)
        return saved

    def close(self) -> None:
        """Puts the open turns back in the cache. Call it last, after the commit has been acted on."""
        self.breakers.log()
        for turn in self.turns.values():
            if not turn.ready:
                self._cache.put(turn)
                turn.forget_changes()

    def _lines_that_moved(self, saved: Sequence[TurnRecord]) -> dict[Line, Wake]:
        """Only the first calls of a line have a timer that is near, so when one changes, the next must take over."""
        moved: Counter[Line] = Counter()
        for turn in saved:
            for line in turn.lines_left:
                moved[Line(*line)] += 2
            for call in turn.changed.values():
                if call.waits_for and call.in_line:
                    moved.setdefault(Line(call.waits_for, call.tool), 1)
        return {line: Wake(self.now, count) for line, count in moved.items()}

    def _release_resources(self, turn: TurnRecord) -> None:
        self.released += [holds.Hold(name, 0, ref) for name, ref in turn.resources_left]
        turn.resources_left = []

    def _batch_size(self, tool: str) -> int:
        options = self.registry.options_of(tool)
        return options.batch.size if options and options.batch else 1

    def _add(self, turn: TurnRecord) -> None:
        self.turns[turn.identity] = turn
        self._as_locked[turn.identity] = turns.mutable_state(turn)
        if turn.ready and (results := told.results_given(turn)):
            self._given[turn] = results

    def _admit(self, new: Sequence[TurnRecord]) -> None:
        """Takes the last steps of admission, which need the ledger: duplicates, and then approval."""
        owners = admitting.first_with_each_key(new)
        owners |= keys.take(self.tx, {key: turn.identity for key, (turn, _) in owners.items()})
        # For a key that has just been taken, the ledger would give an older copy of a turn that was admitted late.
        in_dry_runs = {call.key for turn in new if turn.dry_run for call in turn.calls if call.key}
        owners |= keys.find(self.tx, in_dry_runs - owners.keys())
        admitting.admit(new, owners, self.now)

    def _follow_items(self, due: Sequence[tuple[TurnRecord, CallRecord]]) -> None:
        """Items are counted only when none waits, runs or has a new state that is not yet saved."""
        totals = {turn.ref(call): call.items for turn, call in due}
        open_pages = bulk.open_pages(self.tx, totals)
        busy = {*open_pages, *(turn.parent for turn in self.turns.values() if turn.events or turn.new_results)}
        counted = bulk.progress(self.tx, {ref: total for ref, total in totals.items() if ref not in busy})
        for turn, call in due:
            if pages := open_pages.get(turn.ref(call)):
                wait_for_items(turn, call, pages, self.now)
            else:
                sum_up(turn, call, counted.get(turn.ref(call)), self.now, self.settings.max_shown_bytes)

    def _count_failures(self) -> None:
        failures = repeated_failures.new_failures(self.turns.values(), self.tx.codec.keyed)
        counts = keys.count_failures(self.tx, {name for name, _, _ in failures})
        repeated_failures.warn(failures, counts, self.settings.max_repeated_failures)

    def _save_keys(self, saved: Sequence[TurnRecord]) -> set[str]:
        """Frees keys and sets their expiry. Returns the keys whose duplicates should look again."""
        changes = key_rules.changes(saved, self.now)
        keys.free(self.tx, changes.freed)
        keys.take(self.tx, changes.retaken)
        keys.keep_until(self.tx, changes.expiring)
        return changes.changed

    def _save_notices(self, saved: Sequence[TurnRecord]) -> None:
        owed = [notice for turn in saved if turn.reply_queue or turn.listeners for notice in notice_rules.owed(turn)]
        notices.add(self.tx, self.registry.name, owed)
        self.notice_kinds = {notice.kind for notice in owed}
