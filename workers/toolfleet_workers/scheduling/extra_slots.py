"""How many calls of an async tool may run beyond a worker's slots.

A waiting coroutine costs the worker little. But calls that pile up behind an upstream or a connection pool time out,
and writes among them become unknown. So a tool earns extra slots: as many as it would finish in a tenth of its timeout,
at the rate at which it has lately succeeded. By Little's law, they add at most that tenth to its calls' mean wait.
"""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from toolfleet_contracts.input_limits import MIB
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.tool import Tool

#: The most bytes of arguments and expected outputs that the calls in extra slots may have together.
MOST_BYTES = 32 * MIB
#: A period is this part of a tool's timeout, and is counted in this many parts.
_PARTS = 10


@dataclass(slots=True)
class _Count:
    opened_at: float
    #: When the first of its calls was claimed.
    since: float
    calls: int = 0
    largest_output: int = 0


class ExtraSlots:
    """Any thread may use it. Times are on the monotonic clock."""

    def __init__(self, registry: Registry, most: int) -> None:
        self.most = most
        #: By tool, the seconds over which its rate is measured. A tool that needs a thread is not listed.
        self.periods = {
            name: tool.options.timeout / _PARTS
            for name, tool in registry.tools.items()
            if most and _needs_no_thread(tool)
        }
        self._counts: dict[str, deque[_Count]] = {}
        self._lock = threading.Lock()

    def succeeded(self, tool: str, claimed_at: float, output_bytes: int, now: float) -> None:
        with self._lock:
            counts = self._counts.get(tool) or self._counts.setdefault(tool, deque(maxlen=_PARTS + 1))
            if not counts or now > counts[-1].opened_at + self.periods[tool] / _PARTS:
                counts.append(_Count(now, claimed_at))
            count = counts[-1]
            count.calls += 1
            if output_bytes > count.largest_output:
                count.largest_output = output_bytes

    def earned(self, now: float) -> dict[str, tuple[int, int]]:
        """Returns, for each tool that has any, its extra slots and the bytes that one of its outputs may take."""
        found = {}
        with self._lock:
            for tool, counts in list(self._counts.items()):
                period = self.periods[tool]
                while counts and counts[0].opened_at < now - period:
                    counts.popleft()
                if not counts:
                    del self._counts[tool]
                    continue
                seconds = min(max(now - counts[0].since, period / _PARTS), period)
                calls = sum([count.calls for count in counts])
                found[tool] = (int(calls * period / seconds), max([count.largest_output for count in counts]))
        return found


def _needs_no_thread(tool: Tool[..., Any]) -> bool:
    hooks = (*tool.hooks.get("check", ()), *tool.hooks.get("read_back", ()))
    is_plain = not (tool.options.isolation or tool.binding or tool.needs)
    return tool.is_async and is_plain and all(hook.is_async and not hook.needs for hook in hooks)
