"""Requests and their replies, over a broker that may lose, repeat and reorder both.

A request is resent, with back-off, until a worker answers. While the answer is "not yet" it is still
resent now and then, so a lost reply costs only time. Nothing is resent to a queue that no worker reads,
since the request is still in it.
"""

import asyncio
import contextlib
import itertools
import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

from toolfleet_contracts import ConfigurationError, FleetError, FleetUnavailable, TurnTooLarge
from toolfleet_contracts.messages import REQUEST, REQUESTS_TASK, Asked, Header, Reply, Request, Submit, Watch
from toolfleet_producers.blocking import BlockingFuture, is_blocking, result_timeout
from toolfleet_producers.broker import Broker, Listener, Publisher, envelope, sealing
from toolfleet_producers.broker.unread import UnreadQueues
from toolfleet_producers.encryption import VARIABLE, Undecryptable
from toolfleet_producers.pending_requests import FIRST_PAUSE, PendingRequest, PendingRequests, ReplyFuture

#: Workers answer every request, so this many seconds without any reply suggest that the connection is dead.
RECONNECT_AFTER_SECONDS = 8.0
_REVIEW_SECONDS = 0.1
#: After this many seconds without a reply, the workers may have gone.
_WORKERS_SEEN_SECONDS = 10.0
#: For this long after a worker has shown that it has other keys, another worker may yet answer.
_OTHER_KEYS_SECONDS = 2.0
CLOSED = "The client was closed. Turns that the fleet has accepted go on."

_LoopOutcome = tuple[asyncio.Future[Reply], asyncio.TimerHandle | None, Reply | Exception]


class RpcChannel:
    """Safe to use from any thread and any event loop.

    A request goes from the caller to the publisher's thread, and its reply from the listener's thread back to
    the caller. A third thread resends overdue requests. The caller never touches a socket, so a silent broker
    cannot hold it past its timeout, and a Ctrl-C cannot leave a message half written.
    """

    def __init__(self, broker: Broker, patience: float) -> None:
        self._broker = broker
        self._reply_queue = secrets.token_hex(8)
        self._header = Header(reply_to=self._reply_queue)
        self._intake = broker.intake()
        self._ids = itertools.count()
        self._pending = PendingRequests(patience)
        self._last_reply_at = self._last_resend_at = -math.inf
        self._listening = self._all_overdue = False
        self._unread = UnreadQueues(broker)
        #: Whether a worker reads the intake queue, and until when that answer holds.
        self._intake_is_read = (False, -math.inf)
        #: Since when workers have only shown that they have other keys, and how.
        self._other_keys: tuple[float, str] | None = None
        self._replies = broker.replies(self._reply_queue)
        self._closed = threading.Event()
        self._publisher = Publisher(broker)
        self._listener = Listener(broker, self._replies, self._receive, self._on_listening)
        threading.Thread(target=self._resend_until_closed, name="toolfleet-resender", daemon=True).start()

    def new_id(self) -> str:
        return f"{self._reply_queue}-{next(self._ids)}"

    def request(
        self,
        request: Request,
        is_final: Callable[[Reply], bool] = lambda _: True,
        timeout: float | None = None,
        accepted: bool = False,
        pause: float = FIRST_PAUSE,
    ) -> Awaitable[Reply]:
        """Publish a request, and wait for its first reply that is a failure or passes `is_final`.

        accepted: the ledger is known to have the turn, so keep waiting even while no worker answers.
        pause: the seconds before the request is first resent.
        """
        payload = encoded(request)
        future, timer = new_future(timeout)
        now = time.monotonic()
        pending = PendingRequest(request.id, payload, is_final, future, now, now + pause, pause, accepted, timer=timer)
        self._pending.by_id[request.id] = pending
        if self._closed.is_set():
            wake_callers([(pending, FleetError(CLOSED))])
        # RabbitMQ drops a reply whose queue does not exist yet, so until then `_on_listening` does the publishing.
        elif self._listening:
            self._publisher.send(self._intake, REQUESTS_TASK, [payload], self._header)
        return pending.future

    def send(self, request: Request) -> None:
        """Publish a request once, and expect no reply."""
        self._publisher.send(self._intake, REQUESTS_TASK, [request.model_dump_json()])

    def close(self) -> None:
        self._closed.set()
        wake_callers([(pending, FleetError(CLOSED)) for pending in self._pending.all()])
        self._publisher.close()
        self._listener.close()

    def _on_listening(self) -> None:
        if self._listening:  # replies may have been lost with the last connection
            self._all_overdue = True
        else:
            self._listening = True
            self._resend(self._pending.all())

    def _receive(self, body: bytes | str) -> None:
        now = time.monotonic()
        try:
            if not (payloads := envelope.unwrap(sealing.unseal(self._broker.keyring, self._replies.name, body))[1]):
                raise Undecryptable("A worker cannot decrypt this client's messages.")
        except Undecryptable as error:
            self._other_keys = self._other_keys or (now, str(error))
            return
        self._last_reply_at, self._other_keys = now, None
        replies = [Reply.model_validate_json(payload) for payload in payloads]
        wake_callers([(pending, reply) for reply in replies if (pending := self._pending.record_reply(reply, now))])

    def _resend_until_closed(self) -> None:
        unanswered_since = None
        while not self._closed.wait(_REVIEW_SECONDS):
            now = time.monotonic()
            overdue, expired = self._pending.review(now)
            wake_callers([(pending, self._unavailable()) for pending in expired])
            if (other_keys := self._other_keys) and now - other_keys[0] > _OTHER_KEYS_SECONDS:
                self._other_keys = None
                wake_callers([(pending, _other_keys(other_keys[1])) for pending in self._pending.all()])
            if self._listening and (overdue or self._all_overdue) and self._worth_resending(now):
                all_overdue, self._all_overdue, self._last_resend_at = self._all_overdue, False, now
                self._resend(self._pending.all() if all_overdue else overdue)
            if now - self._last_reply_at < FIRST_PAUSE or not self._pending.by_id:
                unanswered_since = None
            elif overdue and unanswered_since is None:
                unanswered_since = now
            elif unanswered_since and now - unanswered_since > RECONNECT_AFTER_SECONDS:
                unanswered_since = None
                self._listener.reconnect()

    def _worth_resending(self, now: float) -> bool:
        """Whether a worker would get what is resent. Unless replies show that, the broker is asked."""
        answered_last_time = self._last_reply_at > self._last_resend_at
        if now - self._last_reply_at < (_WORKERS_SEEN_SECONDS if answered_last_time else FIRST_PAUSE):
            return True
        is_read, until = self._intake_is_read
        if now < until:
            return is_read
        self._intake_is_read = (False, math.inf)
        # On a thread, so that a silent broker does not delay the callers whose patience runs out.
        threading.Thread(target=self._look_at_intake, name="toolfleet-intake-check", daemon=True).start()
        return False

    def _look_at_intake(self) -> None:
        is_read = not self._unread.is_unread(self._intake)
        self._intake_is_read = (is_read, time.monotonic() + FIRST_PAUSE / 2)

    def _resend(self, requests: list[PendingRequest]) -> None:
        now, overdue = time.monotonic(), [pending for pending in requests if not pending.future.done()]
        for pending in overdue:
            self._pending.back_off(pending, now)
        if overdue:
            self._publisher.send(self._intake, REQUESTS_TASK, list(map(payload_to_resend, overdue)), self._header)

    def _unavailable(self) -> FleetUnavailable:
        trouble = self._publisher.trouble or self._listener.trouble
        cause = (
            f"No worker answered on {self._intake.name} at {self._broker.location}. "
            "Is `toolfleet worker` running, with its ledger in reach? Are the workers far behind?"
            if self._listening and not trouble
            else f"Cannot reach the broker at {self._broker.location} ({trouble or 'it does not answer'})."
        )
        return FleetUnavailable(f"{cause} The request may still be carried out: send it again unchanged.")


def _other_keys(cause: str) -> ConfigurationError:
    return ConfigurationError(
        f"This client and the workers have different keys. {cause} Give both the same {VARIABLE}, "
        "and send the request again unchanged."
    )


def payload_to_resend(pending: PendingRequest) -> str:
    """The payload to resend. A `Submit` asks for confirmation until a worker has it, and then becomes a `Watch`."""
    request = REQUEST.validate_json(pending.payload)
    if isinstance(request, Submit):
        if pending.accepted:
            request = Watch(**{name: getattr(request, name) for name in Watch.model_fields if name != "kind"})
        else:
            request.confirm = True
        pending.payload = request.model_dump_json(exclude_none=True)
    return pending.payload


def encoded(request: Asked) -> str:
    payload = request.model_dump_json(exclude_none=True)
    if not envelope.fits(payload):
        raise TurnTooLarge(f"Encoded, the turn is over a message's {envelope.MAX_MESSAGE_BYTES} bytes.")
    return payload


def new_future(timeout: float | None) -> tuple[ReplyFuture, asyncio.TimerHandle | None]:
    """What the caller will await and, on an event loop, the timer that enforces its timeout."""
    if is_blocking():
        return BlockingFuture(timeout), None
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    return future, None if timeout is None else loop.call_later(timeout, _time_out, future)


def _time_out(future: asyncio.Future[Reply]) -> None:
    if not future.done():
        future.set_exception(result_timeout())


def wake_callers(outcomes: list[tuple[PendingRequest, Reply | Exception]]) -> None:
    """End these requests' waits, from any thread. Each event loop is woken once for all of its requests."""
    by_loop: dict[asyncio.AbstractEventLoop, list[_LoopOutcome]] = defaultdict(list)
    for pending, outcome in outcomes:
        if isinstance(pending.future, BlockingFuture):
            pending.future.resolve(outcome)
        else:
            by_loop[pending.future.get_loop()].append((pending.future, pending.timer, outcome))
    for loop, batch in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
            loop.call_soon_threadsafe(_resolve_on_loop, batch)


def _resolve_on_loop(batch: list[_LoopOutcome]) -> None:
    for future, timer, outcome in batch:
        if timer:
            timer.cancel()
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
