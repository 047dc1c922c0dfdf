"""One claimed step while it runs, and the only place where a handler is entered.

When the timeout strikes, the attempt is reported as in doubt and what can be cancelled is cancelled. The claim
lasts until the handler really exits, and whatever it then returns or raises is recorded as a late result.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

from toolfleet_workers.execution.connection_errors import is_connection_error
from toolfleet_workers.execution.isolation import RemoteError
from toolfleet_workers.execution.pacing import Pacing
from toolfleet_workers.execution.progress import ProgressReports
from toolfleet_workers.execution.request_ids import RequestIdReports
from toolfleet_workers.execution.slots import Slots
from toolfleet_workers.hooks.runner import Hooks, problem_of
from toolfleet_workers.hooks.stuck import StillStuck
from toolfleet_workers.hooks.timeouts import Timeout
from toolfleet_workers.lifecycle import errors, problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult, Started
from toolfleet_workers.lifecycle.digests import Keyed
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.observer import Place
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.scheduling.early_reads import wait_for_record
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.operations import ReportProgress, ReportRequestId, Settle
from toolfleet_workers.scheduling.transaction import Operation
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.completion_tokens import CompletionTokens
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.lazy import awaited, unrolled
from toolfleet_workers.tools.limit import Limit
from toolfleet_workers.tools.masking import MASK, Secrets
from toolfleet_workers.tools.output_json import write
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError, lineage
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.validation import Validation

log = logging.getLogger("toolfleet")

#: A handler's request for a wait of so many seconds is logged.
_LONG_WAIT = 60

_PARTS = {Step.UNDO: "undo", Step.POLL: "poll", Step.CANCEL: "cancel"}

Results = Sequence[tuple[ClaimedCall, AttemptResult]]


class _NotEntered(Exception):
    """The lease, the rate grant or the timeout ran out while the call waited for a thread."""


class Attempt:
    """`submit` hands an operation to the scheduler."""

    def __init__(
        self,
        registry: Registry,
        hooks: Hooks,
        lease: Lease,
        pacing: Pacing,
        slots: Slots,
        validation: Validation,
        tokens: CompletionTokens,
        keyed: Keyed,
        submit: Callable[[Operation], None],
        claim: Claim,
    ) -> None:
        self.registry = registry
        self.hooks = hooks
        self.claim = claim
        self._lease = lease
        self._pacing = pacing
        self._slots = slots
        self._validation = validation
        self.tokens = tokens
        self.keyed = keyed
        self.submit = submit
        self._loop = asyncio.get_running_loop()
        self._progress: ProgressReports | None = None
        self._request_ids: RequestIdReports | None = None
        #: The context that the handler was entered with. Hooks have others.
        self._handlers_ctx: Context | None = None
        #: The calls that still need a result.
        self.calls: Sequence[ClaimedCall] = claim.calls
        self.entered = self.keeps_exceptions = False
        self._results: Results = ()
        self._pauses: dict[str, float] = {}
        self._task: asyncio.Task[Any] | None = None
        self._cancellable = self._cancelled = self._timed_out = False

    @cached_property
    def secrets(self) -> Secrets:
        """The secrets of all of its calls, since what a batch handler says of one call may quote another's."""
        return Secrets.of_all([claimed.secrets for claimed in self.calls if claimed.secrets])

    def context(self, claimed: ClaimedCall) -> Context:
        ctx = Context(claimed.actor, self.hooks.deps, claimed.ref, claimed.token.attempt)
        ctx.conversation, ctx.dry_run = claimed.conversation, claimed.dry_run
        ctx.ref, ctx.host = claimed.ref, self
        if claimed.metadata:
            ctx.metadata = json.loads(claimed.metadata)
        return ctx

    def pace(self, limit: Limit | None) -> Future[None]:
        return self._pacing.acquire(self.claim, limit)

    def report_progress(self, done: float, total: float | None, message: str | None) -> None:
        if self._progress is None:
            self._progress = ProgressReports(self._loop, self._safe_text, self._store_progress)
        if not self.claim.ended:
            self._progress.report(done, total, message)

    def report_request_id(self, ctx: Context) -> None:
        if ctx is self._handlers_ctx and self.claim.step is Step.RUN:
            if self._request_ids is None:
                self._request_ids = RequestIdReports(self._loop, self.request_id, self._store_request_id)
            self._request_ids.report(ctx)

    def completion_token(self, ref: str) -> str:
        if self.claim.step not in (Step.RUN, Step.POLL, Step.CANCEL):
            raise RuntimeError("Only a handler can defer its call, so there is no completion token here.")
        # Until an early read is recorded, no completion could find it, and another turn may yet take its ref.
        if not wait_for_record(self.claim, self.submit):
            raise Retry
        return self.tokens.of(ref)

    def may_go_on(self) -> bool:
        """Whether the claim is certainly still open. Any thread may call this."""
        return not self._timed_out and self._lease.holds(self.claim.worker)

    def arguments(self, claimed: ClaimedCall) -> Arguments:
        """Loads the call's arguments. Raises `Refused` if a deploy has changed the schema so that they do not fit."""
        if claimed.loaded is None:
            claimed.loaded = loaded = defaults.load(self.claim.tool.signature, claimed.stored)
            claimed.secrets = claimed.secrets.with_loaded(loaded.values, loaded.text)
        return claimed.loaded

    async def load(self, claimed: ClaimedCall) -> Arguments:
        """Does what `arguments` does, without letting the tool's own validators block the loop."""
        if claimed.loaded is None and self.claim.tool.signature.runs_code:
            with self.in_hook():
                await self._validation.reload(self.place("arguments", claimed), partial(self.arguments, claimed))
        return self.arguments(claimed)

    def in_hook(self) -> AbstractContextManager[None]:
        """Wraps a wait for a hook, so that a slow one does not keep the slot from other tenants."""
        return self._slots.lent_if_slow(self.claim)

    def place(self, part: str, claimed: ClaimedCall) -> Place:
        return Place(part, self.claim.tool.name, claimed.ref, self.claim.tenant)

    def request_id(self, ctx: Context) -> str | None:
        return None if ctx.request_id is None else self._safe_text(str(ctx.request_id), 256)

    def for_all(self, result: AttemptResult) -> Results:
        return [(claimed, result) for claimed in self.calls]

    async def enter(
        self,
        ctx: Context,
        call: Callable[[], Any],
        on_loop: bool,
        at_timeout: Callable[[AttemptResult], Results] | None = None,
    ) -> Any:
        """Enters the handler through `call`. Returns what it returned, or an `AttemptResult` if it did not return.

        on_loop: call it on this loop, and not in a thread.
        at_timeout: gives each call's result if the timeout strikes, from the result for calls that have no answer yet.
        """
        claim, hooks = self.claim, self.hooks
        place = self._place_of_step(self.calls[0])
        if not hooks.stuck.allows(place):
            return AttemptResult(AttemptOutcome.RETRY, problems.BUSY, error=StillStuck.__name__)
        if claim.grant and not await self._pacing.wait_for(claim.grant):
            return AttemptResult(AttemptOutcome.NOT_ENTERED)
        if not self._slots.enter_handler(claim):
            return AttemptResult(AttemptOutcome.NOT_ENTERED)
        self._task, self._handlers_ctx = asyncio.current_task(), ctx
        if ctx.request_id is not None:  # from middleware
            self.report_request_id(ctx)
        on_expiry = partial(self._time_out, ctx, at_timeout or self.for_all)
        timeout = Timeout(claim.tool.options.timeout, place, ctx, hooks.this_loop().stalls, on_expiry)
        try:
            with timeout:
                if on_loop:
                    returned, evaluate = self._enter_if_allowed(call), awaited
                else:
                    returned = await hooks.in_thread(self._enter_if_allowed, call, kind="handler")
                    evaluate = hooks.awaited
                self._cancellable = True
                return await evaluate(returned)
        except _NotEntered:
            return AttemptResult(AttemptOutcome.NOT_ENTERED)
        except BaseException as error:
            if self._cancelled and isinstance(error, asyncio.CancelledError):
                return AttemptResult(AttemptOutcome.RAISED, problems.TIMED_OUT, request_id=self.request_id(ctx))
            return self.result_of_error(error, self.calls[0], ctx)
        finally:
            self._slots.leave_handler(claim)
            self._handlers_ctx = None
            hooks.stuck.ended(timeout)
            self._cancellable = False
            if self._cancelled and self._task:
                self._task.uncancel()
                self._cancelled = False

    def result_of_error(
        self,
        error: BaseException,
        claimed: ClaimedCall,
        ctx: Context,
        expected: bool = False,
        place: Place | None = None,
    ) -> AttemptResult:
        """Returns the result for an exception that a handler raised, or gave as its answer to one item of a batch.

        expected: it is no fault, and is not to be reported as one.
        """
        step = self.claim.step
        if isinstance(error, Deferred) and step in (Step.RUN, Step.POLL):
            result = AttemptResult(AttemptOutcome.DEFERRED, started=self.started(error))
        elif isinstance(error, ToolError):
            result = AttemptResult(AttemptOutcome.FAILED, problem_of(error, self.secrets))
        elif isinstance(error, Retry):
            result = AttemptResult(AttemptOutcome.RETRY, problems.BUSY, after=error.after)
            self._pause(error, claimed)
        else:
            ancestors = error.lineage if isinstance(error, RemoteError) else lineage(type(error))
            result = errors.classify(ancestors, self.claim.tool.options, is_connection_error(error, ancestors))
            if step is Step.POLL:  # `fail_on` says that a request changed nothing, and not that the work has failed
                result.outcome = AttemptOutcome.RAISED
            if result.outcome is AttemptOutcome.RAISED and not expected:
                result.traceback = self.hooks.unexpected(error, place or self._place_of_step(claimed), self.secrets)
        result.request_id, result.exception = self.request_id(ctx), error if self.keeps_exceptions else None
        return result

    def started(self, deferred: Deferred) -> Started:
        job, hooks = None if deferred.job is None else write(deferred.job).decode(), self.claim.tool.hooks
        note = deferred.note and self._safe_text(deferred.note, 2000)
        return Started(job, deferred.within, note, deferred.poll_after, "poll" in hooks, "cancel" in hooks)

    def interrupt(self) -> None:
        """Cancels an async handler. A thread cannot be interrupted, so it runs on."""
        if self._cancellable and self._task and not self._cancelled:
            self._cancelled = True
            self._task.cancel()

    def interrupt_soon(self) -> None:
        """Any thread may call this."""
        self._loop.call_soon_threadsafe(self.interrupt)

    async def drop(self, results: Results) -> None:
        """Takes some calls out of a batch, and waits until their results are committed."""
        committed: Future[None] = Future()
        committed.set_running_or_notify_cancel()
        self.submit(Settle(self.claim, results, exited=False, done=committed))
        for claimed, result in results:
            claimed.result = result
        self.calls = [claimed for claimed in self.calls if claimed.result is None]
        await asyncio.wrap_future(committed)

    def end(self, results: Results) -> None:
        """Notes the step's results, for observers and for `record`."""
        if self._progress:
            self._progress.flush()
        self.claim.ended, self._results, size = True, results, 0
        for claimed, result in results:
            claimed.result, result.exception = result, None
            size += result.output.size if result.output else 0
        if size:
            self._slots.returned(self.claim, size)

    def record(self) -> None:
        """Hands the results to the scheduler, which also frees the step's slot and its holds."""
        self.submit(Settle(self.claim, self._results, exited=True, pauses=self._pauses))

    def _enter_if_allowed(self, call: Callable[[], Any]) -> Any:
        """Checks the lease at the last moment: nothing stands between this check and the handler's first line."""
        claim = self.claim
        self.entered = True  # set first, so that either this thread sees the timeout or the timeout sees this flag
        if not self.may_go_on() or (claim.grant and claim.grant.expired):
            self.entered = False
            raise _NotEntered
        return unrolled(call())

    def _place_of_step(self, claimed: ClaimedCall) -> Place:
        return self.place(_PARTS.get(self.claim.step, "handler"), claimed)

    def _safe_text(self, text: str, limit: int) -> str:
        """Masks the calls' secrets, and their completion tokens, in text for the model or the application."""
        for claimed in self.calls:
            if claimed.ref in text:
                text = text.replace(self.tokens.secret_part(claimed.ref), MASK)
        return self.secrets.safe_text(text, limit)

    def _store_progress(self, progress: str) -> None:
        self.submit(ReportProgress(self.calls, progress))

    def _store_request_id(self, request_id: str) -> None:
        if not self.claim.ended:
            self.submit(ReportRequestId(self.calls, request_id))

    def _pause(self, retry: Retry, claimed: ClaimedCall) -> None:
        pauses = errors.pauses(retry, self.claim.limits)
        longer = {name: seconds for name, seconds in pauses.items() if seconds > self._pauses.get(name, 0)}
        self._pauses |= longer
        if retry.after and retry.after >= _LONG_WAIT and (longer or not pauses):
            limits = ", ".join(limit.name for limit, name in self.claim.limits if name in pauses)
            log.warning(
                "The tool %s asked for a wait of %.0f s in call %s.%s",
                *(self.claim.tool.name, retry.after, claimed.ref),
                limits and f" That pauses these limits on every worker: {limits}.",
            )

    def _time_out(self, ctx: Context, at_timeout: Callable[[AttemptResult], Results], timeout: Timeout) -> None:
        self._timed_out = self.claim.overdue = True
        self._slots.leave_handler(self.claim)
        if self._task:
            self.hooks.stuck.expired(timeout, self._task)
        if self.entered:
            timed_out = AttemptResult(AttemptOutcome.TIMED_OUT, problems.TIMED_OUT, request_id=self.request_id(ctx))
            results = at_timeout(timed_out)
        else:  # the handler still waits for a thread, and will now never be entered
            results = self.for_all(AttemptResult(AttemptOutcome.RETRY, problems.BUSY))
        self.submit(Settle(self.claim, results, exited=False))
        self.interrupt()
