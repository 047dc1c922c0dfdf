"""The thread that admits, claims and settles calls.

Each pass takes the operations that are waiting, applies them in one transaction, and claims in that same transaction
the calls that there is room for. Nothing waits for a transaction to fill: it grows by itself when the worker is busy.
"""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from toolfleet_workers.fault_points import FaultPoint, reach
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.scheduling.cache import TurnCache
from toolfleet_workers.scheduling.claimer import Claimer
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.limits.chain import Limits
from toolfleet_workers.scheduling.operations import Settle
from toolfleet_workers.scheduling.overlap import Overlap
from toolfleet_workers.scheduling.poller import Poller
from toolfleet_workers.scheduling.rescuer import Rescuer
from toolfleet_workers.scheduling.transaction import Operation, Transaction
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.registry import Registry

log = logging.getLogger("toolfleet")

#: The most weight of new requests in one transaction. See `weight.py` for the unit.
MAX_REQUEST_WEIGHT = 400
#: More results than requests fit, or turns of many calls would be admitted faster than they can end.
MAX_RESULT_WEIGHT = 3 * MAX_REQUEST_WEIGHT
_LARGE_WEIGHT = 150
_PAUSE_AFTER_FAILURE = 0.2


class CommitListener(Protocol):
    """Acts on what the scheduler has committed. Its methods run on the scheduler's thread, and must not block."""

    def start(self, claims: Sequence[Claim]) -> None: ...
    def interrupt(self, tokens: Collection[str]) -> None: ...
    def announce(self, transaction: Transaction) -> None: ...
    def wake_others(self, queues: Collection[str]) -> None: ...
    def deliver_notices(self, kinds: Collection[str] | None = None) -> None: ...


class Scheduler:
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
    ) -> None:
        self._registry = registry
        self._settings = settings
        self._database = database
        self._lease = lease
        self._lanes = lanes
        self._limits = limits
        self._observers = observers
        self._listener = listener
        self._cache = TurnCache(settings.concurrency)
        self._poller = Poller(registry, database, lease, lanes)
        self._rescuer = Rescuer(registry.name, database, lease, lanes)
        # Results are applied before requests, since they free slots and callers wait for them.
        self._results: deque[Operation] = deque()
        self._requests: deque[Operation] = deque()
        self._wake = threading.Event()
        #: The database's clock minus the monotonic clock.
        self._clock_offset = 0.0
        #: When the next deadline or approval runs out, on the database's clock.
        self._timer_at = math.inf
        self._stopping = False
        #: How many transactions are under way. There are two only while a large one is being written.
        self._transactions = 0
        self._overlap = Overlap(self._step_while_writing)
        #: Whether the last pass failed.
        self.failing = False
        #: When the last pass began, on the monotonic clock.
        self.passed_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="toolfleet-scheduler", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self._overlap.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(5)
        self._overlap.stop()

    def submit(self, *operations: Operation) -> None:
        """Queues operations for the next transaction. Any thread may call this."""
        for operation in operations:
            self._queue_of(operation).append(operation)
        if not self._wake.is_set():
            self._wake.set()

    def poll_now(self) -> None:
        self._poller.poll_soon()
        self._wake.set()

    def rescue_now(self) -> None:
        self._rescuer.check_everything()
        self._wake.set()

    @property
    def idle(self) -> bool:
        return not (self.has_operations or self._transactions or self._lanes.claims)

    @property
    def has_operations(self) -> bool:
        return bool(self._results or self._requests)

    def step(self) -> None:
        """Makes one pass of the loop: polls and rescues if it is time, and commits what is waiting."""
        self._try(self._poll_and_rescue, self._commit_waiting)

    def _run(self) -> None:
        while not self._stopping:
            self._wake.clear()
            self.passed_at = time.monotonic()
            self.step()
            if not self.has_operations:
                with self._overlap.lock:
                    wake_at = min(self._poller.due_at, self._rescuer.due_at, self._next_work_at())
                self._wake.wait(max(wake_at - time.monotonic(), 0))

    def _step_while_writing(self) -> None:
        self._try(self._commit_waiting)
        self._wake.set()  # the main loop's time to wake may have changed

    def _try(self, *work: Callable[[], None]) -> None:
        with self._overlap.lock:
            try:
                for part in work:
                    part()
            except Exception as error:
                if not isinstance(error, LedgerUnavailable):
                    self._observers.raised(error, Place("scheduler"))
                elif not self.failing:
                    log.warning("%s", error)
                self.failing = True
                # If a commit went through after all, the ledger has claims that this worker does not know of.
                self._rescuer.check_everything()
            else:
                if self.failing:
                    log.info("The ledger is back.")
                self.failing = False
                return
        time.sleep(_PAUSE_AFTER_FAILURE)

    def _next_work_at(self) -> float:
        """Returns when a timer runs out or a call can next be claimed, on the monotonic clock."""
        return min(self._timer_at, self._lanes.next_due() if self._may_claim() else math.inf) - self._clock_offset

    def _may_claim(self) -> bool:
        return not self._lease.draining and self._lease.holds(self._lease.id)

    def _poll_and_rescue(self) -> None:
        if time.monotonic() >= self._poller.due_at:
            found = self._poller.poll()
            self._clock_offset = found.now - time.monotonic()
            self._timer_at = math.inf if found.next_timer is None else found.next_timer
            if found.next_notice is not None and found.next_notice <= found.now:
                self._listener.deliver_notices()
        if time.monotonic() >= self._rescuer.due_at:
            cancelled, recover = self._rescuer.check()
            self._listener.interrupt(cancelled)
            if recover:
                self._commit([recover], claiming=False)

    def _commit_waiting(self) -> None:
        self._transactions += 1
        try:
            operations = self._next_operations()
            if operations or self._poller.stranded or self._next_work_at() <= time.monotonic():
                self._commit_together_or_singly(operations)
        finally:
            self._transactions -= 1

    def _queue_of(self, operation: Operation) -> deque[Operation]:
        return self._results if isinstance(operation, Settle) else self._requests

    def _next_operations(self) -> list[Operation]:
        operations = []
        for waiting, most in ((self._results, MAX_RESULT_WEIGHT), (self._requests, MAX_REQUEST_WEIGHT)):
            weight = 0
            while waiting and weight < most:
                operations.append(waiting.popleft())
                weight += operations[-1].weight
        return operations

    def _put_back(self, operations: Sequence[Operation]) -> None:
        for operation in reversed(operations):
            self._queue_of(operation).appendleft(operation)

    def _commit_together_or_singly(self, operations: list[Operation]) -> None:
        """Commits the operations together. If that fails it commits each alone, so one bad turn harms no other."""
        try:
            self._commit(operations, claiming=True)
        except LedgerUnavailable:
            self._put_back(operations)
            raise
        except Exception:
            if not operations:
                raise
            for index, operation in enumerate(operations):
                try:
                    self._commit([operation], claiming=False)
                except LedgerUnavailable:
                    self._put_back(operations[index:])
                    raise
                except Exception as error:
                    self._observers.raised(error, Place("ledger"))
                    if isinstance(operation, Settle):
                        threading.Timer(1, self.submit, [operation.without_payloads()]).start()
                    else:
                        operation.failed(error)
            self.poll_now()

    def _commit(self, operations: Sequence[Operation], claiming: bool) -> None:
        """Runs one transaction, and acts on it. With `claiming` it also fires timers and claims due calls."""
        worker, large = self._lease.id, sum(operation.weight for operation in operations) > _LARGE_WEIGHT
        running = self._lanes.claims
        with contextlib.ExitStack() as on_failure:
            with contextlib.ExitStack() as writing, self._database.transaction(large) as tx:
                self._clock_offset = tx.now - time.monotonic()
                transaction = Transaction(tx, self._registry, self._settings, self._cache)
                timers = claiming and self._timer_at <= tx.now
                transaction.apply(operations, timers)
                claimer = Claimer(transaction, self._lanes, self._limits, worker)
                claims = claimer.claim(self._poller.stranded) if claiming and self._may_claim() else []
                # They count as running before the commit, so that the rescuer never takes them for abandoned.
                running.update((claim.token, claim) for claim in claims)
                on_failure.callback(lambda: [running.pop(claim.token) for claim in claims])
                if large and not self._database.is_sqlite:
                    self._overlap.begin_writing(until=writing)
                saved = transaction.save(worker)
                next_due = claimer.next_due()
                reach(FaultPoint.BEFORE_COMMIT, transaction)
            on_failure.pop_all()
        reach(FaultPoint.AFTER_COMMIT, transaction)
        # From here on nothing may raise, or the operations would be applied again as if they had failed.
        if claiming:
            self._poller.stranded = {}
        self._start_claims(transaction, claims)
        self._set_timer(saved, fired=timers)
        lanes_left = claimer.update_hints(next_due)
        for operation in operations:
            self._guarded(operation.committed, transaction, operation)
        self._guarded(self._listener.announce, transaction)
        self._guarded(lambda _: self._pass_on_work(transaction, lanes_left), transaction)
        self._guarded(lambda _: self._observers.committed(saved, transaction.now), transaction)
        transaction.close()

    def _start_claims(self, transaction: Transaction, claims: Sequence[Claim]) -> None:
        for token in transaction.exited:
            self._lanes.claims.pop(token, None)
        if claims:
            self._listener.start(claims)
        self._rescuer.committed(transaction, claims)

    def _set_timer(self, saved: Sequence[TurnRecord], fired: bool) -> None:
        if fired:  # only the ledger knows which timer comes next
            self._timer_at = math.inf
            self._poller.poll_soon(0.02)
        self._timer_at = min([self._timer_at, *(turn.wake_at for turn in saved if turn.wake_at)])

    def _pass_on_work(self, transaction: Transaction, lanes_left: Collection[str]) -> None:
        """Starts the outbox on new notices, and wakes other workers for due calls that this one cannot take."""
        if transaction.notice_kinds:
            self._listener.deliver_notices(transaction.notice_kinds)
        if lanes_left and self._lease.peers:
            self._listener.wake_others(self._lanes.queues_for_others(lanes_left, self._may_claim()))

    def _guarded(
        self, act: Callable[[Transaction], None], transaction: Transaction, operation: Operation | None = None
    ) -> None:
        try:
            act(transaction)
        except Exception as error:
            self._observers.raised(error, Place("scheduler"))
            if operation:
                operation.failed(error)
