"""One module for each system: the same task, its worker's command, and a driver that collects every result.

A driver's `run(turns, wait)` takes a list of turns, each a list of order ids, and returns the ids
that the tasks echoed, in order. Its `one(order_id)` makes one call and waits for it.
"""

import os

#: With the order id, the arguments are 200 bytes of JSON.
NOTE = "n" * 143
REDIS_URL = os.environ.get("BENCH_REDIS_URL", "")
DATABASE_URL = os.environ.get("BENCH_DATABASE_URL", "")
#: A concurrency high enough for every call of a workload to be in flight, in the systems that support it.
AT_ONCE = 4000
