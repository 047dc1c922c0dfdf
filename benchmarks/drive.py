"""The producer's process: it reads a workload from each line of its input, runs it, and prints what it measured."""

import asyncio
import importlib
import json
import secrets
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor


def throughput(driver, turns: int, width: int, wait: float, kind: str = "write") -> dict[str, float]:
    orders = [[secrets.token_hex(10) for _ in range(width)] for _ in range(turns)]
    began = time.perf_counter()
    echoed = driver.run(orders, wait, kind)
    seconds = time.perf_counter() - began
    _check(echoed, [order for turn in orders for order in turn])
    return {"calls": len(echoed), "seconds": seconds, "rate": len(echoed) / seconds}


def round_trip(driver, calls: int, kind: str = "write") -> dict[str, float]:
    times = []
    for _ in range(calls):
        time.sleep(0.01)
        order, began = secrets.token_hex(10), time.perf_counter()
        echoed = driver.one(order, kind)
        _check(driver.loop.run_until_complete(echoed) if hasattr(driver, "loop") else echoed, order)
        times.append(time.perf_counter() - began)
    return _percentiles(times)


def paced(driver, rate: float, seconds: float) -> dict[str, float]:
    """Sends calls at a steady rate, whatever is in flight. Each is timed from when it was due to be sent."""
    threads = ThreadPoolExecutor(64)

    async def timed(due_at: float) -> float:
        order = secrets.token_hex(10)
        if hasattr(driver, "loop"):
            _check(await driver.one_of_many(order), order)
        else:
            _check(await asyncio.wrap_future(threads.submit(driver.one, order, "write")), order)
        return time.perf_counter() - due_at

    async def send_all() -> list[float]:
        began, sent = time.perf_counter(), []
        for number in range(int(rate * seconds)):
            if (early := began + number / rate - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            sent.append(asyncio.create_task(timed(began + number / rate)))
        return await asyncio.gather(*sent)

    with threads:
        return _percentiles((driver.loop.run_until_complete if hasattr(driver, "loop") else asyncio.run)(send_all()))


def _check(echoed: object, sent: object) -> None:
    if echoed != sent:
        raise SystemExit("A result is missing or wrong.")


def _percentiles(seconds: list[float]) -> dict[str, float]:
    cuts = statistics.quantiles(seconds, n=100)
    return {"calls": len(seconds), "p50": 1000 * cuts[49], "p99": 1000 * cuts[98]}


if __name__ == "__main__":
    driver = importlib.import_module(f"benchmarks.systems.on_{sys.argv[1]}").Driver()
    for line in sys.stdin:
        workload = json.loads(line)
        measure = throughput if "turns" in workload else paced if "rate" in workload else round_trip
        print(json.dumps(measure(driver, **workload)), flush=True)
