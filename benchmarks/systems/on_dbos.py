"""A durable queue in PostgreSQL, with a workflow for each call, and polling far faster than its default."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS, DBOSClient

from benchmarks.systems import AT_ONCE, DATABASE_URL, NOTE

POLL = 0.01


@DBOS.workflow(name="touch")
async def touch(order_id: str, note: str, wait: float) -> str:
    if wait:
        await asyncio.sleep(wait)
    return order_id


@DBOS.workflow(name="touch_in_thread")
def touch_in_thread(order_id: str, note: str, wait: float) -> str:
    time.sleep(wait)
    return order_id


def worker(many: bool) -> list[str]:
    return [sys.executable, "-m", __name__]


class Driver:
    def __init__(self) -> None:
        self._client = DBOSClient(system_database_url=DATABASE_URL)

    def run(self, turns: list[list[str]], wait: float, kind: str) -> list[str]:
        with ThreadPoolExecutor(4) as threads:
            sent = list(
                threads.map(lambda order: self._send(order, wait, kind), (o for orders in turns for o in orders))
            )
        return [handle.get_result(polling_interval_sec=POLL) for handle in sent]

    def one(self, order_id: str, kind: str) -> str:
        return self._send(order_id, 0, kind).get_result(polling_interval_sec=0.001)

    def _send(self, order_id: str, wait: float, kind: str):
        name = "touch_in_thread" if kind == "sync" else "touch"
        return self._client.enqueue({"queue_name": "bench", "workflow_name": name}, order_id, NOTE, wait)


if __name__ == "__main__":
    DBOS(config={"name": "bench", "system_database_url": DATABASE_URL, "log_level": "ERROR"})
    DBOS.launch()
    DBOS.register_queue("bench", worker_concurrency=AT_ONCE, polling_interval_sec=POLL)
    print("launched", flush=True)
    threading.Event().wait()
