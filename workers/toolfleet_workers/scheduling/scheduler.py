"""The thread that writes to the ledger.

Whatever is waiting when it comes round shares one transaction, which also claims what there is
room for. Nothing waits for a transaction to fill: they grow by themselves when the worker is busy.
While the database writes a large one, a second thread gets on with the next.
"""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger.backlog import Outlook
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.observer import Observer, Place
from toolfleet_workers.scheduling.cache import TurnCache
from toolfleet_workers.scheduling.claimer import Claimer
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.limits import Limits
from toolfleet_workers.scheduling.operations import Settle
from toolfleet_workers.scheduling.poller import Poller
from toolfleet_workers.scheduling.transaction import Operation, Transaction
from toolfleet_workers.settings import Settings

log = logging.getLogger("toolfleet")

TRANSACTION_WEIGHT = 400
_LARGE = 150


class CommitListener(Protocol):
    """Where the consequences of a commit go. Each is called on the recorder's thread, and must not block."""

    def start(self, claims: Sequence[Claim]) -> None: ...
    def interrupt(self, tokens: Collection[str]) -> None: ...
    def announce(self, transaction: Transaction) -> None: ...
    def wake_others(self, queues: Collection[str]) -> None: ...
    def deliver_notices(self) -> None: ...


class Scheduler:
    def __init__(
        self,
        fleet: Fleet,
        settings: Settings,
        database: Database,
        lease: Lease,
        lanes: Lanes,
        limits: Limits,
        observer: Observer,
        listener: CommitListener,
    ) -> None:
        self._fleet = fleet
        self._settings = settings
        self._database = database
        self._lease = lease
        self._lanes = lanes
        self._limits = limits
        self._observer = observer
        self._listener = listener
        self._cache = TurnCache(settings.concurrency)
        self._poller = Poller(fleet, database, lease, lanes)
        # Endings go first: they free slots, and people wait for them.
        self._results: deque[Operation] = deque()
        self._others: deque[Operation] = deque()
        self._nudged, self._swamped = threading.Event(), threading.Event()
        #: Held for everything but the writing of a large round. It guards the lanes, the gates and the cache.
        self._deciding = threading.Lock()
        #: The database's clock minus the monotonic clock.
        self._skew = 0.0
        #: When the next deadline or approval runs out, on the database's clock.
        self._timer_at = math.inf
        self._stopping = False
        self._rounds = 0
        #: Why the ledger could not be used the last time.
        self.trouble: str | None = None
        self.beat_at = time.monotonic()
        self._threads = [
            threading.Thread(target=work, name="toolfleet-recorder", daemon=True) for work in (self._run, self._help)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, *operations: Operation) -> None:
        for operation in operations:
            (self._results if isinstance(operation, Settle) else self._others).append(operation)
        if not self._nudged.is_set():
            self._nudged.set()

    def look_now(self) -> None:
        self._poller.look_soon()
        self._nudged.set()

    def sweep_now(self) -> None:
        self._poller.sweep_all()
        self._nudged.set()

    @property
    def idle(self) -> bool:
        return not (self._rounds or self._lanes.claims or self.has_operations)

    @property
    def has_operations(self) -> bool:
        return bool(self._results or self._others)

    def step(self) -> None:
        """One pass of the loop: look and sweep if it is time, and commit what is waiting."""
        self._attempt(self._turn_once)

    def stop(self) -> None:
        self._stopping = True
        self._nudged.set()
        self._swamped.set()
        for thread in self._threads:
            thread.join(5)

    def _run(self) -> None:
        while not self._stopping:
            self._nudged.clear()
            self.beat_at = time.monotonic()
            self.step()
            if not self.has_operations:
                with self._deciding:
                    wake_at = min(self._poller.look_at, self._poller.sweep_at, self._work_at() - self._skew)
                self._nudged.wait(max(wake_at - time.monotonic(), 0))

    def _help(self) -> None:
        while self._swamped.wait() and not self._stopping:
            self._swamped.clear()
            self._attempt(self._record)
            self._nudged.set()

    def _attempt(self, work: Callable[[], None]) -> None:
        with self._deciding:
            try:
                work()
                if self.trouble:
                    log.info("The ledger is back.")
                    self.trouble = None
                return
            except Exception as error:
                if not isinstance(error, LedgerUnavailable):
                    self._observer.raised(error, Place("recorder"))
                elif not self.trouble:
                    log.warning("%s", error)
                self.trouble = type(error).__name__
                # If a commit went through after all, the ledger has claims that nobody here knows of.
                self._poller.sweep_all()
        time.sleep(0.2)

    def _work_at(self) -> float:
        """On the database's clock."""
        return min(self._timer_at, self._lanes.next_due() if self._may_claim() else math.inf)

    def _may_claim(self) -> bool:
        return not self._lease.draining and self._lease.holds(self._lease.id)

    def _turn_once(self) -> None:
        if time.monotonic() >= self._poller.look_at:
            self._heed(self._poller.look())
        if time.monotonic() >= self._poller.sweep_at:
            unwanted, recover = self._poller.sweep()
            self._listener.interrupt(unwanted)
            if recover:
                self._transaction([recover], claiming=False)
        self._record()

    def _heed(self, outlook: Outlook) -> None:
        self._skew = outlook.now - time.monotonic()
        self._timer_at = math.inf if outlook.next_timer is None else outlook.next_timer
        if outlook.next_notice is not None and outlook.next_notice <= outlook.now:
            self._listener.deliver_notices()
        self._limits.tidy(outlook.now)

    def _record(self) -> None:
        self._rounds += 1
        try:
            operations = self._next_operations()
            if operations or self._poller.strays or self._work_at() <= time.monotonic() + self._skew:
                self._commit(operations)
        finally:
            self._rounds -= 1

    def _next_operations(self) -> list[Operation]:
        operations = []
        # More may end than begin, or wide turns would be admitted faster than they can leave.
        for waiting, most in ((self._results, 3 * TRANSACTION_WEIGHT), (self._others, TRANSACTION_WEIGHT)):
            weight = 0
            while waiting and weight < most:
                operations.append(waiting.popleft())
                weight += operations[-1].weight
        return operations

    def _commit(self, operations: list[Operation]) -> None:
        """A shared transaction that fails is retried one operation at a time, so that one bad turn harms no other."""
        try:
            self._transaction(operations, claiming=True)
        except LedgerUnavailable:
            self._put_back(operations)
            raise
        except Exception:
            for index, operation in enumerate(operations):
                try:
                    self._transaction([operation], claiming=False)
                except LedgerUnavailable:
                    self._put_back(operations[index:])
                    raise
                except Exception as error:
                    self._observer.raised(error, Place("ledger"))
                    if isinstance(operation, Settle):
                        threading.Timer(1, self.submit, [operation.plainer()]).start()
                    else:
                        operation.failed(error)
            if not operations:
                raise
            self.look_now()

    def _put_back(self, operations: Sequence[Operation]) -> None:
        for operation in reversed(operations):
            (self._results if isinstance(operation, Settle) else self._others).appendleft(operation)

    def _transaction(self, operations: Sequence[Operation], claiming: bool) -> None:
        worker, mine, weight = self._lease.id, self._lanes.claims, sum(operation.weight for operation in operations)
        claims: list[Claim] = []
        # The stack unwinds after the transaction has ended, so no database lock is held while waiting to decide again.
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as writing:
            with self._database.transaction(large=weight > _LARGE) as tx:
                self._skew = tx.now - time.monotonic()
                transaction = Transaction(tx, self._fleet, self._settings, self._cache)
                timers = claiming and self._timer_at <= tx.now
                transaction.apply(operations, timers)
                claimer = Claimer(transaction, self._lanes, self._limits, worker)
                if claiming and self._may_claim():
                    claims = claimer.claim(self._poller.strays)
                # Before the commit, so that a sweep never takes them for claims that nobody here knows of.
                mine.update((claim.token, claim) for claim in claims)
                on_failure.callback(lambda: [mine.pop(claim.token) for claim in claims])
                if weight > _LARGE and not self._database.is_sqlite:
                    self._deciding.release()
                    writing.callback(self._deciding.acquire)
                    self._swamped.set()
                saved = transaction.save(worker)
                next_due = claimer.next_due()
            on_failure.pop_all()
        # From here on nothing may raise: the operations must not be applied again as if they had failed.
        left = claimer.update_hints(next_due)
        if claiming:
            self._poller.strays = {}
        for token in transaction.exited:
            mine.pop(token, None)
        if claims:
            self._listener.start(claims)
        self._poller.after(transaction, claims)
        if timers:
            self._timer_at = math.inf
            self._poller.look_soon(0.02)
        self._timer_at = min([self._timer_at, *(turn.wake_at for turn in saved if turn.wake_at)])
        for operation in operations:
            self._guarded(operation.committed, transaction, operation)
        self._guarded(self._listener.announce, transaction)
        self._guarded(lambda transaction: self._follow_up(transaction, left), transaction)
        self._observer.recorded(saved, transaction.now)
        transaction.close()

    def _guarded(
        self, consequence: Callable[[Transaction], None], transaction: Transaction, operation: Operation | None = None
    ) -> None:
        try:
            consequence(transaction)
        except Exception as error:
            self._observer.raised(error, Place("recorder"))
            if operation:
                operation.failed(error)

    def _follow_up(self, transaction: Transaction, left: Iterable[str]) -> None:
        if transaction.has_notices:
            self._listener.deliver_notices()
        if left and self._lease.peers:
            lanes, load = self._lanes, self._lanes.load()
            routes = {lane: lanes.route(lane) for lane in left}
            self._listener.wake_others(
                {
                    route.queue
                    for lane, route in routes.items()
                    if not (self._may_claim() and lanes.serves(route) and load.admits(lane, route))
                }
            )
