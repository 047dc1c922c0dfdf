"""HTTP requests whose answers become a call's result: `send` in a handler, and `poll` in its `poll` hook.

It needs the `openapi` extra. Mounted OpenAPI operations are made of the same parts.
"""

from importlib.util import find_spec

from toolfleet_contracts import ConfigurationError

if find_spec("httpx") is None:
    raise ConfigurationError('This needs the openapi extra. In a clone of toolfleet, run: pip install ".[openapi]"')

from toolfleet_workers.upstream.exchange import UpstreamError
from toolfleet_workers.upstream.helper import poll, send

__all__ = ["UpstreamError", "poll", "send"]
