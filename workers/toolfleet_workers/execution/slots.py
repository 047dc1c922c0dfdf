"""Lending the slots of claims that wait for slow hooks, without ever running more than `concurrency` handlers."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from toolfleet_workers.scheduling.claims import Claim

#: The seconds after which a hook is slow.
_SLOW = 0.05


class Slots:
    """Both loops use it. `wake_scheduler` has the scheduler look for calls to claim."""

    def __init__(self, concurrency: int, wake_scheduler: Callable[[], None]) -> None:
        self._concurrency = concurrency
        self._wake_scheduler = wake_scheduler
        self._in_handler: set[Claim] = set()

    @contextlib.contextmanager
    def lent_if_slow(self, claim: Claim) -> Iterator[None]:
        """Wraps a wait for one of the claim's hooks."""
        lent = False

        def lend() -> None:
            nonlocal lent
            lent = True
            claim.slow_hooks += 1
            self._wake_scheduler()

        timer = asyncio.get_running_loop().call_later(_SLOW, lend)
        try:
            yield
        finally:
            timer.cancel()
            claim.slow_hooks -= lent

    def enter_handler(self, claim: Claim) -> bool:
        """Returns False if handlers have every slot, which can happen only after some were lent."""
        self._in_handler.add(claim)  # first, so that two loops cannot both take the last one
        if len(self._in_handler) <= self._concurrency:
            return True
        self._in_handler.discard(claim)
        return False

    def leave_handler(self, claim: Claim) -> None:
        self._in_handler.discard(claim)
