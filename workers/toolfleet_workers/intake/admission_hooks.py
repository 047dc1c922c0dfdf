"""Running the hooks that a turn must pass before it can be recorded, such as `authorize`.

A turn whose hooks are slow is parked: it stops counting as in flight and its message is acknowledged, so that other
tenants' turns can pass. If the worker then dies, the producer has had no answer, and sends the turn again.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from toolfleet_workers.admission import Admission
from toolfleet_workers.drafts import Draft
from toolfleet_workers.hooks.loop import Loop
from toolfleet_workers.scheduling.transaction import Operation
from toolfleet_workers.service.submission import Admit, Answer, Done

#: The seconds after which a turn is parked.
SLOW = 0.5
#: The most weight that may be parked. Beyond it turns stay in flight, and the broker holds the rest.
PARKING_ROOM = 10_000


@dataclass(slots=True)
class _Wait:
    draft: Draft
    #: Stops the turn from counting as in flight. It is None once the turn is parked.
    release: Callable[[], None] | None
    timer: asyncio.TimerHandle | None = None


class AdmissionHooks:
    def __init__(self, loop: Loop, admission: Admission, submit: Callable[[Operation], None]) -> None:
        self._loop = loop
        self._admission = admission
        self._submit = submit
        self._waits: dict[tuple[str, ...], _Wait] = {}
        self._parked = 0
        self._parked_by_tenant: Counter[str] = Counter()

    def start(self, draft: Draft, answer: Done, release: Callable[[], None]) -> None:
        """Runs the hooks and then submits the turn. Any thread may call this.

        `release` is called once. `answer` is too, unless the same request is already waiting here.
        """
        loop = self._loop
        loop.loop.call_soon_threadsafe(lambda: loop.spawn(self._run_hooks(draft, answer, release)))

    async def _run_hooks(self, draft: Draft, answer: Done, release: Callable[[], None]) -> None:
        name, tenant = (draft.identity, draft.fingerprint, draft.request.id, *(draft.watcher or ())), _tenant(draft)
        if earlier := self._waits.get(name):
            earlier.draft.request.confirm |= draft.request.confirm
            release()
            return
        self._waits[name] = wait = _Wait(draft, release)
        self._park_in(0 if tenant in self._parked_by_tenant else SLOW, wait)

        def done(outcome: Answer) -> None:
            try:
                answer(outcome)
            finally:
                if wait.release:
                    wait.release()

        try:
            await self._admission.run_hooks(draft)
        except Exception as error:
            done(error)
        else:
            self._submit(Admit(draft, done))
        finally:
            del self._waits[name]
            if wait.timer:
                wait.timer.cancel()
            if not wait.release:
                self._count(tenant, -draft.weight)

    def _park_in(self, seconds: float, wait: _Wait) -> None:
        wait.timer = asyncio.get_running_loop().call_later(seconds, self._park, wait)

    def _park(self, wait: _Wait) -> None:
        if self._parked + wait.draft.weight > PARKING_ROOM:
            self._park_in(SLOW, wait)
        elif release := wait.release:
            wait.release = None
            self._count(_tenant(wait.draft), wait.draft.weight)
            release()

    def _count(self, tenant: str, weight: int) -> None:
        self._parked += weight
        self._parked_by_tenant[tenant] += weight
        if not self._parked_by_tenant[tenant]:
            del self._parked_by_tenant[tenant]


def _tenant(draft: Draft) -> str:
    return draft.request.actor.tenant
