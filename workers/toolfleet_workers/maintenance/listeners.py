"""Calling the application's listeners. Each notice has a task, so a slow one holds up no other tenant's."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence

from toolfleet_contracts import CallView
from toolfleet_workers.hooks.room import Room
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.observer import Place
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.hooks import Hook
from toolfleet_workers.tools.masking import NO_SECRETS

_AT_ONCE = 50
#: With this many notices in hand, only tenants with few get more, up to twice as many. The rest fall due again.
_MOST_IN_HAND = 2000
#: The seconds for which a batch of notices is waited for before the next is taken.
_PATIENCE = 0.05


class Listeners:
    """The listeners for one kind of notice. It runs on the worker loop.

    on_heard: is called when `heard` has grown.
    """

    def __init__(self, kind: str, listeners: Sequence[Hook], hooks: Hooks, on_heard: Callable[[], None]) -> None:
        self._part = f"{kind} listener"
        self._listeners = listeners
        self._hooks = hooks
        self._on_heard = on_heard
        self._room = Room(_AT_ONCE, _AT_ONCE)
        self._in_hand: set[int] = set()
        self._by_tenant: Counter[str] = Counter()
        self._heard: list[int] = []

    @property
    def idle(self) -> bool:
        return not (self._in_hand or self._heard)

    def take_heard(self) -> list[int]:
        """Returns the ids of the notices that every listener has heard since this was last called."""
        heard, self._heard = self._heard, []
        return heard

    async def tell(self, calls: dict[int, CallView]) -> None:
        """Starts on these calls, given by the ids of their notices. It returns soon, even if listeners are slow."""
        tasks = []
        for notice, call in calls.items():
            tenant = call.actor.tenant
            most = _MOST_IN_HAND * (2 if self._by_tenant[tenant] < _AT_ONCE else 1)
            if notice not in self._in_hand and notice not in self._heard and len(self._in_hand) < most:
                self._in_hand.add(notice)
                self._by_tenant[tenant] += 1
                tasks.append(self._hooks.worker_loop.spawn(self._tell(notice, call)))
        if tasks:
            await asyncio.wait(tasks, timeout=_PATIENCE)

    async def _tell(self, notice: int, call: CallView) -> None:
        tenant, heard = call.actor.tenant, True
        place = Place(self._part, call.tool, call.ref, tenant)
        ctx = Context(
            call.actor, self._hooks.deps, call.ref, conversation=call.conversation, ref=call.ref, metadata=call.metadata
        )
        entered_at = await self._room.enter(tenant)
        try:
            for listener in self._listeners:
                try:
                    await self._hooks.call(
                        place, self._hooks.ready(listener, ctx), *(call, ctx.deps)[: len(listener.shape)]
                    )
                except Exception as error:
                    self._hooks.unexpected(error, place, NO_SECRETS)
                    heard = False
            if heard:
                self._heard.append(notice)
                self._on_heard()
        finally:
            self._room.leave(tenant, entered_at)
            self._in_hand.discard(notice)
            self._by_tenant[tenant] -= 1
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]
