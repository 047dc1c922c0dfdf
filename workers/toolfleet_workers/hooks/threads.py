"""The threads on which blocking code runs: handlers, hooks and the worker's own queries."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from toolfleet_workers.hooks import current_celery, django
from toolfleet_workers.hooks.stuck import MOST_ON_A_WORKER
from toolfleet_workers.hooks.timeouts import current_timeout

P = ParamSpec("P")
T = TypeVar("T")

_NOT_NEEDED = contextlib.nullcontext()
#: If set, handlers run on this thread instead of the shared pool. See `own_thread`.
_handler_thread = contextvars.ContextVar[ThreadPoolExecutor | None]("toolfleet_handler_thread", default=None)


class Escaped(Exception):
    """Wraps an exception that a future cannot carry or that would stop the event loop, such as `SystemExit`."""


def contained(error: BaseException) -> Exception:
    """Returns an exception from the application's code in a form that any future and any `except Exception` takes."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    escaped = Escaped(type(error).__name__)
    escaped.__cause__ = error
    return escaped


class ApplicationPool(ThreadPoolExecutor):
    """A thread pool for the application's code.

    Each job runs with its caller's Celery app as the current one, and its Django connections are closed afterwards.
    """

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        app = current_celery.current_app()

        def run() -> T:
            current_celery.make_current(app)
            try:
                return function(*args, **kwargs)
            finally:
                self._after_job()

        job = super().submit(run)
        if timeout := current_timeout.get():
            timeout.threads.add(job)
            job.add_done_callback(timeout.threads.discard)
        return job

    def _after_job(self) -> None:
        django.close_connections()


class _CallThread(ApplicationPool):
    """One thread whose Django connections last until `close`. It starts only if it is given a job."""

    def __init__(self) -> None:
        super().__init__(1, "toolfleet-call")
        self._used = False

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        self._used = True
        return super().submit(function, *args, **kwargs)

    def _after_job(self) -> None:
        pass

    def close(self) -> None:
        """Close the thread without waiting, because a job that has outlived its timeout may still be running."""
        if self._used:
            self.submit(django.close_connections)
        self.shutdown(wait=False)


def own_thread(for_handler: bool = False) -> contextlib.AbstractContextManager[None]:
    """If Django is in use, give the async code in this block its own thread for the ORM, as a request has.

    With `for_handler`, a blocking handler runs on that thread too. A generator needs this to keep a database cursor
    open between its pages.
    """
    return _own_thread(for_handler) if django.in_use() else _NOT_NEEDED


@contextlib.contextmanager
def _own_thread(for_handler: bool) -> Iterator[None]:
    with contextlib.closing(_CallThread()) as thread, django.sync_to_async_on(thread):
        token = _handler_thread.set(thread if for_handler else None)
        try:
            yield
        finally:
            _handler_thread.reset(token)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """In this block, blocking handlers and dependencies share one thread, since what they make may be bound to it."""
    with contextlib.closing(_CallThread()) as thread:
        token = _handler_thread.set(thread)
        try:
            yield
        finally:
            _handler_thread.reset(token)


class Threads:
    def __init__(self, concurrency: int) -> None:
        # Slots, `Room` and `StuckCode` bound what runs, so a job never waits here. A thread starts only when it is
        # needed. The pools are separate, so that hooks cannot starve handlers or the worker itself even so.
        self._pools = {
            "handler": ApplicationPool(4 * concurrency + MOST_ON_A_WORKER, "toolfleet-handler"),
            "hook": ApplicationPool(8 * concurrency + 2 * MOST_ON_A_WORKER, "toolfleet-hook"),
            "own": ThreadPoolExecutor(16, "toolfleet-own"),
        }

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def run(self, function: Callable[..., T], *args: Any, kind: str = "own") -> asyncio.Future[T]:
        def run() -> T:
            try:
                return function(*args)
            except BaseException as error:
                raise contained(error)  # noqa: B904
            finally:
                if kind != "own":
                    django.close_caches()

        pool = (kind == "handler" and _handler_thread.get()) or self._pools[kind]
        return asyncio.get_running_loop().run_in_executor(pool, contextvars.copy_context().run, run)
