"""Read-only views of what the ledger holds, for approvers, hooks and applications."""

import json
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from toolfleet_contracts.actor import Actor
from toolfleet_contracts.results import Result
from toolfleet_contracts.states import Effect, State

Reason = Literal[
    "approval", "backoff", "batch", "breaker", "budget", "confirmation", "deferred", "earlier_call", "items", "limit",
    "no_worker", "original", "pause", "resource", "retry", "worker",
]  # fmt: skip


class Wait(BaseModel):
    """Why a call has not started, or not ended."""

    reason: Reason
    #: Which limit, budget, queue or paused tool; or the ref of the call that it waits for.
    name: str | None = None
    #: When that ends by itself, if that is known.
    until: datetime | None = None


class CallView(BaseModel):
    """One call with its turn's particulars. Secret arguments are masked."""

    ref: str
    actor: Actor
    conversation: str
    turn: str
    position: int
    call_id: str
    tool: str
    effect: Effect
    state: State
    #: None if the arguments were not valid JSON, or have been purged.
    arguments_json: str | None
    created_at: datetime
    preview: str | None = None
    approver_roles: list[str] = []
    approval_expires_at: datetime | None = None
    approver: str | None = None
    #: Who has approved it as it is now, and how many must.
    approved_by: list[str] = []
    approvals_needed: int = 0
    #: If an approver has edited it: the arguments of each earlier version, as JSON text.
    earlier_arguments: list[str] = []
    #: How often it has asked again after it was approved, because of a budget or a deploy.
    lapses: int = 0
    priority: int = 0
    waiting: Wait | None = None
    duplicate_of: str | None = None
    evidence_json: str | None = None
    #: What the application passed with the turn. It is empty once the turn has been purged.
    metadata: dict[str, Any] = {}
    #: For a deferred call: what its handler gave as `job`, and until when it may stay pending.
    job_json: str | None = None
    pending_until: datetime | None = None
    #: None while the call waits or runs.
    result: Result | None = None

    @property
    def arguments(self) -> Any:
        return None if self.arguments_json is None else json.loads(self.arguments_json)

    @property
    def version(self) -> int:
        """It grows with each edit and each new request, so that a yes is for what was shown."""
        return len(self.earlier_arguments) + self.lapses

    @property
    def job(self) -> Any:
        return None if self.job_json is None else json.loads(self.job_json)

    def to_dict(self) -> dict[str, Any]:
        """Every field as plain JSON, with the payloads parsed."""
        return {
            **self.model_dump(mode="json", exclude={"arguments_json", "evidence_json", "job_json", "result"}),
            "arguments": self.arguments,
            "version": self.version,
            "evidence": None if self.evidence_json is None else json.loads(self.evidence_json),
            "job": self.job,
            "result": self.result and self.result.to_dict(),
        }


class Cause(BaseModel):
    count: int
    #: The message of one of these items.
    example: str | None = None


class Progress(BaseModel):
    """How far a bulk call's items have come. `total` is None until the list is frozen."""

    total: int | None = None
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    unknown: int = 0
    remaining: int = 0
    #: The items that did not succeed, by code.
    failures: dict[str, Cause] = {}


class Item(BaseModel):
    """One item of a bulk call."""

    index: int
    call: CallView
