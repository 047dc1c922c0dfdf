"""A claim: this worker's permission to take one step, for one call or one batch."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from toolfleet_contracts import Actor
from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.lifecycle.attempts import AttemptResult
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.settling import ClaimToken
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.observing.events import code_name
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.limit import Limit
from toolfleet_workers.tools.masking import NO_SECRETS, Secrets
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.tool import Tool


class Rate(NamedTuple):
    #: The name of one of a limit's counts.
    name: str
    interval: float
    burst: int
    #: How many entries this one counts as.
    cost: float = 1
    #: Tells a rate that an operator has set from the code's own.
    version: str = ""

    @classmethod
    def of(cls, limit: Limit, name: str, cost: float = 1) -> "Rate":
        return cls(name, limit.interval, limit.burst, cost, limit.version)


class Grant(Protocol):
    """Permission for one entry of a handler under its rate limits."""

    async def wait(self) -> None:
        """Waits until it is time to enter. If the grant has expired by then, this may be called again."""

    @property
    def expired(self) -> bool: ...


class ClaimedCall:
    """A copy of a call as it was when claimed. Its record stays with the scheduler's thread."""

    __slots__ = (
        "actor", "approved", "call_id", "checked", "conversation", "covered", "digest", "dry_run", "effect", "frozen",
        "has_admission_arguments", "identity", "in_doubt", "is_early", "is_item", "job", "loaded", "merge", "metadata",
        "output", "policy", "position", "priority", "ref", "result", "secrets", "stop", "stored",
        "token", "trace", "truncated", "turn",
    )  # fmt: skip

    def __init__(self, turn: TurnRecord, call: CallRecord, token: ClaimToken, tool: Tool[..., Any]) -> None:
        self.token = token
        self.identity, self.position, self.ref = turn.identity, call.position, turn.ref(call)
        self.actor: Actor = turn.actor
        self.conversation, self.turn, self.call_id = turn.conversation, turn.turn, call.call_id
        self.trace: Mapping[str, str] = turn.trace or {}
        self.dry_run, self.stop, self.metadata, self.merge = turn.dry_run, turn.stop, turn.metadata, turn.merge
        self.stored = Frozen(call.arguments or "{}", call.policy.get("defaults", []))
        # A handler may change what it is given, so a later attempt loads its own.
        self.loaded: Arguments | None = call.loaded
        self.has_admission_arguments, call.loaded = call.loaded is not None, None
        self.secrets = (
            Secrets.of_call(tool.secrets, call.arguments, call.masked) if tool.secrets or call.masked else NO_SECRETS
        )
        if self.loaded and self.secrets:
            self.secrets = self.secrets.with_loaded(self.loaded.values, self.loaded.text)
        self.approved, self.checked, self.in_doubt = (
            call.approver is not None,
            call.checked,
            call.uncertain_attempts > 0,
        )
        self.output, self.truncated = call.unmasked or call.output, call.truncated and not call.unmasked
        self.job, self.effect, self.priority, self.is_item = call.job, call.effect, call.priority, bool(turn.parent)
        self.frozen, self.digest, self.policy = call.frozen, call.digest, call.policy.copy()
        #: Whether it is an item of a bulk call, and is covered by that call's approval.
        self.covered = turn.parent is not None and call.policy.get("covered", True)
        #: Whether it was started before its turn was recorded.
        self.is_early = False
        #: How the step ended, once it has.
        self.result: AttemptResult | None = None

    @property
    def attempt(self) -> int:
        return self.token.attempt

    @property
    def outcome(self) -> str | None:
        return self.result.outcome.value if self.result else None

    @property
    def code(self) -> str | None:
        return code_name(self.result.problem.code) if self.result and self.result.problem else None


@dataclass(slots=True, eq=False)
class Claim:
    token: str
    #: The id of the lease that it was made under.
    worker: str
    lane: str
    tenant: str
    tool: Tool[..., Any]
    step: Step
    #: The limits that apply, each with the name of its count.
    limits: Sequence[tuple[Limit, str]] = ()
    calls: list[ClaimedCall] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    grant: Grant | None = None
    batch: str | None = None
    #: By limit, how much of its rate the claim uses, for those with a cost.
    costs: Mapping[str, float] | None = None
    #: Whether the step has ended, so that only recording its results is left.
    ended: bool = False
    #: Whether it has ended with an output.
    has_output: bool = False
    #: Whether its handler runs on past its timeout. It then keeps its holds, and gives up its slot.
    overdue: bool = False
    #: How many slow hooks it is waiting for. While there are any, a lane with nothing running may borrow its slot.
    slow_hooks: int = 0
    #: If it has an extra slot: the bytes that it counts for there.
    extra_bytes: int = 0
    #: False for a read that has started early, until the ledger has its turn. See `early_reads.py`.
    is_recorded: bool = True
    #: For such a read: whether its handler waits for that, and whether the ledger has turned out not to have its claim.
    needs_record: bool = False
    is_void: bool = False
    made_at: float = field(default_factory=time.monotonic)

    @property
    def tool_name(self) -> str:
        return self.tool.name

    @property
    def rates(self) -> tuple[Rate, ...]:
        costs = self.costs or {}
        return tuple(Rate.of(limit, name, costs.get(limit.name, 1)) for limit, name in self.limits if limit.interval)

    @property
    def interruptible(self) -> bool:
        """Whether stopping it half-way is harmless."""
        return self.step is Step.LIST_ITEMS or (self.step is Step.RUN and self.tool.options.effect == "read")
