"""The result of one attempt at a claimed step, such as running a handler or a read-back."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from toolfleet_contracts import Effect
from toolfleet_contracts.codes import Problem
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.outputs import Output


class AttemptOutcome(StrEnum):
    SUCCEEDED = "succeeded"
    DEFERRED = "deferred"  # the work has started, and ends later
    # The attempt certainly changed nothing.
    NOT_ENTERED = "not_entered"
    REFUSED = "refused"
    FAILED = "failed"
    RETRY = "retry"
    # The attempt may have changed something.
    RAISED = "raised"
    UNANSWERED = "unanswered"
    TIMED_OUT = "timed_out"  # the handler may still be running
    LOST = "lost"  # the worker was lost, and the handler may still be running
    # The outcomes of steps other than running the handler.
    NOT_FOUND = "not_found"
    ADMITTED = "admitted"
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


class Verdict(NamedTuple):
    """What admission has found for a call that is already in the ledger."""

    digest: str
    policy: Policy
    key: str | None
    arguments: str | None
    masked: str | None
    preview: str | None
    effect: Effect
    refusal: Problem | None


class Started(NamedTuple):
    """What a `Deferred` said, ready to be stored, and which hooks the tool has for it."""

    job: str | None
    within: float
    note: str | None
    poll_after: float | None
    can_poll: bool
    can_cancel: bool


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
    #: For `RAISED`, whether the error is temporary, so that a read is worth another try.
    transient: bool = False
    #: The exception's class, for the audit trail.
    error: str | None = None
    #: Set only under `fleet.testing()`, which adds it to the result's message.
    traceback: str | None = None
    #: For `RETRY` in a batch, whether the retry is for this item only and not for the whole batch.
    alone: bool = False
    preview: str | None = None
    items: int | None = None
    approval: ApprovalRequest | None = None
    started: Started | None = None
    verdict: Verdict | None = None
    #: What the handler raised. It is kept only for middleware and dependencies, until they have seen it.
    exception: BaseException | None = None
    #: Whether it is certain that no attempt so far has changed anything, or ever will.
    proven: bool = False
