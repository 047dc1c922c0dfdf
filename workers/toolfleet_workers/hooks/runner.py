"""Calling a tool's hooks, sync or async, each under a timeout."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from toolfleet_contracts.codes import Problem
from toolfleet_workers.hooks.injection import Injector
from toolfleet_workers.hooks.loop import Loop
from toolfleet_workers.hooks.room import Room
from toolfleet_workers.hooks.stuck import StillStuck, StuckCode
from toolfleet_workers.hooks.threads import Threads, contained, own_thread
from toolfleet_workers.hooks.timeouts import Timeout
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import ApprovalRequest
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.exceptions import describe
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.hooks import Hook, HookName
from toolfleet_workers.tools.lazy import awaited, unrolled
from toolfleet_workers.tools.masking import NO_SECRETS, Secrets
from toolfleet_workers.tools.options import MOST_APPROVALS
from toolfleet_workers.tools.outputs import Output, encode
from toolfleet_workers.tools.signals import Retry, ToolError
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.tool import Tool


class Hooks:
    """Its coroutines may run on either loop."""

    def __init__(
        self, settings: Settings, observers: Observers, tool_loop: Loop, worker_loop: Loop, show_exceptions: bool
    ) -> None:
        self._settings = settings
        self._observers = observers
        self.tool_loop = tool_loop
        self.worker_loop = worker_loop
        self._show_exceptions = show_exceptions
        self.deps: Any = None
        self.timeout = settings.hook_timeout_seconds
        self.stuck = StuckCode(settings.concurrency)
        self._rooms = {loop: Room(settings.concurrency, 2 * settings.concurrency) for loop in (tool_loop, worker_loop)}
        threads = Threads(settings.concurrency)
        self.in_thread, self.close = threads.run, threads.close
        self.injector = Injector(threads.run)

    def this_loop(self) -> Loop:
        return self.tool_loop if self.tool_loop.is_current else self.worker_loop

    def room(self) -> Room:
        """Returns the running loop's room for hooks at admission, where no slot bounds them."""
        return self._rooms[self.this_loop()]

    async def call(self, place: Place, hook: Callable[..., Any], *args: Any, extra_seconds: float = 0) -> Any:
        """Returns what the hook does. Whatever that does, this ends by the timeout and raises only an `Exception`.

        The hook has a task of its own, which is left behind if it does not stop when it is cancelled.
        """
        is_async = inspect.iscoroutinefunction(hook)
        if is_async and not self.tool_loop.is_current:
            return await self.tool_loop.run(lambda: self.call(place, hook, *args, extra_seconds=extra_seconds))
        if not self.stuck.allows(place):
            raise StillStuck
        loop, ctx = self.this_loop(), args[0] if isinstance(args[0], Context) else None
        outcome = loop.loop.create_future()

        def fail(error: BaseException) -> None:
            if not outcome.done():
                outcome.set_exception(contained(error))

        def expire(timeout: Timeout) -> None:
            self.stuck.expired(timeout, task)
            fail(TimeoutError())

        async def run() -> None:
            try:
                with own_thread(), timeout:
                    started = hook(*args) if is_async else self.in_thread(lambda: unrolled(hook(*args)), kind="hook")
                    value = await self.awaited(await started)
                if not outcome.done():
                    outcome.set_result(value)
            except BaseException as error:
                fail(error)
            self.stuck.ended(timeout)

        timeout = Timeout(self._settings.hook_timeout_seconds + extra_seconds, place, ctx, loop.stalls, expire)
        task = loop.spawn(run())
        task.add_done_callback(lambda _: fail(asyncio.CancelledError()))  # if it was cancelled before it began
        try:
            return await outcome
        finally:
            task.cancel()

    def ready(self, hook: Hook, ctx: Context, is_step: bool = False) -> Callable[..., Any]:
        """Returns the hook as a function of its positional arguments, which gives it its dependencies and typed `args`.

        is_step: it is entered like a handler, so a dependency's failure must not pass for the hook's own.
        """
        if not (hook.needs or hook.args_type):
            return hook.function

        def call(*given: Any, **values: Any) -> Any:
            typed = (given[0], hook.typed(given[1]), *given[2:]) if hook.args_type else given
            return hook.function(*typed, **values)

        async def provided(*given: Any) -> Any:
            used = False

            async def use(values: dict[str, Any]) -> Any:
                nonlocal used
                used = True
                if hook.is_async:
                    return await call(*given, **values)
                return await awaited(await self.in_thread(lambda: unrolled(call(*given, **values)), kind="handler"))

            try:
                return await self.injector.provide(hook.needs, ctx, use)
            except Exception as error:
                if used or not is_step:
                    raise
                self.unexpected(error, Place("dependency", None, ctx.ref, ctx.actor.tenant), NO_SECRETS)
                raise Retry from None

        return provided if hook.needs_tool_loop else call

    async def awaited(self, value: Any) -> Any:
        """Evaluates what the application's code returned. If that takes awaiting, it is done on the tool loop."""
        if inspect.isawaitable(value) or isinstance(value, AsyncIterator):
            return await self.tool_loop.run(lambda: awaited(value))
        return unrolled(value)

    async def refusal(
        self, tool: Tool[..., Any], names: Sequence[HookName], ctx: Context, loaded: Arguments, secrets: Secrets
    ) -> Problem | None:
        """Calls the named hooks, `authorize` or `check`. Returns why the call may not run, or None if it may."""
        for name, hook in [(kind, each) for kind in names for each in tool.hooks.get(kind, ())]:
            try:
                answer = await self.call(_place(name, tool, ctx), self.ready(hook, ctx), ctx, loaded.args)
            except Exception as error:
                return self.hook_failed(error, name, tool, ctx, secrets)
            # Anything else, such as a message that was meant as a refusal, must not count as a yes.
            if name == "authorize" and answer is not True:
                return problems.FORBIDDEN
            if answer is not None and answer is not True:
                return problems.AGAINST_RULES
        return None

    async def approval(
        self, tool: Tool[..., Any], ctx: Context, loaded: Arguments, secrets: Secrets, in_any_case: bool = False
    ) -> ApprovalRequest | None:
        """Returns what to show a person, or None if nobody need be asked. The tool's hooks may raise here.

        in_any_case: it needs an approval, whatever the tool's options say.
        """
        options = tool.options

        async def ask(name: str) -> Any:
            if not (rule := tool.rules.get(name)):
                return getattr(options, name)
            return await self.call(_place("approval", tool, ctx), rule.function, *rule.given(ctx, loaded.args))

        # Only a plain "no" waives the asking: a predicate that forgot to return does not.
        approves = in_any_case or options.destructive or (said := await ask("approval")) is None or bool(said)
        confirms = (said := await ask("confirm")) is None or bool(said)
        if not (approves or confirms):
            return None
        frozen = defaults.freeze(tool.signature, loaded, tool.secrets)
        policy = Policy(approval_ttl=options.approval_ttl, approvers=sorted(options.approvers or ()), all_defaults=True)
        needed = await ask("approvals_needed") if approves else 0
        if approves and (type(needed) is not int or not 1 <= needed <= MOST_APPROVALS):
            raise ValueError(f"approvals_needed must return a whole number from 1 to {MOST_APPROVALS}.")
        if needed != 1:
            policy["approvals_needed"] = needed
        if confirms:
            policy["confirmed"] = False
        # A bulk call's preview is made with its list of items, and a dry run's when the call would have run.
        preview = None if tool.bulk or ctx.dry_run else await self.preview(tool, ctx, loaded, secrets)
        return ApprovalRequest(policy, frozen, secrets.mask_arguments(json.loads(frozen.text)), preview)

    async def preview(self, tool: Tool[..., Any], ctx: Context, loaded: Arguments, secrets: Secrets) -> str | None:
        if not (hook := tool.hook("preview")):
            return None
        if (shown := await self.call(_place("preview", tool, ctx), self.ready(hook, ctx), ctx, loaded.args)) is None:
            return None
        return secrets.safe_text(shown if isinstance(shown, str) else self.output(tool, shown, secrets).shown, 8000)

    def hook_failed(self, error: Exception, part: str, tool: Tool[..., Any], ctx: Context, secrets: Secrets) -> Problem:
        """Returns what the model is told when a hook raises before the handler is entered."""
        if isinstance(error, ToolError):
            return problem_of(error, secrets)
        if isinstance(error, Retry):
            return problems.UNCHECKED
        return self.unchecked(error, _place(part, tool, ctx), secrets)

    def unchecked(self, error: Exception, place: Place, secrets: Secrets) -> Problem:
        """Reports an exception that kept a call from being checked, and returns what the model is told."""
        traceback, problem = self.unexpected(error, place, secrets), problems.UNCHECKED
        return problem._replace(message=f"{problem.message}\n{traceback}") if traceback else problem

    def unexpected(self, error: BaseException, place: Place, secrets: Secrets) -> str | None:
        """Report an exception. Returns its traceback if results are to show it."""
        if not isinstance(error, StillStuck):  # the timeouts that led to it have been reported
            self._observers.raised(error, place)
        return secrets.safe_text(describe(error, with_text=True), None)[-4000:] if self._show_exceptions else None

    def output(self, tool: Tool[..., Any], value: Any, secrets: Secrets) -> Output:
        settings = self._settings
        return encode(value, secrets, settings.max_shown_bytes, settings.max_output_bytes, "undo" in tool.hooks)


def _place(part: str, tool: Tool[..., Any], ctx: Context) -> Place:
    return Place(part, tool.name, ctx.idempotency_key, ctx.actor.tenant)


def problem_of(error: ToolError, secrets: Secrets) -> Problem:
    code = secrets.safe_text(error.code, 64) or problems.CRASHED.code
    return Problem(code, secrets.safe_text(error.message), error.next_step)
