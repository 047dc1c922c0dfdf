"""Requests that change the ledger, as operations that end in a reply."""

from collections.abc import Callable

from toolfleet_contracts import NotFound, TurnConflict
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.identity import turn_identity
from toolfleet_contracts.messages import AboutTurn, Cancel, Decide, Failure, Reply, Watch
from toolfleet_workers.drafts import Draft
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.lifecycle import advance, approval
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import report_of
from toolfleet_workers.scheduling.operations import Change, on_call
from toolfleet_workers.scheduling.transaction import Operation, Transaction

#: Beyond this many, the oldest find out by asking again.
_WATCHERS = 16

Answer = Reply | Exception | None
Done = Callable[[Answer], None]


class Admit(Operation):
    """Record a turn, or join the one that the ledger has. Nearly every request is one of these."""

    def __init__(self, draft: Draft, done: Done) -> None:
        self._draft = draft
        self._done = done
        self._replayed = self._same = False
        self.identities = (draft.identity,)
        self.weight = draft.weight

    def new_turn(self, transaction: Transaction) -> TurnRecord:
        return self._draft.record(transaction.fleet, transaction.now)

    def apply(self, transaction: Transaction) -> None:
        turn = transaction.turns[self._draft.identity]
        self._replayed = turn.ready and turn.request_id != self._draft.request.id
        self._same = self._draft.is_resend_of(turn, transaction.settings)
        if self._same:
            _watch(turn, self._draft.watcher)

    def committed(self, transaction: Transaction) -> None:
        turn, request = transaction.turns[self._draft.identity], self._draft.request
        first_time = turn.identity in transaction.created and turn.request_id == request.id
        if not self._same:
            self._done(_conflict(turn, self._draft))
        elif first_time and (turn.ready or not request.confirm):
            self._done(None)  # as a watcher, it is told when the results are ready
        else:
            self._done(Reply(id=request.id, report=report_of(turn, self._replayed)))

    def failed(self, error: Exception) -> None:
        self._done(error)


def about_turn(fleet: str, request: Watch | Cancel, reply_to: str | None) -> Change[Reply]:
    identity = turn_identity(fleet, request.actor.tenant, request.conversation, request.turn, request.dry_run)

    def change(transaction: Transaction) -> None:
        turn = _own_turn(transaction, identity, request)
        if isinstance(request, Cancel):
            advance.cancel(turn, transaction.now)
        elif reply_to:
            _watch(turn, [reply_to, request.id])

    return Change(
        [identity], change, lambda transaction: Reply(id=request.id, report=report_of(transaction.turns[identity]))
    )


def decision(fleet: Fleet, request: Decide) -> Change[Reply]:
    def change(turn: TurnRecord, call: CallRecord, now: float) -> None:
        approval.decide(turn, call, fleet.options_of(call.tool), request.actor, request.approve, request.reason, now)

    return on_call(request.ref, request.actor.tenant, change, lambda view: Reply(id=request.id, calls=[view]))


def _own_turn(transaction: Transaction, identity: str, request: AboutTurn) -> TurnRecord:
    turn = transaction.turns.get(identity)
    if turn is None or turn.actor_id != request.actor.id:
        raise NotFound(f"This actor has no turn {request.turn!r} in conversation {request.conversation!r}.")
    return turn


def _watch(turn: TurnRecord, watcher: list[str] | None) -> None:
    if watcher and turn.closed_at is None and watcher not in (turn.watchers or ()):
        turn.watchers = [*(turn.watchers or ())[1 - _WATCHERS :], watcher]


def _conflict(turn: TurnRecord, draft: Draft) -> Reply:
    request = draft.request
    failure = Failure(
        error=TurnConflict.__name__,
        message=f"Turn {request.turn!r} of conversation {request.conversation!r} was already sent with other "
        "calls, another actor or another merge rule. Nothing new ran. Give each model turn an id of its own.",
    )
    if turn.actor_id != request.actor.id:
        return Reply(id=request.id, failure=failure)
    failure.calls = [ProposedCall(id=c.call_id, name=c.tool, arguments=c.shown_arguments or "") for c in turn.calls]
    return Reply(id=request.id, failure=failure, report=report_of(turn, replayed=True))
