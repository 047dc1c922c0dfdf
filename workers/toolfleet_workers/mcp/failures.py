"""What a mounted server's errors prove about a call."""

import json
from dataclasses import dataclass

from mcp import types

from toolfleet_contracts import Code, NextStep, State
from toolfleet_workers.mcp import STATUS_KEY
from toolfleet_workers.tools.signals import ToolError

#: The protocol errors by which a server refuses a call. Any other may have come halfway through its work.
REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


@dataclass(frozen=True, slots=True)
class Trust:
    reads: bool
    trust_errors: bool

    @property
    def error_is_harmless(self) -> bool:
        """Whether the call has changed nothing if the server reports an error."""
        return self.reads or self.trust_errors


def failure(text: str) -> ToolError:
    return ToolError(Code.TOOL_FAILED, text or "The tool reported an error.", NextStep.ASK_USER)


def text_of(message: object, data: object) -> str:
    """The text of a protocol error."""
    return str(message) if data in (None, "") else f"{message}\n{json.dumps(data)}"


def is_unsettled(result: types.CallToolResult) -> bool:
    """The server may be another fleet, whose answer is not final in these states."""
    return (result.meta or {}).get(STATUS_KEY) in (State.PENDING_APPROVAL, State.PENDING, State.UNKNOWN)
