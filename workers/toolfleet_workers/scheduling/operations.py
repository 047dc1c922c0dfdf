"""The operations that the scheduler applies. The one that admits a submitted turn is in `service.submission`."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import IO, Generic, TypeVar

from toolfleet_contracts import Code, FleetError, NextStep
from toolfleet_contracts.codes import Problem
from toolfleet_workers.drafts import Draft
from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.ledger.leases import OpenClaim
from toolfleet_workers.lifecycle import events, settling
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling import spending
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.scheduling.transaction import Operation, Transaction
from toolfleet_workers.tools.outputs import Output, Whole
from toolfleet_workers.weight import weight

T = TypeVar("T")

_UNSTORABLE = Output('"[the output could not be stored]"')
_NOT_STORED = Problem(Code.TOOL_FAILED, "The tool's output could not be stored.", NextStep.RETRY_LATER)


class Settle(Operation):
    """Records the results of some or all of a claim's calls.

    exited: the handler is no longer running, so the claim's holds and its slot are free.
    pauses: the seconds for which the upstream asked to be left alone, by the name of a limit's count.
    done: given for calls that are dropped from a batch before it runs. It gets a result once this is committed.
    """

    is_result = True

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
        self.identities = [claimed.identity for claimed, _ in results]
        self.size = sum([result.output.size for _, result in results if result.output])
        self.weight = weight(len(results), self.size)
        self._spilled: IO[bytes] | None = None
        self._slots_released = False

    @property
    def is_routine(self) -> bool:  # type: ignore[override]
        return all(result.outcome is AttemptOutcome.SUCCEEDED for _, result in self.results)

    def apply(self, transaction: Transaction) -> None:
        kept = set()
        # Calls that are dropped from a batch say nothing of the upstream, and must not end that batch's probe.
        if self.claim.limits and not self._done and any(limit.breaker for limit, _ in self.claim.limits):
            current = [result for claimed, result in self.results if _is_current(transaction, claimed)]
            transaction.breakers.note(self.claim, [result.outcome for result in current])
        for claimed, result in self.results:
            if found := transaction.call_of(claimed):
                turn, call = found
                settling.settle(
                    turn, call, claimed.token, result, transaction.now, transaction.settings.backoff_seconds
                )
                if result.started and call.kept_resource:
                    transaction.keeping.append((turn, call))
                    kept.add(call.kept_resource)
        if self._pauses:
            for name, seconds in self._pauses.items():
                transaction.pauses[name] = max(transaction.now + seconds, transaction.pauses.get(name, 0))
        if self.exited:
            for hold in self.claim.holds:
                (transaction.unused if hold.name in kept else transaction.released).append(hold)
            transaction.exited.add(self.claim.token)

    def committed(self, transaction: Transaction) -> None:
        if self._done:
            self._done.set_result(None)

    def release_slots(self) -> "Operation | None":
        """Returns, once, an operation that frees the claim's slots of limits without needing its turns' locks."""
        limits = {name for _, name in self.claim.limits}
        slots = [hold for hold in self.claim.holds if hold.name in limits]
        if not (self.exited and slots) or self._slots_released:
            return None
        self._slots_released = True
        return Recover((), slots, self.claim.worker)

    def spill(self) -> bool:
        """Moves the outputs to a temporary file until `unspill`. Returns False if there is no room for them there."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())
            pickle.dump([result.output for _, result in self.results], file)
            file.flush()
            stack.pop_all()
            self._spilled = file
            for _, result in self.results:
                result.output = None
        return self._spilled is not None

    def unspill(self) -> None:
        if file := self._spilled:
            with file:
                file.seek(0)
                for (_, result), output in zip(self.results, pickle.load(file), strict=True):
                    result.output = output
            self._spilled = None

    def smaller(self) -> "Settle":
        """Returns the results with less of their outputs: first only what the model is shown, and then nothing."""
        outputs = [result.output for _, result in self.results if result.output]
        can_cut = any(each.size > len(each.shown) for each in outputs) and not any(each.images for each in outputs)
        shrink = _only_shown if can_cut else self._without_output
        return Settle(
            self.claim, [(call, shrink(result)) for call, result in self.results], self.exited, None, self._done
        )

    def _without_output(self, result: AttemptResult) -> AttemptResult:
        """A write that happened must be recorded, whatever it returned. A read without its output has failed."""
        if result.output and result.outcome is AttemptOutcome.SUCCEEDED and self.claim.interruptible:
            return AttemptResult(AttemptOutcome.FAILED, _NOT_STORED)
        started = result.started and result.started._replace(job=None, note=None, can_poll=False, can_cancel=False)
        return AttemptResult(result.outcome, result.problem, result.output and _UNSTORABLE, started=started)


def _is_current(transaction: Transaction, claimed: ClaimedCall) -> bool:
    found = transaction.call_of(claimed)
    return found is not None and found[1].token == claimed.token.value


def _only_shown(result: AttemptResult) -> AttemptResult:
    if not (output := result.output):
        return result
    return replace(result, output=output._replace(whole=output.whole and Whole(output.shown, cut=True)))


class ReportProgress(Operation):
    """Records how far a claim's calls have come. `progress` is JSON."""

    is_result = True

    def __init__(self, calls: Sequence[ClaimedCall], progress: str) -> None:
        self._calls = calls
        self._progress = progress
        self.identities = [claimed.identity for claimed in calls]
        self.weight = len(calls)

    def apply(self, transaction: Transaction) -> None:
        for claimed in self._calls:
            if _is_current(transaction, claimed):
                call = (turn := transaction.turns[claimed.identity]).calls[claimed.position]
                turn.progress[call.position] = events.progress_record(call, self._progress)


class ReportRequestId(Operation):
    """Records the upstream's id for the request that a claim's handler has made, before that handler ends."""

    is_result = True

    def __init__(self, calls: Sequence[ClaimedCall], request_id: str) -> None:
        self._calls = calls
        self._request_id = request_id
        self.identities = [claimed.identity for claimed in calls]
        self.weight = len(calls)

    def apply(self, transaction: Transaction) -> None:
        for claimed in self._calls:
            if found := transaction.call_of(claimed):
                settling.keep_request_id(*found, claimed.token, self._request_id)


class Reserve(Operation):
    """Reserves a claimed call's costs. `outcome` gets what does not fit, or None if the claim is no longer open."""

    is_result = True

    def __init__(self, claimed: ClaimedCall, costs: Sequence[spending.Cost]) -> None:
        self._claimed = claimed
        self._costs = costs
        self._shortfalls: list[spending.Shortfall] | None = None
        self.identities = [claimed.identity]
        self.outcome: Future[list[spending.Shortfall] | None] = Future()
        self.outcome.set_running_or_notify_cancel()

    def apply(self, transaction: Transaction) -> None:
        turn, self._shortfalls = transaction.turns.get(self._claimed.identity), None
        if turn and (call := turn.calls[self._claimed.position]).token == self._claimed.token.value:
            self._shortfalls = []
            if "spent" not in call.policy:
                transaction.spending.requests.append(spending.Request(turn, call, self._costs, self._shortfalls))

    def committed(self, transaction: Transaction) -> None:
        self.outcome.set_result(self._shortfalls)

    def failed(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


class Recover(Operation):
    """Closes one turn's claims that nobody is acting on, or releases such holds. `me` is this worker's lease's id."""

    def __init__(self, claims: Sequence[OpenClaim], holds: Sequence[Hold], me: str) -> None:
        self._claims = claims
        self._holds = holds
        self._me = me
        self.identities = {claim.identity for claim in claims}
        self.weight = len(claims) + len(holds)

    def apply(self, transaction: Transaction) -> None:
        for identity, position, token, worker in self._claims:
            if turn := transaction.turns.get(identity):
                backoff = transaction.settings.backoff_seconds
                settling.recover(turn, turn.calls[position], token, worker == self._me, transaction.now, backoff)
        transaction.released += self._holds


class Change(Operation, Generic[T]):
    """A general operation. It locks some turns, inserts `draft` if there is one, and calls `change`.

    After the commit, `outcome` gets what `answer` returns. `change` may refuse by raising a `FleetError`, provided that
    it has changed nothing; `outcome` then gets that error.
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
        self.draft = draft
        self.refusal: FleetError | None = None
        self.weight = draft.weight if draft else 1

    def apply(self, transaction: Transaction) -> None:
        self.refusal = None
        try:
            self._change(transaction)
        except FleetError as error:
            self.refusal = error

    def committed(self, transaction: Transaction) -> None:
        if self.refusal:
            self.outcome.set_exception(self.refusal)
        else:
            self.outcome.set_result(self._answer(transaction))

    def failed(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)
