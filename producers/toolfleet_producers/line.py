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
from collections.abc import Callable
from dataclasses import dataclass

from toolfleet_contracts import FleetError, FleetUnavailable, ResultTimeout, TurnTooLarge
from toolfleet_contracts.messages import REQUESTS_TASK, Header, Reply, Request, Submit, Watch
from toolfleet_contracts.text import chance
from toolfleet_producers.broker import Broker, Listener, Publisher, envelope

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 5.0
#: Every request is answered, so this much silence after asking suggests a dead connection.
SILENCE = 8.0


@dataclass(slots=True)
class _Pending:
    request: Request
    enough: Callable[[Reply], bool]
    future: asyncio.Future[Reply]
    asked_at: float
    again_at: float
    pause: float
    #: Whether a worker is known to have it; and whether one has replied to this very request.
    answered: bool
    heard: bool = False
    revision: int = 0


class Line:
    """Safe to use from any thread and any event loop."""

    def __init__(self, broker: Broker, patience: float) -> None:
        self._broker = broker
        self._patience = patience
        self._name = secrets.token_hex(8)
        self._header = Header(reply_to=self._name)
        self._intake = broker.intake()
        self._ids = itertools.count()
        self._pending: dict[str, _Pending] = {}
        #: When the last reply came, and the last that was its request's first.
        self._heard_at = self._moved_at = 0.0
        #: When the newest request that has been answered was first sent.
        self._answered_up_to = 0.0
        self._listening = False
        self._closed = threading.Event()
        self._publisher = Publisher(broker)
        self._listener = Listener(broker, broker.replies(self._name), self._receive, self._on_listening)
        threading.Thread(target=self._keep_asking, name="toolfleet-line", daemon=True).start()

    def new_id(self) -> str:
        return f"{self._name}-{next(self._ids)}"

    async def ask(
        self,
        request: Request,
        enough: Callable[[Reply], bool] = lambda _: True,
        timeout: float | None = None,
        accepted: bool = False,
        pause: float = FIRST_PAUSE,
    ) -> Reply:
        """The first reply that is `enough` or a failure. `accepted`: the ledger is known to have the turn."""
        payload = request.model_dump_json(exclude_none=True)
        if not envelope.fits(payload):
            raise TurnTooLarge(f"Encoded, the turn is over a message's {envelope.MAX_MESSAGE_BYTES} bytes.")
        now, loop = time.monotonic(), asyncio.get_running_loop()
        pending = _Pending(request, enough, loop.create_future(), now, now + pause, pause, accepted)
        self._pending[request.id] = pending
        timer = None if timeout is None else loop.call_later(timeout, self._time_out, pending)
        try:
            # Until the reply queue exists, RabbitMQ would drop the reply.
            if self._listening:
                self._publisher.send(self._intake, REQUESTS_TASK, [payload], self._header)
            return await pending.future
        finally:
            self._pending.pop(request.id, None)
            if timer:
                timer.cancel()

    def tell(self, request: Request) -> None:
        """Publish once, and wait for nothing."""
        self._publisher.send(self._intake, REQUESTS_TASK, [request.model_dump_json()])

    def close(self) -> None:
        self._closed.set()
        closed = FleetError("The client was closed. Turns that the fleet has accepted go on.")
        self._finish([(pending, closed) for pending in self._pending.copy().values()])
        self._publisher.close()
        self._listener.close()

    def _on_listening(self) -> None:
        self._listening = True
        self._send_again(list(self._pending.copy().values()))

    def _receive(self, body: bytes | str) -> None:
        self._heard_at = time.monotonic()
        finished: list[tuple[_Pending, Reply | Exception]] = []
        for payload in envelope.unwrap(body)[1]:
            reply = Reply.model_validate_json(payload)
            if not (pending := self._pending.get(reply.id)):
                continue
            if not pending.heard:
                self._moved_at = self._heard_at
            pending.answered = pending.heard = True
            self._answered_up_to = max(self._answered_up_to, pending.asked_at)
            if reply.report and not reply.failure:
                if reply.report.revision < pending.revision:
                    continue
                pending.revision = reply.report.revision
            if reply.failure or pending.enough(reply):
                finished.append((pending, reply))
        self._finish(finished)

    def _keep_asking(self) -> None:
        unanswered_since = None
        while not self._closed.wait(0.1):
            now = time.monotonic()
            # While replies to earlier requests still come in, later ones are only queued behind them.
            moving = now - self._moved_at < FIRST_PAUSE
            overdue = [
                pending
                for pending in self._pending.copy().values()
                if pending.again_at <= now and not (moving and pending.asked_at > self._answered_up_to)
            ]
            self._finish([(pending, self._unavailable()) for pending in overdue if self._hopeless(pending, now)])
            if self._listening:
                self._send_again([pending for pending in overdue if not self._hopeless(pending, now)])
            if now - self._heard_at < FIRST_PAUSE or not self._pending:
                unanswered_since = None
            elif overdue and unanswered_since is None:
                unanswered_since = now
            elif unanswered_since and now - unanswered_since > SILENCE:
                unanswered_since = None
                self._listener.reconnect()

    def _hopeless(self, pending: _Pending, now: float) -> bool:
        last_sign = max(pending.asked_at, self._moved_at if pending.asked_at > self._answered_up_to else 0)
        return not pending.answered and now - last_sign >= self._patience

    def _send_again(self, overdue: list[_Pending]) -> None:
        now, payloads = time.monotonic(), []
        for pending in overdue:
            request = pending.request
            if isinstance(request, Submit):
                if pending.answered:
                    request = Watch(**{name: getattr(request, name) for name in Watch.model_fields if name != "kind"})
                else:
                    request = request.model_copy(update={"confirm": True})
            payloads.append(request.model_dump_json())
            pending.again_at = now + min(pending.pause * chance.uniform(1, 1.5), self._patience)
            pending.pause = min(pending.pause * 1.5, LONGEST_PAUSE)
        if payloads:
            self._publisher.send(self._intake, REQUESTS_TASK, payloads, self._header)

    def _unavailable(self) -> FleetUnavailable:
        cause = (
            f"No worker answered on {self._intake.name} at {self._broker.location}. "
            "Is `toolfleet worker` running, with its ledger in reach?"
            if self._listening and not self._publisher.trouble
            else f"Cannot reach the broker at {self._broker.location}. Is it up? Are the credentials right?"
        )
        return FleetUnavailable(f"{cause} The request may still be carried out: send it again unchanged.")

    def _time_out(self, pending: _Pending) -> None:
        late = ResultTimeout("The results are not ready. Nothing was cancelled: wait or send the turn again.")
        _resolve([(pending, late)])

    def _finish(self, finished: list[tuple[_Pending, Reply | Exception]]) -> None:
        by_loop = defaultdict(list)
        for pending, answer in finished:
            by_loop[pending.future.get_loop()].append((pending, answer))
        for loop, answers in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(_resolve, answers)


def _resolve(answers: list[tuple[_Pending, Reply | Exception]]) -> None:
    for pending, answer in answers:
        if pending.future.done():
            continue
        if isinstance(answer, Exception):
            pending.future.set_exception(answer)
        else:
            pending.future.set_result(answer)
