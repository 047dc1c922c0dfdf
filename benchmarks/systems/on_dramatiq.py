"""Redis, with results in Redis. Threads for short tasks, and gevent for those that wait."""

import sys
import time
from pathlib import Path

import dramatiq
import redis
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from benchmarks.systems import NOTE, REDIS_URL

client = redis.Redis(
    connection_pool=redis.BlockingConnectionPool.from_url(REDIS_URL, max_connections=50, socket_timeout=120)
)
broker = RedisBroker(client=client)
broker.add_middleware(Results(backend=RedisBackend(client=client)))
dramatiq.set_broker(broker)


@dramatiq.actor(store_results=True)
def touch(order_id: str, note: str, wait: float) -> str:
    if wait:
        time.sleep(wait)
    return order_id


def worker(many: bool) -> list[str]:
    program = Path(sys.executable).with_name("dramatiq-gevent" if many else "dramatiq")
    # An idle worker polls, by default once a second; the timeout brings that down to 10 ms.
    timeout = "dramatiq_worker_timeout=10"
    return [
        "env",
        timeout,
        "dramatiq_queue_prefetch=2000",
        str(program),
        __name__,
        "-p",
        "1",
        "-t",
        "1000" if many else "8",
    ]


class Driver:
    def run(self, turns: list[list[str]], wait: float, kind: str) -> list[str]:
        sent = [touch.send(order, NOTE, wait) for orders in turns for order in orders]
        return [message.get_result(block=True, timeout=100_000) for message in sent]

    def one(self, order_id: str, kind: str) -> str:
        return touch.send(order_id, NOTE, 0).get_result(block=True, timeout=60_000)
