"""Counting rates in one process, with aiolimiter. This is for a worker whose ledger no other can use."""

import asyncio
import threading
import time
from collections.abc import Sequence

from aiolimiter import AsyncLimiter

from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.scheduling.claims import Grant, Rate
from toolfleet_workers.scheduling.limits.rate_stores import GRACE, HORIZON, Reservation, Wanted


class _Bucket:
    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self.gate = self._limiter(HORIZON)
        self.pacer = self._limiter(0.005)  # timers fire late, and without slack that would lower the rate
        self.idle_at = 0.0

    def _limiter(self, slack: float) -> AsyncLimiter:
        size = self.rate.burst + slack / self.rate.interval
        return AsyncLimiter(size, size * self.rate.interval)


class _Paced:
    def __init__(self, buckets: Sequence[_Bucket], loop: asyncio.AbstractEventLoop) -> None:
        self._buckets = buckets
        self._loop = loop
        self._not_after = 0.0

    async def wait(self) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._pass(), self._loop))

    async def _pass(self) -> None:
        for bucket in self._buckets:
            await bucket.pacer.acquire()
        self._not_after = time.monotonic() + GRACE

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._not_after


class _LedgerTimeLoop(asyncio.SelectorEventLoop):
    """aiolimiter reads its loop's clock, and this one moves when a test moves the ledger's."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    def time(self) -> float:
        return super().time() + self._database.ahead


class LocalRates:
    """aiolimiter needs an event loop, so this runs one that no handler can block."""

    def __init__(self, database: Database) -> None:
        self._buckets: dict[Rate, _Bucket] = {}
        self._tidy_at = 1000
        self._loop = _LedgerTimeLoop(database)
        self._thread = threading.Thread(target=self._loop.run_forever, name="toolfleet-rates", daemon=True)
        self._thread.start()

    def reserve(self, wanted: Sequence[Wanted], horizon: float, tx: Tx | None = None) -> list[Reservation]:
        async def reserve_all() -> list[Reservation]:
            return [await self._reserve(rates, count) for rates, count in wanted]

        return asyncio.run_coroutine_threadsafe(reserve_all(), self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _reserve(self, rates: Sequence[Rate], count: int) -> Reservation:
        now = self._loop.time()
        if len(self._buckets) > self._tidy_at:
            self._buckets = {rate: bucket for rate, bucket in self._buckets.items() if bucket.idle_at > now - 1}
            self._tidy_at = 2 * len(self._buckets) + 1000
        buckets = [self._buckets.get(rate) or self._buckets.setdefault(rate, _Bucket(rate)) for rate in rates]
        grants: list[Grant] = []
        while len(grants) < count and all(bucket.gate.has_capacity() for bucket in buckets):
            for bucket in buckets:
                await bucket.gate.acquire()
                bucket.idle_at = max(bucket.idle_at, now) + bucket.rate.interval
            grants.append(_Paced(buckets, self._loop))
        at, slowest = max(
            (each.idle_at - (each.rate.burst - 1) * each.rate.interval, each.rate.name) for each in buckets
        )
        return Reservation(grants, slowest, max(at - now - HORIZON / 2, 0.005))
