"""The bodies of requests and responses."""

from typing import Annotated, Any, Self

from fastapi import Path
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StrictBool, StrictInt, create_model, model_validator

from toolfleet_contracts import Actor, CallView, Outcome, Result, State
from toolfleet_contracts.messages import Priority
from toolfleet_contracts.text import Label
from toolfleet_workers.server.problems import PROBLEM_TYPE
from toolfleet_workers.service.searching import CURSOR

_REF = r"^[0-9a-f]{32}-[0-9]{1,9}$"
Ref = Annotated[str, Path(pattern=_REF, description="A call's `ref`.")]
TurnId = Annotated[str, Path(pattern=r"^[0-9a-f]{32}$", description="A turn's `id`.")]
Words = Annotated[str, Field(max_length=2000)]


class Strict(BaseModel):
    # Unknown fields are refused, so that a misspelled `dry_run` or an unsupported `approver` is not silently ignored.
    model_config = ConfigDict(extra="forbid")


class PlainCall(Strict):
    name: str
    arguments: dict[str, Any] | str | None = Field(default=None, description="An object, or JSON text.")
    id: str | None = None
    after: list[StrictInt | str] = Field(default=[], description="Positions or ids of calls that must succeed first.")


_EXAMPLE: dict[str, Any] = {
    "actor": {"tenant": "acme", "id": "u-17", "roles": ["verified"]},
    "conversation": "c-42",
    "turn": "message-1",
    "calls": [{"name": "get_order", "arguments": {"order_id": "A-100"}}],
}


class Submission(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    actor: Actor = Field(description="From your login, never from the model.")
    conversation: Label | StrictInt
    turn: Label | StrictInt = Field(description="Names this model turn for good, such as the stored message's id.")
    response: dict[str, Any] | list[Any] | None = Field(
        default=None, description="A provider's whole response, or the list of its stream's events."
    )
    calls: list[PlainCall] | None = Field(default=None, description="Instead of `response`, for code with no model.")
    choice: StrictInt | None = Field(default=None, description="Which choice runs, if the response has several.")
    hand_back: list[str] = Field(default=[], description="Tools that you run yourself. See `handed_back`.")
    merge: Label = Field(default="collect", description="collect, fail_fast, all_or_nothing or quorum(n).")
    deadline: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, strict=True, description="Seconds until unstarted calls are cancelled."
    )
    dry_run: StrictBool = False
    priority: Priority = Field(default=0, description="Among the tenant's waiting calls, higher goes first.")
    metadata: dict[str, Any] | None = Field(default=None, description="Your own small JSON, for tools' `ctx.metadata`.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.response is None) == (self.calls is None):
            raise ValueError("give either `response` or `calls`")
        return self


class Decision(Strict):
    reason: Words = Field(default="", description="Kept in the audit trail. The model is shown a denial's reason.")


class Approving(Decision):
    arguments: dict[str, Any] | None = Field(default=None, description="Those to change, if the tool is editable.")
    version: StrictInt | None = Field(default=None, description="The call's `version` when you saw it.")


class Confirmation(Decision):
    actor: Actor = Field(description="The call's own actor, from your login.")
    confirmed: StrictBool = Field(description="Their answer, from your own interface and never from the model.")
    version: StrictInt | None = Field(default=None, description="The call's `version` when they saw it.")


class Resolution(Strict):
    succeeded: StrictBool = Field(description="Whether the effect is there upstream. False allows another try.")
    output: Any = Field(default=None, description="If it succeeded: JSON for the model to see.")
    note: Words = Field(default="", description="How you know, for the audit trail.")
    contradiction: StrictBool = Field(default=False, description="Whether this settles a contradicted result.")

    @model_validator(mode="after")
    def _output_of_success(self) -> Self:
        if self.output is not None and not self.succeeded:
            raise ValueError("only a call that succeeded has an output")
        return self


class Paging(Strict):
    after: str | None = Field(default=None, pattern=_REF, description="The `next` of the page before.")
    limit: int = Field(default=50, ge=1, le=200)


class Search(Paging):
    after: str | None = Field(default=None, pattern=CURSOR, description="The `next` of the page before.")
    q: str = Field(
        default="",
        description="A ref, a conversation, an actor, an upstream request id or an argument's value, in any case.",
    )
    tenant: Label | None = None
    actor: Label | None = None
    conversation: Label | None = None
    turn: Label | None = None
    tool: Label | None = None
    state: State | None = None
    code: Label | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = Field(default=None, description="The first moment that is too late.")


# The models below only describe responses, which the contracts' `to_dict` methods build.


def _described(name: str, model: type[BaseModel], without: set[str], **parsed: Any) -> Any:
    kept = {key: (field.annotation, ...) for key, field in model.model_fields.items() if key not in without}
    fields: dict[str, Any] = kept | parsed
    return create_model(name, **fields)


ResultBody = _described("Result", Result, {"output_json"}, output=(Any, ...))
CallBody = _described(
    "Call",
    CallView,
    {"evidence_json", "job_json"},
    arguments=(Any, ...),
    version=(int, ...),
    evidence=(Any, ...),
    job=(Any, ...),
    result=(ResultBody | None, ...),
)


def call_body(call: CallView) -> dict[str, Any]:
    """Return a call's body, with its arguments also as text, since a JSON parser may round an amount being approved."""
    return call.to_dict() | {"arguments_json": call.arguments_json}


class TurnBody(BaseModel):
    id: str | None = Field(description="Null for a response without calls, which is not recorded.")
    conversation: str
    turn: str
    outcome: Outcome
    replayed: bool = Field(description="Whether the results were already there when the turn was posted.")
    refs: list[str]
    results: list[ResultBody] | None = Field(description="In call order. Null while any call waits or runs.")  # type: ignore[valid-type]
    messages: list[dict[str, Any]] | None = Field(description="For the model. Null without results or a format.")
    history: list[dict[str, Any]] | None = Field(
        description="The model's own message, then `messages`. Only with results, in answer to a posted `response`."
    )
    cut_off: str | None = Field(description="How the posted response ended, if not cleanly. Then nothing ran.")
    handed_back: list[dict[str, Any]] = Field(description="Items of the response that are yours to answer.")


class CallPage(BaseModel):
    calls: list[CallBody]  # type: ignore[valid-type]
    next: str | None


class ItemBody(BaseModel):
    index: int
    call: CallBody  # type: ignore[valid-type]


class FoundCall(CallBody):  # type: ignore[valid-type,misc]
    matching_items: list[ItemBody] = Field(default=[], description="With `q`: the items of a bulk call that match.")


class SearchPage(BaseModel):
    calls: list[FoundCall]
    next: str | None = Field(description="Null once every call has been looked at. A short page may have one.")
    looked_back_to: AwareDatetime | None = Field(description="If the page is short: older calls are not yet scanned.")


class ItemPage(BaseModel):
    items: list[ItemBody]


class Event(BaseModel):
    at: AwareDatetime
    what: str
    detail: dict[str, Any]


class History(BaseModel):
    events: list[Event]


class Tools(BaseModel):
    tools: list[dict[str, Any]]
    #: Present if they are more than the provider takes.
    warning: str | None = None


class Problem(BaseModel):
    """RFC 9457. A `TURN_CONFLICT` adds the stored `calls` and `results`."""

    title: str
    status: int
    code: str
    detail: str


_PROBLEM = {"content": {PROBLEM_TYPE: {"schema": Problem.model_json_schema()}}}
REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "Refused.", **_PROBLEM},
    503: {"description": "Send it again.", **_PROBLEM},
}
