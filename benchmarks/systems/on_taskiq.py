"""Redis streams, with results in Redis, on uvloop."""

import asyncio
import sys

import uvloop
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.systems import AT_ONCE, NOTE, REDIS_URL

POOL = {"max_connection_pool_size": 50, "socket_timeout": 120}
SENDERS = 20

broker = RedisStreamBroker(REDIS_URL, consumer_id="0", **POOL).with_result_backend(
    RedisAsyncResultBackend(REDIS_URL, **POOL)
)


@broker.task
async def touch(order_id: str, note: str, wait: float) -> str:
    if wait:
        await asyncio.sleep(wait)
    return order_id


def worker(waits: bool) -> list[str]:
    at_once = ["--max-async-tasks", str(AT_ONCE if waits else 100)]
    return [sys.executable, "-m", "taskiq", "worker", f"{__name__}:broker", "-w", "1", *at_once, "--log-level", "ERROR"]


class Driver:
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._loop.run_until_complete(broker.startup())

    def run(self, turns: list[list[str]], wait: float) -> list[str]:
        orders = [order for orders in turns for order in orders]

        # Results are polled for, so a few loops that each go in order cost far less than a loop for each call.
        async def share(some: list[str]) -> list[str]:
            sent = [await touch.kiq(order, NOTE, wait) for order in some]
            return [(await task.wait_result(check_interval=0.02)).return_value for task in sent]

        async def run_all() -> list[str]:
            shares = await asyncio.gather(*(share(orders[first::SENDERS]) for first in range(SENDERS)))
            return [shares[index % SENDERS][index // SENDERS] for index in range(len(orders))]

        return self._loop.run_until_complete(run_all())

    def one(self, order_id: str) -> str:
        async def run() -> str:
            return (await (await touch.kiq(order_id, NOTE, 0)).wait_result(check_interval=0)).return_value

        return self._loop.run_until_complete(run())
