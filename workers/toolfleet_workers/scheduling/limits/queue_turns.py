"""The check by which queues take turns under a limit that they share.

A worker serves its own backlogs in rotation, but would never leave a limit to a queue that only other workers serve.
So a queue that is turned away leaves a request in the ledger, and the oldest request goes first.
"""

from collections import defaultdict
from collections.abc import Sequence

from toolfleet_workers.ledger import limit_counts
from toolfleet_workers.ledger.limit_counts import Request
from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.transaction import Transaction

#: How long a request outlasts the time at which its worker means to try again. That bounds what a dead one can delay.
_GRACE = 0.25


class QueueTurnCheck(LimitCheck):
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        #: For each count and queue in the current transaction: its candidates, and since when it has asked.
        self._asking: dict[tuple[str, str], list[Candidate]] = {}
        self._since: dict[tuple[str, str], float] = {}

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        self._asking, contested = defaultdict(list), transaction.registry.catalog.limits_across_queues
        if not contested:
            return candidates
        for candidate in candidates:
            for limit, name in candidate.claim.limits:
                if limit.name in contested:
                    self._asking[name, candidate.claim.tool.options.queue].append(candidate)
        requests = limit_counts.requests(transaction.tx, {name for name, _ in self._asking})
        self._since = {(request.name, request.queue): request.since for request in requests}
        oldest = {
            request.name: (request.since, request.queue)
            for request in sorted(requests, key=lambda each: (each.since, each.queue), reverse=True)
            if request.queue not in self._waiting.lanes.queues
        }
        giving_way = set()
        for (name, queue), asking in self._asking.items():
            if name in oldest and oldest[name] < (self._since.get((name, queue), transaction.now), queue):
                transaction.queues_to_wake.add(oldest[name][1])
                for candidate in asking:
                    if candidate not in giving_way:
                        self._waiting.give_way(transaction, candidate, name)
                giving_way.update(asking)
        return [candidate for candidate in candidates if candidate not in giving_way]

    def finish(self, transaction: Transaction, admitted: Sequence[Candidate]) -> None:
        if not self._asking:
            return
        now, passed, changed = transaction.now, set(admitted), []
        for (name, queue), asking in self._asking.items():
            since = self._since.get((name, queue), now) if passed.isdisjoint(asking) else now
            again_at = max([self._waiting.tries_again_at(each, name) for each in asking if each not in passed] or [0])
            if again_at > now:
                changed.append(Request(name, queue, since, again_at + _GRACE))
            elif (name, queue) in self._since:
                changed.append(Request(name, queue, now, now))
        limit_counts.save_requests(transaction.tx, changed)
