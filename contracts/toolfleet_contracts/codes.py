"""Why a call did not succeed, in terms that a model can act on."""

from enum import StrEnum
from typing import NamedTuple


class NextStep(StrEnum):
    FIX_ARGUMENTS = "fix_arguments"
    RETRY_LATER = "retry_later"
    ASK_USER = "ask_user"
    DO_NOT_RETRY = "do_not_retry"


class Code(StrEnum):
    """The fleet's own codes. Tools add theirs with `ToolError`."""

    INCOMPLETE_CALL = "INCOMPLETE_CALL"
    TOOL_NOT_AVAILABLE = "TOOL_NOT_AVAILABLE"
    INVALID_JSON = "INVALID_JSON"
    INVALID_ARGUMENTS = "INVALID_ARGUMENTS"
    ARGUMENTS_TOO_LARGE = "ARGUMENTS_TOO_LARGE"
    FORBIDDEN = "FORBIDDEN"
    CHECK_FAILED = "CHECK_FAILED"
    CHECK_UNAVAILABLE = "CHECK_UNAVAILABLE"
    IDEMPOTENCY_CONFLICT = "IDEMPOTENCY_CONFLICT"
    NOT_ALLOWED_BY_MERGE = "NOT_ALLOWED_BY_MERGE"
    TOO_MANY_ITEMS = "TOO_MANY_ITEMS"
    TOOL_CHANGED = "TOOL_CHANGED"
    BUDGET_EXCEEDED = "BUDGET_EXCEEDED"

    APPROVAL_PENDING = "APPROVAL_PENDING"
    CONFIRMATION_PENDING = "CONFIRMATION_PENDING"
    APPROVAL_DENIED = "APPROVAL_DENIED"
    APPROVAL_EXPIRED = "APPROVAL_EXPIRED"

    PENDING = "PENDING"

    TIMEOUT = "TIMEOUT"
    TOOL_FAILED = "TOOL_FAILED"
    RETRIES_EXHAUSTED = "RETRIES_EXHAUSTED"
    BREAKER_OPEN = "BREAKER_OPEN"
    WORKER_LOST = "WORKER_LOST"
    NOT_APPLIED = "NOT_APPLIED"
    ALL_ITEMS_FAILED = "ALL_ITEMS_FAILED"
    OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN"

    CANCELLED = "CANCELLED"
    DEADLINE_PASSED = "DEADLINE_PASSED"
    SIBLING_FAILED = "SIBLING_FAILED"
    DEPENDENCY_FAILED = "DEPENDENCY_FAILED"
    BEHIND_UNKNOWN = "BEHIND_UNKNOWN"
    QUORUM_ENDED = "QUORUM_ENDED"
    DRY_RUN = "DRY_RUN"
    ORIGINAL_UNDONE = "ORIGINAL_UNDONE"
    ORIGINAL_WAITING = "ORIGINAL_WAITING"


class Problem(NamedTuple):
    """What the model is told about a call that did not succeed."""

    code: str
    message: str
    next_step: NextStep


class Refused(Exception):
    """A check refused a call before it ran."""

    def __init__(self, code: str, message: str, next_step: NextStep = NextStep.FIX_ARGUMENTS) -> None:
        super().__init__(message)
        self.problem = Problem(code, message, next_step)
