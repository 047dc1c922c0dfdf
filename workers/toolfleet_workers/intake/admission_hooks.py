"""Turns that wait for their tools' hooks before they can be recorded.

One that waits for long steps aside: it gives up its place inside the door and its message, so that other
tenants' turns can pass. If the worker then dies, its producer, which has had no answer, sends it again.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from toolfleet_workers.drafts import Draft
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.service.commands import Admit, Answer, Done

SLOW = 0.5
#: Roughly, in calls. Beyond it turns keep their places, and the broker holds the rest.
ROOM_ASIDE = 10_000


@dataclass(slots=True)
class _Wait:
    draft: Draft
    #: Gives up its place; None once it has.
    leave: Callable[[], None] | None
    timer: asyncio.TimerHandle | None = None


class AdmissionHooks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waits: dict[tuple[str, ...], _Wait] = {}
        self._aside = 0
        self._aside_by_tenant: Counter[str] = Counter()

    def start(self, draft: Draft, answer: Done, leave: Callable[[], None]) -> None:
        """From any thread. `leave` is called once, and `answer` unless the same request is here already."""
        loop = self._runtime.loop
        loop.loop.call_soon_threadsafe(lambda: loop.spawn(self._run_hooks(draft, answer, leave)))

    async def _run_hooks(self, draft: Draft, answer: Done, leave: Callable[[], None]) -> None:
        name, tenant = (draft.identity, draft.fingerprint, draft.request.id, *(draft.watcher or ())), _tenant(draft)
        if earlier := self._waits.get(name):
            earlier.draft.request.confirm |= draft.request.confirm
            leave()
            return
        self._waits[name] = wait = _Wait(draft, leave)
        self._step_aside_in(0 if tenant in self._aside_by_tenant else SLOW, wait)

        def done(outcome: Answer) -> None:
            try:
                answer(outcome)
            finally:
                if wait.leave:
                    wait.leave()

        try:
            await self._runtime.admission.run_hooks(draft)
        except Exception as error:
            done(error)
        else:
            self._runtime.record(Admit(draft, done))
        finally:
            del self._waits[name]
            if wait.timer:
                wait.timer.cancel()
            if not wait.leave:
                self._count(tenant, -draft.weight)

    def _step_aside_in(self, seconds: float, wait: _Wait) -> None:
        wait.timer = asyncio.get_running_loop().call_later(seconds, self._step_aside, wait)

    def _step_aside(self, wait: _Wait) -> None:
        if self._aside + wait.draft.weight > ROOM_ASIDE:
            self._step_aside_in(SLOW, wait)
        elif leave := wait.leave:
            wait.leave = None
            self._count(_tenant(wait.draft), wait.draft.weight)
            leave()

    def _count(self, tenant: str, weight: int) -> None:
        self._aside += weight
        self._aside_by_tenant[tenant] += weight
        if not self._aside_by_tenant[tenant]:
            del self._aside_by_tenant[tenant]


def _tenant(draft: Draft) -> str:
    return draft.request.actor.tenant
