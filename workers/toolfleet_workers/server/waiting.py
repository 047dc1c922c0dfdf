"""Requests that wait for a turn to change. One query looks at all of their turns, however many they are."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from toolfleet_workers.ledger import audit
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.server.problems import Refusal

T = TypeVar("T")

#: Most turns end soon, so one is looked at often for the first `_EAGER_FOR` seconds of a request.
_OFTEN, _SELDOM, _EAGER_FOR = 0.04, 0.4, 1.0


class _Wait(NamedTuple):
    turn: int
    revision: int
    eager_until: float


class TurnChanges:
    """It serves one event loop, and asks nothing of the ledger while nobody waits."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waits: dict[asyncio.Future[None], _Wait] = {}
        self._looking: asyncio.Task[None] | None = None

    async def wait(self, turn: TurnRecord, began_at: float, give_up_at: float) -> None:
        """Returns once the ledger has a newer revision of the turn, or at `give_up_at`."""
        changed = asyncio.get_running_loop().create_future()
        self._waits[changed] = _Wait(turn.id, turn.revision, began_at + _EAGER_FOR)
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
            if due := {each: wait for each, wait in self._waits.items() if now >= all_at or now < wait.eager_until}:
                await self._look(due)
            if now >= all_at:
                all_at = time.monotonic() + _SELDOM

    async def _look(self, waits: dict[asyncio.Future[None], _Wait]) -> None:
        turns, failure = {wait.turn for wait in waits.values()}, None
        try:
            revisions = await run_in_threadpool(self._database.query, audit.revisions, turns)
        except Exception as error:
            revisions, failure = {}, error
        for changed, wait in waits.items():
            if changed.done():
                continue
            if failure:
                changed.set_exception(failure)
            elif revisions.get(wait.turn) != wait.revision:
                changed.set_result(None)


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
