"""The threads on which blocking code runs: handlers, hooks and the worker's own queries."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Escaped(Exception):
    """Stands for an exception that a future cannot carry or that would stop the loop, such as `SystemExit`."""


class Threads:
    def __init__(self, concurrency: int) -> None:
        # Apart, so that hooks that hang past their timeouts starve neither handlers nor the worker's own work.
        sizes = {"handler": 2 * concurrency, "hook": 4 * concurrency + 64, "own": 16}
        self._pools = {kind: ThreadPoolExecutor(size, f"toolfleet-{kind}") for kind, size in sizes.items()}

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def run(self, function: Callable[..., T], *args: Any, kind: str = "own") -> asyncio.Future[T]:
        def run() -> T:
            try:
                return function(*args)
            except BaseException as error:
                if isinstance(error, Exception) and not isinstance(error, StopIteration):
                    raise
                raise Escaped(type(error).__name__) from error

        return asyncio.get_running_loop().run_in_executor(self._pools[kind], contextvars.copy_context().run, run)
