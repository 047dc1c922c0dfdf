"""A worker's connection to a mounted MCP server: opened at first use, and again after it is lost."""

import asyncio
import dataclasses
import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from mcp import Client, StdioServerParameters, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from toolfleet_workers.mcp.listing import tolerate_odd_tools
from toolfleet_workers.mcp.task_claim import DeferTasks
from toolfleet_workers.tools.signals import Retry

log = logging.getLogger("toolfleet")

#: The errors after which a client is of no more use.
LOST = (ConnectionClosedError, SessionNotFoundError)
_TIMEOUT_SECONDS = 60
#: A server at a URL needs no time to start, and the worker's other tools wait for its answer.
_LISTING_SECONDS = 10


class Connection:
    def __init__(self, server: Any) -> None:
        if isinstance(server, list | tuple):
            command, *arguments = map(str, server)
            server = StdioServerParameters(command=command, args=arguments)
        elif isinstance(server, str) and not server.startswith(("http://", "https://")):
            raise ValueError('An MCP server is a URL, or a command as a list, such as ["python", "server.py"].')
        self._server = server
        #: `name` is the same in every process that mounts this server. `label` is safe to log.
        self.name, self.label = _names(server)
        #: The client and the task that holds it open, for each event loop. Each embedded run of a fleet has its own
        #: loop.
        self._open: dict[asyncio.AbstractEventLoop, tuple[asyncio.Future[Client], asyncio.Task[None]]] = {}

    def tools(self) -> list[types.Tool]:
        """List the server's tools. This uses its own thread, because a fleet may be defined inside a running loop."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: asyncio.run(self._tools())).result()

    async def reach(self, tool: str, probe: bool = False) -> Client:
        """Returns a connected client, or raises `Retry`. `tool` is for the log.

        probe: also check the connection, since a write to a dead one would be unknown.
        """
        client = None
        try:
            client = await self._client()
            if probe:
                await client.list_tools(cache_mode="bypass")
        except Exception as error:
            log.warning("Cannot reach the MCP server of %s: %s", tool, type(innermost(error)).__name__)
            if client and isinstance(error, LOST):
                self.drop(client)
            raise Retry from None
        return client

    async def _client(self) -> Client:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            ready: asyncio.Future[Client] = loop.create_future()
            self._open[loop] = ready, loop.create_task(self._hold(ready))
        return await asyncio.shield(self._open[loop][0])

    def ready(self) -> Client | None:
        """The client, if it is connected now."""
        ready, _ = self._open.get(asyncio.get_running_loop(), (None, None))
        return ready.result() if ready and ready.done() and not ready.cancelled() and not ready.exception() else None

    def drop(self, client: Client) -> None:
        """Close this client if it is still the current one, so that the next call connects again."""
        loop = asyncio.get_running_loop()
        if loop in self._open:
            ready, holder = self._open[loop]
            if ready.done() and ready.result() is client:
                del self._open[loop]
                holder.cancel()

    async def _hold(self, ready: asyncio.Future[Client]) -> None:
        """Connect, and keep the client open until this task is cancelled.

        The SDK's task groups must be entered and left by the same task.
        """
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS) as connecting, self._new_client() as client:
                connecting.reschedule(None)
                ready.set_result(client)
                await loop.create_future()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
        finally:
            ready.cancel()
            if loop in self._open and self._open[loop][0] is ready:
                del self._open[loop]

    async def _tools(self) -> list[types.Tool]:
        seconds = _LISTING_SECONDS if isinstance(self._server, str) else _TIMEOUT_SECONDS
        async with asyncio.timeout(seconds), self._new_client() as client:
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
        return tools

    def _new_client(self) -> Client:
        if inspect.isroutine(self._server):
            made: Client = self._server()
            others = [each for each in made.extensions or () if each.identifier != DeferTasks.identifier]
            middleware = [tolerate_odd_tools, *(made.middleware or ())]
            return dataclasses.replace(made, middleware=middleware, extensions=[DeferTasks(), *others])
        # The SDK would validate a result after the tool has run, and a failure there would make a success look
        # uncertain.
        return Client(
            self._server,
            validate_tool_results=False,
            keep_open_on_network_error=True,
            middleware=[tolerate_odd_tools],
            extensions=[DeferTasks()],
        )


def _names(server: Any) -> tuple[str, str]:
    if isinstance(server, str):
        return server, f"at {urlsplit(server).hostname}"
    if isinstance(server, StdioServerParameters):
        return repr([server.command, *server.args]), repr(server.command)
    name = getattr(server, "__qualname__", type(server).__qualname__)
    return name, name


def innermost(error: BaseException) -> BaseException:
    return innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
