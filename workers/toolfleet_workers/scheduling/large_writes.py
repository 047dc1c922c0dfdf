"""Keeping large payloads out of small calls' way.

An operation with a large payload gets a transaction of its own, on a thread of its own. While it waits for that, its
payload is in memory up to a bound, and beyond that in a temporary file that has no name.
"""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from toolfleet_contracts.input_limits import MIB
from toolfleet_workers.scheduling.operations import Settle
from toolfleet_workers.scheduling.transaction import Operation

#: An operation with more bytes of payload than this is large.
LARGE_BYTES = 32 * 1024
MAX_BYTES_IN_MEMORY = 32 * MIB
#: Operations share a transaction up to this size.
_BYTES_AT_ONCE = MIB
#: A smaller operation passes a larger one that came up to a second earlier for each so many bytes of difference.
_BYTES_A_SECOND = MIB


class LargeWrites:
    """`commit` is called with the operations for each transaction. It hands any that it must keep back to `add`."""

    def __init__(self, commit: Callable[[list[Operation]], None]) -> None:
        self._commit = commit
        self._waiting: list[tuple[float, int, Operation, int]] = []
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._in_memory = 0
        #: How many operations wait or are being committed.
        self.count = 0
        # Its thread is started only if there ever is a large operation.
        self._thread = ThreadPoolExecutor(1, "toolfleet-large-writes")

    def add(self, operation: Operation) -> None:
        """Any thread may call this."""
        no_room = self._in_memory + operation.size > MAX_BYTES_IN_MEMORY
        in_memory = 0 if no_room and isinstance(operation, Settle) and operation.spill() else operation.size
        with self._lock:
            turn_at = time.monotonic() + operation.size / _BYTES_A_SECOND
            heapq.heappush(self._waiting, (turn_at, next(self._numbers), operation, in_memory))
            self._in_memory += in_memory
            self.count += 1
        with contextlib.suppress(RuntimeError):  # the worker is stopping
            self._thread.submit(self._commit_next)

    def stop(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _commit_next(self) -> None:
        operations: list[Operation] = []
        size = in_memory = 0
        with self._lock:
            while self._waiting and (not operations or size + self._waiting[0][2].size <= _BYTES_AT_ONCE):
                *_, operation, its_memory = heapq.heappop(self._waiting)
                operations.append(operation)
                size, in_memory = size + operation.size, in_memory + its_memory
        try:
            for operation in operations:
                if isinstance(operation, Settle):
                    operation.unspill()
            if operations:
                self._commit(operations)
        finally:
            with self._lock:
                self._in_memory -= in_memory
                self.count -= len(operations)
