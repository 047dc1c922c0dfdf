"""Requests that wait for a turn to change, or for a reply queue. One look serves them all, however many they are."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from toolfleet_workers.ledger import audit, notices
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.notices import Reader
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.server.problems import Refusal

K = TypeVar("K")
T = TypeVar("T")

#: Most turns end soon, so one is looked at often for the first `_EAGER_FOR` seconds of a request.
_OFTEN, _SELDOM, _EAGER_FOR = 0.04, 0.4, 1.0


class _Wait(NamedTuple, Generic[K]):
    key: K
    eager_until: float


class _Waits(ABC, Generic[K]):
    """It serves one event loop, and asks nothing of the ledger while nobody waits."""

    def __init__(self) -> None:
        self._waits: dict[asyncio.Future[None], _Wait[K]] = {}
        self._looking: asyncio.Task[None] | None = None

    @abstractmethod
    def _with_news(self, keys: set[K]) -> set[K]:
        """Returns those whose wait is over. It blocks."""

    async def _wait(self, key: K, began_at: float, give_up_at: float) -> None:
        changed = asyncio.get_running_loop().create_future()
        self._waits[changed] = _Wait(key, began_at + _EAGER_FOR)
        if not self._looking or self._looking.done():
            self._looking = asyncio.create_task(self._keep_looking())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed, give_up_at - time.monotonic())
        finally:
            del self._waits[changed]

    async def _keep_looking(self) -> None:
        all_at = time.monotonic() + _SELDOM
        while self._waits:
            await asyncio.sleep(_OFTEN)
            now = time.monotonic()
            if due := {each: wait.key for each, wait in self._waits.items() if now >= all_at or now < wait.eager_until}:
                await self._look(due)
            if now >= all_at:
                all_at = time.monotonic() + _SELDOM

    async def _look(self, keys: dict[asyncio.Future[None], K]) -> None:
        failure = None
        try:
            news = await run_in_threadpool(self._with_news, set(keys.values()))
        except Exception as error:
            news, failure = set(), error
        for changed, key in keys.items():
            if changed.done():
                continue
            if failure:
                changed.set_exception(failure)
            elif key in news:
                changed.set_result(None)


class TurnChanges(_Waits[tuple[int, int]]):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    async def wait(self, turn: TurnRecord, began_at: float, give_up_at: float) -> None:
        """Returns once the ledger has a newer revision of the turn, or at `give_up_at`."""
        await self._wait((turn.id, turn.revision), began_at, give_up_at)

    def _with_news(self, keys: set[tuple[int, int]]) -> set[tuple[int, int]]:
        revisions = self._database.query(audit.revisions, {turn for turn, _ in keys})
        return {(turn, revision) for turn, revision in keys if revisions.get(turn) != revision}


class DueResults(_Waits[Reader]):
    def __init__(self, database: Database, fleet: str) -> None:
        super().__init__()
        self._database = database
        self._fleet = fleet

    async def wait(self, reader: Reader, began_at: float, give_up_at: float) -> None:
        """Returns once the reader's reply queue has a result for it, or at `give_up_at`."""
        await self._wait(reader, began_at, give_up_at)

    def _with_news(self, keys: set[Reader]) -> set[Reader]:
        return self._database.query(notices.readers_with_due, self._fleet, keys)


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Awaits `work`, and cancels it if the client goes. The request's body must have been read."""

    async def disconnection() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, gone = asyncio.create_task(work), asyncio.create_task(disconnection())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise Refusal(400, "BAD_REQUEST", "The connection closed while the request waited.")
    finally:
        working.cancel()
        gone.cancel()
