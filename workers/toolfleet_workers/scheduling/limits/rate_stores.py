"""What counts rates, and the part of that which is the same whether the counts are in Redis or in the ledger.

Each rate is counted twice. The first count, the gate, lets calls be claimed slightly ahead of their time, so that the
rate is kept up however long a transaction takes. The second, the pacer, spaces the handlers' entries just before they
happen. Its permission expires quickly, so that late entries cannot bunch up.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.scheduling.claims import Grant, Rate

#: How far ahead entries are reserved, in seconds.
HORIZON = 0.1
#: How late a grant may still be used.
GRACE = 0.06
#: The longest that an entry waits at the pacer, in seconds.
LONGEST_PACING = 10.0
#: How soon a store that is away is asked again.
AWAY_SECONDS = 0.5
#: More entries than this could not all be made before their grants expire.
_PACED_AT_ONCE = 32

#: Some rates, and how many entries are wanted under all of them.
Wanted = tuple[Sequence[Rate], int]


class Reservation(NamedTuple):
    grants: Sequence[Grant]
    #: The rate that the next entry after these has to wait for longest, and when to ask for that entry.
    slowest: str
    retry_in: float


class Rates(Protocol):
    def reserve(self, wanted: Sequence[Wanted], horizon: float, tx: Tx | None = None) -> list[Reservation]:
        """Reserves those of the entries that fall within `horizon` seconds. It blocks briefly.

        tx: the transaction that the caller has open, if any.
        """

    def close(self) -> None: ...


class Counted(NamedTuple):
    #: When each entry that was granted may happen, and when the next one could. These are seconds from `at`.
    offsets: Sequence[float]
    wait: float
    #: The index of the rate that the next entry has to wait for longest.
    slowest: int
    #: A time, on the monotonic clock, no later than that of the counting.
    at: float


_Entries = list[tuple[Sequence[Rate], asyncio.Future[Counted | None]]]


class SharedRates(ABC):
    """Rates that several workers count in one store, by the generic cell rate algorithm."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(8, "toolfleet-rates")
        #: For each loop and horizon: the entries that are about to be counted together at the pacer.
        self._unpaced: dict[tuple[asyncio.AbstractEventLoop, float], _Entries] = {}

    @abstractmethod
    def count(self, stage: str, wanted: Sequence[Wanted], horizon: float, tx: Tx | None) -> list[Counted] | None:
        """Counts entries at a stage, `gate` or `pacer`. Returns None if the store is away."""

    def reserve(self, wanted: Sequence[Wanted], horizon: float, tx: Tx | None = None) -> list[Reservation]:
        if (counts := self.count("gate", wanted, horizon, tx)) is None:
            return [Reservation((), rates[0].name, AWAY_SECONDS) for rates, _ in wanted]
        return [
            Reservation(
                [_PacedGrant(self, rates) for _ in counted.offsets],
                rates[counted.slowest].name,
                max(counted.wait - horizon / 2, 0.005),
            )
            for (rates, _), counted in zip(wanted, counts, strict=True)
        ]

    async def pace(self, rates: Sequence[Rate], horizon: float) -> Counted | None:
        """Counts one entry at the pacer, in one request with the others that its loop has ready."""
        loop = asyncio.get_running_loop()
        if (entries := self._unpaced.get((loop, horizon))) is None or len(entries) == _PACED_AT_ONCE:
            self._unpaced[loop, horizon] = entries = []
            loop.call_soon(self._pace_all, loop, horizon, entries)
        counted: asyncio.Future[Counted | None] = loop.create_future()
        entries.append((rates, counted))
        return await counted

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)

    def _pace_all(self, loop: asyncio.AbstractEventLoop, horizon: float, entries: _Entries) -> None:
        def answer(job: asyncio.Future[list[Counted] | None]) -> None:
            error = None if job.cancelled() else job.exception()
            counts = None if error or job.cancelled() else job.result()
            for index, (_, counted) in enumerate(entries):
                if error and not counted.done():
                    counted.set_exception(error)
                elif not counted.done():
                    counted.set_result(counts[index] if counts else None)

        if self._unpaced.get((loop, horizon)) is entries:
            del self._unpaced[loop, horizon]
        wanted = [(rates, 1) for rates, _ in entries]
        loop.run_in_executor(self.threads, self.count, "pacer", wanted, horizon, None).add_done_callback(answer)


class _PacedGrant:
    def __init__(self, store: SharedRates, rates: Sequence[Rate]) -> None:
        self._store = store
        self._rates = rates
        self._not_after = 0.0

    async def wait(self) -> None:
        intervals = [rate.interval for rate in self._rates]
        counted = await self._store.pace(self._rates, 1 + min(max(intervals), LONGEST_PACING))
        if counted and (offsets := counted.offsets):
            self._not_after = counted.at + offsets[0] + max(GRACE, min(intervals) / 20)
            await asyncio.sleep(offsets[0])

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._not_after
