"""Counting a fleet's rates in Redis."""

import contextlib
import time
from collections.abc import Sequence

import orjson
import redis

from toolfleet_producers.broker.redis_clients import redis_client
from toolfleet_producers.broker.redis_urls import RedisUrl
from toolfleet_producers.broker.trouble import Trouble
from toolfleet_producers.tracing import untraced
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.scheduling.claims import Rate
from toolfleet_workers.scheduling.limits.rate_stores import AWAY_SECONDS, Counted, SharedRates, Wanted

# Each key holds the time, on the server's clock, at which its count is next idle. An entry is granted under all of its
# rates or under none. Each request is a number of entries and a list of rates, whose keys come in the same order.
_RESERVE = """
local clock = redis.call('TIME')
local now, horizon = clock[1] + clock[2] / 1e6, tonumber(ARGV[1])
local answers, first = {}, 0
for _, request in ipairs(cjson.decode(ARGV[2])) do
  local count, rates, idle_at, answer = request[1], request[2], {}, {'0', '0'}
  for i = 1, #rates do idle_at[i] = math.max(tonumber(redis.call('GET', KEYS[first + i]) or 0), now) end
  for entry = 1, count + 1 do
    local at, slowest = now, 1
    for i, rate in ipairs(rates) do
      if idle_at[i] - rate[2] > at then at, slowest = idle_at[i] - rate[2], i end
    end
    if entry > count or at - now > horizon then
      answer[1], answer[2] = tostring(at - now), tostring(slowest - 1)
      break
    end
    for i, rate in ipairs(rates) do idle_at[i] = math.max(idle_at[i], at) + rate[1] end
    answer[#answer + 1] = tostring(at - now)
  end
  if #answer > 2 then
    for i, at in ipairs(idle_at) do
      redis.call('SET', KEYS[first + i], string.format('%.6f', at), 'PX', math.ceil((at - now) * 1000) + 1000)
    end
  end
  answers[#answers + 1], first = answer, first + #rates
end
return answers
"""


class RedisRates(SharedRates):
    def __init__(self, url: str) -> None:
        server = RedisUrl.parse(url, "TOOLFLEET_REDIS_URL")
        super().__init__()
        self._redis = redis_client(server, AWAY_SECONDS)
        self._trouble = Trouble(f"count rates at {server.location}")
        self._reserve = self._redis.register_script(_RESERVE)
        #: While Redis is away: when to look whether it is back.
        self._probe_at: float | None = None

    def count(self, stage: str, wanted: Sequence[Wanted], horizon: float, tx: Tx | None) -> list[Counted] | None:
        if (probe_at := self._probe_at) is None:
            try:
                counts = self._count(stage, wanted, horizon)
            except redis.RedisError as error:
                self._trouble.failed(error)
                self._probe_at = time.monotonic()
            else:
                if any(each.offsets for each in counts):  # a replica runs the script too, as long as it writes nothing
                    self._trouble.succeeded()
                return counts
        elif time.monotonic() >= probe_at:
            self._probe_at = time.monotonic() + AWAY_SECONDS
            with contextlib.suppress(RuntimeError):  # the worker is stopping
                self.threads.submit(self._probe)
        return None

    def check(self, rate: Rate) -> None:
        """Counts one entry under a rate that no tool has, and raises Redis's error if that fails."""
        self._redis.script_load(_RESERVE)  # a worker needs to only when Redis has lost it
        for stage in ("gate", "pacer"):
            self._count(stage, [([rate], 1)], 1)

    def close(self) -> None:
        super().close()
        self._redis.close()

    def _count(self, stage: str, wanted: Sequence[Wanted], horizon: float) -> list[Counted]:
        keys = [f"toolfleet.{stage}.{rate.name}{rate.version}" for rates, _ in wanted for rate in rates]
        requests = [
            (count, [(r.interval * r.cost, (r.burst - 1) * r.interval) for r in rates]) for rates, count in wanted
        ]
        asked = time.monotonic()
        with untraced():
            answers = self._reserve(keys, [horizon, orjson.dumps(requests)])
        return [Counted([*map(float, rest)], float(wait), int(slowest), asked) for wait, slowest, *rest in answers]

    def _probe(self) -> None:
        """Looks on another thread whether Redis is back, so that an outage stalls the scheduler only once."""
        with contextlib.suppress(redis.RedisError):
            self._count("gate", [], 0)
            self._probe_at = None
