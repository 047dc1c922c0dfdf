"""Mounting the operations of an OpenAPI document as tools. It needs the `openapi` extra."""

from importlib.util import find_spec

from toolfleet_contracts import ConfigurationError

if find_spec("httpx") is None or find_spec("yaml") is None:
    raise ConfigurationError('OpenAPI needs the openapi extra. In a clone of toolfleet, run: pip install ".[openapi]"')
