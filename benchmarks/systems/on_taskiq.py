"""Redis streams, with results in Redis, on uvloop."""

import asyncio
import sys
import time

import uvloop
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.systems import AT_ONCE, NOTE, REDIS_URL

POOL = {"max_connection_pool_size": 50, "socket_timeout": 120}
SENDERS = 20
POLL_UNDER_LOAD = 0.005

broker = RedisStreamBroker(REDIS_URL, consumer_id="0", **POOL).with_result_backend(
    RedisAsyncResultBackend(REDIS_URL, **POOL)
)


@broker.task
async def touch(order_id: str, note: str, wait: float) -> str:
    if wait:
        await asyncio.sleep(wait)
    return order_id


@broker.task
def touch_in_thread(order_id: str, note: str, wait: float) -> str:
    time.sleep(wait)
    return order_id


def worker(many: bool) -> list[str]:
    at_once = ["--max-async-tasks", str(AT_ONCE if many else 100), "--max-threadpool-threads", "100"]
    return [sys.executable, "-m", "taskiq", "worker", f"{__name__}:broker", "-w", "1", *at_once, "--log-level", "ERROR"]


class Driver:
    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self.loop.run_until_complete(broker.startup())

    def run(self, turns: list[list[str]], wait: float, kind: str) -> list[str]:
        orders, task = [order for orders in turns for order in orders], touch_in_thread if kind == "sync" else touch

        # Results are polled for, so a few loops that each go in order cost far less than a loop for each call.
        async def share(some: list[str]) -> list[str]:
            sent = [await task.kiq(order, NOTE, wait) for order in some]
            return [(await each.wait_result(check_interval=0.02)).return_value for each in sent]

        async def run_all() -> list[str]:
            shares = await asyncio.gather(*(share(orders[first::SENDERS]) for first in range(SENDERS)))
            return [shares[index % SENDERS][index // SENDERS] for index in range(len(orders))]

        return self.loop.run_until_complete(run_all())

    async def one(self, order_id: str, kind: str) -> str:
        return (await (await touch.kiq(order_id, NOTE, 0)).wait_result(check_interval=0)).return_value

    async def one_of_many(self, order_id: str) -> str:
        """Polling without pause would take all of the producer's time, so it pauses before each look."""
        sent = await touch.kiq(order_id, NOTE, 0)
        await asyncio.sleep(POLL_UNDER_LOAD)
        return (await sent.wait_result(check_interval=POLL_UNDER_LOAD)).return_value
