"""The tools that a fleet can offer about itself. They get the worker's parts as a dependency."""

from dataclasses import dataclass

from toolfleet_workers.ledger.database import Database
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.registry import Registry


@dataclass(frozen=True, slots=True)
class OwnWorker:
    registry: Registry
    settings: Settings
    database: Database


def own_worker() -> OwnWorker:
    """Each worker overrides this."""
    raise RuntimeError("A built-in tool runs only in a worker.")
