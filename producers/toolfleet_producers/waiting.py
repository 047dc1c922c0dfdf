"""The requests that await a reply, and which of them to send again.

Asking again costs a worker as much as the request did, and is most tempting when workers are furthest
behind. Queues keep their order, so a request is suspected of being lost only once a later one has been
answered. Until then, a few of the newest stand in for all.
"""

import asyncio
import heapq
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from toolfleet_contracts.messages import Reply
from toolfleet_contracts.text import chance

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 5.0
#: At each review, the most requests that test a silence, and the most that ask after a turn that a worker has.
PROBES = 16
POLLS = 50


@dataclass(slots=True, eq=False)
class Pending:
    id: str
    payload: str
    enough: Callable[[Reply], bool]
    future: asyncio.Future[Reply]
    asked_at: float
    again_at: float
    pause: float
    #: Whether a worker is known to have it; and whether one has replied to this very request.
    answered: bool
    heard: bool = False
    #: When a later request was first seen to have been answered.
    overtaken_at: float | None = None
    #: When it was first sent again for that; and when a request later even than this was seen to have been answered.
    resent_at: float | None = None
    ignored_at: float | None = None
    revision: int = 0
    timer: asyncio.TimerHandle | None = None


class Waiting:
    """Several threads use it without a lock: each step on `by_id` is atomic."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        # Workers finish turns a little out of order.
        self._grace = min(FIRST_PAUSE, patience / 4)
        #: Oldest first.
        self.by_id: dict[str, Pending] = {}
        #: When the last reply came that was its request's first.
        self._moved_at = 0.0
        #: When the newest request that has had a reply was first sent.
        self._answered_up_to = 0.0

    def all(self) -> list[Pending]:
        return list(self.by_id.copy().values())

    def hear(self, reply: Reply, now: float) -> Pending | None:
        """The request that this reply finishes, if any."""
        if not (pending := self.by_id.get(reply.id)):
            return None
        if not pending.heard:
            pending.answered = pending.heard = True
            self._moved_at = now
            if pending.asked_at > self._answered_up_to:
                self._answered_up_to = pending.asked_at
        if not reply.failure:
            if report := reply.report:
                if report.revision < pending.revision:
                    return None
                pending.revision = report.revision
            if not pending.enough(reply):
                return None
        return self.by_id.pop(reply.id, None)

    def review(self, now: float) -> tuple[list[Pending], list[Pending]]:
        """Those to send again, and those to give up."""
        moving, answered_up_to = now - self._moved_at < FIRST_PAUSE, self._answered_up_to
        suspects, polls, queued, hopeless = [], [], [], []
        for pending in self.all():
            if moving and pending.asked_at > answered_up_to:
                break
            if pending.future.done():  # timed out or cancelled
                self.by_id.pop(pending.id, None)
                continue
            if pending.overtaken_at is None and pending.asked_at <= answered_up_to:
                pending.overtaken_at = now
            if pending.ignored_at is None and pending.resent_at and pending.resent_at < answered_up_to:
                pending.ignored_at = now
            if pending.again_at > now:
                continue
            last_sign = pending.ignored_at or max(pending.asked_at, self._moved_at)
            if not pending.answered and now - last_sign >= self._patience:
                hopeless.append(pending)
                self.by_id.pop(pending.id, None)
            elif pending.heard:
                polls.append(pending)
            elif pending.overtaken_at is None:
                queued.append(pending)
            elif now - pending.overtaken_at >= self._grace:
                pending.resent_at = pending.resent_at or now
                suspects.append(pending)
        return [*suspects, *heapq.nsmallest(POLLS, polls, attrgetter("again_at")), *queued[-PROBES:]], hopeless

    def back_off(self, pending: Pending, now: float) -> None:
        pending.again_at = now + min(pending.pause * chance.uniform(1, 1.5), self._patience)
        pending.pause = min(pending.pause * 1.5, LONGEST_PAUSE)
