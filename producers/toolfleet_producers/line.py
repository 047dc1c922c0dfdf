"""Requests and their replies, over a broker that may lose, repeat and reorder both.

A request is published again, with back-off, until a worker answers. While the answer is "not yet",
the line keeps asking, so a lost reply costs only time.
"""

import asyncio
import contextlib
import itertools
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

from toolfleet_contracts import FleetError, FleetUnavailable, ResultTimeout, TurnTooLarge
from toolfleet_contracts.messages import REQUEST, REQUESTS_TASK, Header, Reply, Request, Submit, Watch
from toolfleet_producers.broker import Broker, Listener, Publisher, envelope
from toolfleet_producers.waiting import FIRST_PAUSE, Pending, Waiting

#: Every request is answered, so this much silence after asking suggests a dead connection.
SILENCE = 8.0
_REVIEW_EVERY = 0.1
_CLOSED = "The client was closed. Turns that the fleet has accepted go on."

Answers = list[tuple[Pending, Reply | Exception]]


class Line:
    """Safe to use from any thread and any event loop."""

    def __init__(self, broker: Broker, patience: float) -> None:
        self._broker = broker
        self._name = secrets.token_hex(8)
        self._header = Header(reply_to=self._name)
        self._intake = broker.intake()
        self._ids = itertools.count()
        self._waiting = Waiting(patience)
        self._heard_at = 0.0
        self._listening = False
        self._closed = threading.Event()
        self._publisher = Publisher(broker)
        self._listener = Listener(broker, broker.replies(self._name), self._receive, self._on_listening)
        threading.Thread(target=self._keep_asking, name="toolfleet-line", daemon=True).start()

    def new_id(self) -> str:
        return f"{self._name}-{next(self._ids)}"

    def ask(
        self,
        request: Request,
        enough: Callable[[Reply], bool] = lambda _: True,
        timeout: float | None = None,
        accepted: bool = False,
        pause: float = FIRST_PAUSE,
    ) -> Awaitable[Reply]:
        """The first reply that is `enough` or a failure. `accepted`: the ledger is known to have the turn."""
        payload = request.model_dump_json(exclude_none=True)
        if not envelope.fits(payload):
            raise TurnTooLarge(f"Encoded, the turn is over a message's {envelope.MAX_MESSAGE_BYTES} bytes.")
        now, loop = time.monotonic(), asyncio.get_running_loop()
        pending = Pending(request.id, payload, enough, loop.create_future(), now, now + pause, pause, accepted)
        if timeout is not None:
            pending.timer = loop.call_later(timeout, _time_out, pending.future)
        self._waiting.by_id[request.id] = pending
        if self._closed.is_set():
            _resolve([(pending, FleetError(_CLOSED))])
        # Until the reply queue exists, RabbitMQ would drop the reply.
        elif self._listening:
            self._publisher.send(self._intake, REQUESTS_TASK, [payload], self._header)
        return pending.future

    def tell(self, request: Request) -> None:
        """Publish once, and wait for nothing."""
        self._publisher.send(self._intake, REQUESTS_TASK, [request.model_dump_json()])

    def close(self) -> None:
        self._closed.set()
        closed = FleetError(_CLOSED)
        _finish([(pending, closed) for pending in self._waiting.all()])
        self._publisher.close()
        self._listener.close()

    def _on_listening(self) -> None:
        self._listening = True
        self._send_again([pending for pending in self._waiting.all() if not pending.future.done()])

    def _receive(self, body: bytes | str) -> None:
        self._heard_at = now = time.monotonic()
        replies = [Reply.model_validate_json(payload) for payload in envelope.unwrap(body)[1]]
        _finish([(pending, reply) for reply in replies if (pending := self._waiting.hear(reply, now))])

    def _keep_asking(self) -> None:
        unanswered_since = None
        while not self._closed.wait(_REVIEW_EVERY):
            now = time.monotonic()
            overdue, hopeless = self._waiting.review(now)
            _finish([(pending, self._unavailable()) for pending in hopeless])
            if self._listening:
                self._send_again(overdue)
            if now - self._heard_at < FIRST_PAUSE or not self._waiting.by_id:
                unanswered_since = None
            elif overdue and unanswered_since is None:
                unanswered_since = now
            elif unanswered_since and now - unanswered_since > SILENCE:
                unanswered_since = None
                self._listener.reconnect()

    def _send_again(self, overdue: list[Pending]) -> None:
        now = time.monotonic()
        for pending in overdue:
            self._waiting.back_off(pending, now)
        if overdue:
            self._publisher.send(self._intake, REQUESTS_TASK, list(map(_second_asking, overdue)), self._header)

    def _unavailable(self) -> FleetUnavailable:
        cause = (
            f"No worker answered on {self._intake.name} at {self._broker.location}. "
            "Is `toolfleet worker` running, with its ledger in reach? Are the workers far behind?"
            if self._listening and not self._publisher.trouble
            else f"Cannot reach the broker at {self._broker.location}. Is it up? Are the credentials right?"
        )
        return FleetUnavailable(f"{cause} The request may still be carried out: send it again unchanged.")


def _second_asking(pending: Pending) -> str:
    """A turn is sent with a request for confirmation until a worker has it, and is then only watched."""
    request = REQUEST.validate_json(pending.payload)
    if isinstance(request, Submit):
        if pending.answered:
            request = Watch(**{name: getattr(request, name) for name in Watch.model_fields if name != "kind"})
        else:
            request.confirm = True
        pending.payload = request.model_dump_json(exclude_none=True)
    return pending.payload


def _time_out(future: asyncio.Future[Reply]) -> None:
    if not future.done():
        late = "The results are not ready. Nothing was cancelled: wait or send the turn again."
        future.set_exception(ResultTimeout(late))


def _finish(finished: Answers) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, Answers] = defaultdict(list)
    for answer in finished:
        by_loop[answer[0].future.get_loop()].append(answer)
    for loop, answers in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
            loop.call_soon_threadsafe(_resolve, answers)


def _resolve(answers: Answers) -> None:
    for pending, answer in answers:
        if pending.timer:
            pending.timer.cancel()
        if pending.future.done():
            continue
        if isinstance(answer, Exception):
            pending.future.set_exception(answer)
        else:
            pending.future.set_result(answer)
