"""Running the application's code that a turn must pass before it can be recorded, such as `authorize`.

A turn that has to wait for that code is parked: it stops counting as in flight and its message is acknowledged, so
that other turns can pass. If the worker then dies, the producer has had no answer, and sends the turn again.
"""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from toolfleet_contracts.messages import Submit
from toolfleet_workers.admission import Admission
from toolfleet_workers.drafts import Draft
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.scheduling.transaction import Operation
from toolfleet_workers.service.submission import Admit, Answer, Done
from toolfleet_workers.validation import Validate
from toolfleet_workers.weight import weight

#: The seconds after which a turn is parked.
SLOW = 0.02
#: A worker whose hooks pass this much weight in `_WINDOW` seconds is busy. Its turns wait for the processor rather
#: than for a slow hook, so it parks them later, and leaves the rest of a burst with the broker.
_BUSY_WEIGHT, _WINDOW, _SLOW_WHEN_BUSY = 100, 0.1, 0.5
#: The most weight that may be parked. Beyond it, a turn is dropped for its producer to send again. There is as much
#: again for the first turn of each tenant that has none parked.
PARKING_ROOM = 50_000

_Name = tuple[str | None, str, str, str, str]


@dataclass(slots=True, eq=False)
class _Wait:
    name: _Name
    request: Submit
    answer: Done
    #: Stops the turn from counting as in flight. It is None once that has been called.
    release: Callable[[], None] | None
    weight: int
    since: float = field(default_factory=lambda: time.monotonic())
    parked: bool = False
    task: asyncio.Task[None] | None = None


class AdmissionHooks:
    def __init__(self, hooks: Hooks, admission: Admission, submit: Callable[[Operation], None]) -> None:
        self._hooks = hooks
        self._admission = admission
        self._validation = admission.validation
        self._submit = submit
        self._lock = threading.Lock()
        self._waits: dict[_Name, _Wait] = {}
        #: The waits that still count as in flight, oldest first.
        self._in_flight: dict[_Wait, None] = {}
        self._parked_by_tenant: Counter[str] = Counter()
        self._parked = self._passed = 0
        self._window_ends_at = self._busy_until = 0.0
        self._sweeping = False

    def admit(
        self, request: Submit, reply_to: str | None, validate: Validate, done: Done, answer: Done
    ) -> Operation | None:
        """Returns the operation that records a turn, or None if it will submit that itself. Any thread may call this.

        done: answers the request and stops it from counting as in flight. It is called once.
        answer: only answers it.
        """
        if self._waits and self._joins_earlier_copy(request, reply_to):
            done(None)
            return None
        draft = self._validation.at_once(request, validate)
        if draft and not self._admission.needs_hooks(draft):
            return Admit(draft, done)
        size = weight(len(request.calls), sum([len(call.arguments) for call in request.calls]))
        wait = _Wait(_name(request, reply_to), request, answer, partial(done, None), size)
        with self._lock:
            self._waits[wait.name], self._in_flight[wait] = wait, None
            start_sweeping, self._sweeping = not self._sweeping, True
        loop = self._admission.loop_for(draft) if draft else self._hooks.worker_loop

        def start() -> None:
            wait.task = loop.spawn(self._run(wait, draft, validate))
            wait.task.add_done_callback(lambda task: self._end(wait, None) if task.cancelled() else None)

        loop.call_soon(start)
        if start_sweeping:
            self._hooks.worker_loop.loop.call_soon_threadsafe(self._sweep)
        return None

    def _joins_earlier_copy(self, request: Submit, reply_to: str | None) -> bool:
        earlier = self._waits.get(_name(request, reply_to))
        if not earlier or earlier.request != request.model_copy(update={"confirm": earlier.request.confirm}):
            return False
        earlier.request.confirm |= request.confirm
        return True

    async def _run(self, wait: _Wait, draft: Draft | None, validate: Validate) -> None:
        try:
            draft = draft or await self._validation.in_thread(wait.request, validate)
            await self._admission.run_hooks(draft)
        except Exception as error:
            self._end(wait, error)
            return
        with self._lock:
            self._forget(wait)
            now = time.monotonic()
            if now >= self._window_ends_at:
                self._window_ends_at, self._passed = now + _WINDOW, 0
            self._passed += wait.weight
            if self._passed >= _BUSY_WEIGHT + wait.weight:  # one large turn alone does not count
                self._busy_until = now + _WINDOW
        self._submit(Admit(draft, partial(self._end, wait)))

    def _forget(self, wait: _Wait) -> None:
        self._in_flight.pop(wait, None)
        if self._waits.get(wait.name) is wait:
            del self._waits[wait.name]

    def _end(self, wait: _Wait, outcome: Answer) -> None:
        """A parked turn counts until it is recorded, so that a ledger which is away cannot make them pile up."""
        with self._lock:
            self._forget(wait)
            release, wait.release = wait.release, None
            if wait.parked:
                self._count(wait, parked=False)
        try:
            wait.answer(outcome)
        finally:
            if release:
                release()

    def _sweep(self) -> None:
        """Parks the turns that have waited too long. It runs on the worker loop, which no hook can block."""
        now, releases = time.monotonic(), []
        with self._lock:
            busy = now < self._busy_until
            for wait in list(self._in_flight):
                has_parked = wait.request.actor.tenant in self._parked_by_tenant
                if now - wait.since < (_SLOW_WHEN_BUSY if busy else 0 if has_parked else SLOW):
                    continue
                if self._parked + wait.weight <= PARKING_ROOM * (1 if has_parked else 2):
                    self._count(wait, parked=True)
                elif wait.task and not busy:
                    wait.task.get_loop().call_soon_threadsafe(wait.task.cancel)
                else:
                    continue
                del self._in_flight[wait]
                releases.append(wait.release)
                wait.release = None
            if self._in_flight:
                asyncio.get_running_loop().call_later(SLOW / 2, self._sweep)
            else:
                self._sweeping = False
        for release in filter(None, releases):
            release()

    def _count(self, wait: _Wait, parked: bool) -> None:
        tenant, change = wait.request.actor.tenant, wait.weight if parked else -wait.weight
        wait.parked = parked
        self._parked += change
        self._parked_by_tenant[tenant] += change
        if not self._parked_by_tenant[tenant]:
            del self._parked_by_tenant[tenant]


def _name(request: Submit, reply_to: str | None) -> _Name:
    return reply_to, request.id, request.actor.tenant, request.conversation, request.turn
