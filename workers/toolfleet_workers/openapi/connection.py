"""A mount's way to its API: the connections, and each call's credentials.

It uses an httpx transport and no client. A client would keep one actor's cookies for the next, and write each URL, with
the arguments and keys in it, to the log and to Sentry.
"""

import asyncio
import inspect
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import httpx

from toolfleet_contracts import Code
from toolfleet_workers.openapi.operations import HEADER_NAME
from toolfleet_workers.openapi.transport import PooledTransport
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry, ToolError

log = logging.getLogger("toolfleet")

_LONGEST_AUTH = 60.0


class Connection:
    def __init__(
        self,
        base_url: httpx.URL,
        auth: Callable[[Context], Any] | None,
        make_transport: Callable[[], httpx.AsyncBaseTransport] | None,
    ) -> None:
        self.base_url = base_url
        self._auth = auth
        self._make_transport = make_transport or partial(PooledTransport, base_url)
        #: The transport and the task that closes it, for each event loop. Each embedded run has its own loop.
        self._open: dict[object, tuple[asyncio.Future[httpx.AsyncBaseTransport], asyncio.Task[None]]] = {}

    async def prepare(self, ctx: Context) -> dict[str, str]:
        """Gets ready to send, and returns the call's credentials. It raises only `Retry` and `ToolError`."""
        part = "transport"
        try:
            # What hangs here must not use up the attempt, which would leave a write unknown that was never sent.
            async with asyncio.timeout(min(ctx.time_left / 2, _LONGEST_AUTH)):
                await self._transport()
                part = "auth"
                given = await self._ask(self._auth, ctx) if self._auth else {}
        except (Retry, ToolError):
            raise
        except Exception as error:  # its text may quote a credential, so only its class is told
            log.warning("The %s of the API at %s failed: %s", part, self.base_url.host, type(error).__qualname__)
            raise Retry from None
        if fault := fault_in_headers(given):
            log.error("The auth of the API at %s returned %s.", self.base_url.host, fault)
            raise ToolError(Code.TOOL_FAILED, "The tool has no usable credentials. Nothing was sent.")
        return {name: value.strip() for name, value in given.items()}

    async def send(self, request: httpx.Request) -> httpx.Response:
        response = await (await self._transport()).handle_async_request(request)
        response.request = request
        return response

    async def _ask(self, auth: Callable[[Context], Any], ctx: Context) -> Any:
        given = auth(ctx) if inspect.iscoroutinefunction(auth) else await asyncio.to_thread(auth, ctx)
        return await given if inspect.isawaitable(given) else given

    async def _transport(self) -> httpx.AsyncBaseTransport:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            ready = loop.create_task(asyncio.to_thread(self._make_transport))  # loading certificates takes a while
            self._open[loop] = ready, loop.create_task(self._hold(ready))
        return await asyncio.shield(self._open[loop][0])

    async def _hold(self, ready: asyncio.Future[httpx.AsyncBaseTransport]) -> None:
        """Keeps the transport open until the loop ends, which cancels this task."""
        loop = asyncio.get_running_loop()
        try:
            await asyncio.wait([ready])
            if not ready.cancelled() and not ready.exception():
                async with ready.result():
                    await loop.create_future()
        finally:
            del self._open[loop]


def fault_in_headers(given: object) -> str | None:
    """Says what is wrong with them, without quoting them."""
    if not isinstance(given, Mapping):
        return f"a {type(given).__name__} instead of a dict"
    for name, value in given.items():
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            return "a name that no header can have"
        if not isinstance(value, str) or not (value.strip().isascii() and value.strip().isprintable()):
            return f"a value for {name} that is not one line of ASCII text"
    return None
