"""The operations that wait for a transaction, and the order in which they get one."""

import math
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from toolfleet_workers.scheduling.operations import Settle
from toolfleet_workers.scheduling.transaction import Operation

#: The most weight of new requests in one transaction. See `weight.py` for the unit.
MAX_REQUEST_WEIGHT = 400
#: More results than requests fit, or turns of many calls would be admitted faster than they can end.
MAX_RESULT_WEIGHT = 3 * MAX_REQUEST_WEIGHT

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
#: After an operation that was set aside has failed again, no other is tried for this long.
_SPACING = 0.05
#: A lock that has lasted this long is not another worker's.
_LONG_LOCK = 2.0


@dataclass(slots=True)
class _SetAside:
    since: float
    due_at: float = 0.0
    operations: list[Operation] = field(default_factory=list)


class OperationQueue:
    """Any thread may call `add`. The rest is for whichever thread holds the scheduler's lock."""

    def __init__(self) -> None:
        # Results are applied before requests, since they free slots and callers wait for them.
        self._results: deque[Operation] = deque()
        self._requests: deque[Operation] = deque()
        #: The operations that have failed by themselves, by the turns that they name.
        self._aside: dict[frozenset[str], _SetAside] = {}
        self._retry_after = 0.0
        #: The operations on turns that another of this worker's transactions was writing.
        self.behind: list[Operation] = []

    def __bool__(self) -> bool:
        return bool(self._results or self._requests)

    def add(self, operation: Operation) -> None:
        self._queue_of(operation).append(operation)

    def take(self, writing: Sequence[Collection[str]] = ()) -> list[Operation]:
        """Returns the operations for the next transaction. Those on a turn that is set aside join it there.

        writing: the turns that are being written. Their operations stay behind, and then find them in the cache.
        """
        if self.behind:
            self.put_back(self.behind)
            self.behind = []
        operations, busy = [], set[str]().union(*writing)
        for waiting, most in ((self._results, MAX_RESULT_WEIGHT), (self._requests, MAX_REQUEST_WEIGHT)):
            weight = 0
            while waiting and weight < most:
                operation = waiting.popleft()
                if self._aside and (aside := self._aside.get(frozenset(operation.identities))):
                    self._keep(aside, [operation])
                elif busy and not busy.isdisjoint(operation.identities):
                    self.behind.append(operation)
                else:
                    operations.append(operation)
                    weight += operation.weight
        return operations

    def put_back(self, operations: Sequence[Operation]) -> None:
        for operation in reversed(operations):
            self._queue_of(operation).appendleft(operation)

    def set_aside(self, operations: Sequence[Operation], since: float | None) -> None:
        """Keeps operations that name the same turns, to be tried again by themselves.

        since: when they were first set aside, if they have been before.
        """
        now = time.monotonic()
        aside = self._aside.setdefault(frozenset(operations[0].identities), _SetAside(now if since is None else since))
        self._keep(aside, operations)
        aside.due_at = now + min(max(now - aside.since, _FIRST_PAUSE), _LONGEST_PAUSE)
        if since is not None:
            self._retry_after = now + _SPACING

    def take_set_aside(self) -> tuple[list[Operation], float] | None:
        """Returns the operations of one turn that are due another try, and when they were first set aside."""
        if not self._aside or self.retry_at > time.monotonic():
            return None
        aside = self._aside.pop(min(self._aside, key=lambda turns: self._aside[turns].due_at))
        return aside.operations, aside.since

    @property
    def retry_at(self) -> float:
        """When `take_set_aside` next has something, on the monotonic clock."""
        return max(min([aside.due_at for aside in self._aside.values()], default=math.inf), self._retry_after)

    @property
    def has_long_lock(self) -> bool:
        return bool(self._aside) and min(aside.since for aside in self._aside.values()) < time.monotonic() - _LONG_LOCK

    def _keep(self, aside: _SetAside, operations: Sequence[Operation]) -> None:
        aside.operations += operations
        self._results.extend(filter(None, (each.release_slots() for each in operations if isinstance(each, Settle))))

    def _queue_of(self, operation: Operation) -> deque[Operation]:
        return self._results if operation.is_result else self._requests
