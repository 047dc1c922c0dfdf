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
    #: Its handler has started work that ends later.
    PENDING = "pending"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"


#: States that never change.
FINAL = frozenset({State.SUCCEEDED, State.FAILED, State.REJECTED, State.CANCELLED})
#: States in which the call has certainly changed nothing, and never will.
NO_EFFECT = FINAL - {State.SUCCEEDED}
#: The statuses of a result that says "not yet". A later result replaces it.
UNDECIDED = frozenset({State.PENDING_APPROVAL, State.PENDING})
#: States from which a call may be claimed.
WAITING = frozenset({State.REQUESTED, State.APPROVED})

# Every unfinished state can lead to these, because a duplicate takes its original's state without running.
_ENDS = FINAL | {State.UNKNOWN}

TRANSITIONS: dict[State, frozenset[State]] = {
    State.REQUESTED: _ENDS | UNDECIDED | {State.RUNNING},
    # A duplicate is undecided for as long as its original is, and then returns to `requested`.
    State.PENDING_APPROVAL: _ENDS | WAITING | {State.PENDING},
    State.PENDING: _ENDS | {State.REQUESTED, State.PENDING_APPROVAL},
    State.APPROVED: _ENDS | {State.RUNNING},
    State.RUNNING: _ENDS | WAITING | UNDECIDED,  # a bulk call asks for approval after listing its items
    State.UNKNOWN: FINAL,
    **dict.fromkeys(FINAL, frozenset()),
}
