"""Hooks and listeners, each with its own thread for Django's async ORM."""

from collections.abc import Callable
from typing import Any

from toolfleet_workers.execution.hooks import Hooks
from toolfleet_workers.execution.threads import own_thread


class ThreadedHooks(Hooks):
    async def call(self, hook: Callable[..., Any], *args: Any) -> Any:
        with own_thread():
            return await super().call(hook, *args)
