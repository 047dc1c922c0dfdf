"""The blocking client. It runs `AsyncClient`'s methods on the caller's thread; blocking.py explains how."""

import asyncio
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from toolfleet_contracts import CallView, Event
from toolfleet_producers.async_client import AsyncClient
from toolfleet_producers.blocking import run_blocking
from toolfleet_producers.connecting import hide_token
from toolfleet_producers.handle import AsyncHandle, Until
from toolfleet_producers.propagation import TracePropagator
from toolfleet_producers.tracing import DEFAULT_PROPAGATORS

P = ParamSpec("P")
T = TypeVar("T")


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="toolfleet-client", daemon=True).start()
    return loop


#: By process id, since another thread may have held the parent's lock at a fork.
_starting: dict[int, threading.Lock] = {}


def block_on(awaitable: Awaitable[T]) -> T:
    """Await on a background event loop, which starts at first use, and block until it is done.

    This is for code that needs a real loop: the stream of `results`, and the adapters' tasks.
    """

    async def run() -> T:
        return await awaitable

    with _starting.setdefault(pid := os.getpid(), threading.Lock()):
        loop = _loop_of(pid)
    future = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, stop resending the request


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(self.aio, *args, **kwargs))

    return call


class Handle:
    """`AsyncHandle`'s methods, blocking."""

    def __init__(self, aio: AsyncHandle) -> None:
        self.aio = aio
        self.conversation, self.turn, self.refs = aio.conversation, aio.turn, aio.refs

    result = _blocking(AsyncHandle.result)
    peek = _blocking(AsyncHandle.peek)
    cancel = _blocking(AsyncHandle.cancel)

    @functools.wraps(AsyncHandle.events, assigned=["__doc__"])
    def events(
        self, after: str | None = None, until: Until = "decided", timeout: float | None = None
    ) -> Generator[Event, None, None]:
        stream = self.aio.event_stream(after, until)
        while not stream.ended:
            yield from run_blocking(self.aio.next_events(stream, until, timeout))


def _blocking_handle(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, AsyncHandle]],
) -> Callable[Concatenate[Any, P], Handle]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Handle:
        return Handle(run_blocking(method(self.aio, *args, **kwargs)))

    return call


class Client:
    """`AsyncClient`'s methods, blocking. One client may be shared by any number of threads."""

    def __init__(
        self, fleet: str, *, trace_propagators: Sequence[TracePropagator] = DEFAULT_PROPAGATORS, **settings: Any
    ) -> None:
        #: The same client, for code that awaits.
        self.aio = AsyncClient(fleet, trace_propagators=trace_propagators, **hide_token(settings))

    @classmethod
    def over(cls, aio: AsyncClient) -> Self:
        client = cls.__new__(cls)
        client.aio = aio
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self.aio.close_now()

    specs = _blocking(AsyncClient.specs)
    tools = _blocking(AsyncClient.tools)
    run = _blocking(AsyncClient.run)
    submit = _blocking_handle(AsyncClient.submit)
    attach = _blocking_handle(AsyncClient.attach)
    call = _blocking(AsyncClient.call)
    approvals = _blocking(AsyncClient.approvals)
    approve = _blocking(AsyncClient.approve)
    confirm = _blocking(AsyncClient.confirm)
    decline = _blocking(AsyncClient.decline)
    deny = _blocking(AsyncClient.deny)
    resolve = _blocking(AsyncClient.resolve)
    complete = _blocking(AsyncClient.complete)
    fail = _blocking(AsyncClient.fail)
    progress = _blocking(AsyncClient.progress)
    items = _blocking(AsyncClient.items)
    retry_failed = _blocking_handle(AsyncClient.retry_failed)

    @functools.wraps(AsyncClient.results, assigned=["__doc__"])
    def results(self, reply_queue: str) -> Generator[CallView, None, None]:
        calls = self.aio.results(reply_queue)
        while True:
            call = block_on(anext(calls))
            try:
                yield call
            except GeneratorExit:
                block_on(calls.aclose())
                raise
