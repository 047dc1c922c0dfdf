"""Serving the requests on the broker that are not turns, by calling the service layer as the actor that they name."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from toolfleet_contracts import NotAllowed
from toolfleet_contracts import messages as wire
from toolfleet_contracts.identity import turn_identity
from toolfleet_contracts.messages import Reply
from toolfleet_producers.broker import envelope
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.scheduling.transaction import Operation
from toolfleet_workers.service import commands
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.service.submission import Done
from toolfleet_workers.tools.approval_signatures import ApprovalSignatures
from toolfleet_workers.tools.completion_tokens import CompletionTokens
from toolfleet_workers.tools.registry import Registry

T = TypeVar("T")

Command = wire.Watch | wire.Cancel | wire.Decide | wire.Confirm | wire.Resolve
Query = wire.ListApprovals | wire.GetCall | wire.GetProgress | wire.ListItems


def require_signature(signatures: ApprovalSignatures | None, request: wire.Request) -> None:
    """With `signatures`, an approver's decision counts only if `toolfleet serve` has vouched for it."""
    if not (signatures and isinstance(request, wire.ByApprover)) or signatures.is_signed(request, time.time()):
        return
    if request.signature:
        raise NotAllowed(
            "This decision's signature is wrong or too old, so nothing was decided. Send it again. "
            "The server and the workers need one ledger, and clocks that agree."
        )
    raise NotAllowed(
        "This fleet takes no approvals over the broker (refuse_broker_approvals). Use the console, the command line, "
        "or a client with url= and a token to approve."
    )


def operation_for(fleet: str, request: Command, reply_to: str | None, done: Done) -> Operation:
    """Returns the operation that carries out a command. `done` gets the reply once it is committed."""
    caller = Caller.of_actor(request.actor)
    if isinstance(request, wire.Decide):
        decision = commands.decide(caller, request.ref, request.approve, request.reason, request.version)
        return _replying(decision, lambda view: Reply(id=request.id, calls=[view]), done)
    if isinstance(request, wire.Confirm):
        decision = commands.confirm(request.actor, request.ref, request.yes, request.reason, request.version)
        return _replying(decision, lambda view: Reply(id=request.id, calls=[view]), done)
    if isinstance(request, wire.Resolve):
        output = commands.parse_output(request.output_json or "null") if request.succeeded else None
        decision = commands.resolve(caller, request.ref, request.succeeded, output, request.note)
        return _replying(decision, lambda view: Reply(id=request.id, calls=[view]), done)
    identity, named = _turn_of(fleet, request)
    if isinstance(request, wire.Cancel):
        change = commands.cancel(caller, identity, named)
    else:
        change = commands.watch(caller, identity, named, [reply_to, request.id] if reply_to else None)
    return _replying(change, lambda report: Reply(id=request.id, report=report), done)


def completion(tokens: CompletionTokens, request: wire.Complete, done: Done) -> Operation:
    change = commands.complete(tokens, request.token, request.output_json, request.failure)
    return _replying(change, lambda view: Reply(id=request.id, calls=[view]), done)


def events(
    database: Database,
    registry: Registry,
    request: wire.GetEvents,
    reply_to: str | None,
    submit: Callable[[Operation], None],
) -> Reply:
    """Reads a page of a turn's events, and sees to it that the asker is told when there are more. It blocks."""
    caller, (identity, named) = Caller.of_actor(request.actor), _turn_of(registry.name, request)
    turn, page = Queries(database, registry, caller).events(identity, request.after)
    if reply_to and not turn.closed_at and (watcher := [reply_to, request.id]) not in (turn.watchers or ()):
        submit(commands.follow(caller, identity, named, watcher))
    return Reply(id=request.id, events=page)


def answer(database: Database, registry: Registry, request: Query) -> Reply:
    """Runs a query. It blocks."""
    queries = Queries(database, registry, Caller.of_actor(request.actor))
    match request:
        case wire.ListApprovals():
            page = queries.inbox(request.after, request.limit)
            return Reply(id=request.id, calls=[view_of(*found) for found in page.found])
        case wire.GetCall():
            found = queries.call(request.ref)
            whole = Reply(id=request.id, calls=[queries.with_whole_output(*found)])
            return whole if envelope.fits(whole.model_dump_json()) else Reply(id=request.id, calls=[view_of(*found)])
        case wire.GetProgress():
            return Reply(id=request.id, progress=queries.progress(request.ref))
        case wire.ListItems():
            return Reply(id=request.id, items=queries.items(request.ref, request.status, request.start, request.limit))


def _turn_of(fleet: str, request: wire.AboutTurn) -> tuple[str, str]:
    """Returns the turn's identity, and its name for an error message."""
    identity = turn_identity(fleet, request.actor.tenant, request.conversation, request.turn, request.dry_run)
    return identity, f"{request.turn!r} in conversation {request.conversation!r}"


def _replying(change: Change[T], reply: Callable[[T], Reply], done: Done) -> Operation:
    def finish(outcome: Future[T]) -> None:
        error = outcome.exception()
        done(error if isinstance(error, Exception) else reply(outcome.result()))

    change.outcome.add_done_callback(finish)
    return change
