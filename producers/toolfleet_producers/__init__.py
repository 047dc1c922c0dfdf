"""The orchestrator's side of a fleet. It needs the broker's credentials, or a token for `toolfleet serve`."""

from toolfleet_producers.async_client import AsyncClient
from toolfleet_producers.client import Client, Handle
from toolfleet_producers.handle import AsyncHandle
from toolfleet_producers.otel import OpenTelemetryPropagator
from toolfleet_producers.propagation import TracePropagator
from toolfleet_producers.tracing import SentryPropagator

__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "Client",
    "Handle",
    "OpenTelemetryPropagator",
    "SentryPropagator",
    "TracePropagator",
]
