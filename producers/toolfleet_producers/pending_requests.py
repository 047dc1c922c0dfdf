"""The requests that await a reply, and the rules for which of them to resend.

A resent request costs a worker as much as the original, so resending everything that is slow would add
load just when the workers are furthest behind. Queues keep their order, so a request counts as probably
lost only once a later one has been answered. While nothing is answered, only a few of the newest requests
are resent, as probes: a reply to one of them shows that the older ones were lost.
"""

import asyncio
import heapq
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from toolfleet_contracts.messages import Reply
from toolfleet_contracts.text import chance
from toolfleet_producers.blocking import BlockingFuture

#: The first and the longest wait, in seconds, between two sendings of a request.
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 5.0
#: The most unanswered requests that one review resends as probes.
MAX_PROBES = 16
#: The most requests that one review resends because their last reply was "not yet".
MAX_POLLS = 50

ReplyFuture = asyncio.Future[Reply] | BlockingFuture[Reply]


@dataclass(slots=True, eq=False)
class PendingRequest:
    """Times are from `time.monotonic`."""

    id: str
    payload: str
    #: Whether a reply ends the wait. Any other reply means "not yet".
    is_final: Callable[[Reply], bool]
    future: ReplyFuture
    sent_at: float
    resend_at: float
    pause: float
    #: Whether a worker is known to have the request, or the turn that it is about. If so, it is never given up.
    accepted: bool
    #: Whether any reply to this request has come.
    replied: bool = False
    #: When a review first saw that a later request had been answered.
    overtaken_at: float | None = None
    #: When it was first resent because it had been overtaken.
    resent_at: float | None = None
    #: When a review first saw that the resent copy had been overtaken too.
    overtaken_again_at: float | None = None
    #: The newest revision of the turn that a reply has shown. Replies with an older one are ignored.
    revision: int = 0
    #: Enforces the caller's timeout on an event loop. A `BlockingFuture` has its own.
    timer: asyncio.TimerHandle | None = None


class PendingRequests:
    """Several threads use this without a lock, which is safe because each operation on `by_id` is atomic."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        # Workers finish turns a little out of order, so an overtaken request gets this long before it is resent.
        self._grace = min(FIRST_PAUSE, patience / 4)
        #: Oldest first.
        self.by_id: dict[str, PendingRequest] = {}
        #: When a request last got its first reply, which shows that the workers are getting through the queue.
        self._progress_at = 0.0
        #: The `sent_at` of the newest request that has had a reply.
        self._answered_up_to = 0.0

    def all(self) -> list[PendingRequest]:
        return list(self.by_id.copy().values())

    def record_reply(self, reply: Reply, now: float) -> PendingRequest | None:
        """If the reply ends a request's wait, remove that request and return it."""
        if not (pending := self.by_id.get(reply.id)):
            return None
        if not pending.replied:
            pending.accepted = pending.replied = True
            self._progress_at = now
            if pending.sent_at > self._answered_up_to:
                self._answered_up_to = pending.sent_at
        if not reply.failure:
            if report := reply.report:
                if report.revision < pending.revision:
                    return None
                pending.revision = report.revision
            if not pending.is_final(reply):
                return None
        return self.by_id.pop(reply.id, None)

    def review(self, now: float) -> tuple[list[PendingRequest], list[PendingRequest]]:
        """The requests to resend, and those that have gone unanswered for too long, which are removed."""
        progressing, answered_up_to = now - self._progress_at < FIRST_PAUSE, self._answered_up_to
        lost, polls, queued, expired = [], [], [], []
        for pending in self.all():
            if progressing and pending.sent_at > answered_up_to:
                break  # the workers have not reached this request yet, nor any after it
            if pending.future.done():  # the caller timed out or was cancelled
                self._drop(pending)
                continue
            if pending.overtaken_at is None and pending.sent_at <= answered_up_to:
                pending.overtaken_at = now
            if pending.overtaken_again_at is None and pending.resent_at and pending.resent_at < answered_up_to:
                pending.overtaken_again_at = now
            if pending.resend_at > now:
                continue
            # Progress on other requests extends the patience, until the workers have passed over this one twice.
            patience_from = pending.overtaken_again_at or max(pending.sent_at, self._progress_at)
            if not pending.accepted and now - patience_from >= self._patience:
                expired.append(pending)
                self._drop(pending)
            elif pending.replied:
                polls.append(pending)
            elif pending.overtaken_at is None:
                queued.append(pending)
            elif now - pending.overtaken_at >= self._grace:
                pending.resent_at = pending.resent_at or now
                lost.append(pending)
        return [*lost, *heapq.nsmallest(MAX_POLLS, polls, attrgetter("resend_at")), *queued[-MAX_PROBES:]], expired

    def back_off(self, pending: PendingRequest, now: float) -> None:
        """Set when a request that is being resent is next due."""
        pending.resend_at = now + min(pending.pause * chance.uniform(1, 1.5), self._patience)
        pending.pause = min(pending.pause * 1.5, LONGEST_PAUSE)

    def _drop(self, pending: PendingRequest) -> None:
        """A reader of events uses one id again and again, so its next request may have taken this one's place."""
        if self.by_id.get(pending.id) is pending and (dropped := self.by_id.pop(pending.id, pending)) is not pending:
            self.by_id[pending.id] = dropped
