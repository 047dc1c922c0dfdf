"""Collecting reference cycles by the clock, in a process that is only a worker.

Python collects when objects pile up. In a busy worker that is the calls in flight, which have no cycles,
and going over them again and again takes a third of its time. Merely raising the threshold would let a
tool's few cycles, such as an HTTP response's, keep their large bodies for hours.
"""

import gc
import threading
import time

_TICK = 0.25
#: With more new objects than this, a collection waits for the burst to pass, but only so long.
_CROWD, _LONGEST_WAIT = 20_000, 2.0
#: What was in use during a collection is looked at again this seldom, and for no more than this share of the time.
_FULL_EVERY, _FULL_SHARE = 10.0, 0.01
_BACKSTOP = 500_000


def collect_by_the_clock() -> None:
    """Call it once all is imported and opened: what exists by then is never looked at again."""
    gc.freeze()
    gc.set_threshold(_BACKSTOP, 10, 10)
    threading.Thread(target=_keep_collecting, name="toolfleet-garbage", daemon=True).start()


def _keep_collecting() -> None:
    young_at = full_at = 0.0
    while True:
        time.sleep(_TICK)
        now = time.monotonic()
        if gc.get_count()[0] > _CROWD and now < young_at:
            continue
        young_at = now + _LONGEST_WAIT
        if now < full_at:
            gc.collect(1)
        else:
            gc.collect()
            full_at = now + max(_FULL_EVERY, (time.monotonic() - now) / _FULL_SHARE)
