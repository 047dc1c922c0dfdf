"""Delivering the outbox's notices to reply queues, listeners and observers. Each is delivered at least once."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from toolfleet_contracts import CallView
from toolfleet_contracts.messages import Delivery
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger import audit, notices, turns
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.notices import Notice
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.notices import OUTSIDE_CHANGE, RESULT, kinds, split_outside_change
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.replies import Replies
from toolfleet_workers.tools.registry import Registry

_NOTICES_AT_ONCE = 50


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
        self._wake = {kind: asyncio.Event() for kind in kinds(registry.listeners)}
        self._delivering: set[str] = set()

    @property
    def idle(self) -> bool:
        return not (any(event.is_set() for event in self._wake.values()) or self._delivering)

    def wake(self, due_kinds: Collection[str] | None = None) -> None:
        """Has it look for due notices of these kinds, or of all. Only the worker loop may call this."""
        for kind, event in self._wake.items():
            if due_kinds is None or kind in due_kinds:
                event.set()

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep_delivering, self._wake))

    async def _keep_delivering(self, kind: str) -> None:
        special = {RESULT: self._to_reply_queues, OUTSIDE_CHANGE: self._to_observers}
        deliver: Callable[[list[Notice]], Awaitable[list[int]]] = special.get(kind, partial(self._to_listeners, kind))
        while await self._wake[kind].wait():
            self._delivering.add(kind)
            self._wake[kind].clear()
            try:
                due = await self._hooks.in_thread(self._take, kind)
                if len(due) == _NOTICES_AT_ONCE:
                    self._wake[kind].set()
                if due and (delivered := await deliver(due)):
                    await self._hooks.in_thread(self._database.query, notices.clear, self._registry.name, delivered)
            except LedgerUnavailable:
                pass  # the notices stay in the outbox, and the scheduler's poll finds them once they are due
            except Exception as error:
                self._observers.raised(error, Place("outbox"))
            self._delivering.discard(kind)

    def _take(self, kind: str) -> list[Notice]:
        with self._database.transaction() as tx:
            return notices.take(tx, self._registry.name, kind, _NOTICES_AT_ONCE, self._retry_seconds)

    async def _calls_of(self, due: list[Notice]) -> list[CallView]:
        def load(tx: Tx) -> list[CallView]:
            return [view_of(*turns.load_call(tx, self._registry.name, notice.ref)) for notice in due]

        return await self._hooks.in_thread(self._database.query, load)

    async def _to_reply_queues(self, due: list[Notice]) -> list[int]:
        """Publishes results. A notice stays until the consumer of its queue has sent a receipt."""
        by_queue, obsolete = defaultdict(list), []
        for notice, call in zip(due, await self._calls_of(due), strict=True):
            if call.result:
                by_queue[notice.queue or ""].append(Delivery(id=notice.id, call=call))
            else:  # it has been approved since, and its next result will bring a new notice
                obsolete.append(notice.id)
        for queue, deliveries in by_queue.items():
            self._replies.deliver(queue, deliveries)
        return obsolete

    async def _to_listeners(self, kind: str, due: list[Notice]) -> list[int]:
        heard = await asyncio.gather(*(self._call_listeners(kind, call) for call in await self._calls_of(due)))
        return [notice.id for notice, by_all in zip(due, heard, strict=True) if by_all]

    async def _call_listeners(self, kind: str, call: CallView) -> bool:
        heard = True
        for listener in self._registry.listeners[kind]:
            try:
                await self._hooks.call(
                    Place(f"{kind} listener", call.tool, call.ref, call.actor.tenant), listener, call
                )
            except Exception as error:
                self._observers.raised(error, Place(f"{kind} listener", call.tool, call.ref, call.actor.tenant))
                heard = False
        return heard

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
