"""Passing one post's requests on to the workers, and their replies back. Nothing is kept once the post has ended."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, NamedTuple

from fastapi.concurrency import run_in_threadpool
from pydantic import Field, TypeAdapter, ValidationError

from toolfleet_contracts import ConfigurationError, FleetError, FleetUnavailable, InvalidRequest, ResultTimeout
from toolfleet_contracts import messages as wire
from toolfleet_contracts.http_messages import HEARTBEAT_SECONDS, Frame, Message, TakeDeliveries
from toolfleet_contracts.messages import Failure, Reply
from toolfleet_contracts.text import digest
from toolfleet_producers.event_stream import EventStream
from toolfleet_producers.goals import Goal, still_open
from toolfleet_producers.pending_requests import FIRST_PAUSE
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.lifecycle.notices import kept_queue
from toolfleet_workers.observing.exceptions import describe
from toolfleet_workers.server.access import Access
from toolfleet_workers.server.api.permits import require_permit
from toolfleet_workers.server.waiting import DueResults
from toolfleet_workers.service.reply_queues import ReplyQueue

log = logging.getLogger("toolfleet.server")

#: A response ends after this many seconds, so that its token is checked again and a server can stop in time.
LONGEST_POST = 20.0
_CALL_POLL_SECONDS = 0.2

_Relayed = wire.Request | TakeDeliveries
_REQUEST: TypeAdapter[_Relayed] = TypeAdapter(Annotated[_Relayed, Field(discriminator="kind")])


class _Permitted(NamedTuple):
    message: Message
    request: _Relayed


class Relay:
    def __init__(self, access: Access, due_results: DueResults) -> None:
        self._access = access
        self._due_results = due_results
        self._backend = access.backend
        self._permitted: list[_Permitted] = []
        self._known: list[Frame] = []
        self._frames: asyncio.Queue[Frame] = asyncio.Queue()

    def prepare(self, messages: Sequence[Message]) -> None:
        """Checks the requests against the token. It blocks.

        Receipts are dealt with here, so that a reader is not given again what it acknowledges in the same post.
        """
        # The gate has counted the post as one request.
        granted, retry_after = self._access.spend(len(messages) - 1)
        self._known += [Frame(id=message.id, retry_after=retry_after) for message in messages[granted + 1 :]]
        for message in messages[: granted + 1]:
            try:
                request = _parse(message.request)
                require_permit(self._access, request)
            except FleetError as error:
                self._known.append(_refusal(message, error))
                continue
            if isinstance(request, wire.Received):
                self._reply_queue(request.reply_queue).receive(request.deliveries)
                self._known.append(_frame(message, Reply(id=message.id)))
            else:
                self._adapt(message, request)
                self._permitted.append(_Permitted(message, request))

    async def stream(self) -> AsyncIterator[str]:
        """Yields server-sent events until each request has had its last."""
        end_at, unfinished = time.monotonic() + LONGEST_POST, len(self._permitted)
        tasks = [asyncio.create_task(self._serve(*each, end_at)) for each in self._permitted]
        try:
            if self._known:
                yield _as_events(self._known)
            while unfinished:
                ready = []
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        ready.append(await self._frames.get())
                ready += [self._frames.get_nowait() for _ in range(self._frames.qsize())]
                unfinished -= sum(frame.last for frame in ready)
                yield _as_events(ready) or ":\n\n"
        finally:
            for task in tasks:
                task.cancel()

    def _adapt(self, message: Message, request: _Relayed) -> None:
        # Every replica makes the same id, by which a worker knows a resent turn. No other token can make that id.
        kind = wire.FOLLOWER if isinstance(request, wire.GetEvents) else ""
        request.id = kind + digest(self._access.token.id, message.id)
        if isinstance(request, wire.Submit) and request.reply_queue:
            request.reply_queue = kept_queue(request.reply_queue)
        if isinstance(request, wire.ByApprover):
            self._backend.approval_signatures.sign(request, time.time())

    async def _serve(self, message: Message, request: _Relayed, end_at: float) -> None:
        last = Frame(id=message.id)  # without a reply, the client posts the request again
        try:
            if isinstance(request, TakeDeliveries):
                last = await self._take_deliveries(message, request, end_at)
            else:
                last = _frame(message, await self._ask_workers(message, request, end_at))
        except ResultTimeout:
            pass
        except (FleetUnavailable, LedgerUnavailable) as error:
            log.warning("%s", error)  # it names servers, which is for operators and not for callers
        except FleetError as error:
            last = _refusal(message, error)
        except Exception as error:
            log.error("A request failed\n%s", describe(error, self._backend.settings.log_exception_text))
            last = _refusal(message, FleetError("The server failed on this request; see its log."))
        self._frames.put_nowait(last)

    async def _ask_workers(self, message: Message, request: wire.Request, end_at: float) -> Reply:
        events = None
        if isinstance(request, wire.GetEvents):
            events = EventStream(request.after, still_open(message.until or "decided"))
        goal = _Forwarding(message, events, self._frames)
        pause = _CALL_POLL_SECONDS if isinstance(request, wire.GetCall) else FIRST_PAUSE
        return await self._backend.client.channel.request(request, goal, end_at - time.monotonic(), pause=pause)

    async def _take_deliveries(self, message: Message, request: TakeDeliveries, end_at: float) -> Frame:
        queue, began_at = self._reply_queue(request.reply_queue), time.monotonic()
        while time.monotonic() < end_at:
            if found := await run_in_threadpool(queue.take, self._backend.settings.lease_seconds):
                return _frame(message, Reply(id=message.id, deliveries=found))
            await self._due_results.wait(queue.reader, began_at, end_at)
        return Frame(id=message.id)

    def _reply_queue(self, name: str) -> ReplyQueue:
        return ReplyQueue(self._backend.database, self._backend.registry.name, self._access.caller, name)


class _Forwarding(Goal):
    """Passes on the replies that say "not yet", from which a client learns that the ledger has its turn."""

    def __init__(self, message: Message, events: EventStream | None, frames: asyncio.Queue[Frame]) -> None:
        super().__init__(message.until, events)
        self._id = message.id
        self._frames = frames
        self._loop = asyncio.get_running_loop()

    def __call__(self, reply: Reply) -> bool:
        if super().__call__(reply):
            return True
        frame = Frame(id=self._id, reply=reply.model_copy(update={"id": self._id}), last=False)
        with contextlib.suppress(RuntimeError):  # this runs on the listener's thread, and the loop may have closed
            self._loop.call_soon_threadsafe(self._frames.put_nowait, frame)
        return False


def _parse(text: str) -> _Relayed:
    try:
        return _REQUEST.validate_json(text)
    except ValidationError as error:
        faults = error.errors(include_input=False)[:10]
        told = "; ".join(f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}"[:500] for fault in faults)
        raise InvalidRequest(told) from None


def _frame(message: Message, reply: Reply) -> Frame:
    reply.id = message.id
    return Frame(id=message.id, reply=reply)


def _refusal(message: Message, error: FleetError) -> Frame:
    if isinstance(error, ConfigurationError):  # it is about the server's settings, such as its keys
        log.error("%s", error)
        error = ConfigurationError("The server's settings do not fit the fleet's; its log says how.")
    return _frame(message, Reply(id=message.id, failure=Failure.of(error)))


def _as_events(frames: Sequence[Frame]) -> str:
    return "".join(f"data: {frame.model_dump_json(exclude_defaults=True)}\n\n" for frame in frames)
