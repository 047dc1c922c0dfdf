"""What a handler or a hook knows about its call, besides the arguments."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from toolfleet_contracts import Actor
from toolfleet_workers.tools.limit import Limit


@dataclass(slots=True)
class Context:
    #: Who is calling. A batch handler gets a stand-in with the tenant and no roles; each item has its own actor.
    actor: Actor
    #: What the fleet's `lifespan` yielded.
    deps: Any = None
    #: A key that is the same for every attempt at this call. Pass it to the upstream service.
    idempotency_key: str = ""
    #: The number of this attempt, starting at 1. It is 0 in hooks that run at admission.
    attempt: int = 0
    #: When the timeout expires, on the clock of `time.monotonic`.
    deadline: float = math.inf
    conversation: str | None = None
    dry_run: bool = False
    #: Set this to the upstream's id for the request, and the audit trail keeps it.
    request_id: str | None = None
    pace: Callable[[Limit | None], Future[None]] | None = field(default=None, repr=False)

    @property
    def time_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    async def acquire(self, limit: Limit | None = None) -> None:
        """Wait until one more upstream request is within the tool's rates, or within `limit` alone."""
        if self.pace:
            await asyncio.wrap_future(self.pace(limit))

    def acquire_blocking(self, limit: Limit | None = None) -> None:
        """Do the same as `acquire`, in a handler that is not async."""
        if self.pace:
            self.pace(limit).result()
