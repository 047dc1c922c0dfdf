"""Waiting for a served call, and passing on its progress if the host has asked for that."""

import asyncio
import contextlib
import math
from typing import Any

from mcp.server import ServerRequestContext

from toolfleet_contracts import Result
from toolfleet_contracts.states import UNDECIDED
from toolfleet_producers import AsyncHandle
from toolfleet_producers.handle import Until


class CallWaiter:
    def __init__(self, ctx: ServerRequestContext[Any], handle: AsyncHandle) -> None:
        self._session = ctx.session
        self.handle = handle
        self._wants_progress = (ctx.meta or {}).get("progress_token") is not None
        self._last_event: str | None = None
        self._highest = -math.inf

    async def ready(self) -> Result:
        return await self._wait("ready")

    async def decided(self, result: Result, approval_wait: float) -> Result:
        """Gives a call whose result is undecided `approval_wait` more seconds to end."""
        if not approval_wait or result.status not in UNDECIDED:
            return result
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(approval_wait):
                return await self._wait("decided")
        return await self._wait("ready")

    async def _wait(self, until: Until) -> Result:
        if self._wants_progress and (result := await self._follow(until)):
            return result
        return (await self.handle.result(until=until)).results[0]

    async def _follow(self, until: Until) -> Result | None:
        """Passes on progress until `until` holds. Returns the result, if that was the last thing to happen."""
        result = None
        async with contextlib.aclosing(self.handle.events(self._last_event, until)) as events:
            async for event in events:
                self._last_event, result = event.id, event.result
                # MCP's values must increase, but a tool's may repeat, or start again with a retry.
                if (progress := event.progress) and progress.done > self._highest:
                    self._highest = progress.done
                    await self._session.report_progress(progress.done, progress.total, progress.message)
        return result
