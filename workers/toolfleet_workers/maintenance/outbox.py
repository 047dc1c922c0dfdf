"""Chores that any worker does: delivering notices, and purging old payloads."""

import asyncio
import contextlib
from collections import defaultdict

from toolfleet_contracts import CallView
from toolfleet_contracts.messages import Delivery
from toolfleet_contracts.text import chance
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.ledger import migrations, notices, retention, turns
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.ledger.notices import Notice
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.observer import Observer, Place
from toolfleet_workers.replies import Replies

_NOTICES_AT_ONCE = 50
_PURGE_EVERY = 600.0
_UPGRADE_EVERY = 5.0


class OutboxRelay:
    """Delivers one kind of notice. Each kind has its own, so that a slow listener holds up no reply queue."""

    def __init__(self, kind: str, runtime: Runtime, replies: Replies, observer: Observer) -> None:
        self._kind = kind
        self._runtime = runtime
        self._replies = replies
        self._observer = observer
        self.nudged = asyncio.Event()
        self.busy = False

    async def run(self) -> None:
        while True:
            await self.nudged.wait()
            self.busy = True
            self.nudged.clear()
            try:
                await self._deliver()
            except LedgerUnavailable:
                pass  # the recorder's next look finds what is still owed
            except Exception as error:
                self._observer.raised(error, Place("courier"))
            self.busy = False

    async def _deliver(self) -> None:
        runtime = self._runtime
        due = await runtime.hooks.in_thread(self._take)
        if len(due) == _NOTICES_AT_ONCE:
            self.nudged.set()
        if self._kind == notices.RESULT:
            by_queue = defaultdict(list)
            for notice, call in due:
                if call.result:
                    by_queue[notice.queue or ""].append(Delivery(id=notice.id, call=call))
            for queue, deliveries in by_queue.items():
                self._replies.deliver(queue, deliveries)
            # A call that has since been approved has no result for now, and gets a notice for its next.
            done = [notice.id for notice, call in due if not call.result]
        else:
            heard = await asyncio.gather(*(self._tell(call) for _, call in due))
            done = [notice.id for (notice, _), ok in zip(due, heard, strict=True) if ok]
        if done:
            await runtime.query(notices.clear, runtime.fleet.name, done)

    def _take(self) -> list[tuple[Notice, CallView]]:
        fleet = self._runtime.fleet.name
        with self._runtime.database.transaction() as tx:
            due = notices.take(tx, fleet, self._kind, _NOTICES_AT_ONCE, self._runtime.settings.lease_seconds)
            return [(notice, view_of(*turns.load_call(tx, fleet, notice.ref))) for notice in due]

    async def _tell(self, call: CallView) -> bool:
        heard = True
        for listener in self._runtime.fleet.listeners[self._kind]:
            try:
                await self._runtime.hooks.call(listener, call)
            except Exception as error:
                self._observer.raised(error, Place(f"{self._kind} listener", call.tool, call.ref, call.actor.tenant))
                heard = False
        return heard


async def keep_purging(runtime: Runtime, observer: Observer) -> None:
    def step() -> bool:
        with runtime.database.transaction() as tx:
            return retention.purge(tx, runtime.fleet.name, runtime.settings.retention_days * 86400)[1]

    # A short-lived embedded worker gets its turn too.
    await asyncio.sleep(chance.uniform(1, 3))
    upgrading = True
    while True:
        try:
            with contextlib.suppress(LedgerUnavailable):
                upgrading = upgrading and await runtime.hooks.in_thread(migrations.finish, runtime.database)
                while await runtime.hooks.in_thread(step):
                    await asyncio.sleep(0.01)
        except Exception as error:
            observer.raised(error, Place("purge"))
        await asyncio.sleep(
            min(_UPGRADE_EVERY if upgrading else _PURGE_EVERY, runtime.settings.retention_days * 86400)
            * chance.uniform(0.5, 1)
        )
