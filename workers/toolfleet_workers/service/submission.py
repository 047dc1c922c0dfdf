"""Recording a submitted turn. Nearly every request that a worker gets ends in this operation."""

import json
from collections.abc import Callable

from toolfleet_contracts import NotAllowed, State, TurnConflict, TurnForgotten
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import Failure, Reply, RetryFailed, Submit
from toolfleet_contracts.states import FINAL
from toolfleet_workers.drafts import Draft
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.lifecycle.reports import report_of
from toolfleet_workers.scheduling.transaction import Operation, Transaction
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.tools import defaults
from toolfleet_workers.weight import size_of_weight

#: How a request ended: with a reply to send, with an error, or with nothing to say for now.
Answer = Reply | Exception | None
Done = Callable[[Answer], None]


class Admit(Operation):
    """Records a turn. If the ledger already has it, the sender becomes a watcher of that one."""

    is_routine = True
    draft: Draft

    def __init__(self, draft: Draft, done: Done) -> None:
        self.draft = draft
        self._done = done
        self._replayed = self._same = False
        self.identities = (draft.identity,)
        self.weight, self.size = draft.weight, size_of_weight(draft.weight, len(draft.calls))

    def apply(self, transaction: Transaction) -> None:
        if not (turn := transaction.turns.get(self.draft.identity)):
            return
        self._replayed = turn.ready and turn.request_id != self.draft.request.id
        self._same = self.draft.is_resend_of(turn, transaction.settings)
        if self._same:
            turn.add_watcher(self.draft.watcher)

    def committed(self, transaction: Transaction) -> None:
        turn, request = transaction.turns.get(self.draft.identity), self.draft.request
        if not turn:
            self._done(_forgotten(request))
            return
        first_time = turn.identity in transaction.created and turn.request_id == request.id
        if not self._same:
            self._done(_conflict(turn, request))
        elif first_time and (turn.ready or not request.confirm):
            self._done(None)  # the sender watches the turn, and gets a report once the results are ready
        else:
            self._done(Reply(id=request.id, report=report_of(turn, self._replayed)))

    def failed(self, error: Exception) -> None:
        self._done(error)


def retry_of_failed_items(queries: Queries, request: RetryFailed) -> tuple[Submit, str]:
    """Returns a turn that retries a bulk call's failed items, and that call's ref."""
    turn, call = queries.bulk_call(request.ref)
    if call.state not in FINAL and call.state is not State.UNKNOWN:
        raise NotAllowed("This bulk call has not ended yet.")
    if call.arguments is None:
        raise NotAllowed("The items of this bulk call are no longer kept.")
    if call.output is None or not call.frozen or not (call.mixed or call.code):
        raise NotAllowed("This bulk call has no failed items: either all succeeded, or it never ran.")
    ref = turn.ref(call)
    if not call.digest or queries.has_erased_failures(turn, call):
        raise NotAllowed("This bulk call had secret arguments, which have been erased. Send its failed items anew.")
    sent = defaults.text_as_sent(defaults.Frozen(call.arguments, call.policy.get("defaults", [])))
    submit = Submit(
        id=request.id,
        actor=request.actor,
        conversation=turn.conversation,
        turn=f"retry:{ref}",
        calls=[ProposedCall(id=call.call_id, name=call.tool, arguments=sent)],
        format=turn.format,
        reply_queue=turn.reply_queue,
        trace=turn.trace or {},
        metadata=json.loads(turn.metadata or "null"),
        confirm=True,
    )
    return submit, ref


def _forgotten(request: Submit) -> TurnForgotten:
    return TurnForgotten(
        f"Turn {request.turn!r} of conversation {request.conversation!r} was sent before, and its record is no longer "
        "kept. Nothing new ran."
    )


def _conflict(turn: TurnRecord, request: Submit) -> Reply:
    failure = Failure(
        error=TurnConflict.__name__,
        message=f"Turn {request.turn!r} of conversation {request.conversation!r} was already sent with other "
        "calls, another actor or another merge rule. Nothing new ran. Give each model turn an id of its own.",
    )
    if turn.actor_id != request.actor.id:
        return Reply(id=request.id, failure=failure)
    failure.calls = [ProposedCall(id=c.call_id, name=c.tool, arguments=c.shown_arguments or "") for c in turn.calls]
    return Reply(id=request.id, failure=failure, report=report_of(turn, replayed=True))
