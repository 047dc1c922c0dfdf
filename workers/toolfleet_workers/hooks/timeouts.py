"""The timeout on one run of the application's code, such as a handler or a hook."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, Protocol, Self

from toolfleet_workers.observer import Place
from toolfleet_workers.tools.context import Context

#: The timeout that the current code runs under. The tasks and threads that this code starts inherit it.
current_timeout: ContextVar["Timeout | None"] = ContextVar("toolfleet_timeout", default=None)


class StallWatch(Protocol):
    """Extends timeouts by the time for which other code has blocked a loop."""

    def add(self, timeout: "Timeout") -> None: ...
    def remove(self, timeout: "Timeout") -> None: ...
    def catch_up(self) -> None: ...


class Timeout:
    """Calls `on_expiry`, on the running loop, if its block has not ended in time. It cancels nothing by itself.

    watch: that of the running loop.
    """

    __slots__ = (
        "_ctx", "_on_expiry", "_timer", "_token", "began_at", "deadline", "ended", "expired", "place", "threads",
        "watches",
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
        if ctx:
            ctx.deadline = self.deadline

    def __enter__(self) -> Self:
        # First, since a loop keeps a cancelled timer for a while, with the context that it was made in.
        self._timer = asyncio.get_running_loop().call_later(self.deadline - self.began_at, self._expire_if_due)
        self._token = current_timeout.set(self)
        self.watches[0].add(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.ended = True
        self._timer.cancel()
        for watch in self.watches:
            watch.remove(self)
        if current_timeout.get() is self:  # it is not when an abandoned task is collected
            current_timeout.reset(self._token)
        # The stall watch keeps this for as long as its task lives, so it must not keep that task alive in turn.
        self._ctx = None
        del self._on_expiry, self._timer, self._token

    def extend(self, seconds: float) -> None:
        self.deadline += seconds
        if self._ctx:
            self._ctx.deadline = self.deadline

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
