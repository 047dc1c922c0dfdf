"""The states of a call, and the transitions allowed between them."""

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

# Every unfinished state can lead to these, because a duplicate takes its original's state without running.
_ENDS = FINAL | {State.UNKNOWN}

TRANSITIONS: dict[State, frozenset[State]] = {
    State.REQUESTED: _ENDS | {State.PENDING_APPROVAL, State.RUNNING},
    State.PENDING_APPROVAL: _ENDS | WAITING,  # a duplicate returns to `requested` once its original is approved
    State.APPROVED: _ENDS | {State.RUNNING},
    State.RUNNING: _ENDS | WAITING | {State.PENDING_APPROVAL},  # a bulk call asks for approval after listing its items
    State.UNKNOWN: FINAL,
    **dict.fromkeys(FINAL, frozenset()),
}
