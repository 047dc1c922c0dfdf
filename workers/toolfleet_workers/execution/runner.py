"""Starting claimed steps on a loop. Whatever happens in a step, its results are recorded."""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from toolfleet_workers.execution import batches
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.hooks.loop import Loop
from toolfleet_workers.hooks.threads import own_thread
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.observing.logs import current_attempt
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.scheduling.claims import Claim

Steps = Mapping[Step, Callable[[Attempt], Awaitable[Results]]]

_UNOBSERVED = contextlib.nullcontext()


class Runner:
    """Any thread may call `start` and `interrupt`.

    steps: the function that takes each kind of step for a single call.
    """

    def __init__(self, loop: Loop, steps: Steps, new_attempt: Callable[[Claim], Attempt], observers: Observers) -> None:
        self._loop = loop
        self._steps = steps
        self._new_attempt = new_attempt
        self._observers = observers
        self._attempts: dict[str, Attempt] = {}

    def start(self, claims: Sequence[Claim]) -> None:
        self._loop.loop.call_soon_threadsafe(self._start, claims)

    def interrupt(self, tokens: Collection[str]) -> None:
        if tokens:
            self._loop.loop.call_soon_threadsafe(self._interrupt, tokens)

    def _start(self, claims: Sequence[Claim]) -> None:
        attempts = [self._new_attempt(claim) for claim in claims]
        self._attempts.update([(attempt.claim.token, attempt) for attempt in attempts])
        self._loop.spawn_all(map(self._run, attempts))

    def _interrupt(self, tokens: Collection[str]) -> None:
        for token in tokens:
            if attempt := self._attempts.get(token):
                attempt.interrupt()

    async def _run(self, attempt: Attempt) -> None:
        current_attempt.set(attempt.claim)
        try:
            with self._observers.attempting(attempt.claim) or _UNOBSERVED:
                await self._take_step(attempt)
        finally:
            del self._attempts[attempt.claim.token]
            attempt.record()
            self._loop.forget_current_task()

    async def _take_step(self, attempt: Attempt) -> None:
        claim, results = attempt.claim, None
        try:
            with own_thread(claim.step is Step.LIST_ITEMS):
                results = await (batches.run if claim.batch else self._steps[claim.step])(attempt)
        except Exception as error:
            if not isinstance(error, LedgerUnavailable):
                self._observers.raised(error, attempt.place(claim.step.value, claim.calls[0]))
        finally:
            if results is None and attempt.entered:
                results = attempt.for_all(AttemptResult(AttemptOutcome.RAISED, problems.CRASHED))
            elif results is None:
                results = attempt.for_all(AttemptResult(AttemptOutcome.RETRY, problems.BUSY))
            attempt.end(results)
