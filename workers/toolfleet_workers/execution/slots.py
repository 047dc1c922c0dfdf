"""The last bounds on entering a handler. A claim that waits for a slow hook lends its slot meanwhile."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from toolfleet_workers.hooks import django
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.lanes import Lanes

#: The seconds after which a hook is slow.
_SLOW = 0.05


class Slots:
    """Both loops use it. `wake_scheduler` has the scheduler look for calls to claim."""

    def __init__(self, lanes: Lanes, wake_scheduler: Callable[[], None]) -> None:
        self._lanes = lanes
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
        """Returns False if handlers have every slot, since some were lent, or if its lane's outputs have piled up."""
        if self._lanes.has_returned_enough(claim.lane):
            return False
        if claim.extra_bytes:
            return True
        self._in_handler.add(claim)  # first, so that two loops cannot both take the last one
        if len(self._in_handler) <= self._lanes.capacity:
            return True
        self._in_handler.discard(claim)
        return False

    def leave_handler(self, claim: Claim) -> None:
        self._in_handler.discard(claim)

    def returned(self, claim: Claim, size: int) -> None:
        claim.has_output, extra = True, self._lanes.extra
        self._lanes.returned(claim.lane, size)
        # With Django, a call may get a thread for the ORM.
        if claim.step is Step.RUN and claim.tool.name in extra.periods and not django.in_use():
            extra.succeeded(claim.tool.name, claim.made_at, size, time.monotonic())
