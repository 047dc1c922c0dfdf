"""The workers' side of a fleet: define tools here, and run them with `toolfleet worker`."""

from toolfleet_workers.fleet import Fleet
from toolfleet_workers.observer import CallEvent, ObservedAttempt, ObservedCall, Observer, Place, TurnEvent
from toolfleet_workers.tools.batch import Batch, BatchItem
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.limit import Limit
from toolfleet_workers.tools.signals import Retry, ToolError, retry_after
from toolfleet_workers.tools.tool import Tool

__all__ = [
    "Batch",
    "BatchItem",
    "CallEvent",
    "Context",
    "Fleet",
    "Limit",
    "ObservedAttempt",
    "ObservedCall",
    "Observer",
    "Place",
    "Retry",
    "Tool",
    "ToolError",
    "TurnEvent",
    "retry_after",
]
