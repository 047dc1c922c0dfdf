"""Bounding the code that runs on past its timeout: threads, which cannot be stopped, and tasks that will not be.

Each tenant's use of each handler or hook is counted apart. Once several runs in a row are stuck, no more start until
one of them ends, except for a trial now and then. A trial that ends in time shows that the code works again.
"""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from toolfleet_workers.hooks.timeouts import Timeout
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.logs import ids, log

#: How many runs in a row may be stuck before no more start.
IN_A_ROW = 4
#: How many may be stuck on a whole worker before it asks for a restart. Its thread pools have this many to spare.
MOST_ON_A_WORKER = 2000
#: The pause before a trial. It doubles with each one.
FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
#: A cancelled task gets this many seconds to clean up before it counts as stuck.
_CLEAN_UP = 0.25

_Key = tuple[str | None, str | None, str]


class StillStuck(Exception):
    """The code was not run, because this tenant's earlier runs of it are stuck past their timeouts."""


@dataclass(slots=True)
class _Runs:
    pause: float
    stuck: int = 0
    #: How many have become stuck since one last ended in time.
    in_a_row: int = 0
    trial_at: float = 0.0


class StuckCode:
    """Any thread may use it."""

    def __init__(self, concurrency: int) -> None:
        #: With this many stuck, a tenant's handler or hook gets no trial either.
        self._most = 2 * concurrency + 4 * IN_A_ROW
        self._runs: dict[_Key, _Runs] = {}
        self._lock = threading.Lock()

    @property
    def needs_restart(self) -> bool:
        """Whether some code can never run here again, unless stuck code ends by itself."""
        with self._lock:
            counts = [runs.stuck for runs in self._runs.values()]
        return sum(counts) >= max(MOST_ON_A_WORKER, self._most) or max(counts, default=0) >= self._most

    def allows(self, place: Place) -> bool:
        """Whether the code may start now."""
        if not self._runs:
            return True
        with self._lock:
            runs, now = self._runs.get(_key(place)), time.monotonic()
            if runs and runs.stuck >= self._most:
                return False
            if not runs or min(runs.stuck, runs.in_a_row) < IN_A_ROW:
                return True
            if now < runs.trial_at:
                return False
            runs.pause = min(2 * runs.pause, _LONGEST_PAUSE)
            runs.trial_at = now + runs.pause
            return True

    def ended(self, timeout: Timeout) -> None:
        if self._runs and not timeout.expired and (runs := self._runs.get(_key(timeout.place))):
            runs.in_a_row, runs.pause = 0, FIRST_PAUSE

    def expired(self, timeout: Timeout, task: asyncio.Task[Any]) -> None:
        """Counts what the code leaves behind: its threads, or else its task. Call it on that task's loop."""
        if threads := [job for job in timeout.threads.copy() if job.running()]:
            self._count(timeout.place, threads)
        else:
            task.get_loop().call_later(_CLEAN_UP, self._count_task, timeout, task)

    def _count_task(self, timeout: Timeout, task: asyncio.Task[Any]) -> None:
        if not timeout.ended:
            self._count(timeout.place, [task])

    def _count(self, place: Place, left: Sequence[Future[Any] | asyncio.Task[Any]]) -> None:
        with self._lock:
            runs = self._runs.setdefault(_key(place), _Runs(FIRST_PAUSE))
            runs.stuck += len(left)
            runs.in_a_row += 1
            runs.trial_at = time.monotonic() + runs.pause
            closed_now = runs.in_a_row == IN_A_ROW <= runs.stuck
        for each in left:
            each.add_done_callback(partial(self._forget, _key(place)))
        if closed_now:
            log.warning(
                "The %s%s is stuck past its timeout %d times in a row for one tenant, which may not start it for now.",
                place.part,
                f" of {place.tool}" if place.tool else "",
                IN_A_ROW,
                extra=ids(place.ref, place.tool, place.tenant, None),
            )

    def _forget(self, key: _Key, _: object) -> None:
        with self._lock:
            self._runs[key].stuck -= 1
            if not self._runs[key].stuck:
                del self._runs[key]


def _key(place: Place) -> _Key:
    return place.tenant, place.tool, place.part
