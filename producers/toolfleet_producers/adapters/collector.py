"""Collects the calls of one response, which a framework hands over in tasks of their own, to send them together.

A call waits until each of the others has arrived or is known not to come. It stops waiting when the framework will
start no more tasks until one ends; the remaining calls are then sent after it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from toolfleet_contracts import Call

T = TypeVar("T")

#: How long to wait for the other calls. Middleware that admits one call at a time would hold them back for ever.
MAX_WAIT_SECONDS = 30.0


class Tasks(Protocol):
    """A framework's tasks for the calls of one response, by position."""

    @property
    def concurrency(self) -> int | None:
        """How many tasks run at once."""

    def unfinished(self) -> set[int]:
        """The tasks that have not ended, and whose calls may be for a fleet."""

    def unguarded(self) -> dict[int, Call]:
        """The calls that no guardrail can stop or change, so that they can be sent before their tasks start."""


#: Takes the calls, the answers given so far, and the positions that are still to come.
Send = Callable[[dict[int, Call], dict[int, T], set[int]], Awaitable[dict[int, T]]]


class CallCollector(Generic[T]):
    """Collects one response's calls. All of its callers must use one event loop."""

    def __init__(self) -> None:
        self._waiting: dict[int, Call] = {}
        self._sent: dict[int, Call] = {}
        self._answers: dict[int, T] = {}
        self._sending: asyncio.Task[None] | None = None
        self._timed_out = False

    async def answer(self, position: int, call: Call, tasks: Tasks, send: Send[T]) -> T:
        self._waiting[position] = call
        try:
            while self._sent.get(position) != call:
                if not self._sending or self._sending.done():
                    self._sending = asyncio.create_task(self._send(tasks, send))
                await asyncio.shield(self._sending)  # one call's timeout must not end the others' wait
            return self._answers[position]
        finally:
            self._waiting.pop(position, None)
            if self._sending and not self._waiting:
                self._sending.cancel()
                self._sending = None

    async def _send(self, tasks: Tasks, send: Send[T]) -> None:
        unguarded, pause, until = tasks.unguarded(), 0.001, time.monotonic() + MAX_WAIT_SECONDS
        while True:
            unfinished = tasks.unfinished() - self._sent.keys()
            arrived = {position: call for position, call in self._waiting.items() if self._sent.get(position) != call}
            calls = {position: call for position, call in unguarded.items() if position in unfinished} | arrived
            late = unfinished - calls.keys()
            if not late or len(arrived) == tasks.concurrency or self._timed_out:
                break
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.02)
            self._timed_out = time.monotonic() > until
        self._answers |= await send(dict(sorted(calls.items())), dict(self._answers), late)
        self._sent |= calls
