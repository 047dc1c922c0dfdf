"""Making a call's dependencies, and cleaning up after them. This runs on the tool loop."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

from toolfleet_workers.hooks.threads import one_thread
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.dependencies import Need, Provider, needs_of_provider
from toolfleet_workers.tools.signals import Deferred

T = TypeVar("T")
_Exit = Callable[[BaseException | None], Awaitable[object]]


class CleanUpFailed(Exception):
    """A dependency has raised after its value was used. If it was to commit something, that may not have happened."""


class Injector:
    def __init__(self, in_thread: Callable[..., "asyncio.Future[Any]"]) -> None:
        self._in_thread = partial(in_thread, kind="handler")
        self.overrides: Mapping[Provider, Provider] = {}

    async def provide(self, needs: Sequence[Need], ctx: Context, use: Callable[[dict[str, Any]], Awaitable[T]]) -> T:
        """Calls `use` with the values, by name. Each dependency sees what `use` raises, and none can swallow it."""
        exits: list[_Exit] = []
        with one_thread():
            try:
                values = await self._values(needs, ctx, {}, exits)
                returned = await use(values)
            except BaseException as error:
                # A call that is deferred has done its part, so that is to be committed.
                await _unwind(exits, None if isinstance(error, Deferred) else error)
                raise
            await _unwind(exits, None)
        return returned

    async def _values(
        self, needs: Sequence[Need], ctx: Context, made: dict[Provider, Any], exits: list[_Exit]
    ) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, provider, use_cache in needs:
            if provider is None:
                values[name] = ctx
            elif use_cache and provider in made:
                values[name] = made[provider]
            else:
                chosen = self.overrides.get(provider, provider)
                values[name] = await self._make(chosen, await self._values(_needs(chosen), ctx, made, exits), exits)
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


def _info(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (type(error), error, error.__traceback__) if error else (None, None, None)


@lru_cache(maxsize=4096)
def _needs(provider: Provider) -> tuple[Need, ...]:
    return tuple(needs_of_provider(provider))
