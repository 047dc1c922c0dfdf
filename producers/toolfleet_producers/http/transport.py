"""The client's channel over HTTP. It carries the same requests and replies as the broker does."""

import asyncio
import itertools
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from toolfleet_contracts import FleetError
from toolfleet_contracts.http_messages import TakeDeliveries
from toolfleet_contracts.messages import Delivery, Reply, Request, Submit
from toolfleet_contracts.text import slug
from toolfleet_producers.blocking import BlockingFuture
from toolfleet_producers.channel import Channel
from toolfleet_producers.goals import ANY_REPLY, Goal
from toolfleet_producers.http.backlog import HttpRequest
from toolfleet_producers.http.endpoint import Endpoint
from toolfleet_producers.http.loop import ChannelLoop
from toolfleet_producers.http.poster import Poster
from toolfleet_producers.pending_requests import FIRST_PAUSE
from toolfleet_producers.replies import value_or_raise
from toolfleet_producers.rpc_channel import CLOSED, encoded, new_future, wake_callers

_CLOSE_SECONDS = 5.0


class HttpChannel:
    """A `Channel`. One thread does all of its I/O, so a caller never touches a socket."""

    def __init__(self, endpoint: Endpoint, patience: float) -> None:
        self._name = secrets.token_hex(8)
        self._ids = itertools.count()
        self._poster = Poster(endpoint, patience)
        self._loop = ChannelLoop()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="toolfleet-http", daemon=True)
        self._thread.start()

    def new_id(self) -> str:
        return f"{self._name}-{next(self._ids)}"

    def request(
        self,
        request: Request | TakeDeliveries,
        is_final: Goal = ANY_REPLY,
        timeout: float | None = None,
        accepted: bool = False,
        pause: float = FIRST_PAUSE,
    ) -> Awaitable[Reply]:
        payload, (future, timer), now = encoded(request), new_future(timeout), time.monotonic()
        pending = HttpRequest(request.id, payload, is_final, future, now, now, pause, accepted, timer=timer)
        pending.until, pending.is_turn, pending.waiting_since = is_final.until, isinstance(request, Submit), now
        self._hand_over(pending, is_awaited=True)
        return future

    def send(self, request: Request) -> None:
        unawaited, now = BlockingFuture[Reply](None), time.monotonic()
        pending = HttpRequest(request.id, encoded(request), ANY_REPLY, unawaited, now, now, FIRST_PAUSE, False)
        pending.waiting_since = now
        self._hand_over(pending, is_awaited=False)

    def close(self) -> None:
        self._closed = True
        self._loop.call_soon_threadsafe(self._poster.close)
        self._thread.join(_CLOSE_SECONDS)

    def _hand_over(self, pending: HttpRequest, is_awaited: bool) -> None:
        try:
            self._loop.call_soon_threadsafe(self._poster.add, pending, is_awaited)
        except RuntimeError:  # the loop has closed
            self._closed = True
        if self._closed:  # looked at afterwards, since `close` may have overtaken the request
            wake_callers([(pending, FleetError(CLOSED))])

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._poster.run())


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self.fleet = endpoint.fleet
        self._endpoint = endpoint

    def require_reachable(self) -> None:
        """Every process can reach a server."""

    def open(self, patience: float) -> Channel:
        return HttpChannel(self._endpoint, patience)

    async def deliveries(self, channel: Callable[[], Channel], reply_queue: str) -> AsyncGenerator[Delivery, None]:
        while True:
            opened = channel()
            assert isinstance(opened, HttpChannel)
            request = TakeDeliveries(id=opened.new_id(), reply_queue=slug(reply_queue, "reply queue"))
            reply = await opened.request(request, accepted=True)
            for delivery in value_or_raise(reply, reply.deliveries):
                yield delivery
