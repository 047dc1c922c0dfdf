"""Counting rates: in Redis for a fleet, and with aiolimiter for one process.

Each rate is counted twice. The first count, the gate, lets calls be claimed slightly ahead of their time, so that the
rate is kept up however long a transaction takes. The second, the pacer, spaces the handlers' entries just before they
happen. Its permission expires quickly, so that late entries cannot bunch up.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import redis
from aiolimiter import AsyncLimiter
from redis.backoff import NoBackoff
from redis.retry import Retry

from toolfleet_producers.tracing import untraced
from toolfleet_workers.scheduling.claims import Grant, Rate

#: How far ahead entries are reserved, in seconds.
HORIZON = 0.1
#: How late a grant may still be used.
GRACE = 0.06
#: How long Redis may take to answer, and how often it is tried again while it is away.
_TIMEOUT = 0.5
#: The longest that an entry waits at the pacer, in seconds.
LONGEST_PACING = 10.0

# The generic cell rate algorithm, on the server's clock. Each key holds the time at which its
# limit is next idle. An entry is granted under every key or under none.
_RESERVE = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local idle_at, answer = {}, {'0', '0'}
for i, key in ipairs(KEYS) do idle_at[i] = math.max(tonumber(redis.call('GET', key) or 0), now) end
for _ = 1, tonumber(ARGV[1]) do
  local at, slowest = now, 0
  for i = 1, #KEYS do
    local allowed = idle_at[i] - tonumber(ARGV[2 * i + 2])
    if allowed > at then at, slowest = allowed, i end
  end
  if at - now > tonumber(ARGV[2]) then
    answer[1], answer[2] = tostring(at - now), tostring(slowest - 1)
    break
  end
  for i = 1, #KEYS do idle_at[i] = math.max(idle_at[i], at) + tonumber(ARGV[2 * i + 1]) end
  answer[#answer + 1] = tostring(at - now)
end
if #answer > 2 then
  for i, key in ipairs(KEYS) do
    redis.call('SET', key, string.format('%.6f', idle_at[i]), 'PX', math.ceil((idle_at[i] - now) * 1000) + 1000)
  end
end
return answer
"""


class Reservation(NamedTuple):
    grants: Sequence[Grant]
    #: If there are fewer grants than were asked for: the rate in the way, and when to ask again.
    slowest: str = ""
    retry_in: float = 0.0


class Rates(Protocol):
    def reserve(self, rates: Sequence[Rate], count: int, horizon: float = HORIZON) -> Reservation:
        """Reserves up to `count` entries that fall within `horizon` seconds. It blocks briefly, and never raises."""

    def close(self) -> None: ...


class _RedisGrant:
    def __init__(self, store: "RedisRates", rates: Sequence[Rate]) -> None:
        self._store = store
        self._rates = rates
        self._not_after = 0.0

    async def wait(self) -> None:
        intervals = [rate.interval for rate in self._rates]
        horizon = 1 + min(max(intervals), LONGEST_PACING)
        asked = time.monotonic()
        loop = asyncio.get_running_loop()
        offsets, _, _ = await loop.run_in_executor(
            self._store.threads, self._store.count, "pacer", self._rates, 1, horizon
        )
        if offsets:
            self._not_after = asked + offsets[0] + max(GRACE, min(intervals) / 20)
            await asyncio.sleep(offsets[0])

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._not_after


class RedisRates:
    def __init__(self, url: str) -> None:
        # A command is never retried, since its script may already have run.
        self._redis = redis.Redis.from_url(
            url, socket_timeout=_TIMEOUT, socket_connect_timeout=_TIMEOUT, retry=Retry(NoBackoff(), 0)
        )
        self._reserve = self._redis.register_script(_RESERVE)
        #: While Redis is away: when to look whether it is back.
        self._probe_at: float | None = None
        self.threads = ThreadPoolExecutor(8, "toolfleet-rates")

    def reserve(self, rates: Sequence[Rate], count: int, horizon: float = HORIZON) -> Reservation:
        offsets, slowest, wait = self.count("gate", rates, count, horizon)
        return Reservation([_RedisGrant(self, rates) for _ in offsets], slowest, max(wait - horizon / 2, 0.005))

    def count(self, at: str, rates: Sequence[Rate], count: int, horizon: float) -> tuple[list[float], str, float]:
        """Returns the seconds until each entry that fits the horizon, then the slowest rate and the wait for it."""
        if (probe_at := self._probe_at) is None:
            numbers = [number for rate in rates for number in (rate.interval, (rate.burst - 1) * rate.interval)]
            keys = [f"toolfleet.{at}.{rate.name}" for rate in rates]
            try:
                with untraced():
                    answer = self._reserve(keys, [count, horizon, *numbers])
            except redis.RedisError:
                self._probe_at = time.monotonic()
            else:
                wait, slowest, *offsets = map(float, answer)
                return offsets, rates[int(slowest)].name, wait
        elif time.monotonic() >= probe_at:
            self._probe_at = time.monotonic() + _TIMEOUT
            with contextlib.suppress(RuntimeError):  # the worker is stopping
                self.threads.submit(self._probe)
        return [], rates[0].name, _TIMEOUT + horizon / 2

    def _probe(self) -> None:
        """Looks on another thread whether Redis is back, so that an outage stalls the scheduler only once."""
        with contextlib.suppress(redis.RedisError), untraced():
            self._reserve([], [0, 0])
            self._probe_at = None

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._redis.close()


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


class LocalRates:
    """Rates for an embedded worker. aiolimiter needs an event loop, so this runs one that no handler can block."""

    def __init__(self) -> None:
        self._buckets: dict[Rate, _Bucket] = {}
        self._tidy_at = 1000
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="toolfleet-rates", daemon=True)
        self._thread.start()

    def reserve(self, rates: Sequence[Rate], count: int, horizon: float = HORIZON) -> Reservation:
        return asyncio.run_coroutine_threadsafe(self._reserve(rates, count), self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _reserve(self, rates: Sequence[Rate], count: int) -> Reservation:
        now = time.monotonic()
        if len(self._buckets) > self._tidy_at:
            self._buckets = {rate: bucket for rate, bucket in self._buckets.items() if bucket.idle_at > now - 1}
            self._tidy_at = 2 * len(self._buckets) + 1000
        buckets = [self._buckets.get(rate) or self._buckets.setdefault(rate, _Bucket(rate)) for rate in rates]
        grants: list[Grant] = []
        while len(grants) < count:
            if full := next((bucket for bucket in buckets if not bucket.gate.has_capacity()), None):
                wait = full.idle_at - (full.rate.burst - 1) * full.rate.interval - now
                return Reservation(grants, full.rate.name, max(wait - HORIZON / 2, 0.005))
            for bucket in buckets:
                await bucket.gate.acquire()
                bucket.idle_at = max(bucket.idle_at, now) + bucket.rate.interval
            grants.append(_Paced(buckets, self._loop))
        return Reservation(grants)
