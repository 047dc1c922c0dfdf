"""Delivering the outbox's notices to reply queues, listeners and observers. Each is delivered at least once."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from toolfleet_contracts import CallView
from toolfleet_contracts.messages import Delivery
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger import audit, notices, turns
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.notices import Notice
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.notices import (
    KEPT_RESULT,
    RESULT,
    Owed,
    for_team,
    is_kept,
    kinds,
    split_outside_change,
)
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.maintenance.listeners import Listeners
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.replies import Replies
from toolfleet_workers.tools.registry import Registry

_NOTICES_AT_ONCE = 50
_KEEP_ANSWER = 2.0


class _Found(NamedTuple):
    unread: bool
    until: float


class OutboxRelay:
    """It runs on the worker loop, with a task for each kind of notice so that a slow listener holds up no reply queue.

    retry_seconds: when a notice that was taken and not cleared is first due again.
    """

    def __init__(
        self,
        registry: Registry,
        database: Database,
        hooks: Hooks,
        replies: Replies,
        observers: Observers,
        retry_seconds: float,
    ) -> None:
        self._registry = registry
        self._database = database
        self._hooks = hooks
        self._replies = replies
        self._observers = observers
        self._retry_seconds = retry_seconds
        own = {for_team(kind, registry.known.team): kind for kind in registry.listeners}
        self._wake = {kind: asyncio.Event() for kind in kinds(own)}
        self._listeners = {
            name: Listeners(kind, registry.listeners[kind], hooks, self._wake[name].set) for name, kind in own.items()
        }
        #: The kinds of which the ledger may have due notices, and those that are being worked on.
        self._due: set[str] = set()
        self._delivering: set[str] = set()
        self._unread: dict[str, _Found] = {}

    @property
    def idle(self) -> bool:
        woken = any(event.is_set() for event in self._wake.values())
        return not (woken or self._delivering) and all(each.idle for each in self._listeners.values())

    def wake(self, due_kinds: Collection[str] | None = None) -> None:
        """Has it look for due notices of these kinds, or of all. Only the worker loop may call this."""
        for kind, event in self._wake.items():
            if due_kinds is None or kind in due_kinds:
                self._due.add(kind)
                event.set()

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep_delivering, self._wake))

    async def _keep_delivering(self, kind: str) -> None:
        while await self._wake[kind].wait():
            self._delivering.add(kind)
            self._wake[kind].clear()
            try:
                await self._deliver_some(kind)
            except LedgerUnavailable:
                pass  # the notices stay in the outbox, and the scheduler's poll finds them once they are due
            except Exception as error:
                self._observers.raised(error, Place("outbox"))
            self._delivering.discard(kind)

    async def _deliver_some(self, kind: str) -> None:
        due: list[Notice] = []
        if kind in self._due:
            self._due.discard(kind)
            due = await self._hooks.in_thread(self._take, kind)
            if len(due) == _NOTICES_AT_ONCE:
                self.wake([kind])
        if listeners := self._listeners.get(kind):
            await listeners.tell({n.id: call for n, call in zip(due, await self._calls_of(due), strict=True)})
            delivered = listeners.take_heard()
        elif not due:
            return
        else:
            delivered = await (self._to_reply_queues if kind == RESULT else self._to_observers)(due)
        if delivered:
            await self._hooks.in_thread(self._database.query, notices.clear, self._registry.name, delivered)

    def _take(self, kind: str) -> list[Notice]:
        with self._database.transaction() as tx:
            return notices.take(tx, self._registry.name, kind, _NOTICES_AT_ONCE, self._retry_seconds)

    async def _calls_of(self, due: list[Notice]) -> list[CallView]:
        def load(tx: Tx) -> list[CallView]:
            return [view_of(*turns.load_call(tx, self._registry.name, notice.ref)) for notice in due]

        return await self._hooks.in_thread(self._database.query, load) if due else []

    async def _to_reply_queues(self, due: list[Notice]) -> list[int]:
        """Publishes results. A notice stays until the consumer of its queue has sent a receipt."""
        if strays := [notice for notice in due if is_kept(notice.queue)]:
            await self._hooks.in_thread(self._keep_for_http, strays, await self._calls_of(strays))
        by_queue, obsolete = defaultdict(list), []
        due = await self._without_copies([notice for notice in due if notice not in strays])
        for notice, call in zip(due, await self._calls_of(due), strict=True):
            if call.result:
                by_queue[notice.queue or ""].append(Delivery(id=notice.id, call=call))
            else:  # it has been approved since, and its next result will bring a new notice
                obsolete.append(notice.id)
        for queue, deliveries in by_queue.items():
            self._replies.deliver(queue, deliveries)
        return obsolete

    def _keep_for_http(self, strays: list[Notice], calls: list[CallView]) -> None:
        """A worker of 0.1.0 owes every result to the broker, where a reader over HTTP would never find it."""
        kept = [Owed(KEPT_RESULT, n.ref, n.queue, call.actor.tenant) for n, call in zip(strays, calls, strict=True)]
        with self._database.transaction() as tx:
            notices.clear(tx, self._registry.name, [notice.id for notice in strays])
            notices.add(tx, self._registry.name, kept)

    async def _without_copies(self, due: list[Notice]) -> list[Notice]:
        """Leaves out the results that were sent before to a queue that nobody reads, since they are still in it.

        An answer about a queue is kept for a while, or the first results to be sent again would hold back the rest.
        """
        now = time.monotonic()
        self._unread = {queue: found for queue, found in self._unread.items() if found.until > now}
        for queue in {notice.queue or "" for notice in due if notice.tries} - self._unread.keys():
            unread = await self._hooks.in_thread(self._replies.is_unread, queue)
            self._unread[queue] = _Found(unread, time.monotonic() + min(self._retry_seconds / 2, _KEEP_ANSWER))
        return [notice for notice in due if not (notice.tries and self._unread[notice.queue or ""].unread)]

    async def _to_observers(self, due: list[Notice]) -> list[int]:
        """Reports changes that were made outside any worker as if this worker had committed them."""
        for turn, at in await self._hooks.in_thread(self._database.query, self._changed_turns, due):
            self._observers.committed([turn], at)
        return [notice.id for notice in due]

    def _changed_turns(self, tx: Tx, due: list[Notice]) -> list[tuple[TurnRecord, float]]:
        """Loads each notice's turn, with the events and new results of its change, and the time of that change."""
        found = []
        for notice in due:
            identity, revision, positions = split_outside_change(notice.ref)
            (turn,) = turns.load(tx, self._registry.name, [identity])
            at, turn.events = audit.events_of(tx, turn, revision)
            turn.new_results = [turn.calls[position] for position in positions]
            found.append((turn, at))
        return found
