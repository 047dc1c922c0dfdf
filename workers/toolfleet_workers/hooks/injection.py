"""Making a call's dependencies, and cleaning up after them. This runs on the tool loop."""

import asyncio
import contextlib
import inspect
import json
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

from toolfleet_contracts import Code, NextStep
from toolfleet_workers.hooks.threads import one_thread
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.dependencies import Need, Provider, needs_of_provider
from toolfleet_workers.tools.signals import Deferred, ToolError

T = TypeVar("T")
_Exit = Callable[[BaseException | None], Awaitable[object]]
_Check = Callable[[Provider, Any], None]

#: What the model is told for an HTTP status. Any other in the 400s is a rule of the application.
_REFUSALS = {
    401: (Code.FORBIDDEN, NextStep.DO_NOT_RETRY),
    403: (Code.FORBIDDEN, NextStep.DO_NOT_RETRY),
    408: (Code.CHECK_FAILED, NextStep.RETRY_LATER),
    429: (Code.CHECK_FAILED, NextStep.RETRY_LATER),
}


class CleanUpFailed(Exception):
    """A dependency has raised after its value was used. If it was to commit something, that may not have happened."""


class Injector:
    def __init__(self, in_thread: Callable[..., "asyncio.Future[Any]"]) -> None:
        self._in_thread = partial(in_thread, kind="handler")
        self.overrides: Mapping[Provider, Provider] = {}

    async def provide(
        self,
        needs: Sequence[Need],
        ctx: Context,
        use: Callable[[dict[str, Any]], Awaitable[T]],
        check: _Check | None = None,
    ) -> T:
        """Calls `use` with the values, by name. Each dependency sees what `use` raises, and none can swallow it.

        check: gets each provider with its value, and raises if that may not be used.
        """
        values = None
        exits: list[_Exit] = []
        with one_thread():
            try:
                values = await self._values(needs, ctx, {}, exits, check)
                returned = await use(values)
            except BaseException as error:
                # A call that is deferred has done its part, so that is to be committed.
                await _unwind(exits, None if isinstance(error, Deferred) else error)
                if values is None and (refusal := _as_refusal(error)):
                    raise refusal from error
                raise
            await _unwind(exits, None)
        return returned

    async def _values(
        self, needs: Sequence[Need], ctx: Context, made: dict[Provider, Any], exits: list[_Exit], check: _Check | None
    ) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, provider, use_cache, _ in needs:
            if provider is None:
                values[name] = ctx
            elif use_cache and provider in made:
                values[name] = made[provider]
            else:
                chosen = self.overrides.get(provider, provider)
                arguments = await self._values(_needs(chosen), ctx, made, exits, check)
                values[name] = await self._make(chosen, arguments, exits)
                if check:
                    check(chosen, values[name])
                made.setdefault(provider, values[name])
        return values

    async def _make(self, provider: Provider, arguments: dict[str, Any], exits: list[_Exit]) -> Any:
        code = (
            provider if inspect.isroutine(provider) or isinstance(provider, partial | type) else type(provider).__call__
        )
        if inspect.iscoroutinefunction(code):
            return await provider(**arguments)
        if inspect.isasyncgenfunction(inspect.unwrap(code)):
            made = provider(**arguments)
            manager = contextlib.asynccontextmanager(lambda: made)() if inspect.isasyncgen(made) else made
            value = await manager.__aenter__()
            exits.append(lambda error: manager.__aexit__(*_info(error)))
            return value
        if inspect.isgeneratorfunction(inspect.unwrap(code)):
            made = provider(**arguments)
            manager = contextlib.contextmanager(lambda: made)() if inspect.isgenerator(made) else made
            entered: list[Any] = []
            # It is listed first, because a thread goes on with the set-up even if this task is cancelled.
            exits.append(lambda error: self._in_thread(lambda: entered and manager.__exit__(*_info(error))))
            await self._in_thread(lambda: entered.append(manager.__enter__()))
            return entered[0]
        return await self._in_thread(partial(provider, **arguments))


async def _unwind(exits: list[_Exit], error: BaseException | None) -> None:
    """Cleans up in reverse order. If one dependency fails at that, those before it see its exception."""
    failure = None
    for leave in reversed(exits):
        try:
            await leave(failure or error)
        except Exception as raised:
            failure = failure or raised
    if failure:
        raise CleanUpFailed from failure


def _as_refusal(error: BaseException) -> ToolError | None:
    """A dependency written for FastAPI refuses with an `HTTPException`, whose detail is meant for the caller."""
    starlette = sys.modules.get("starlette.exceptions")
    if not (starlette and isinstance(error, starlette.HTTPException) and 400 <= error.status_code < 500):
        return None
    code, next_step = _REFUSALS.get(error.status_code, (Code.CHECK_FAILED, NextStep.ASK_USER))
    detail = error.detail if isinstance(error.detail, str) else json.dumps(error.detail, default=str, skipkeys=True)
    return ToolError(code, detail, next_step)


def _info(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (type(error), error, error.__traceback__) if error else (None, None, None)


@lru_cache(maxsize=4096)
def _needs(provider: Provider) -> tuple[Need, ...]:
    return tuple(needs_of_provider(provider))
