"""A TCP proxy on loopback, between the fleet and one of the test's own servers."""

import asyncio
import contextlib
import threading

from tests.support.upstream import Upstream


class Proxy(Upstream):
    """delay: the seconds that it adds to each round trip."""

    def __init__(self, target_port, delay=0):
        self._target_port = target_port
        self._delay = delay
        self._generation = 0
        self._commits_to_lose = 0
        self.commit_lost = threading.Event()

    def go_silent(self):
        """Keep the open connections open but forward nothing more on them. New connections still work."""
        self._generation += 1

    def redirect(self, port):
        """Send new connections elsewhere and leave the open ones, as a change to a host name's address does."""
        self._target_port = port

    def lose_commit_replies(self, count):
        """Break the client's connection after PostgreSQL has committed, before the reply reaches the client."""
        self.commit_lost.clear()
        self._commits_to_lose = count

    def url(self, url):
        return url.replace(f":{self._target_port}/", f":{self.port}/")

    async def _serve(self, reader, writer):
        born, doomed = self._generation, False

        async def carry(source, sink, outbound):
            nonlocal doomed
            while data := await source.read(1 << 22):
                if outbound and self._delay:
                    await asyncio.sleep(self._delay)
                if doomed and not outbound:
                    self.commit_lost.set()
                    return
                if outbound and self._commits_to_lose and b"COMMIT\x00" in data[-64:] and born == self._generation:
                    self._commits_to_lose -= 1
                    doomed = True
                if born == self._generation:
                    sink.write(data)
                    await sink.drain()
            if born != self._generation and not outbound:
                await asyncio.Future()  # do not even pass on the server's closing of the connection

        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
            both = [
                asyncio.create_task(carry(*ends)) for ends in ((reader, far_writer, True), (far_reader, writer, False))
            ]
            try:
                await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in both:
                    task.cancel()
                far_writer.close()
                await asyncio.gather(*both, return_exceptions=True)
