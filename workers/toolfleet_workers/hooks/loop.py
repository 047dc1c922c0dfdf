"""A worker's two event loops.

The tool loop runs the application's async code, which shares the lifespan's `deps` and may block by mistake. The
worker loop starts and times everything else, so that a blocked tool loop holds up only what needs it.
"""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from toolfleet_producers.tracing import resume_tracing
from toolfleet_workers.hooks import current_celery
from toolfleet_workers.hooks.stalls import Stalls
from toolfleet_workers.hooks.stuck import MOST_ON_A_WORKER
from toolfleet_workers.hooks.threads import ApplicationPool
from toolfleet_workers.hooks.timeouts import current_timeout
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers

T = TypeVar("T")


class Loop:
    def __init__(self, name: str, observers: Observers, celery_app: Any = None) -> None:
        """`celery_app` is the application's own Celery app. It is made the current one wherever tools run."""
        self._observers = observers
        self._place = Place(f"{name} loop")
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(self._unhandled)
        # For `to_thread`. A few hung jobs would fill asyncio's own pool, which also looks up host names.
        self.loop.set_default_executor(ApplicationPool(2 * MOST_ON_A_WORKER, "toolfleet-default"))
        self.loop.call_soon(current_celery.make_current, celery_app)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopping = False
        #: While the loop has yet to answer `blocked_for`: the task that it was running, and since when.
        self._unanswered: tuple[object, float] | None = None
        self._leave = asyncio.Event()
        self._living: Future[None] | None = None
        self._thread = threading.Thread(target=self._run, name=f"toolfleet-{name}-loop", daemon=True)
        self.stalls = Stalls(self.loop, self._thread, observers)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        """Whether the calling coroutine runs on this loop."""
        return asyncio.get_running_loop() is self.loop

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Calls a function on the loop. Any thread may call this."""
        self.loop.call_soon_threadsafe(function, *args)
        self.stalls.expect_work()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs a coroutine on the loop. Any thread may call this."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts a task that `stop` will cancel. Only the loop's own thread may call this."""
        context = contextvars.copy_context()
        context.run(resume_tracing)
        task = self.loop.create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def spawn_all(self, coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
        """Like `spawn`, at half its cost. Each coroutine must end with `forget_current_task`."""
        context = contextvars.copy_context()
        for coroutine in coroutines:
            (own := context.copy()).run(resume_tracing)
            self._tasks.add(asyncio.Task(coroutine, loop=self.loop, context=own))

    def forget_current_task(self) -> None:
        self._tasks.discard(asyncio.current_task(self.loop))

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Awaits `work()` on this loop, from any loop, as if it ran in the caller's task.

        A cancellation is passed on, and the caller still waits to hear how the work ended.
        """
        if self.is_current:
            return await work()
        if (timeout := current_timeout.get()) and self.stalls not in timeout.watches:
            timeout.watches.append(self.stalls)
            self.stalls.add(timeout)
        started: Future[asyncio.Task[Callable[[], T]]] = Future()
        finished: Future[asyncio.Task[Callable[[], T]]] = Future()

        def start() -> None:
            started.set_result(task := self.spawn(_outcome_of(work)))
            task.add_done_callback(finished.set_result)

        self.call_soon(start)
        waiting = asyncio.wrap_future(finished)
        while not waiting.done():
            try:
                await asyncio.shield(waiting)
            except asyncio.CancelledError:
                self.call_soon(lambda: started.result().cancel())
        return waiting.result().result()()

    def blocked_for(self) -> float:
        """Returns for how long earlier calls of this method have found the loop blocked by the same task.

        Many handlers that each block the loop for a while are slow and not stuck, so they do not add up.
        """
        task, unanswered, now = asyncio.current_task(self.loop), self._unanswered, time.monotonic()
        if unanswered and unanswered[0] is task:
            return now - unanswered[1]
        self._unanswered = (task, now)
        with contextlib.suppress(RuntimeError):  # the loop has just been closed
            self.loop.call_soon_threadsafe(setattr, self, "_unanswered", None)
        return 0.0

    def enter(self, lifespan: Callable[[], Any] | None) -> Any:
        """Run the lifespan up to its yield, and return what it yields."""
        if lifespan is None:
            return None
        entered: Future[Any] = Future()

        async def live() -> None:
            # One task from start to end, which task groups and cancel scopes require.
            try:
                async with _opened(lifespan) as deps:
                    entered.set_result(deps)
                    await self._leave.wait()
            except BaseException as error:
                if not entered.done():
                    entered.set_exception(error)
                elif isinstance(error, asyncio.CancelledError):
                    raise
                else:
                    self._observers.raised(error, Place("lifespan"))

        self._living = self.submit(live())
        return entered.result()

    def stop(self, last: Callable[[], Awaitable[None]] | None = None, patience: float = 5) -> None:
        """Cancel what runs, do `last`, and end the lifespan and the loop.

        A handler that blocks the loop is left behind."""
        self.stalls.close()
        with contextlib.suppress(TimeoutError):
            self.submit(self._wind_down(last, patience)).result(patience * 2 if self._living or last else 3)
        self._stopping = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(1)

    async def _wind_down(self, last: Callable[[], Awaitable[None]] | None, patience: float) -> None:
        others = [*self._tasks]
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others, timeout=1)
        if last:
            await last()
        self._leave.set()
        if self._living:
            await asyncio.wait([asyncio.wrap_future(self._living)], timeout=patience)
        if rest := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in rest:
                task.cancel()
            await asyncio.wait(rest, timeout=1)
        await self.loop.shutdown_asyncgens()

    def _run(self) -> None:
        while not self._stopping:
            try:
                self.loop.run_forever()
            except BaseException as error:  # such as sys.exit() in a task that a handler started
                self._observers.raised(error, self._place)
        self.loop.close()

    def _unhandled(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # asyncio's own handler would log the exception's text and the task's repr.
        if error := context.get("exception"):
            self._observers.raised(error, self._place)


async def _outcome_of(work: Callable[[], Awaitable[T]]) -> Callable[[], T]:
    """Returns a function that returns or raises what the work did. A task cannot carry every exception."""
    try:
        value = await work()
    except BaseException as raised:
        error = raised

        def raise_again() -> T:
            raise error

        return raise_again
    return lambda: value


@contextlib.asynccontextmanager
async def _opened(lifespan: Callable[[], Any]) -> AsyncIterator[Any]:
    if inspect.isasyncgenfunction(lifespan):
        lifespan = contextlib.asynccontextmanager(lifespan)
    elif inspect.isgeneratorfunction(lifespan):
        lifespan = contextlib.contextmanager(lifespan)
    manager = lifespan()
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(manager, "__aenter__"):
            yield await stack.enter_async_context(manager)
        else:
            yield stack.enter_context(manager)
