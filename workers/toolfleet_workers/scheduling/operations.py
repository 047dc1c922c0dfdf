"""The changes that are asked of the ledger."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from toolfleet_contracts import CallView, FleetError
from toolfleet_contracts.identity import split_ref
from toolfleet_workers.drafts import Draft
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.ledger.leases import OpenClaim
from toolfleet_workers.ledger.turns import no_such_call
from toolfleet_workers.lifecycle import problems, settling
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.scheduling.cache import TurnCache
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.scheduling.transaction import Operation, Transaction
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.outputs import Output

T = TypeVar("T")

_UNSTORABLE = Output('"[the output could not be stored]"')


class Settle(Operation):
    """Endings for some of a claim's calls.

    exited: the handler is no longer running, so the claim's holds and its slot are free.
    pauses: by the name of a limit's count, seconds for which the upstream asked to be left alone.
    """

    def __init__(
        self,
        claim: Claim,
        results: Sequence[tuple[ClaimedCall, AttemptResult]],
        exited: bool,
        pauses: dict[str, float] | None = None,
        done: Future[None] | None = None,
    ) -> None:
        self.claim = claim
        self.results = results
        self.exited = exited
        self._pauses = pauses
        self._done = done
        identities, weight = [], 0
        for claimed, result in results:
            identities.append(claimed.identity)
            weight += 1 + (result.output.size // 8192 if result.output else 0)
        self.identities, self.weight = identities, weight

    def apply(self, transaction: Transaction) -> None:
        for claimed, result in self.results:
            if turn := transaction.turns.get(claimed.identity):
                call = turn.calls[claimed.position]
                settling.settle(
                    turn, call, claimed.token, result, transaction.now, transaction.settings.backoff_seconds
                )
        if self._pauses:
            for name, seconds in self._pauses.items():
                transaction.pauses[name] = max(transaction.now + seconds, transaction.pauses.get(name, 0))
        if self.exited:
            transaction.released += self.claim.holds
            transaction.exited.add(self.claim.token)

    def committed(self, transaction: Transaction) -> None:
        if self._done:
            self._done.set_result(None)

    def plainer(self) -> "Settle":
        """The same endings without their payloads: a write that happened must be recorded, whatever it returned."""
        results = [
            (claimed, AttemptResult(e.outcome, e.problem, e.output and _UNSTORABLE)) for claimed, e in self.results
        ]
        return Settle(self.claim, results, self.exited, None, self._done)


class Recover(Operation):
    """Close claims and holds that nobody is acting on: a dead worker's, or this worker's that it never learned of."""

    def __init__(self, claims: Sequence[OpenClaim], holds: Sequence[Hold], me: str) -> None:
        self._claims = claims
        self._holds = holds
        self._me = me
        self.identities = {claim.identity for claim in claims}
        self.weight = len(claims)

    def apply(self, transaction: Transaction) -> None:
        for identity, position, value, worker in self._claims:
            turn = transaction.turns[identity]
            call = turn.calls[position]
            if call.token == value and call.step:
                result = (
                    AttemptResult(AttemptOutcome.NOT_ENTERED)
                    if worker == self._me
                    else AttemptResult(AttemptOutcome.LOST, problems.LOST)
                )
                token = settling.ClaimToken(value, call.step, call.attempts, transaction.now)
                settling.settle(turn, call, token, result, transaction.now, transaction.settings.backoff_seconds)
        transaction.released += self._holds


class Change(Operation, Generic[T]):
    """Lock some turns, and record a draft if there is one; `change` them; and after the commit, `answer`.

    A `FleetError` from `change`, which must then have changed nothing, becomes the outcome.
    """

    def __init__(
        self,
        identities: Collection[str],
        change: Callable[[Transaction], None],
        answer: Callable[[Transaction], T],
        draft: Draft | None = None,
    ) -> None:
        self.identities = identities
        self.outcome: Future[T] = Future()
        self.outcome.set_running_or_notify_cancel()
        self._change = change
        self._answer = answer
        self._draft = draft
        self._refusal: FleetError | None = None
        self.weight = draft.weight if draft else 1

    def new_turn(self, transaction: Transaction) -> TurnRecord | None:
        return self._draft.record(transaction.fleet, transaction.now) if self._draft else None

    def apply(self, transaction: Transaction) -> None:
        self._refusal = None
        try:
            self._change(transaction)
        except FleetError as error:
            self._refusal = error

    def committed(self, transaction: Transaction) -> None:
        if self._refusal:
            self.outcome.set_exception(self._refusal)
        else:
            self.outcome.set_result(self._answer(transaction))

    def failed(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


def on_call(
    ref: str,
    tenant: str | None,
    change: Callable[[TurnRecord, CallRecord, float], None],
    answer: Callable[[CallView], T],
) -> Change[T]:
    """Change one call, of this tenant if one is given, and answer with its view."""

    def find(transaction: Transaction) -> tuple[TurnRecord, CallRecord]:
        found = transaction.find(ref)
        if not found or tenant not in (None, found[0].tenant):
            raise no_such_call(ref)
        return found

    return Change(
        [split_ref(ref)[0]],
        lambda transaction: change(*find(transaction), transaction.now),
        lambda transaction: answer(view_of(*find(transaction))),
    )


def carry_out(database: Database, fleet: Fleet, settings: Settings, change: Change[T]) -> T:
    """Make a change from a process that is not a worker. Workers find what follows from it in the ledger."""
    with database.transaction() as tx:
        transaction = Transaction(tx, fleet, settings, TurnCache())
        transaction.apply([change])
        for turn in transaction.turns.values():
            if turn.changed and turn.watchers:
                turn.wake_at = transaction.now  # so that a worker tells them
        transaction.save()
    change.committed(transaction)
    return change.outcome.result()
