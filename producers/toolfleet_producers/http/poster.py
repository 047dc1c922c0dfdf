"""Posting requests until each is answered. All of this runs on one event loop.

Requests that are ready together share a post, whose response brings each reply as it comes. A post never waits for a
connection. So that waiting turns do not hold one each, posts in which only a few still wait are merged.
"""

import asyncio
import contextlib
import logging
import time

import orjson

from toolfleet_contracts import FleetError, FleetUnavailable, TurnTooLarge
from toolfleet_contracts.http_messages import Frame
from toolfleet_contracts.messages import Reply
from toolfleet_contracts.text import chance
from toolfleet_producers.http import responses
from toolfleet_producers.http.backlog import Backlog, HttpRequest
from toolfleet_producers.http.endpoint import Endpoint
from toolfleet_producers.http.responses import Setback
from toolfleet_producers.pending_requests import FIRST_PAUSE, LONGEST_PAUSE
from toolfleet_producers.rpc_channel import CLOSED, payload_to_resend, wake_callers
from toolfleet_producers.tracing import stop_tracing

log = logging.getLogger("toolfleet.http")

_REVIEW_SECONDS = 0.1
_FIRST_BACKOFF = 0.1
#: Once more posts than this each hold fewer waiting requests than this, they are merged.
MAX_SPARSE_POSTS = 16
#: How long closing waits for the requests that no caller waits for, such as receipts.
_FLUSH_SECONDS = 2.0

#: The requests that a post's response may yet answer, by id.
_Post = dict[str, HttpRequest]


class Poster:
    def __init__(self, endpoint: Endpoint, patience: float) -> None:
        self._endpoint = endpoint
        self._http = endpoint.connect()
        self._backlog = Backlog(patience)
        self._longest_backoff = min(LONGEST_PAUSE, patience / 4)
        self._posts: dict[asyncio.Task[None], _Post] = {}
        #: The posts whose response has begun. To cancel any other might keep its requests from the server.
        self._arrived: set[asyncio.Task[None] | None] = set()
        self._awaited_by_nobody: set[HttpRequest] = set()
        self._wake = asyncio.Event()
        self._close_by: float | None = None
        self._has_worked = False
        #: Why posts are failing, if they are; the next back-off; and the time before which nothing is posted.
        self._trouble: Setback | None = None
        self._backoff = _FIRST_BACKOFF
        self._resume_at = 0.0

    def add(self, request: HttpRequest, is_awaited: bool) -> None:
        self._backlog.add(request)
        if not is_awaited:
            self._awaited_by_nobody.add(request)
        self._wake.set()

    def close(self) -> None:
        for request in self._backlog.open - self._awaited_by_nobody:
            self._end(request, FleetError(CLOSED))
        self._close_by = time.monotonic() + _FLUSH_SECONDS
        self._wake.set()

    async def run(self) -> None:
        """Returns some time after `close`."""
        review_at = 0.0
        while self._close_by is None or (self._backlog.open and time.monotonic() < self._close_by):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REVIEW_SECONDS if self._backlog.open or self._posts else None):
                    await self._wake.wait()
            self._wake.clear()
            if (now := time.monotonic()) >= review_at:
                review_at = now + _REVIEW_SECONDS / 2
                self._review(now)
            for batch in self._backlog.take_due(now) if now >= self._resume_at else ():
                post = {request.id: request for request in batch}
                task = asyncio.create_task(self._post(post, self._body_of(batch, now)))
                self._posts[task] = post
                task.add_done_callback(self._after_post)
        for task in self._posts:
            task.cancel()
        await asyncio.gather(*self._posts, return_exceptions=True)
        await self._http.aclose()

    def _review(self, now: float) -> None:
        for request in self._backlog.review(now):
            self._end(request, self._unavailable())
        sparse = []
        for task, post in self._posts.items():
            waiting = self._backlog.open.intersection(post.values())
            # An empty post is about to end, and its connection can be used again.
            if post and not waiting and task in self._arrived:
                task.cancel()
            elif 0 < len(waiting) < MAX_SPARSE_POSTS and all(_is_slow(request, now) for request in waiting):
                sparse.append(task)
        for task in sparse if len(sparse) > MAX_SPARSE_POSTS else ():
            post = self._posts[task]
            while post:
                self._backlog.put_back(post.popitem()[1], now)
            task.cancel()

    def _body_of(self, batch: list[HttpRequest], now: float) -> bytes:
        for request in batch:
            if request.is_turn and request.posted_at is not None:
                payload_to_resend(request)
            request.posted_at, request.throttled = now, False
        messages = [{"id": request.id, "request": request.payload, "until": request.until} for request in batch]
        return orjson.dumps({"fleet": self._endpoint.fleet, "messages": messages})

    async def _post(self, post: _Post, body: bytes) -> None:
        stop_tracing()  # each time, since the application may set Sentry up after this thread has started
        try:
            async with self._http.stream("POST", self._endpoint.url, content=body) as response:
                if not responses.has_frames(response):
                    self._set_back(post, await responses.setback_of(response, self._has_worked))
                    return
                if self._trouble and not self._trouble.is_rate:
                    log.info("Can use %s again.", self._endpoint.location)
                self._has_worked, self._trouble, self._backoff = True, None, _FIRST_BACKOFF
                self._arrived.add(asyncio.current_task())
                async for frame in responses.frames(response):
                    self._receive(post, frame)
        except Exception as error:
            self._set_back(post, responses.setback_of_error(error, self._has_worked))

    def _after_post(self, task: asyncio.Task[None]) -> None:
        self._arrived.discard(task)
        for request in self._posts.pop(task).values():
            self._post_after_pause(request)

    def _receive(self, post: _Post, frame: Frame) -> None:
        request, now = post.pop(frame.id, None) if frame.last else post.get(frame.id), time.monotonic()
        if request is None or request not in self._backlog.open:
            return
        if frame.reply and self._backlog.is_answered_by(request, frame.reply, now):
            self._end(request, frame.reply)
        elif frame.retry_after is not None:
            self._set_back({frame.id: request}, Setback("the token is over its rate.", None, frame.retry_after, True))
        elif frame.last:
            self._post_after_pause(request)

    def _post_after_pause(self, request: HttpRequest) -> None:
        self._backlog.put_back(request, (request.posted_at or 0) + request.pause)

    def _set_back(self, post: _Post, setback: Setback) -> None:
        """Fails a post's requests, or has them posted again without losing their place."""
        requests, now = list(post.values()), time.monotonic()
        post.clear()
        for request in requests:
            if setback.error is TurnTooLarge and len(requests) > 1:
                request.alone = True
            elif setback.error:
                self._end(request, setback.error(self._told(setback)))
            request.throttled = setback.is_rate
            self._backlog.put_back(request, request.resend_at)
        if setback.error:
            return
        if not setback.is_rate and not (self._trouble and self._trouble.cause == setback.cause):
            log.warning("%s", self._told(setback))
        self._trouble = setback
        if now >= self._resume_at:  # posts that fail together count once
            self._resume_at = now + self._backoff * chance.uniform(1, 1.5)
            self._backoff = min(self._backoff * 2, self._longest_backoff)
        if setback.retry_after:
            self._resume_at = max(self._resume_at, now + setback.retry_after + chance.uniform(0, _FIRST_BACKOFF))

    def _end(self, request: HttpRequest, outcome: Reply | Exception) -> None:
        self._backlog.remove(request)
        self._awaited_by_nobody.discard(request)
        wake_callers([(request, outcome)])

    def _told(self, setback: Setback) -> str:
        return f"Cannot use {self._endpoint.location}: {setback.cause}"

    def _unavailable(self) -> FleetUnavailable:
        cause = (
            self._told(self._trouble)
            if self._trouble
            else f"No worker answered through {self._endpoint.location}. "
            "Is `toolfleet worker` running, with its ledger in reach? Are the workers far behind?"
            if self._has_worked
            else self._told(Setback("it does not answer."))
        )
        return FleetUnavailable(f"{cause} The request may still be carried out: send it again unchanged.")


def _is_slow(request: HttpRequest, now: float) -> bool:
    """Whether it only waits for a turn that the ledger has, and for long enough to be worth posting again."""
    return request.accepted and now - (request.posted_at or now) > FIRST_PAUSE
