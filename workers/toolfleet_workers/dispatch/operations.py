"""The changes that are asked of the ledger."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from toolfleet_contracts import CallView, FleetError
from toolfleet_contracts.identity import split_ref
from toolfleet_workers.dispatch.cache import TurnCache
from toolfleet_workers.dispatch.claims import Claim, Member
from toolfleet_workers.dispatch.round import Operation, Round
from toolfleet_workers.drafts import Draft
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.ledger.leases import OpenClaim
from toolfleet_workers.ledger.turns import no_such_call
from toolfleet_workers.lifecycle import problems, settling
from toolfleet_workers.lifecycle.endings import Ending, How
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import view_of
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
        endings: Sequence[tuple[Member, Ending]],
        exited: bool,
        pauses: dict[str, float] | None = None,
        done: Future[None] | None = None,
    ) -> None:
        self.claim = claim
        self.endings = endings
        self.exited = exited
        self._pauses = pauses
        self._done = done
        identities, weight = [], 0
        for member, ending in endings:
            identities.append(member.identity)
            weight += 1 + (ending.output.size // 8192 if ending.output else 0)
        self.identities, self.weight = identities, weight

    def apply(self, round: Round) -> None:
        for member, ending in self.endings:
            if turn := round.turns.get(member.identity):
                call = turn.calls[member.position]
                settling.settle(turn, call, member.ticket, ending, round.now, round.settings.backoff_seconds)
        if self._pauses:
            for name, seconds in self._pauses.items():
                round.pauses[name] = max(round.now + seconds, round.pauses.get(name, 0))
        if self.exited:
            round.released += self.claim.holds
            round.exited.add(self.claim.token)

    def committed(self, round: Round) -> None:
        if self._done:
            self._done.set_result(None)

    def plainer(self) -> "Settle":
        """The same endings without their payloads: a write that happened must be recorded, whatever it returned."""
        endings = [(member, Ending(e.how, e.problem, e.output and _UNSTORABLE)) for member, e in self.endings]
        return Settle(self.claim, endings, self.exited, None, self._done)


class Recover(Operation):
    """Close claims and holds that nobody is acting on: a dead worker's, or this worker's that it never learned of."""

    def __init__(self, claims: Sequence[OpenClaim], holds: Sequence[Hold], me: str) -> None:
        self._claims = claims
        self._holds = holds
        self._me = me
        self.identities = {claim.identity for claim in claims}
        self.weight = len(claims)

    def apply(self, round: Round) -> None:
        for identity, position, token, worker in self._claims:
            turn = round.turns[identity]
            call = turn.calls[position]
            if call.token == token and call.step:
                ending = Ending(How.NOT_ENTERED) if worker == self._me else Ending(How.LOST, problems.LOST)
                ticket = settling.Ticket(token, call.step, call.attempts, round.now)
                settling.settle(turn, call, ticket, ending, round.now, round.settings.backoff_seconds)
        round.released += self._holds


class Change(Operation, Generic[T]):
    """Lock some turns, and record a draft if there is one; `change` them; and after the commit, `answer`.

    A `FleetError` from `change`, which must then have changed nothing, becomes the outcome.
    """

    def __init__(
        self,
        identities: Collection[str],
        change: Callable[[Round], None],
        answer: Callable[[Round], T],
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

    def new_turn(self, round: Round) -> TurnRecord | None:
        return self._draft.record(round.fleet, round.now) if self._draft else None

    def apply(self, round: Round) -> None:
        self._refusal = None
        try:
            self._change(round)
        except FleetError as error:
            self._refusal = error

    def committed(self, round: Round) -> None:
        if self._refusal:
            self.outcome.set_exception(self._refusal)
        else:
            self.outcome.set_result(self._answer(round))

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

    def find(round: Round) -> tuple[TurnRecord, CallRecord]:
        found = round.find(ref)
        if not found or tenant not in (None, found[0].tenant):
            raise no_such_call(ref)
        return found

    return Change(
        [split_ref(ref)[0]],
        lambda round: change(*find(round), round.now),
        lambda round: answer(view_of(*find(round))),
    )


def carry_out(database: Database, fleet: Fleet, settings: Settings, change: Change[T]) -> T:
    """Make a change from a process that is not a worker. Workers find what follows from it in the ledger."""
    with database.transaction() as tx:
        round = Round(tx, fleet, settings, TurnCache())
        round.apply([change])
        for turn in round.turns.values():
            if turn.changed and turn.watchers:
                turn.wake_at = round.now  # so that a worker tells them
        round.save()
    change.committed(round)
    return change.outcome.result()
