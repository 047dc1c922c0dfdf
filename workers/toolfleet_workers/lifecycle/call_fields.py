"""What is stored of a call, grouped by concern. `CallRecord` combines the groups."""

from dataclasses import dataclass
from typing import TypedDict

from toolfleet_contracts import Effect, State
from toolfleet_contracts.results import Undo
from toolfleet_workers.lifecycle.steps import Step


class Policy(TypedDict, total=False):
    """The tool's options as they were at admission. Recovery follows these, whatever has been deployed since."""

    retries: int
    resource: str
    after: list[int]
    #: By limit, which count this call falls under, for limits per actor or argument.
    scopes: dict[str, str]
    #: The limits among those whose counts are named by a secret.
    secret_scopes: list[str]
    #: By limit, how much of its rate the call uses, if that is not simply 1.
    costs: dict[str, float]
    #: By the name of a budget's count, what was reserved for the call; and whether that has been given back.
    spent: dict[str, str]
    refunded: bool
    #: The budgets that the call was put to approvers for exceeding.
    over_budget: list[str]
    #: Present only if the tool declares a key.
    key_ttl: float
    repeatable: bool
    read_back: bool
    lands_within: float
    #: Whether every attempt so far has been made in a transaction with a receipt.
    receipt: bool
    #: Present if the call needs approval.
    approval_ttl: float
    #: The roles that may approve. It is empty if the tool named none.
    approvers: list[str]
    #: How many people must approve, if not 1, and the roles of each who has.
    approvals_needed: int
    approvals: dict[str, list[str]]
    #: How often it has asked again after it was approved.
    lapses: int
    #: Present if the call's own actor must say yes. It is True once they have.
    confirmed: bool
    #: The roles of the person who approved last.
    approved_as: list[str]
    #: Who resolved the call or its undo, and whether they found the effect.
    resolved: list[str | bool]
    #: The paths of the arguments that the model left out, and whose defaults were filled in.
    defaults: list[list[str | int]]
    #: Whether every default was filled in, as is done for an approver. For a bulk call this covers its items.
    all_defaults: bool
    #: For a bulk call's item: whether that call was approved, which stands for the item.
    covered: bool
    #: For a bulk call's item: the name of that call's tool, whose switches hold for the item too.
    item_of: str
    bulk: bool
    retry_of: str
    #: Whether a person has asked for its failed items to be retried.
    retry_asked: bool
    #: The name of the tool with which this actor can read an output that was cut.
    reader: str
    #: For a read whose result may be shared: what names identical calls, and for how many seconds.
    cache_key: str
    cache: float
    #: The ref of the call whose result it has taken.
    cached_from: str
    #: Present if its tool keeps payloads for less long than the fleet does; and whether they have gone.
    retention_days: float
    purged: bool


class Deferral(TypedDict, total=False):
    """How a call waits for work that its handler has started."""

    #: When the time that the handler gave with `within` runs out.
    until: float
    #: The seconds before its next poll. It is absent if the call is not polled.
    pause: float
    #: Whether its time has run out, and `until` has been put off for one last poll.
    last_poll: bool
    #: How many more times its tool's `cancel` hook may be tried.
    cancels: int


@dataclass(eq=False)
class Admitted:
    """What admission recorded. It changes seldom, and then only through `TurnRecord.amend`."""

    __slots__ = ()
    position: int
    call_id: str
    tool: str
    #: Equal for equal arguments. It is emptied when their secrets are erased, since they could be guessed from it.
    digest: str
    policy: Policy
    queue: str = ""
    #: The dedupe key: a later call with the same key is a duplicate of this one.
    key: str | None = None
    arguments: str | None = None
    #: The arguments with their secrets hidden, if they have any.
    masked: str | None = None
    #: Among a tenant's calls, a higher one goes first.
    priority: int = 0


@dataclass(eq=False)
class Scheduling:
    """Where the call stands, and when and where its next step runs."""

    __slots__ = ()
    effect: Effect = Effect.READ
    state: State = State.REQUESTED
    step: Step | None = None
    lane: str | None = None
    due_at: float | None = None
    #: The name of a limit's count, a resource, a key or a call. A change to that makes this call due early. A call
    #: that waits for its batch to fill has its own lane here.
    waits_for: str | None = None
    #: The fleet's name while the call is parked: from when it is saved with a future `due_at` until it is found due.
    parked_in: str | None = None
    #: The open claim's token and the lease that it was made under.
    token: str | None = None
    worker: str | None = None
    #: The key of the batch that the call runs in, or must be retried in.
    batch: str | None = None


@dataclass(eq=False)
class Attempts:
    """What is known of the attempts so far."""

    __slots__ = ()
    attempts: int = 0
    retries: int = 0
    #: How many attempts may have changed something.
    uncertain_attempts: int = 0
    worker_losses: int = 0
    read_backs: int = 0
    #: Whether an attempt in doubt is known to have passed `check`.
    checked: bool = False
    started_at: float | None = None
    #: When the last attempt is known to have stopped.
    stopped_at: float | None = None
    #: The last attempt's token, by which its late result is recognised.
    last_token: str | None = None
    #: Whether an earlier attempt in doubt is not known to have stopped.
    maybe_running: bool = False


@dataclass(eq=False)
class Result:
    """What the model is told."""

    __slots__ = ()
    #: The status in the call's current result, or None while it has none.
    reported: State | None = None
    settled_at: float | None = None
    code: str | None = None
    message: str | None = None
    next_step: str | None = None
    output: str | None = None
    #: The output with its secrets, for as long as `undo` may need it.
    unmasked: str | None = None
    truncated: bool = False
    images: list[dict[str, str]] | None = None
    #: What `read_back` found upstream.
    evidence: str | None = None
    request_id: str | None = None
    duplicate_of: str | None = None
    undo: Undo | None = None
    #: Whether the opposite of its final result has been reported since.
    contradicted: bool | None = None
    #: The results that it gave before its current one, as JSON. See `told.py`.
    earlier_results: str | None = None


@dataclass(eq=False)
class Approval:
    __slots__ = ()
    preview: str | None = None
    approver: str | None = None
    approval_expires_at: float | None = None
    #: If an approver has edited the arguments: a JSON list of the text of each version, with its secrets masked.
    versions: str | None = None


@dataclass(eq=False)
class Deferring:
    """These are set only for a call whose handler has raised `Deferred`."""

    __slots__ = ()
    deferral: Deferral | None = None
    #: JSON that names the work upstream.
    job: str | None = None


@dataclass(eq=False)
class BulkItems:
    """These are set only for a bulk call."""

    __slots__ = ()
    #: The token of the claim under which its list of items was stored, and the length of that list.
    frozen: str | None = None
    items: int | None = None
    #: Whether some of its items succeeded and some did not.
    mixed: bool = False
    #: How many of its items were unknown when they were last counted.
    unknown_items: int = 0
