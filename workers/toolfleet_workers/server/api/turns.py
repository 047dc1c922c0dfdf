"""For orchestrators: tools and turns."""

import json
import time
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from toolfleet_contracts import (
    Actor,
    Call,
    FleetUnavailable,
    InvalidRequest,
    Outcome,
    ResultTimeout,
    Turn,
    formats,
    many_tools,
)
from toolfleet_contracts.formats import Proposal
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.messages import TurnReport
from toolfleet_contracts.text import Label
from toolfleet_producers.goals import still_open
from toolfleet_producers.handle import Until, to_turn
from toolfleet_workers.lifecycle.reports import report_of
from toolfleet_workers.server import exact_json
from toolfleet_workers.server.access import Granted
from toolfleet_workers.server.api.gate import Json, TokenRoute
from toolfleet_workers.server.api.shapes import Strict, Submission, Tools, TurnBody, TurnId
from toolfleet_workers.server.waiting import TurnChanges, while_connected
from toolfleet_workers.service import commands

router = APIRouter(route_class=TokenRoute, tags=["turns"])

LONGEST_WAIT = 60
_NOT_YET: dict[int | str, dict[str, Any]] = {202: {"model": TurnBody, "description": "`until` does not hold yet."}}


class ToolsQuery(Strict):
    tenant: Label
    actor: Label = Field(description="The actor's id.")
    role: list[Label] = Field(default=[], description="Repeat it for each role.")
    format: Label = Field(default="openai-chat", description=f"One of: {formats.names()}.")
    strict: bool = False
    tag: list[Label] = Field(default=[], description="Only tools with one of these tags. Repeat it for each.")
    only: list[Label] = Field(default=[], description="Only tools with these names. Repeat it for each.")
    query: str | None = Field(default=None, description="What is to be done. The best matches come first.")
    limit: int | None = Field(default=None, ge=1, le=100_000, description="With `query`, it is 10 by default.")
    defer: bool = Field(default=False, description="Declare them for the provider's deferred loading.")
    loaded: list[Label] = Field(default=[], description="With `defer`, a tool that is not deferred.")


class Reading(Strict):
    wait: float = Field(default=0, ge=0, le=LONGEST_WAIT, description="Seconds. When they pass, nothing is cancelled.")
    until: Until = Field(
        default="ready",
        description="ready: each call has a result. decided: none is pending or awaits approval. "
        "known: none is unknown either.",
    )
    format: Label | None = Field(default=None, description="For `messages`. By default, that of the response.")


class Posting(Reading):
    wait: float = Field(default=20, ge=0, le=LONGEST_WAIT, description="Seconds. When they pass, nothing is cancelled.")


@router.get("/tools", response_model=Tools)
async def list_tools(access: Granted, query: Annotated[ToolsQuery, Query()]) -> Response:
    """The tools that this actor may use, declared in a provider's format."""
    actor = Actor(tenant=query.tenant, id=query.actor, roles=frozenset(query.role))
    specs = await access.client_for(actor).specs(
        actor, tags=query.tag or None, only=query.only or None, query=query.query, limit=query.limit
    )
    declared, warning = many_tools.declare(query.format, specs, query.strict, query.defer, query.loaded)
    return Json({"tools": declared, "warning": warning} if warning else {"tools": declared})


@router.post("/turns", response_model=TurnBody, responses=_NOT_YET)
async def post_turn(
    request: Request, access: Granted, body: Submission, query: Annotated[Posting, Query()]
) -> Response:
    """Run the calls in a model's response. Posting the same turn again runs nothing, and gives its results."""
    client = access.client_for(body.actor)
    if query.format:
        formats.named(query.format)  # refused now, and not once the calls have run
    sent = await run_in_threadpool(_proposal, body, access.backend.settings)
    after: dict[int | str, list[int | str]] = {n: call.after for n, call in enumerate(body.calls or ()) if call.after}
    try:
        handle = await client.submit(
            sent,
            actor=body.actor,
            conversation=body.conversation,
            turn=body.turn,
            merge=body.merge,
            deadline=body.deadline,
            dry_run=body.dry_run,
            priority=body.priority,
            after=after,
            metadata=json.loads(exact_json.dumps(body.metadata)),
            timeout=access.backend.settings.patience_seconds + 1,
        )
    except ResultTimeout:
        raise FleetUnavailable("No worker confirmed a turn in time.") from None
    try:
        turn = await (while_connected(request, handle.result(query.wait, query.until)) if query.wait else handle.peek())
    except ResultTimeout:
        turn = None if query.until == "ready" else await handle.peek()
    pending = Turn(handle.conversation, handle.turn, [], Outcome.PENDING, handed_back=sent.handed_back)
    pending.cut_off = sent.cut_off
    return _answer(turn or pending, handle.refs, query, sent)


@router.get("/turns/{id}", response_model=TurnBody, responses=_NOT_YET)
async def get_turn(request: Request, access: Granted, id: TurnId, query: Annotated[Reading, Query()]) -> Response:
    """A turn as it stands, or once `until` holds."""
    changes: TurnChanges = request.app.state.turn_changes
    began_at = time.monotonic()
    while True:
        record = await run_in_threadpool(access.queries.turn, id)
        turn, refs = _stored(report_of(record))
        if _holds(query.until, turn, refs) or time.monotonic() >= began_at + query.wait:
            return _answer(turn, refs, query)
        await while_connected(request, changes.wait(record, began_at, began_at + query.wait))


@router.post("/turns/{id}/cancel", response_model=TurnBody, responses=_NOT_YET)
def cancel_turn(access: Granted, id: TurnId) -> Response:
    """Stop what has not started and interrupt reads. A write that is running runs on."""
    return _answer(*_stored(access.run(commands.cancel(access.caller, id, id))), Reading())


def _proposal(body: Submission, limits: InputLimits) -> Proposal:
    """Reads the calls, with their arguments as text so that each number keeps the digits that the model wrote."""
    if body.response == []:
        raise InvalidRequest("The response is a stream with no events.")
    plain = [Call(call.name, call.arguments, call.id) for call in body.calls or ()]
    sent = formats.read(plain if body.response is None else body.response, choice=body.choice, hand_back=body.hand_back)
    limits.check_count(len(sent.calls))
    calls = [
        call if isinstance(call.arguments, str) else replace(call, arguments=exact_json.dumps(call.arguments))
        for call in sent.calls
    ]
    return replace(sent, calls=calls)


def _stored(report: TurnReport) -> tuple[Turn, list[str]]:
    return to_turn(report, None, ()), report.refs


def _is_ready(turn: Turn, refs: list[str]) -> bool:
    return len(turn.results) == len(refs)


def _holds(until: Until, turn: Turn, refs: list[str]) -> bool:
    return _is_ready(turn, refs) and still_open(until).isdisjoint(result.status for result in turn.results)


def _answer(turn: Turn, refs: list[str], query: Reading, sent: Proposal | None = None) -> Response:
    ready = _is_ready(turn, refs)
    body = {
        "id": split_ref(refs[0])[0] if refs else None,
        "conversation": turn.conversation,
        "turn": turn.turn,
        "outcome": turn.outcome,
        "replayed": turn.replayed,
        "refs": refs,
        "results": [result.to_dict() for result in turn.results] if ready else None,
        "messages": turn.messages(query.format) if ready and (query.format or turn.format or not refs) else None,
        "history": turn.history(sent) if ready and sent and sent.format else None,
        "cut_off": turn.cut_off,
        "handed_back": turn.handed_back,
    }
    # What is echoed keeps its digits, and a lone surrogate goes back as the escape that it came as.
    content = exact_json.dumps(body).encode(errors="backslashreplace")
    return Response(content, 200 if _holds(query.until, turn, refs) else 202, media_type="application/json")
