"""Letting the scheduler prepare its next transaction while PostgreSQL writes a large one.

Without this, Python and the database take turns, and a saturated worker carries fewer calls: measured on two cores, 11%
fewer with one call a turn and 21% fewer with eight. A worker that is not saturated never wakes the second thread.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable


class Overlap:
    """Runs `next_transaction` on a second thread each time that `begin_writing` is called."""

    def __init__(self, next_transaction: Callable[[], None]) -> None:
        #: Whichever thread runs the scheduler's code holds this, so the scheduler's state needs no other lock.
        self.lock = threading.Lock()
        #: The identities of the turns of each transaction that is being written.
        self.writing: list[Collection[str]] = []
        self._next_transaction = next_transaction
        self._wanted = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="toolfleet-scheduler-overlap", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wanted.set()
        self._thread.join(5)

    def begin_writing(self, turns: Iterable[str], until: contextlib.ExitStack) -> None:
        """Releases the lock until that stack unwinds. Meanwhile the caller may touch only its own transaction.

        The stack must unwind after the transaction has ended, so that no row lock is held while waiting for this one.
        """
        self.writing.append(named := frozenset(turns))
        until.callback(self.writing.remove, named)
        self.lock.release()
        until.callback(self.lock.acquire)
        self._wanted.set()

    def _run(self) -> None:
        while self._wanted.wait() and not self._stopping:
            self._wanted.clear()
            self._next_transaction()
