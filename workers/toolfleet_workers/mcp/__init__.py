"""MCP, both ways: serving a fleet's tools, and mounting another server's. It needs the `mcp` extra."""

from importlib.util import find_spec

from toolfleet_contracts import ConfigurationError

if find_spec("mcp") is None:
    raise ConfigurationError('MCP needs the mcp extra. In a clone of toolfleet, run: pip install ".[mcp]"')

#: In a request's `_meta`: names the call for good, so that sending it again repeats no effect.
TURN_KEY = "toolfleet/turn"
#: In a result's `_meta`.
REF_KEY = "toolfleet/ref"
STATUS_KEY = "toolfleet/status"
