"""The requests that a client has yet to get answered over HTTP: which to post next, and when to give one up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from toolfleet_contracts.http_messages import MAX_BATCH, Until
from toolfleet_contracts.messages import Reply
from toolfleet_producers.pending_requests import PendingRequest

_MAX_BATCH_CHARACTERS = 256 * 1024


@dataclass(slots=True, eq=False)
class HttpRequest(PendingRequest):
    """`sent_at` is when its caller asked, and `resend_at` when it is next due to be posted."""

    until: Until | None = None
    #: Whether it can change when it is sent again, as a `Submit` does.
    is_turn: bool = False
    #: When its patience began to run.
    waiting_since: float = 0.0
    posted_at: float | None = None
    #: Whether it was last turned away because of the token's rate.
    throttled: bool = False
    #: Whether it must have a post to itself, because a shared one was too large.
    alone: bool = False

    @property
    def is_abandoned(self) -> bool:
        """A timeout cancels nothing, so a turn is posted once even if its caller has gone by then."""
        return self.future.done() and not (self.is_turn and self.posted_at is None)


class Backlog:
    """Only the channel's thread uses it."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self.open: set[HttpRequest] = set()
        #: Those that are in no post.
        self.unposted: set[HttpRequest] = set()
        #: When a request last got its first reply, and the `sent_at` of the newest one that has had any.
        self._progress_at = self._answered_up_to = -math.inf

    def add(self, request: HttpRequest) -> None:
        self.open.add(request)
        self.unposted.add(request)

    def remove(self, request: HttpRequest) -> None:
        self.open.discard(request)
        self.unposted.discard(request)

    def put_back(self, request: HttpRequest, due_at: float) -> None:
        if request in self.open:
            request.resend_at = due_at
            self.unposted.add(request)

    def take_due(self, now: float) -> Iterator[list[HttpRequest]]:
        """Yields batches. Whatever has been due longest comes first, so that a rate starves no request."""
        batch: list[HttpRequest] = []
        size = 0
        for request in sorted((r for r in self.unposted if r.resend_at <= now), key=attrgetter("resend_at")):
            if request.is_abandoned:
                self.remove(request)
                continue
            self.unposted.remove(request)
            size += len(request.payload)
            if batch and (len(batch) == MAX_BATCH or size > _MAX_BATCH_CHARACTERS or request.alone or batch[0].alone):
                yield batch
                batch, size = [], len(request.payload)
            batch.append(request)
        if batch:
            yield batch

    def is_answered_by(self, request: HttpRequest, reply: Reply, now: float) -> bool:
        """Takes note of a reply, and returns whether it ends the request's wait."""
        if not request.replied:
            request.accepted = request.replied = True
            self._progress_at, self._answered_up_to = now, max(self._answered_up_to, request.sent_at)
        if reply.failure:
            return True
        if reply.report:
            if reply.report.revision < request.revision:
                return False
            request.revision = reply.report.revision
        return request.is_final(reply)

    def review(self, now: float) -> list[HttpRequest]:
        """Drops the requests whose callers have gone, and returns those that have gone unanswered for too long.

        A request does not lose patience while those ahead of it are being answered.
        """
        expired = []
        for request in list(self.open):
            if request.is_abandoned:
                self.remove(request)
            elif not request.accepted:
                if request.throttled or request.sent_at > self._answered_up_to:
                    request.waiting_since = max(request.waiting_since, self._progress_at)
                if now - request.waiting_since >= self._patience:
                    expired.append(request)
        return expired
