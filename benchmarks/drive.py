"""The producer's process: it reads a workload from each line of its input, runs it, and prints what it measured."""

import importlib
import json
import secrets
import statistics
import sys
import time


def throughput(driver, turns: int, width: int, wait: float) -> dict[str, float]:
    orders = [[secrets.token_hex(10) for _ in range(width)] for _ in range(turns)]
    began = time.perf_counter()
    echoed = driver.run(orders, wait)
    seconds = time.perf_counter() - began
    if echoed != [order for turn in orders for order in turn]:
        raise SystemExit("A result is missing or wrong.")
    return {"calls": len(echoed), "seconds": seconds, "rate": len(echoed) / seconds}


def round_trip(driver, calls: int) -> dict[str, float]:
    times = []
    for _ in range(calls):
        time.sleep(0.01)
        order, began = secrets.token_hex(10), time.perf_counter()
        if driver.one(order) != order:
            raise SystemExit("A result is wrong.")
        times.append(1000 * (time.perf_counter() - began))
    return {"calls": calls, "p50": statistics.median(times), "p99": statistics.quantiles(times, n=100)[98]}


if __name__ == "__main__":
    driver = importlib.import_module(f"benchmarks.systems.on_{sys.argv[1]}").Driver()
    for line in sys.stdin:
        workload = json.loads(line)
        print(json.dumps((throughput if "turns" in workload else round_trip)(driver, **workload)), flush=True)
