"""The messages between producers and workers.

A broker message is a Celery message whose arguments are requests, or replies, each as an opaque
JSON string, and whose keyword arguments are a `Header`. Every request may safely arrive twice.
"""

import json
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, JsonValue, StringConstraints, TypeAdapter

from toolfleet_contracts.actor import Actor
from toolfleet_contracts.calls import ProposedCall, ToolSpec
from toolfleet_contracts.codes import Problem
from toolfleet_contracts.errors import FleetError
from toolfleet_contracts.events import BEFORE_ALL, EventId, EventPage
from toolfleet_contracts.identity import make_ref
from toolfleet_contracts.merge import Outcome
from toolfleet_contracts.results import Result
from toolfleet_contracts.states import State
from toolfleet_contracts.text import Label, Slug
from toolfleet_contracts.views import CallView, Item, Progress

VERSION = 1

REQUESTS_TASK = "toolfleet.requests"
REPLIES_TASK = "toolfleet.replies"
RESULTS_TASK = "toolfleet.results"
WAKE_TASK = "toolfleet.wake"

#: A request whose id starts with this is told of every change to the turn that it watches.
FOLLOWER = "events-"

MAX_METADATA_BYTES = 8192
MAX_TRACE_ENTRIES = 8
MAX_PRIORITY = 1000
Priority = Annotated[int, Field(strict=True, ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
TraceValue = Annotated[str, StringConstraints(max_length=8192, pattern=r"^[^\x00-\x1f]*$")]


def _checked_metadata(metadata: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if (
        len(json.dumps(metadata, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode())
        > MAX_METADATA_BYTES
    ):
        raise ValueError(f"as JSON, it may take {MAX_METADATA_BYTES} bytes")
    return metadata


Metadata = Annotated[dict[str, JsonValue], AfterValidator(_checked_metadata)]


class Header(BaseModel):
    version: int = Field(default=VERSION, ge=0, lt=2**31)
    #: The name of the sender's reply queue.
    reply_to: Slug | None = None
    #: How many times these requests were forwarded by workers that could not serve them.
    hops: int = Field(default=0, ge=0, lt=2**31)


# The base of every request.
class Asked(BaseModel):
    #: Chosen by the sender and repeated in every reply.
    id: Slug


class ByActor(Asked):
    actor: Actor


class AboutTurn(ByActor):
    conversation: Label
    turn: Label
    dry_run: bool = False


class AboutCall(ByActor):
    ref: Label


class ByApprover(AboutCall):
    #: Added by `toolfleet serve`, once it has checked the approver's token. A worker can be set to require it.
    signature: Label | None = None


class Submit(AboutTurn):
    """Run a turn, or join it if the ledger has it."""

    kind: Literal["submit"] = "submit"
    calls: list[ProposedCall]
    merge: Label = "collect"
    deadline: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    format: Slug | None = None
    reply_queue: Slug | None = None
    #: `trace_id`, and the headers that continue the producer's trace.
    trace: dict[Slug, TraceValue] = Field(default_factory=dict, max_length=MAX_TRACE_ENTRIES)
    #: Reply as soon as the ledger has the turn, as well as when it has results.
    confirm: bool = False
    #: The application's own data about the turn. It is no part of the turn's identity.
    metadata: Metadata | None = None
    #: Among the tenant's calls, higher goes first. It is no part of the turn's identity either.
    priority: Priority = 0


class Watch(AboutTurn):
    """Report the turn now, and again whenever it has new results."""

    kind: Literal["watch"] = "watch"


class Cancel(AboutTurn):
    kind: Literal["cancel"] = "cancel"


class GetEvents(AboutTurn):
    """List the turn's events. If its `id` starts with `events-`, an empty reply follows whenever there may be more."""

    kind: Literal["events"] = "events"
    after: EventId = BEFORE_ALL


class ListTools(ByActor):
    """List the tools that have one of the `tags` and are named in `only`. With a `query`, the best matches first."""

    kind: Literal["tools"] = "tools"
    tags: list[Label] | None = None
    only: list[str] | None = None
    query: str | None = None
    limit: int | None = Field(default=None, ge=1)


class ListApprovals(ByActor):
    kind: Literal["approvals"] = "approvals"
    after: Label | None = None
    limit: int = Field(default=100, ge=1, le=1000)


class Decide(ByApprover):
    kind: Literal["decide"] = "decide"
    approve: bool
    reason: str = Field(default="", max_length=2000)
    #: The version of the arguments that the person saw. If they have been edited since, a yes is refused.
    version: int | None = None


class Edit(ByApprover):
    """Approve a call with some of its arguments changed."""

    kind: Literal["edit"] = "edit"
    arguments_json: str
    reason: str = Field(default="", max_length=2000)
    version: int | None = None


class Confirm(AboutCall):
    """The answer of a call's own actor."""

    kind: Literal["confirm"] = "confirm"
    yes: bool
    reason: str = Field(default="", max_length=2000)
    version: int | None = None


class Resolve(ByApprover):
    """Say how an unknown call ended."""

    kind: Literal["resolve"] = "resolve"
    succeeded: bool
    output_json: str | None = None
    note: str = Field(default="", max_length=2000)


class Complete(Asked):
    """End a deferred call: with `failure` if that is given, and else with `output_json`. The token is the authority."""

    kind: Literal["complete"] = "complete"
    token: Label
    output_json: str = "null"
    failure: Problem | None = None


class GetCall(AboutCall):
    kind: Literal["call"] = "call"


class GetProgress(AboutCall):
    kind: Literal["progress"] = "progress"


class ListItems(AboutCall):
    kind: Literal["items"] = "items"
    status: State | None = None
    start: int = Field(default=0, ge=0, lt=2**31)
    limit: int = Field(default=100, ge=1, le=1000)


class RetryFailed(AboutCall):
    kind: Literal["retry_failed"] = "retry_failed"


class Received(Asked):
    """The orchestrator has dealt with these deliveries from its reply queue."""

    kind: Literal["received"] = "received"
    reply_queue: Slug
    deliveries: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(max_length=1000)


Request = (
    Submit
    | Watch
    | Cancel
    | ListTools
    | ListApprovals
    | Decide
    | Edit
    | Confirm
    | Resolve
    | Complete
    | GetEvents
    | GetCall
    | GetProgress
    | ListItems
    | RetryFailed
    | Received
)
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="kind")])


class TurnReport(BaseModel):
    conversation: str
    turn: str
    #: Increases with every change to the turn, so that a client can ignore a reply that is out of date.
    revision: int
    outcome: Outcome
    identity: str
    size: int
    format: str | None = None
    replayed: bool = False
    #: One for each call, in call order. None while any call waits or runs.
    results: list[Result] | None = None

    @property
    def refs(self) -> list[str]:
        return [make_ref(self.identity, position) for position in range(self.size)]


class Failure(BaseModel):
    """A request that was refused. `error` names the exception that the client raises."""

    error: str
    message: str
    calls: list[ProposedCall] | None = None

    @classmethod
    def of(cls, error: FleetError) -> Self:
        """The error, as the nearest class that clients know."""
        known = next(kind for kind in type(error).__mro__ if kind.__module__ == FleetError.__module__)
        return cls(error=known.__name__, message=str(error))


class Delivery(BaseModel):
    """One result on a durable reply queue. It comes again until it is `Received`."""

    id: int
    call: CallView


class Reply(BaseModel):
    id: str
    failure: Failure | None = None
    report: TurnReport | None = None
    tools: list[ToolSpec] | None = None
    calls: list[CallView] | None = None
    progress: Progress | None = None
    items: list[Item] | None = None
    events: EventPage | None = None
    #: Only from a server, in answer to `TakeDeliveries`.
    deliveries: list[Delivery] | None = None
