"""Middleware and dependencies around a handler.

They run in a task of their own, which stops at `proceed`. The attempt then enters the handler as it always does, and
hands back what came of it. So they can refuse a call or change its output, and never what is known of its effect.
"""

import asyncio
import contextlib
import contextvars
import copy
import json
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from toolfleet_contracts import Effect
from toolfleet_workers.execution.attempt import Attempt
from toolfleet_workers.hooks.injection import CleanUpFailed
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import HARMLESS, AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.layers import Middleware, WrappedCall
from toolfleet_workers.tools.outputs import Output
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError

#: How many times `hook_timeout_seconds` they may take in all, beyond the tool's timeout.
WRAPPING_HOOKS = 2
_WITHHELD = "[the call succeeded, and its output was lost]"

#: Enters the handler with its dependencies. It returns an `AttemptResult`, an `Output` or what the handler returned.
Enter = Callable[[dict[str, Any]], Coroutine[Any, Any, Any]]


class NeverProceeded(Exception):
    """A middleware returned without `await proceed()`. Only a read may be answered that way."""


async def wrapped(
    attempt: Attempt, claimed: ClaimedCall, ctx: Context, enter: Enter, middleware: Sequence[Middleware]
) -> Any:
    """Returns what `enter` does, as the middleware and the tool's dependencies leave it."""
    if not (middleware or attempt.claim.tool.needs):
        return await enter({})
    wrapping = Wrapping(attempt, claimed, ctx, middleware, alone=True)
    returned = None
    while await wrapping.proceeds():
        returned = await asyncio.get_running_loop().create_task(enter(wrapping.values), context=wrapping.context)
        wrapping.answer(returned)
    return wrapping.result(returned)


def _exception_for(result: AttemptResult) -> Exception:
    """Stands for the handler's exception where there is none, as when the result has come from a receipt."""
    if started := result.started:
        job = json.loads(started.job or "null")
        return Deferred(job, within=started.within, note=started.note, poll_after=started.poll_after)
    return Retry() if result.outcome in HARMLESS else TimeoutError()


class Wrapping:
    """alone: the handler is entered for this call only, so it gets its dependencies here, and a read may repeat."""

    def __init__(
        self, attempt: Attempt, claimed: ClaimedCall, ctx: Context, middleware: Sequence[Middleware], alone: bool
    ) -> None:
        self._attempt, self._claimed, self._ctx = attempt, claimed, ctx
        self._tool = tool = attempt.claim.tool
        self._needs = tool.needs if alone else ()
        self._reads = tool.options.effect is Effect.READ
        self._repeats = alone and self._reads
        #: The dependencies' values, and the context variables, as they are at `proceed`.
        self.values: dict[str, Any] = {}
        self.context = contextvars.copy_context()
        # The two sides may be on different loops.
        self._asked: Future[None] = Future()
        self._answer: Future[Any] | None = None
        self._given: Any = None
        #: The handler's own output, as JSON, if an `undo` hook may need it and a middleware may replace it.
        self._for_undo: str | None = None
        self._keeps_for_undo = bool(middleware) and "undo" in tool.hooks
        self._entered = self._proceeding = False
        #: Whether the dependencies have been told the handler's own outcome, and have cleaned up without a fault.
        self._cleaned_up = not self._needs
        attempt.keeps_exceptions = True
        arguments = copy.deepcopy(attempt.arguments(claimed).values) if middleware else {}
        proceed: Callable[[], Awaitable[Any]] = self._innermost
        for each in reversed(middleware):
            proceed = partial(each, WrappedCall(tool.name, arguments, ctx), proceed)

        async def run(_: None) -> Any:
            return await proceed()

        hooks, self._place = attempt.hooks, attempt.place("middleware" if middleware else "dependency", claimed)
        extra = tool.options.timeout + (WRAPPING_HOOKS - 1) * hooks.timeout
        self._task = hooks.this_loop().spawn(hooks.call(self._place, run, None, extra_seconds=extra))

    async def proceeds(self) -> bool:
        """Waits until the handler is to be entered, or until the middleware has ended."""
        asked = asyncio.wrap_future(self._asked)
        with self._attempt.in_hook():
            await asyncio.wait([self._task, asked], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            return False
        self._asked, self._entered = Future(), True
        return True

    def answer(self, returned: Any) -> None:
        """Hands the middleware what came of the handler."""
        assert self._answer is not None
        if isinstance(returned, AttemptResult):
            self._given = returned.exception or _exception_for(returned)
            self._answer.set_exception(self._given if isinstance(self._given, Exception) else RuntimeError())
        else:
            if self._keeps_for_undo:  # now, since a middleware may change the value in place
                own = self._encoded(returned)
                self._for_undo = own.unmasked or _kept(own)
            self._given = json.loads(_kept(returned)) if isinstance(returned, Output) else returned
            self._answer.set_result(self._given)

    def result(self, returned: Any) -> Any:
        """Returns the attempt's result or output, once the middleware has ended. `returned` is what was answered."""
        error = self._task.exception()
        if not self._entered:
            if self._answer:  # a task that the middleware has left behind
                self._answer.set_exception(Retry())
            if not error and self._reads:
                return self._task.result()
            return self._harmless(error or NeverProceeded(NeverProceeded.__doc__))
        failed = returned if isinstance(returned, AttemptResult) else None
        # asyncio hands on a copy of a `TimeoutError`.
        passed_on = error is self._given or type(error) is type(self._given) is TimeoutError
        if failed and (passed_on or failed.outcome is AttemptOutcome.NOT_ENTERED) and self._cleaned_up:
            return failed
        if self._reads:
            return self._harmless(error) if error else self._output(returned)
        if failed and failed.outcome in HARMLESS and isinstance(error, ToolError | Retry):
            return self._harmless(error)
        if error and not (self._attempt.claim.overdue and isinstance(error, TimeoutError)):  # that one is the handler's
            self._attempt.hooks.unexpected(error, self._place, self._claimed.secrets)
        if not self._cleaned_up and not (failed and failed.outcome in HARMLESS):
            return AttemptResult(AttemptOutcome.UNANSWERED, problems.CRASHED, error=CleanUpFailed.__name__)
        return failed or self._with_own_for_undo(_WITHHELD if error else self._output(returned))

    def _output(self, returned: Any) -> Any:
        value = self._task.result()
        return returned if isinstance(returned, Output) and value == json.loads(_kept(returned)) else value

    def _with_own_for_undo(self, value: Any) -> Any:
        if self._for_undo is None:
            return value
        output = self._encoded(value)
        return output._replace(unmasked=None if self._for_undo == _kept(output) else self._for_undo)

    def _encoded(self, value: Any) -> Output:
        attempt = self._attempt
        return value if isinstance(value, Output) else attempt.hooks.output(self._tool, value, attempt.secrets)

    def _harmless(self, error: BaseException) -> AttemptResult:
        """Returns the result for an exception that is known to have come with no effect."""
        result = self._attempt.result_of_error(error, self._claimed, self._ctx, place=self._place)
        if result.outcome not in HARMLESS:
            result.outcome = AttemptOutcome.RETRY if result.transient else AttemptOutcome.FAILED
            result.problem, result.started = result.problem or problems.CRASHED, None
        return result

    async def _innermost(self) -> Any:
        if self._proceeding:
            raise RuntimeError("proceed() has been called again before it has returned.")
        if self._answer and not (self._repeats and self._answer.done()):
            return await self._answered()
        self._proceeding, self._cleaned_up = True, not self._needs
        try:
            if not self._needs:
                return await self._enter({})
            check = self._tool.binding.check_provided if self._tool.binding else None
            returned = await self._attempt.hooks.injector.provide(self._needs, self._ctx, self._enter, check)
        except Exception as error:
            self._cleaned_up |= not isinstance(error, CleanUpFailed)
            raise
        finally:
            self._proceeding = False
        self._cleaned_up = True
        return returned

    async def _enter(self, values: dict[str, Any]) -> Any:
        if self._task.done():
            raise RuntimeError("The attempt is over, so it cannot proceed.")
        self.values, self.context, self._answer = values, contextvars.copy_context(), Future()
        self._answer.set_running_or_notify_cancel()
        self._asked.set_result(None)
        return await self._answered()

    async def _answered(self) -> Any:
        assert self._answer is not None
        answer = asyncio.wrap_future(self._answer)
        try:
            return await asyncio.shield(answer)
        except asyncio.CancelledError:
            if self._repeats:  # nobody waits for the read any more, as when a middleware has timed it out
                self._attempt.interrupt_soon()
            if self._needs:  # which the handler may still be using
                with contextlib.suppress(Exception):
                    await answer
            answer.add_done_callback(lambda done: done.cancelled() or done.exception())
            raise


def _kept(output: Output) -> str:
    return output.whole.body if output.whole else output.shown
