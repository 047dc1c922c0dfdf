"""Starting claimed steps on the tool loop. Whatever happens in one, its ending is recorded."""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Sequence

from toolfleet_workers.execution import batches, bulk, calls
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.hooks.threads import own_thread
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.records import Step
from toolfleet_workers.observer import Observer, Place
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.operations import Settle

_STEPS: dict[Step, Callable[[Attempt], Awaitable[Results]]] = {
    Step.RUN: calls.run,
    Step.DRY_RUN: calls.dry_run,
    Step.READ_BACK: calls.read_back,
    Step.UNDO: calls.undo,
    Step.EXPAND: bulk.expand,
    Step.GATHER: bulk.gather,
}
_UNOBSERVED = contextlib.nullcontext()


class Runner:
    def __init__(self, runtime: Runtime, observer: Observer) -> None:
        self._runtime = runtime
        self._observer = observer
        self._attempts: dict[str, Attempt] = {}

    def start(self, claims: Sequence[Claim]) -> None:
        """From any thread."""
        self._runtime.loop.loop.call_soon_threadsafe(self._start, claims)

    def interrupt(self, tokens: Collection[str]) -> None:
        """From any thread."""
        if tokens:
            self._runtime.loop.loop.call_soon_threadsafe(self._interrupt, tokens)

    def _start(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            self._attempts[claim.token] = attempt = Attempt(self._runtime, claim)
            self._runtime.loop.spawn(self._run(attempt))

    def _interrupt(self, tokens: Collection[str]) -> None:
        for token in tokens:
            if attempt := self._attempts.get(token):
                attempt.interrupt()

    async def _run(self, attempt: Attempt) -> None:
        claim, results = attempt.claim, None
        step = batches.run if claim.batch else _STEPS[claim.step]
        try:
            with self._observer.attempting(claim) or _UNOBSERVED, own_thread(claim.step is Step.EXPAND):
                claim.results = results = await step(attempt)
        except Exception as error:
            if not isinstance(error, LedgerUnavailable):
                self._observer.raised(error, Place(claim.step.value, claim.tool.name, claim.calls[0].ref, claim.tenant))
        finally:
            if results is None:
                outcome, problem = (
                    (AttemptOutcome.RAISED, problems.CRASHED)
                    if attempt.entered
                    else (AttemptOutcome.RETRY, problems.BUSY)
                )
                results = attempt.all(AttemptResult(outcome, problem))
            del self._attempts[claim.token]
            self._runtime.record(Settle(claim, results, exited=True, pauses=attempt.pauses))
