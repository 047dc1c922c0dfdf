"""How a claimed step can end."""

from dataclasses import dataclass
from enum import StrEnum

from toolfleet_contracts.codes import Problem
from toolfleet_workers.lifecycle.records import Policy
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.outputs import Output


class AttemptOutcome(StrEnum):
    SUCCEEDED = "succeeded"
    # Certainly nothing changed:
    NOT_ENTERED = "not_entered"
    REFUSED = "refused"
    FAILED = "failed"
    RETRY = "retry"
    # Something may have:
    RAISED = "raised"
    UNANSWERED = "unanswered"
    TIMED_OUT = "timed_out"  # and the handler may still be running
    LOST = "lost"  # likewise
    # Steps other than the handler:
    NOT_FOUND = "not_found"
    DRY_RUN = "rehearsed"
    FROZEN = "frozen"
    GATHERING = "gathering"
    # A deploy has made the call need an approval that it lacks.
    UNAPPROVED = "unapproved"


HARMLESS = frozenset({AttemptOutcome.NOT_ENTERED, AttemptOutcome.REFUSED, AttemptOutcome.FAILED, AttemptOutcome.RETRY})


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """A call as it is put to an approver: its arguments have their defaults filled in."""

    policy: Policy
    arguments: Frozen
    masked: str | None
    preview: str | None


@dataclass(slots=True)
class AttemptResult:
    outcome: AttemptOutcome
    #: What the model is told if this is the end of the call.
    problem: Problem | None = None
    output: Output | None = None
    evidence: str | None = None
    request_id: str | None = None
    #: Seconds before the next try, if the handler chose them.
    after: float | None = None
    #: For `RAISED`: whether a read is worth another try.
    transient: bool = False
    #: The exception's class, for the audit trail.
    error: str | None = None
    #: Only under `fleet.testing()`, where it is added to the result's message.
    traceback: str | None = None
    #: For `RETRY` in a batch: whether it is about this item and not the whole batch.
    alone: bool = False
    preview: str | None = None
    items: int | None = None
    approval: ApprovalRequest | None = None
