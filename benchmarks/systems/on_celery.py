"""A task for each call, with results in Redis. Threads for short tasks, and gevent for those that wait."""

import sys
import time

from celery import Celery

from benchmarks.systems import NOTE, REDIS_URL

app = Celery("bench", broker=REDIS_URL, backend=REDIS_URL)
app.conf.update(worker_prefetch_multiplier=64, redis_max_connections=5000, redis_socket_timeout=120)


@app.task
def touch(order_id: str, note: str, wait: float) -> str:
    if wait:
        time.sleep(wait)
    return order_id


def worker(many: bool) -> list[str]:
    pool = ["-P", "gevent", "-c", "1000"] if many else ["-P", "solo"]
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "-l", "ERROR"]
    return [sys.executable, "-m", "celery", "-A", __name__, "worker", *pool, *quiet]


class Driver:
    def run(self, turns: list[list[str]], wait: float, kind: str) -> list[str]:
        with app.producer_or_acquire() as producer:
            sent = [touch.apply_async((order, NOTE, wait), producer=producer) for orders in turns for order in orders]
        return [result.get(timeout=300) for result in sent]

    def one(self, order_id: str, kind: str) -> str:
        return touch.delay(order_id, NOTE, 0).get(timeout=60)
