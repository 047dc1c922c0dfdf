"""The event loop of the channel's thread."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from typing import Any


class ChannelLoop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        """asyncio would use an executor, and those take no work once the program's main thread has ended."""
        found: Future[Any] = Future()
        found.set_running_or_notify_cancel()

        def look_up() -> None:
            try:
                found.set_result(socket.getaddrinfo(host, port, **options))
            except Exception as error:
                found.set_exception(error)

        try:
            threading.Thread(target=look_up, name="toolfleet-lookup", daemon=True).start()
        except RuntimeError:  # some versions of Python start no thread by then either
            look_up()
        return await asyncio.wrap_future(found)
