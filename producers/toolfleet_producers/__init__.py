"""The orchestrator's side of a fleet. It needs the broker's credentials and nothing else."""

from toolfleet_producers.async_client import AsyncClient
from toolfleet_producers.client import Client, Handle
from toolfleet_producers.handle import AsyncHandle

__all__ = ["AsyncClient", "AsyncHandle", "Client", "Handle"]
