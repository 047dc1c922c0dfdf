"""Finding calls, and replaying one."""

import time
from datetime import UTC, datetime
from typing import Annotated

import typer
from rich.text import Text

from toolfleet_contracts import State
from toolfleet_workers.cli import common
from toolfleet_workers.cli.common import (
    AsJson,
    FleetName,
    Ledger,
    OptionalApp,
    fields,
    fleet_without_tools,
    open_ledger,
    out,
    plain,
    print_json,
)
from toolfleet_workers.ledger import audit
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.lifecycle.resolving import may_still_take_effect
from toolfleet_workers.lifecycle.verdicts import beyond_state
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.service.searching import Match


def calls(
    app: OptionalApp = None,
    name: FleetName = None,
    query: Annotated[
        str | None,
        typer.Option("--query", "--q", "-q", help="A ref, conversation, actor, request id or argument's value."),
    ] = None,
    state: State | None = None,
    tool: str | None = None,
    code: str | None = None,
    tenant: str | None = None,
    actor: str | None = None,
    conversation: str | None = None,
    turn: str | None = None,
    since: Annotated[datetime | None, typer.Option(help="In UTC.")] = None,
    until: Annotated[datetime | None, typer.Option(help="In UTC; the first moment that is too late.")] = None,
    after: Annotated[str | None, typer.Option(help="Go on from where a search stopped.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="0 for all.")] = 50,
    ledger: Ledger = None,
    as_json: AsJson = False,
) -> None:
    """List or search calls, newest first."""
    fleet, text = fleet_without_tools(app, name), (query or "").strip()
    start, end = (moment and moment.replace(tzinfo=UTC) for moment in (since, until))
    wanted = audit.Filter(tenant, actor, conversation, turn, tool, state, code, start, until=end, grouped=bool(text))
    count = 0
    with open_ledger(fleet, ledger) as database:
        queries = Queries(database, fleet.registry, Caller.operator())
        while True:
            matches, after, looked_back_to, has_all_ids = queries.find(
                wanted, text, after, min(limit - count, 999) if limit else 999
            )
            for match in matches:
                _print_match(queries, match, as_json)
                count += len(match.items) or 1
            if not after or (limit and (count >= limit or (text and looked_back_to))):
                break
    if after and looked_back_to:
        how_far = "Ids were looked up in all calls, and arguments" if has_all_ids else "The search went"
        how_far += f" back to {looked_back_to:%Y-%m-%d %H:%M:%S} UTC."
        common.err.print(f"{how_far} To look further, add --limit 0, or --after {after}", soft_wrap=True)
    elif not as_json and (after or not count):
        common.err.print(f"These are the newest {count}; --limit shows more." if count else "No call matches.")


def _print_match(queries: Queries, match: Match, as_json: bool) -> None:
    if as_json:
        items = [{"index": index, "call": view_of(*item).to_dict()} for index, item in match.items]
        print_json(queries.views([match.found])[0].to_dict() | ({"matching_items": items} if items else {}))
        return
    _print_line(match.found)
    for index, item in match.items:
        _print_line(item, plain(f"  item {index}"))


def _print_line(found: audit.Found, *first: Text) -> None:
    """The line is never folded, so that its ref can be copied."""
    call, more = view_of(*found), beyond_state(found[1], time.time())
    cells = (
        plain(f"{call.ref:35} {call.created_at:%Y-%m-%d %H:%M:%S}"),
        common.status(call.state).append(" " * (16 - len(call.state))),
        plain(f"{call.tool[:64]:20} {call.actor.tenant}/{call.actor.id}"),
        plain(more.upper(), "bold red") if more else plain(call.result and call.result.code),
    )
    out.print(Text("  ").join((*first, *cells)), soft_wrap=True)


def show(
    ref: Annotated[str, typer.Argument(help="The call's ref.")],
    app: OptionalApp = None,
    name: FleetName = None,
    ledger: Ledger = None,
    as_json: AsJson = False,
) -> None:
    """Replay one call: who asked for what, each decision and attempt, and what came of it."""
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database:
        queries = Queries(database, fleet.registry, Caller.operator())
        turn, record = queries.call(ref)
        history = queries.history(turn, record)
        progress = queries.progress(ref) if record.frozen else None
        call = queries.view(turn, record)
    result = call.result
    if as_json:
        events = [{"at": entry.at.isoformat(), "what": entry.what, **entry.detail} for entry in history]
        print_json(call.to_dict() | {"history": events, "progress": progress and progress.model_dump()})
        return
    waited = record.started_at and f"{record.started_at - turn.created_at:.3f} s"
    out.print(
        fields(
            ref=call.ref,
            tool=f"{call.tool} ({call.effect})",
            state=common.status(call.state),
            status=beyond_state(record, time.time()),
            warning="It was never seen to stop, so it may yet take effect." if may_still_take_effect(record) else None,
            actor=f"{call.actor.id} of {call.actor.tenant}, roles: {', '.join(sorted(call.actor.roles)) or 'none'}",
            conversation=call.conversation,
            turn=f"{call.turn}, call {call.position + 1}, id {call.call_id}{', dry run' if turn.dry_run else ''}",
            item_of=turn.parent,
            arguments="(purged)" if turn.has_purged(record) else call.arguments_json,
            edited_from=" then ".join(call.earlier_arguments),
            version=call.version or None,
            waits_for=call.waiting and ", ".join(map(str, call.waiting.model_dump(exclude_none=True).values())),
            priority=call.priority or None,
            preview=call.preview,
            approver=", ".join(call.approved_by) or call.approver,
            duplicate_of=call.duplicate_of,
            attempts=record.attempts,
            waited=waited,
            ran=f"{result.duration:.3f} s" if result and result.duration is not None else None,
            request_id=record.request_id,
            job=plain(call.job_json, limit=2000) if call.job_json else None,
            pending_until=call.pending_until and f"{call.pending_until:%Y-%m-%d %H:%M:%S} UTC",
            contradicted=record.contradicted and plain("The opposite was reported later. Check upstream.", "bold red"),
            trace_id=turn.trace and turn.trace.get("trace_id"),
            code=result and result.code,
            message=result and result.message,
            output=plain(record.output, limit=2000) if record.output else None,
            evidence=plain(record.evidence, limit=2000) if record.evidence else None,
            undo=record.undo,
            items=progress and progress.model_dump_json(),
        ),
        "",
    )
    timeline = common.table("time (UTC)", "event", "detail")
    for at, _, what, detail in history:
        told = ", ".join(f"{name}={value}" for name, value in detail.items())
        timeline.add_row(f"{at:%Y-%m-%d %H:%M:%S.%f}"[:-3], common.status(what), plain(told))
    out.print(timeline)
