"""Sharing the room for hooks between tenants, so that no number of slow ones makes another wait.

A tenant may always run one hook, and one more at once for each that ends quickly. Beyond that it needs a place in
the shared room, which goes to the waiting tenants in rotation. A hook's timeout starts only once it has room.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

#: A hook that ends within this many seconds is quick.
_QUICK = 0.1


@dataclass(slots=True, eq=False)
class _Tenant:
    running: int = 0
    #: How many it may run whether or not the shared room is full.
    earned: int = 1
    waiting: deque[asyncio.Future[float]] = field(default_factory=deque)


class Room:
    """It serves one event loop.

    each: the most that one tenant runs at once.
    shared: with this many running in all, tenants run only what they have earned.
    """

    def __init__(self, each: int, shared: int) -> None:
        self._each = each
        self._shared = shared
        self._running = 0
        self._tenants: dict[str, _Tenant] = {}
        #: The tenants that wait for the shared room, next first.
        self._rotation: dict[_Tenant, None] = {}

    async def enter(self, tenant: str) -> float:
        """Waits for room, and returns the time to pass to `leave`."""
        state = self._tenants.get(tenant) or self._tenants.setdefault(tenant, _Tenant())
        if not state.waiting and self._has_room(state):
            return self._take(state)
        entered: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        state.waiting.append(entered)
        self._rotation[state] = None
        try:
            return await entered
        except asyncio.CancelledError:
            if not entered.cancelled():
                self.leave(tenant, entered.result())
            raise

    def leave(self, tenant: str, entered_at: float) -> None:
        state = self._tenants[tenant]
        state.running -= 1
        self._running -= 1
        state.earned = min(state.earned + 1, self._each) if time.monotonic() - entered_at < _QUICK else 1
        while state.waiting and state.running < state.earned:
            self._admit_next(state)
        if state.waiting:
            self._rotation[state] = None
        elif not state.running:
            del self._tenants[tenant]
        while self._rotation and self._running < self._shared:
            del self._rotation[first := next(iter(self._rotation))]
            if first.waiting and self._has_room(first):  # one that is at its own limit comes back when it leaves
                self._admit_next(first)
                self._rotation[first] = None

    def _has_room(self, state: _Tenant) -> bool:
        return state.running < (self._each if self._running < self._shared else state.earned)

    def _take(self, state: _Tenant) -> float:
        state.running += 1
        self._running += 1
        return time.monotonic()

    def _admit_next(self, state: _Tenant) -> None:
        if not (entered := state.waiting.popleft()).cancelled():
            entered.set_result(self._take(state))
