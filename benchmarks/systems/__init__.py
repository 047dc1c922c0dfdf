"""One module for each system: the same tasks, its worker's command, and a driver that collects every result.

`worker(many)` returns the command for the set-up that runs few tasks at once, or for the one that runs many.

A driver's `run(turns, wait, kind)` takes a list of turns, each a list of order ids, and returns the ids that the tasks
echoed, in order. Its `one(order_id, kind)` makes one call and waits for it. A driver with a `loop` has coroutines
`one` and `one_of_many`, the second for use while other calls are in flight.

The kinds are `write`, `read`, `sync` and `mix`. The peers have no effects, keys or tenants: only `sync` differs.
"""

import os

#: With the order id, the arguments are 200 bytes of JSON.
NOTE = "n" * 143
REDIS_URL = os.environ.get("BENCH_REDIS_URL", "")
DATABASE_URL = os.environ.get("BENCH_DATABASE_URL", "")
#: How many async tasks a peer runs at once, in the set-up for many.
AT_ONCE = 4000
