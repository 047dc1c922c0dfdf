"""The workers' side of a fleet: define tools here, and run them with `toolfleet worker`.

Each name is imported when it is first used, so that the command can set its signals up before any slow import.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Batch",
    "BatchItem",
    "Breaker",
    "Budget",
    "CallEvent",
    "Context",
    "Deferred",
    "Depends",
    "Fleet",
    "Limit",
    "ObservedAttempt",
    "ObservedCall",
    "Observer",
    "Place",
    "Proceed",
    "Retry",
    "Tool",
    "ToolError",
    "Toolset",
    "TurnEvent",
    "WrappedCall",
    "retry_after",
]

if TYPE_CHECKING:
    from toolfleet_workers.fleet import Fleet
    from toolfleet_workers.observer import CallEvent, ObservedAttempt, ObservedCall, Observer, Place, TurnEvent
    from toolfleet_workers.tools.batch import Batch, BatchItem
    from toolfleet_workers.tools.budget import Budget
    from toolfleet_workers.tools.context import Context
    from toolfleet_workers.tools.dependencies import Depends
    from toolfleet_workers.tools.layers import Proceed, WrappedCall
    from toolfleet_workers.tools.limit import Breaker, Limit
    from toolfleet_workers.tools.signals import Deferred, Retry, ToolError, retry_after
    from toolfleet_workers.tools.tool import Tool
    from toolfleet_workers.toolset import Toolset
else:
    _MODULES = (
        "tools.signals",
        "tools.batch",
        "tools.context",
        "tools.limit",
        "tools.budget",
        "tools.dependencies",
        "tools.layers",
        "tools.tool",
        "observer",
        "toolset",
        "fleet",
    )

    def __getattr__(name):
        for path in _MODULES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f"{__name__}.{path}"), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
