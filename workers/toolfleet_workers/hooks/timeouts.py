"""The timeout on one run of the application's code, such as a handler or a hook."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context as Variables
from contextvars import ContextVar, copy_context
from typing import Any, Protocol, Self

from toolfleet_workers.observer import Place
from toolfleet_workers.tools.context import Context

#: The timeout that the current code runs under. The tasks and threads that this code starts inherit it.
current_timeout: ContextVar["Timeout | None"] = ContextVar("toolfleet_timeout", default=None)
#: Within so many seconds of its start, a timeout gets a timer.
_ARM_AFTER = 1.0


class StallWatch(Protocol):
    """Extends timeouts by the time for which other code has blocked a loop."""

    timers: "Timers"

    def add(self, timeout: "Timeout") -> None: ...
    def remove(self, timeout: "Timeout") -> None: ...
    def catch_up(self) -> None: ...


class Timeout:
    """Calls `on_expiry`, on the running loop, if its block has not ended in time. It cancels nothing by itself.

    watch: that of the running loop.
    """

    __slots__ = (
        "_context", "_ctx", "_on_expiry", "_timer", "_token", "began_at", "deadline", "ended", "expired", "place",
        "threads", "watches",
    )  # fmt: skip

    def __init__(
        self,
        seconds: float,
        place: Place,
        ctx: Context | None,
        watch: StallWatch,
        on_expiry: Callable[["Timeout"], None],
    ) -> None:
        self.place = place
        self.began_at = time.monotonic()
        self.deadline = self.began_at + seconds
        self.expired = self.ended = False
        #: The watches of the loops that its code needs.
        self.watches = [watch]
        #: The unfinished jobs that its code has given to threads.
        self.threads: set[Future[Any]] = set()
        self._ctx = ctx
        self._on_expiry = on_expiry
        self._timer: asyncio.TimerHandle | None
        if ctx:
            ctx.deadline = self.deadline

    def __enter__(self) -> Self:
        self._context, self._timer = copy_context(), None
        self.watches[0].timers.add(self)
        self._token = current_timeout.set(self)
        self.watches[0].add(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.ended = True
        self.watches[0].timers.remove(self)
        if self._timer:
            self._timer.cancel()
        for watch in self.watches:
            watch.remove(self)
        if current_timeout.get() is self:  # it is not when an abandoned task is collected
            current_timeout.reset(self._token)
        # The stall watch keeps this for as long as its task lives, so it must not keep that task alive in turn.
        self._ctx = None
        del self._on_expiry, self._timer, self._token, self._context

    def extend(self, seconds: float) -> None:
        self.deadline += seconds
        if self._ctx:
            self._ctx.deadline = self.deadline

    def arm(self) -> None:
        """Gives it a timer of its own."""
        left, loop = self.deadline - time.monotonic(), asyncio.get_running_loop()
        self._timer = loop.call_later(left, self._expire_if_due, context=self._context)

    def _expire_if_due(self) -> None:
        for watch in self.watches:
            watch.catch_up()
        if (left := self.deadline - time.monotonic()) > 0.001:
            self._timer = asyncio.get_running_loop().call_later(left, self._expire_if_due)
            return
        self.expired = True
        for watch in self.watches:
            watch.remove(self)
        self._on_expiry(self)


class Timers:
    """One loop's timeouts that have no timer yet. Most end within moments, and so never need one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._unarmed: dict[Timeout, None] = {}
        self._is_waiting = False

    def add(self, timeout: Timeout) -> None:
        if timeout.deadline - timeout.began_at <= _ARM_AFTER:
            timeout.arm()
            return
        self._unarmed[timeout] = None
        if not self._is_waiting:
            self._is_waiting = True
            self._loop.call_later(_ARM_AFTER, self._arm_all, context=Variables())

    def remove(self, timeout: Timeout) -> None:
        self._unarmed.pop(timeout, None)

    def _arm_all(self) -> None:
        unarmed, self._unarmed, self._is_waiting = self._unarmed, {}, False
        for timeout in unarmed:
            timeout.arm()
