"""Running one of the scheduler's transactions, and acting on it once it has committed."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Protocol

from toolfleet_workers.fault_points import FaultPoint, reach
from toolfleet_workers.ledger import encryption
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.guesses import WrongGuess
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.scheduling.cache import TurnCache
from toolfleet_workers.scheduling.claimer import Claimer
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.early_reads import EarlyReads
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.large_writes import LARGE_BYTES
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.limits.chain import Limits
from toolfleet_workers.scheduling.overlap import Overlap
from toolfleet_workers.scheduling.picker import Picker
from toolfleet_workers.scheduling.poller import Poller
from toolfleet_workers.scheduling.quarantine import Allowance
from toolfleet_workers.scheduling.rescuer import Rescuer
from toolfleet_workers.scheduling.transaction import Operation, Transaction
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.registry import Registry

_LARGE_WEIGHT = 150
#: After wrong guesses, ever more transactions ask for every answer, up to this many.
_MOST_CAREFUL = 64


class CommitListener(Protocol):
    """Acts on what the scheduler has committed. Its methods run on the scheduler's thread, and must not block."""

    def start(self, claims: Sequence[Claim]) -> None: ...
    def interrupt(self, tokens: Collection[str]) -> None: ...
    def announce(self, transaction: Transaction) -> None: ...
    def wake_others(self, queues: Collection[str]) -> None: ...
    def deliver_notices(self, kinds: Collection[str] | None = None) -> None: ...


class Committer:
    """Its methods are for whichever thread holds the lock of `overlap`."""

    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        database: Database,
        lease: Lease,
        lanes: Lanes,
        limits: Limits,
        observers: Observers,
        listener: CommitListener,
        overlap: Overlap,
    ) -> None:
        self._registry = registry
        self._settings = settings
        self._database = database
        self._lease = lease
        self._lanes = lanes
        self._limits = limits
        self._observers = observers
        self._listener = listener
        self._overlap = overlap
        self._cache = TurnCache(settings.concurrency + settings.extra_slots)
        self.early_reads = EarlyReads(registry)
        self.poller = Poller(registry, database, lease, lanes)
        self.rescuer = Rescuer(registry.name, database, lease, lanes)
        #: The database's clock minus the monotonic clock.
        self._clock_offset = 0.0
        #: When the next deadline or approval runs out, on the database's clock.
        self._timer_at = math.inf
        #: When a transaction that could claim last changed a turn, on the monotonic clock.
        self.progressed_at = 0.0
        #: The database's clock in the last transaction, and how many more are not to guess.
        self._last_now = 0.0
        self._careful_for = 0
        #: What that becomes at the next wrong guess.
        self._penalty = 0

    def next_work_at(self) -> float:
        """Returns when a timer runs out or a call can next be claimed, on the monotonic clock."""
        if not self._may_claim():
            return self._timer_at - self._clock_offset
        return 0.0 if self.poller.stranded else min(self._timer_at, self._lanes.next_due()) - self._clock_offset

    def poll(self) -> None:
        found = self.poller.poll()
        self._clock_offset = found.now - time.monotonic()
        self._timer_at = math.inf if found.next_timer is None else found.next_timer
        if found.next_notice is not None and found.next_notice <= found.now:
            self._listener.deliver_notices()

    def commit(self, operations: Sequence[Operation], allowance: Allowance | None, lock_wait: float) -> list[Operation]:
        """Applies the operations in one transaction, and returns those that it had no room for.

        allowance: if given, the transaction also fires timers and claims due calls.
        """
        self._careful_for -= 1
        if operations and allowance and self._careful_for < 0 and self._may_claim():
            try:
                left = self._commit(operations, allowance, lock_wait, hopeful=True)
            except WrongGuess:
                self._careful_for, self._penalty = self._penalty, min(2 * self._penalty + 4, _MOST_CAREFUL)
            else:
                self._penalty = max(self._penalty - 1, 0)
                return left
        return self._commit(operations, allowance, lock_wait, hopeful=False)

    def _commit(
        self, operations: Sequence[Operation], allowance: Allowance | None, lock_wait: float, hopeful: bool
    ) -> list[Operation]:
        """hopeful: it may guess, and may start reads early. It can then raise `WrongGuess`."""
        worker, running = self._lease.id, self._lanes.claims
        large = sum([each.weight for each in operations]) > _LARGE_WEIGHT or (
            bool(operations) and operations[0].size > LARGE_BYTES
        )
        guess, early = None, self.early_reads.may_start(operations) if hopeful else {}
        if hopeful and all(each.is_routine for each in operations):
            guess = max(time.monotonic() + self._clock_offset, self._last_now)
        recording = self.early_reads.named_by(operations)
        claims: list[Claim] = []
        try:
            with (
                contextlib.ExitStack() as writing,
                self._database.transaction(large, lock_wait=lock_wait, guess_now=guess) as tx,
            ):
                self._last_now = tx.now
                if tx.now != guess:
                    self._clock_offset = tx.now - time.monotonic()
                if not self._lease.holds(worker):  # the ledger may have been encrypted while this worker was away
                    encryption.require_keys(tx, self._registry.name, self._settings.keyring)
                transaction = Transaction(tx, self._registry, self._settings, self._cache)
                transaction.apply([*recording, *operations], early)
                picker = Picker(transaction, self._lanes, allowance or Allowance(0, ""))
                timers_due = allowance is not None and self._timer_at <= tx.now
                fired = timers_due and picker.fire_timers()
                if claiming := allowance is not None and self._may_claim():
                    claims = Claimer(transaction, picker, self._lanes, self._limits, worker).claim(self.poller.stranded)
                # They count as running before the commit, so that the rescuer never takes them for abandoned.
                running.update([(claim.token, claim) for claim in claims])
                if early:
                    transaction.leave_out_started()
                overlaps, named = large and not self._database.is_sqlite, (transaction.turns, early)
                # One that guesses has locked nothing yet, so it gives way only when it is ready to send.
                if gives_way_first := overlaps and not tx.guesses:
                    self._overlap.begin_writing(chain(*named), until=writing)
                saved = transaction.save(worker)
                next_due = picker.next_due()
                if overlaps and not gives_way_first:
                    self._overlap.begin_writing(chain(*named), until=writing)
                reach(FaultPoint.BEFORE_COMMIT, transaction)
        except BaseException:
            for claim in claims:
                running.pop(claim.token, None)
            raise
        reach(FaultPoint.AFTER_COMMIT, transaction)
        # From here on nothing may raise, or the operations would be applied again as if they had failed.
        if claiming:
            self.poller.stranded = {}
        started = transaction.started_early
        if (saved or started) and allowance is not None:
            self.progressed_at = time.monotonic()
        if started:
            self._guarded(lambda _: self._observers.committed(started, transaction.now), transaction)
            self.early_reads.started(early, started, claims)
        self._start_claims(transaction, claims)
        if timers_due:  # only the ledger knows which timer comes next
            self._timer_at = math.inf
            self.poller.poll_soon(0.02 if fired else 0.1)
        self._timer_at = min([self._timer_at, *(turn.wake_at for turn in saved if turn.wake_at)])
        self._guarded(lambda _: self._pass_on_work(transaction, picker.update_hints(next_due)), transaction)
        unfinished = {*transaction.put_off, *(early[turn.identity] for turn in started)}
        for operation in (*recording, *operations):
            if operation not in unfinished:
                self._guarded(operation.committed, transaction, operation)
        self._guarded(self._listener.announce, transaction)
        self._guarded(lambda _: self._observers.committed(saved, transaction.now), transaction)
        transaction.close()
        return [operation for operation in transaction.put_off if operation not in recording]

    def _may_claim(self) -> bool:
        return not self._lease.draining and self._lease.holds(self._lease.id)

    def _start_claims(self, transaction: Transaction, claims: Sequence[Claim]) -> None:
        for token in transaction.exited:
            self._lanes.claims.pop(token, None)
        if claims:
            self._listener.start(claims)
        self.rescuer.committed(transaction, claims)

    def _pass_on_work(self, transaction: Transaction, lanes_left: Collection[str]) -> None:
        """Starts the outbox on new notices, and wakes other workers for due calls that this one cannot take."""
        if transaction.notice_kinds:
            self._listener.deliver_notices(transaction.notice_kinds)
        if (lanes_left or transaction.queues_to_wake) and self._lease.peers:
            others = self._lanes.queues_for_others(lanes_left, self._may_claim())
            self._listener.wake_others(others | transaction.queues_to_wake)

    def _guarded(
        self, act: Callable[[Transaction], None], transaction: Transaction, operation: Operation | None = None
    ) -> None:
        try:
            act(transaction)
        except Exception as error:
            self._observers.raised(error, Place("scheduler"))
            if operation:
                operation.failed(error)
