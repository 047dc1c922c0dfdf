"""Runs the garbage collector on a timer, in a process that is only a worker.

Python collects whenever enough new objects pile up. In a busy worker those are the calls in flight, which have no
reference cycles, and scanning them repeatedly takes a third of the worker's time. Only raising the threshold would let
a tool's few cycles, such as an HTTP response's, keep their large bodies in memory for hours.
"""

import gc
import threading
import time

_TICK = 0.25
#: With more new objects than this, a collection waits for the burst to pass, for at most this many seconds.
_BURST_OBJECTS, _LONGEST_WAIT = 20_000, 2.0
#: Full collections are at least this many seconds apart.
_FULL_EVERY = 10.0
#: Each kind of collection takes about this share of the time at most.
_SHARE = 0.01
_BACKSTOP = 500_000


def collect_by_the_clock() -> None:
    """Start collecting on a timer. Call this after start-up, since objects that exist by then are never collected."""
    gc.freeze()
    gc.set_threshold(_BACKSTOP, 10, 10)
    threading.Thread(target=_keep_collecting, name="toolfleet-garbage", daemon=True).start()


def _keep_collecting() -> None:
    young_at = full_at = 0.0
    pause = _TICK
    while True:
        time.sleep(pause)
        now, pause = time.monotonic(), _TICK
        if gc.get_count()[0] > _BURST_OBJECTS and now < young_at:
            continue
        young_at = now + _LONGEST_WAIT
        if now < full_at:
            gc.collect(1)
            pause = min(max(_TICK, (time.monotonic() - now) / _SHARE), _LONGEST_WAIT)
        else:
            gc.collect()
            full_at = now + max(_FULL_EVERY, (time.monotonic() - now) / _SHARE)
