"""Requests that only read. An actor sees their own calls; another's look as if they did not exist."""

from itertools import islice

from toolfleet_contracts import Item, NotAllowed, State
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import (
    AboutCall,
    GetCall,
    GetProgress,
    ListApprovals,
    ListItems,
    Reply,
    RetryFailed,
    Submit,
)
from toolfleet_contracts.states import FINAL
from toolfleet_producers.broker import envelope
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger import audit, bulk, turns
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.tools import defaults

Lookup = ListApprovals | GetCall | GetProgress | ListItems


def answer(tx: Tx, fleet: Fleet, request: Lookup) -> Reply:
    if isinstance(request, ListApprovals):
        found = (
            view_of(turn, call)
            for turn, call in audit.awaiting_approval(tx, fleet.name, request.actor.tenant, request.after)
            if not approval.objection(request.actor, turn, call, fleet.options_of(call.tool))
        )
        return Reply(id=request.id, calls=list(islice(found, request.limit)))
    if isinstance(request, GetCall):
        return _with_whole_output(tx, request, *_own_call(tx, fleet.name, request))
    turn, call = _bulk_call(tx, fleet.name, request)
    if isinstance(request, GetProgress):
        return Reply(id=request.id, progress=bulk.progress(tx, turn.ref(call), call.items))
    page = bulk.items(tx, turn.ref(call), request.status, request.start, request.limit)
    items = [Item(index=(t.first_item or 0) + c.position, call=view_of(t, c)) for t, c in page]
    return Reply(id=request.id, items=items)


def retry_of(tx: Tx, fleet: str, request: RetryFailed) -> tuple[Submit, str]:
    """The turn that retries a bulk call's failed items, and that call's ref."""
    turn, call = _bulk_call(tx, fleet, request)
    if call.state not in FINAL and call.state is not State.UNKNOWN:
        raise NotAllowed("This bulk call has not ended yet.")
    if turn.purged or call.arguments is None:
        raise NotAllowed("The items of this bulk call are no longer kept.")
    if call.output is None or not call.frozen or not (call.mixed or call.code):
        raise NotAllowed("This bulk call has no failed items: either all succeeded, or it never ran.")
    ref = turn.ref(call)
    if not call.digest or bulk.has_erased_failures(tx, ref):
        raise NotAllowed("This bulk call had secret arguments, which have been erased. Send its failed items anew.")
    sent = defaults.text_as_sent(defaults.Frozen(call.arguments, call.policy.get("defaults", [])))
    again = ProposedCall(id=call.call_id, name=call.tool, arguments=sent)
    submit = Submit(
        id=request.id,
        actor=request.actor,
        conversation=turn.conversation,
        turn=f"retry:{ref}",
        calls=[again],
        format=turn.format,
        reply_queue=turn.reply_queue,
        trace=turn.trace or {},
        confirm=True,
    )
    return submit, ref


def _own_call(tx: Tx, fleet: str, request: AboutCall, ref: str | None = None) -> tuple[TurnRecord, CallRecord]:
    turn, call = turns.load_call(tx, fleet, ref or request.ref)
    if (turn.tenant, turn.actor_id) != (request.actor.tenant, request.actor.id):
        raise turns.no_such_call(request.ref)
    return turn, call


def _bulk_call(tx: Tx, fleet: str, request: AboutCall) -> tuple[TurnRecord, CallRecord]:
    turn, call = _own_call(tx, fleet, request)
    if not call.policy.get("bulk"):
        raise NotAllowed(f"{request.ref} is not a bulk call that was admitted.")
    return _own_call(tx, fleet, request, call.duplicate_of) if call.duplicate_of else (turn, call)


def _with_whole_output(tx: Tx, request: GetCall, turn: TurnRecord, call: CallRecord) -> Reply:
    shown = view_of(turn, call)
    if shown.result and call.truncated and (kept := turns.whole_output(tx, call.duplicate_of or shown.ref)):
        whole = shown.result.model_copy(update={"output_json": kept.body, "truncated": kept.cut})
        reply = Reply(id=request.id, calls=[shown.model_copy(update={"result": whole})])
        if envelope.fits(reply.model_dump_json()):
            return reply
    return Reply(id=request.id, calls=[shown])
