"""Entering a handler, once, under a claim.

The timeout reports the attempt as in doubt and cancels what can be cancelled. The claim lasts until
the handler really exits, and whatever it then has to say is reported as a late ending.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from toolfleet_workers.execution.pre_checks import pauses_for, result_of_error
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.scheduling.operations import Settle
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.lazy import awaited, unrolled
from toolfleet_workers.tools.masking import Secrets

Results = Sequence[tuple[ClaimedCall, AttemptResult]]


class _NotEntered(Exception):
    """The lease, the grant or the time ran out while the call waited for a thread."""


class Attempt:
    def __init__(self, runtime: Runtime, claim: Claim) -> None:
        self.runtime = runtime
        self.claim = claim
        #: The calls that still need an ending.
        self.calls: Sequence[ClaimedCall] = claim.calls
        self.entered = False
        self.pauses: dict[str, float] = {}
        self._task: asyncio.Task[Any] | None = None
        self._cancellable = self._cancelled = self._timed_out = False

    @cached_property
    def secrets(self) -> Secrets:
        """Of all its calls, since what a batch's handler says of one may quote another's."""
        return Secrets.of_all([claimed.secrets for claimed in self.calls if claimed.secrets])

    def all(self, result: AttemptResult) -> Results:
        return [(claimed, result) for claimed in self.calls]

    def request_id(self, ctx: Context) -> str | None:
        return None if ctx.request_id is None else self.secrets.safe_text(str(ctx.request_id), 256)

    def result_of_error(self, error: BaseException, claimed: ClaimedCall, ctx: Context) -> AttemptResult:
        """What a handler's exception, or its answer for one item, means. Of several pauses, the longest holds."""
        for name, seconds in pauses_for(self.claim, error).items():
            self.pauses[name] = max(seconds, self.pauses.get(name, 0))
        result = result_of_error(error, self.runtime, self.claim, claimed, self.secrets)
        result.request_id = self.request_id(ctx)
        return result

    def interrupt(self) -> None:
        """A thread cannot be interrupted; it runs on and keeps its slot."""
        if self._cancellable and self._task and not self._cancelled:
            self._cancelled = True
            self._task.cancel()

    async def enter(
        self,
        ctx: Context,
        call: Callable[[], Any],
        on_loop: bool,
        so_far: Callable[[AttemptResult], Results] | None = None,
    ) -> Any:
        """What the handler returned, or the `AttemptResult` that it came to instead.

        so_far: the calls' endings if the timeout strikes, given the one for calls without an answer.
        """
        runtime, claim = self.runtime, self.claim
        if claim.grant and not await runtime.pacing.enter(claim.grant):
            return AttemptResult(AttemptOutcome.NOT_ENTERED)
        seconds, loop = claim.tool.options.timeout, runtime.loop.loop
        ctx.deadline = time.monotonic() + seconds
        self._task = asyncio.current_task()
        timer = loop.call_later(seconds, self._time_out, ctx, so_far or self.all)
        try:
            returned = (
                self._guarded(call) if on_loop else await runtime.hooks.in_thread(self._guarded, call, kind="handler")
            )
            self._cancellable = True
            return await awaited(returned)
        except _NotEntered:
            return AttemptResult(AttemptOutcome.NOT_ENTERED)
        except BaseException as error:
            if self._cancelled and isinstance(error, asyncio.CancelledError):
                return AttemptResult(AttemptOutcome.RAISED, problems.TIMED_OUT, request_id=self.request_id(ctx))
            return self.result_of_error(error, self.calls[0], ctx)
        finally:
            timer.cancel()
            self._cancellable = False
            if self._cancelled and self._task:
                self._task.uncancel()

    def _guarded(self, call: Callable[[], Any]) -> Any:
        """As late as can be: nothing stands between this check and the handler's first line."""
        claim = self.claim
        self.entered = True  # first, so that either this sees the timeout or the timeout sees this
        if self._timed_out or not self.runtime.lease.holds(claim.worker) or (claim.grant and claim.grant.expired):
            self.entered = False
            raise _NotEntered
        return unrolled(call())

    def _time_out(self, ctx: Context, so_far: Callable[[AttemptResult], Results]) -> None:
        self._timed_out = True
        if self.entered:
            results = so_far(
                AttemptResult(AttemptOutcome.TIMED_OUT, problems.TIMED_OUT, request_id=self.request_id(ctx))
            )
        else:  # it still waits for a thread, and will now never be entered
            results = self.all(AttemptResult(AttemptOutcome.RETRY, problems.BUSY))
        self.runtime.record(Settle(self.claim, results, exited=False))
        self.interrupt()
