"""Noticing that code blocks an event loop: others get the lost time back, and the blocker is named.

A thread pings the loop while it has work. The time for which a ping goes unanswered is added to the timeout of
everything that needs the loop, except that of the code which is running on it.
"""

import asyncio
import contextlib
import sys
import threading
import time
from collections.abc import Coroutine
from types import FrameType, TracebackType
from typing import Any
from weakref import WeakKeyDictionary

from toolfleet_workers.hooks.timeouts import Timeout, Timers, current_timeout
from toolfleet_workers.observer import LoopBlocked, Place
from toolfleet_workers.observing.observers import Observers

_PING_EVERY = 0.05
#: A loop that answers within this many seconds of its last answer is busy, and not blocked.
_TOLERATED = 2 * _PING_EVERY
#: The seconds for which a handler or a hook, and any other code, blocks before it is named.
_NAME_AFTER, _NAME_OTHER_CODE_AFTER = 0.3, 2.0
_NAME_AGAIN_AFTER = 60.0
_REST_AFTER = 1.0


class Stalls:
    def __init__(self, loop: asyncio.AbstractEventLoop, thread: threading.Thread, observers: Observers) -> None:
        self._loop = loop
        self._loop_thread = thread
        self._observers = observers
        self.timers = Timers(loop)
        self._timeouts: set[Timeout] = set()
        self._owners: WeakKeyDictionary[asyncio.Task[Any], Timeout] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._wanted = threading.Event()
        self._closed = self._awaiting_answer = False
        self._used_at = 0.0
        #: The time up to which the loop is known to have run, or its stall has been made up for. None while resting.
        self._settled_at: float | None = None
        #: The task that was last seen to block, and since when.
        self._blocker: tuple[object, float] | None = None
        self._named_at: dict[tuple[str, str | None], float] = {}
        loop.set_task_factory(self._new_task)
        threading.Thread(target=self._watch, name=f"{thread.name}-watch", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._wanted.set()

    def expect_work(self) -> None:
        """Starts the pings, if they have stopped. Any thread may call this."""
        self._used_at = time.monotonic()
        if not self._wanted.is_set():
            self._wanted.set()

    def add(self, timeout: Timeout) -> None:
        """Only the loop's thread may add a timeout for the first time, from the task that runs under it."""
        self._timeouts.add(timeout)
        if timeout.watches[0] is self and (task := asyncio.current_task(self._loop)):
            self._owners[task] = timeout
        self.expect_work()

    def remove(self, timeout: Timeout) -> None:
        self._timeouts.discard(timeout)

    def catch_up(self) -> None:
        """Extends the timeouts by what they have lost since this was last called. Any thread may call this."""
        with self._lock:
            now = time.monotonic()
            if self._settled_at is None or (lost := now - self._settled_at) < 0.005:
                return
            self._settled_at, blocker = now, self._owner(asyncio.current_task(self._loop))
            for timeout in self._timeouts.copy():
                if timeout is not blocker:
                    timeout.extend(min(lost, now - timeout.began_at))

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        work: Coroutine[Any, Any, Any] = coroutine
        task = asyncio.Task(work, loop=loop, **options)
        if timeout := current_timeout.get():
            self._owners[task] = timeout
        return task

    def _owner(self, task: asyncio.Task[Any] | None) -> Timeout | None:
        return self._owners.get(task) if task else None

    def _watch(self) -> None:
        while self._wanted.wait() and not self._closed:
            if self._awaiting_answer:
                self.catch_up()
                self._name_blocker()
            elif self._timeouts or time.monotonic() < self._used_at + _REST_AFTER:
                self._ping()
            else:
                self._rest()
                continue
            time.sleep(_PING_EVERY)

    def _ping(self) -> None:
        self._awaiting_answer, self._blocker = True, None
        self._settled_at = self._settled_at or time.monotonic() + _TOLERATED
        with contextlib.suppress(RuntimeError):  # the loop has just been closed
            self._loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self.catch_up()
        self._settled_at, self._awaiting_answer = time.monotonic() + _TOLERATED, False

    def _rest(self) -> None:
        self._settled_at, used_at = None, self._used_at
        self._wanted.clear()
        if self._closed or self._timeouts or time.monotonic() < max(used_at, self._used_at) + _REST_AFTER:
            self._wanted.set()

    def _name_blocker(self) -> None:
        task, now = asyncio.current_task(self._loop), time.monotonic()
        if not self._blocker or self._blocker[0] is not task:
            self._blocker = (task, now - _PING_EVERY)
        owner = self._owner(task)
        place = owner.place if owner else Place("code outside any call")
        # Once a handler has ended, its task runs the worker's own code, such as that which reports an exception.
        if now - self._blocker[1] < (_NAME_AFTER if owner and not owner.ended else _NAME_OTHER_CODE_AFTER):
            return
        if now >= self._named_at.get((place.part, place.tool), -_NAME_AGAIN_AFTER) + _NAME_AGAIN_AFTER:
            self._named_at[place.part, place.tool] = now
            frame = sys._current_frames().get(self._loop_thread.ident or 0)
            self._observers.raised(LoopBlocked().with_traceback(_traceback_to(frame)), place)


def _traceback_to(frame: FrameType | None) -> TracebackType | None:
    """Returns the frames from the loop's current callback to this one, as an exception would have them."""
    traceback = None
    while frame and frame.f_globals.get("__name__") != "asyncio.events":
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
        frame = frame.f_back
    return traceback
