"""The states of a call, and the one table of the moves between them."""

from enum import StrEnum


class Effect(StrEnum):
    READ = "read"
    IDEMPOTENT = "idempotent"
    WRITE = "write"


class State(StrEnum):
    REQUESTED = "requested"
    PENDING_APPROVAL = "pending_approval"
    APPROVED = "approved"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"


#: States that never change.
FINAL = frozenset({State.SUCCEEDED, State.FAILED, State.REJECTED, State.CANCELLED})
#: States in which the call has certainly changed nothing, and never will.
NO_EFFECT = FINAL - {State.SUCCEEDED}
#: States from which a call may be claimed.
WAITING = frozenset({State.REQUESTED, State.APPROVED})

# A duplicate never runs: it goes straight to the state that its original reached.
_ENDS = FINAL | {State.UNKNOWN}

TRANSITIONS: dict[State, frozenset[State]] = {
    State.REQUESTED: _ENDS | {State.PENDING_APPROVAL, State.RUNNING},
    State.PENDING_APPROVAL: _ENDS | WAITING,  # a duplicate is requested again once its original is approved
    State.APPROVED: _ENDS | {State.RUNNING},
    State.RUNNING: _ENDS | WAITING | {State.PENDING_APPROVAL},  # a bulk call asks once its list is frozen
    State.UNKNOWN: FINAL,
    **dict.fromkeys(FINAL, frozenset()),
}
