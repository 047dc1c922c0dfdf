"""Running the client's coroutines on the calling thread, with no event loop.

Each client method is written once, as a coroutine whose only waits are for replies from `Channel.request`.
Under `run_blocking`, such a wait blocks the thread instead of suspending the coroutine, so the coroutine
runs to its end in one step.
"""

import threading
from collections.abc import Coroutine, Generator
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

from toolfleet_contracts import ResultTimeout

T = TypeVar("T")

_blocking = ContextVar("toolfleet_blocking", default=False)


def is_blocking() -> bool:
    """Whether the current coroutine is being run by `run_blocking`, and not by an event loop."""
    return _blocking.get()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only `BlockingFuture`s. This also works on a thread that has a running loop."""
    context = copy_context()  # the flag is set in a copy, so that even a Ctrl-C cannot leave it set for the caller
    context.run(_blocking.set, True)
    try:
        context.run(coroutine.send, None)
    except StopIteration as finished:
        return cast("T", finished.value)
    finally:
        coroutine.close()
    raise RuntimeError("A blocking call awaited something that needs an event loop.")


def result_timeout() -> ResultTimeout:
    return ResultTimeout("The results are not ready. Nothing was cancelled: wait or send the turn again.")


class BlockingFuture(Generic[T]):
    """A value that one thread waits for and another provides. Awaiting it blocks the thread."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = None if timeout is None else min(max(0, timeout), threading.TIMEOUT_MAX)
        self._outcomes: SimpleQueue[T | Exception] = SimpleQueue()
        self._done = False

    def done(self) -> bool:
        """Whether the wait is over, for any reason: an outcome, the timeout or a Ctrl-C."""
        return self._done

    def resolve(self, outcome: T | Exception) -> None:
        """Wake the waiting thread, which returns the outcome or raises it. Only the first outcome counts."""
        self._outcomes.put(outcome)

    def __await__(self) -> Generator[None, None, T]:
        yield from ()  # `__await__` must be a generator, though this one never suspends
        try:
            outcome = self._outcomes.get(timeout=self._timeout)
        except Empty:
            outcome = result_timeout()
        finally:
            self._done = True
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
