"""Everything that a worker publishes: replies, results, wake-ups and forwarded requests. Publishing never blocks."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache

import orjson

from toolfleet_contracts.messages import (
    FOLLOWER,
    REPLIES_TASK,
    REQUESTS_TASK,
    RESULTS_TASK,
    WAKE_TASK,
    Delivery,
    Failure,
    Header,
    Reply,
)
from toolfleet_producers.broker import Broker, Publisher, envelope
from toolfleet_producers.broker.unread import UnreadQueues
from toolfleet_workers.fault_points import FaultPoint, reach
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.lifecycle.reports import plain_report
from toolfleet_workers.scheduling.transaction import Transaction

_WAKE_EVERY = 0.02


class Replies:
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.publisher = Publisher(broker)
        self._unread = UnreadQueues(broker)
        self._woken_at: dict[str, float] = {}
        self._replies = lru_cache(maxsize=1024)(broker.replies)
        self._calls = lru_cache(maxsize=1024)(broker.calls)

    def reply(self, reply_to: str | None, reply: Reply) -> None:
        if reply_to:
            self.publisher.send(self._replies(reply_to), REPLIES_TASK, [_encoded(reply)])

    def refuse_key(self, reply_to: str | None) -> None:
        """An empty message tells a client that its own could not be decrypted."""
        if reply_to:
            self.publisher.send(self._replies(reply_to), REPLIES_TASK, [])

    def announce(self, transaction: Transaction) -> None:
        """Tell those who wait for a turn that it has new results, and those who follow it that it has changed."""
        payloads = defaultdict(list)
        for identity, turn in transaction.turns.items():
            report = None
            for reply_to, request_id in turn.watchers or ():
                if request_id.startswith(FOLLOWER):
                    if transaction.has_changed(turn) or identity in transaction.turns_to_report:
                        payloads[reply_to].append(orjson.dumps({"id": request_id}).decode())
                elif turn.ready and (
                    turn.new_results or identity in transaction.turns_to_report or _is_cancel_over(turn)
                ):
                    report = report or plain_report(turn)
                    payload = orjson.dumps({"id": request_id, "report": report}).decode()
                    payloads[reply_to].append(payload if envelope.fits(payload) else _too_large(request_id))
        for reply_to, shared in payloads.items():
            reach(FaultPoint.BEFORE_REPLY, shared)
            self.publisher.send(self._replies(reply_to), REPLIES_TASK, shared)

    def deliver(self, queue: str, deliveries: Sequence[Delivery]) -> None:
        payloads = [delivery.model_dump_json() for delivery in deliveries]
        self.publisher.send(self.broker.results(queue), RESULTS_TASK, payloads)

    def is_unread(self, queue: str) -> bool:
        """Whether this reply queue holds results that nobody reads. It waits for the broker."""
        return self._unread.is_unread(self.broker.results(queue))

    def wake(self, queues: Collection[str]) -> None:
        now = time.monotonic()
        for queue in queues:
            if now - self._woken_at.get(queue, 0) >= _WAKE_EVERY:
                self._woken_at[queue] = now
                self.publisher.send(self._calls(queue), WAKE_TASK, [])

    def forward(self, header: Header, payloads: Sequence[str]) -> None:
        """Put requests back for a worker that can serve them."""
        again = header.model_copy(update={"hops": header.hops + 1})
        self.publisher.send(self.broker.intake(), REQUESTS_TASK, payloads, again)


def _is_cancel_over(turn: TurnRecord) -> bool:
    """A turn is not ready while a `cancel` hook runs, and becomes so with no new result if that stops nothing."""
    return any(what == "not_cancelled" for _, what, _ in turn.events)


def _encoded(reply: Reply) -> str:
    """Encodes a reply. One that is too large for the broker is shortened, so a page of calls may end early."""
    while not envelope.fits(payload := reply.model_dump_json(exclude_defaults=True)):
        if reply.calls and len(reply.calls) > 1:
            reply.calls = reply.calls[: len(reply.calls) // 2]
        elif reply.items and len(reply.items) > 1:
            reply.items = reply.items[: len(reply.items) // 2]
        elif reply.failure and reply.failure.calls:
            reply.failure.calls = None
        else:
            return _too_large(reply.id)
    return payload


def _too_large(request_id: str) -> str:
    failure = Failure(error="FleetError", message="The reply is too large to send. Look its calls up one by one.")
    return Reply(id=request_id, failure=failure).model_dump_json()
