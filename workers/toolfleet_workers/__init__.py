"""The workers' side of a fleet: define tools here, and run them with `toolfleet worker`."""

from toolfleet_workers.fleet import Fleet
from toolfleet_workers.tools.batch import Batch, BatchItem
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.limit import Limit
from toolfleet_workers.tools.signals import Retry, ToolError, retry_after
from toolfleet_workers.tools.tool import Tool

__all__ = ["Batch", "BatchItem", "Context", "Fleet", "Limit", "Retry", "Tool", "ToolError", "retry_after"]
