"""The thread that admits, claims and settles calls.

Each pass takes the operations that are waiting, applies them in one transaction, and claims in that same transaction
the calls that there is room for. Nothing waits for a transaction to fill: it grows by itself when the worker is busy.

If the transaction fails and the ledger is not away, its parts are tried in ever smaller groups, until what fails is
alone. That is set aside and the rest go on, so one bad or locked turn harms no other.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.errors import LedgerBlocked, LedgerFull, LedgerUnavailable
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.scheduling.committer import CommitListener, Committer
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.large_writes import LARGE_BYTES, LargeWrites
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.limits.chain import Limits
from toolfleet_workers.scheduling.operation_queue import OperationQueue
from toolfleet_workers.scheduling.operations import Settle
from toolfleet_workers.scheduling.overlap import Overlap
from toolfleet_workers.scheduling.quarantine import Quarantine
from toolfleet_workers.scheduling.transaction import Operation
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.registry import Registry

log = logging.getLogger("toolfleet")

_PAUSE_AFTER_FAILURE = 0.2
#: How long a transaction waits for a lock: as a rule, while one is known to be held for long, and for that one itself.
_LOCK_WAIT, _BRIEF_LOCK_WAIT, _NO_LOCK_WAIT = 0.5, 0.02, 0.001
_BRIEF_FOR = 3.0
#: How long a request waits for a lock. It is then dropped unanswered, and its sender asks again.
_REQUEST_PATIENCE = 0.5
_WARN_EVERY = 60.0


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
        self._lanes = lanes
        self._observers = observers
        self._listener = listener
        self._overlap = Overlap(lambda: self._step_aside(self._commit_waiting))
        self._committer = Committer(
            registry, settings, database, lease, lanes, limits, observers, listener, self._overlap
        )
        self._poller, self._rescuer = self._committer.poller, self._committer.rescuer
        self._early_reads = self._committer.early_reads
        self._queue = OperationQueue()
        self._large = LargeWrites(lambda operations: self._step_aside(lambda: self._commit_apart(operations)))
        self._quarantine = Quarantine()
        self._wake = threading.Event()
        self._stopping = False
        #: How many passes are under way. There are two only while a large transaction is being written.
        self._passes = 0
        #: On the monotonic clock: until when claiming waits only briefly for locks, and when to warn of one again.
        self._brief_until = self._warn_at = 0.0
        #: When the worker last had nothing to do, or could do nothing because the ledger was away.
        self._excused_at = time.monotonic()
        #: Whether the last pass failed.
        self.failing = False
        self._thread = threading.Thread(target=self._run, name="toolfleet-scheduler", daemon=True)

    def start(self) -> None:
        self._excused_at = time.monotonic()
        self._thread.start()
        self._overlap.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(5)
        self._overlap.stop()
        self._large.stop()

    def submit(self, *operations: Operation) -> None:
        """Queues operations for the next transaction. Any thread may call this."""
        for operation in operations:
            (self._large if operation.size > LARGE_BYTES else self._queue).add(operation)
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
        return not (self.has_operations or self._large.count or self._passes or self._lanes.claims)

    @property
    def has_operations(self) -> bool:
        return bool(self._queue or (self._queue.behind and not self._overlap.writing))

    @property
    def stalled_for(self) -> float:
        """The seconds for which passes have failed or changed nothing, though work was due and the ledger was there."""
        return time.monotonic() - max(self._excused_at, self._committer.progressed_at)

    def step(self) -> None:
        """Makes one pass of the loop: polls and rescues if it is time, and commits what is waiting."""
        self._try(self._poll_and_rescue, self._commit_waiting)

    def _run(self) -> None:
        while not self._stopping:
            self._wake.clear()
            began = time.monotonic()
            self.step()
            if not self.has_operations:
                with self._overlap.lock:
                    chores = (self._poller.due_at, self._rescuer.due_at, self._queue.retry_at, self._early_reads.due_at)
                    wake_at = min(*chores, work_at := self._committer.next_work_at())
                if work_at > began and not self.failing:
                    self._excused_at = time.monotonic()
                self._wake.wait(max(wake_at - time.monotonic(), 0))

    def _step_aside(self, work: Callable[[], None]) -> None:
        """Does some of the scheduler's work on another thread than its own."""
        self._try(work)
        self._wake.set()  # the main loop's time to wake may have changed

    def _try(self, *work: Callable[[], None]) -> None:
        with self._overlap.lock:
            self._passes += 1
            try:
                for part in work:
                    part()
            except Exception as error:
                if isinstance(error, LedgerUnavailable):
                    self._excused_at = time.monotonic()
                    if not self.failing:
                        log.warning("%s", error)
                else:
                    self._observers.raised(error, Place("scheduler"))
                self.failing = True
                # If a commit went through after all, the ledger has claims that this worker does not know of.
                self._rescuer.check_everything()
            else:
                if self.failing:
                    log.info("The ledger is back.")
                self.failing = False
                return
            finally:
                self._passes -= 1
        time.sleep(_PAUSE_AFTER_FAILURE)

    def _poll_and_rescue(self) -> None:
        if time.monotonic() >= self._poller.due_at:
            self._committer.poll()
        if time.monotonic() >= self._rescuer.due_at:
            cancelled, recover = self._rescuer.check()
            self._listener.interrupt(cancelled)
            self._queue.put_back(recover)

    def _commit_waiting(self) -> None:
        if retry := self._queue.take_set_aside():
            self._commit_apart(*retry)
        for overdue in self._early_reads.take_overdue():
            self._queue.add(overdue)
        operations = self._queue.take(self._overlap.writing)
        if operations and not self._quarantine.searching:
            try:
                self._put_back(self._committer.commit(operations, self._quarantine.allowance(), self._lock_wait()))
                return
            except Exception as error:
                if _is_outage(error):
                    self._put_back(operations)
                    raise
                self._note_lock(error)
        self._commit_apart(operations)
        if operations or self._quarantine.searching or self._committer.next_work_at() <= time.monotonic():
            self._claim_alone()

    def _claim_alone(self) -> None:
        allowance = self._quarantine.allowance()
        try:
            self._committer.commit((), allowance, self._lock_wait())
        except Exception as error:
            if _is_outage(error) or not allowance.spent:
                raise
            by_lock = self._note_lock(error)
            self._rescuer.check_everything()
            if (giving_up := self._quarantine.failed(allowance, by_lock)) is not None:
                self.submit(*giving_up)
                self._warn_of_lock(error) if by_lock else self._observers.raised(error, Place("scheduler"))
        else:
            self._quarantine.succeeded(allowance)

    def _commit_apart(self, operations: list[Operation], set_aside_at: float | None = None) -> None:
        """Commits operations without claiming. A group that fails is halved, until what fails is found."""
        groups = [operations] if operations else []
        while groups:
            group = groups.pop()
            hopeless = set_aside_at is not None and self._queue.has_long_lock
            try:
                self._put_back(self._committer.commit(group, None, _NO_LOCK_WAIT if hopeless else self._lock_wait()))
            except Exception as error:
                if _is_outage(error) and not (isinstance(error, LedgerFull) and group[0].size > LARGE_BYTES):
                    self._put_back([*group, *(operation for rest in reversed(groups) for operation in rest)])
                    raise
                one_lock = self._note_lock(error) and len({frozenset(each.identities) for each in group}) == 1
                if len(group) == 1 or one_lock:
                    self._failed(group, error, set_aside_at)
                else:
                    groups += [group[len(group) // 2 :], group[: len(group) // 2]]

    def _failed(self, operations: Sequence[Operation], error: Exception, set_aside_at: float | None) -> None:
        """Deals with operations that fail by themselves. A result is never dropped, since its claim is still open."""
        by_lock, kept = isinstance(error, LedgerBlocked), list[Operation]()
        overdue = set_aside_at is not None and time.monotonic() > set_aside_at + _REQUEST_PATIENCE
        if not by_lock:
            self._observers.raised(error, Place("ledger"))
        elif overdue:
            self._warn_of_lock(error)
        for operation in operations:
            if isinstance(operation, Settle):
                kept.append(operation if by_lock else operation.smaller())
            elif by_lock and not overdue:
                kept.append(operation)
            else:
                operation.failed(error)
        if kept:
            self._queue.set_aside(kept, set_aside_at)

    def _put_back(self, operations: Sequence[Operation]) -> None:
        if operations:
            self._queue.put_back([operation for operation in operations if operation.size <= LARGE_BYTES])
            self.submit(*(operation for operation in operations if operation.size > LARGE_BYTES))

    def _lock_wait(self) -> float:
        return _BRIEF_LOCK_WAIT if self._queue.has_long_lock or time.monotonic() < self._brief_until else _LOCK_WAIT

    def _note_lock(self, error: Exception) -> bool:
        """Returns whether a lock is to blame. One that outlasted the usual wait makes the next waits brief."""
        if (blocked := isinstance(error, LedgerBlocked)) and self._lock_wait() == _LOCK_WAIT:
            self._brief_until = time.monotonic() + _BRIEF_FOR
        return blocked

    def _warn_of_lock(self, error: Exception) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY
            log.warning("%s The turns that need it are set aside until it ends.", error)


def _is_outage(error: Exception) -> bool:
    return isinstance(error, LedgerUnavailable) and not isinstance(error, LedgerBlocked)
