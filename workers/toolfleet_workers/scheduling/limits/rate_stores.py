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


class SharedRates(ABC):
    """Rates that several workers count in one store, by the generic cell rate algorithm."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(8, "toolfleet-rates")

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

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)


class _PacedGrant:
    def __init__(self, store: SharedRates, rates: Sequence[Rate]) -> None:
        self._store = store
        self._rates = rates
        self._not_after = 0.0

    async def wait(self) -> None:
        store, intervals = self._store, [rate.interval for rate in self._rates]
        horizon = 1 + min(max(intervals), LONGEST_PACING)
        loop = asyncio.get_running_loop()
        counts = await loop.run_in_executor(store.threads, store.count, "pacer", [(self._rates, 1)], horizon, None)
        if counts and (offsets := counts[0].offsets):
            self._not_after = counts[0].at + offsets[0] + max(GRACE, min(intervals) / 20)
            await asyncio.sleep(offsets[0])

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._not_after
