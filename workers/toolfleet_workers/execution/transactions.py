"""The steps of a call to a transactional tool. Its receipt says what happened, whatever a worker has seen."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from toolfleet_workers.execution.attempt import Attempt
from toolfleet_workers.execution.connection_errors import is_connection_error
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult, Started
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.lazy import awaited
from toolfleet_workers.tools.outputs import Output, Whole
from toolfleet_workers.tools.signals import Deferred, Retry, lineage
from toolfleet_workers.transactional import receipts
from toolfleet_workers.transactional.binding import Binding
from toolfleet_workers.transactional.receipts import Receipt
from toolfleet_workers.transactional.stores import Open, Store, is_conflict

#: How long after its handler's timeout the database ends a transaction that nobody is driving.
_GRACE = 1.0
#: How long after the tool's timeout the worker gives up on a connection.
_SILENCE = 3.0


class Transactional:
    """One attempt. Its private methods block, and run where the store puts them."""

    def __init__(self, fleet: str, attempt: Attempt, claimed: ClaimedCall, ctx: Context) -> None:
        self._fleet = fleet
        self._attempt = attempt
        self._claimed = claimed
        self._ctx = ctx
        self._tool = attempt.claim.tool
        self._binding: Binding = self._tool.binding
        self._store: Store = self._binding.store
        self._receipt = attempt.tokens.receipt_of(claimed.ref)
        self._entered = False
        self._provided: dict[str, Any] = {}

    async def run(self, provided: dict[str, Any]) -> Output | AttemptResult:
        """provided: the values of the handler's dependencies."""
        self._provided = provided
        work = self._write if self._tool.has_receipts else self._read
        returned: Output | AttemptResult = await self._attempt.enter(
            self._ctx, lambda: self._store.run(work), on_loop=self._store.is_async
        )
        return returned

    async def read_back(self) -> Output | AttemptResult:
        """Returns what the receipt says. If there is none, it makes sure that there never will be."""
        attempt = self._attempt
        with attempt.in_hook():
            place = attempt.place("receipt", self._claimed)
            found = await attempt.hooks.call(place, blocking(self._store, self._void), self._ctx)
        return self._told_by(found) or AttemptResult(AttemptOutcome.NOT_FOUND, proven=True)

    def _transaction(self, commit: bool = True) -> AbstractContextManager[Open]:
        return self._store.watched(self._tool.options.timeout + _SILENCE, commit)

    def _read(self) -> Output:
        with self._transaction(commit=False) as transaction:
            return self._output(self._call_handler(transaction))

    def _write(self) -> Output | AttemptResult:
        try:
            self._store.prepare(self._transaction)
            with self._transaction() as transaction:
                receipts.bound_waits(transaction, self._ctx.time_left + _GRACE)
                if earlier := receipts.add(transaction, self._fleet, self._receipt, "open"):
                    return self._told_by(earlier) or AttemptResult(
                        AttemptOutcome.FAILED, problems.NOT_APPLIED, proven=True
                    )
                if not self._attempt.may_go_on():  # it may have been paused for so long that the receipt was pruned
                    raise Retry
                result, receipt = self._enter(transaction)
                receipts.fill_in(transaction, self._receipt, receipt)
        except Exception as error:
            return self._after_failure(error)
        return result

    def _enter(self, transaction: Open) -> tuple[Output | AttemptResult, Receipt]:
        """Returns the handler's result, and its receipt, which is without any secrets."""
        self._entered = True
        returned = self._call_handler(transaction)
        if isinstance(returned, Deferred):
            started = self._attempt.started(returned)
            result = AttemptResult(AttemptOutcome.DEFERRED, started=started)
            if started.job and self._claimed.secrets.occur_in(started.job):
                started = started._replace(job=None, can_poll=False, can_cancel=False)
            return result, Receipt("deferred", started)
        output = self._output(returned)
        return output, Receipt("succeeded", output._replace(unmasked=None))

    def _call_handler(self, transaction: Open) -> Any:
        tool, (_, parameter, kind) = self._tool, self._binding
        handler = tool.signature.bind(tool.handler, self._ctx, self._attempt.arguments(self._claimed))

        def call(db: Any) -> Any:
            return handler(**self._provided, **({parameter: db} if parameter else {}))

        return transaction.call(_catching_deferred(call, tool.is_async) if tool.has_receipts else call, kind)

    def _output(self, returned: Any) -> Output:
        return self._attempt.hooks.output(self._tool, returned, self._claimed.secrets)

    def _after_failure(self, error: Exception) -> Output | AttemptResult:
        """The transaction has been rolled back, unless its commit failed or the handler sent a COMMIT of its own."""
        result = self._attempt.result_of_error(error, self._claimed, self._ctx, expected=is_conflict(error))
        if result.outcome is AttemptOutcome.RAISED:
            passing = not self._entered or is_conflict(error) or is_connection_error(error, lineage(type(error)))
            result.outcome = AttemptOutcome.RETRY if passing else AttemptOutcome.FAILED
        if not self._entered:
            self._store.forget_table()
            return result
        try:
            # An earlier attempt that is in doubt may only be paused, so the call fails only once that cannot commit.
            result.proven = self._claimed.in_doubt and result.outcome is AttemptOutcome.FAILED
            found = self._void() if result.proven else self._wait_for_receipt()
        except Exception:
            return AttemptResult(AttemptOutcome.RAISED, problems.UNREACHABLE, error=result.error)
        return self._told_by(found) or result

    def _wait_for_receipt(self) -> Receipt | None:
        """A plain query could miss a commit that the server is still working on. An insert waits for it."""
        with self._transaction(commit=False) as transaction:
            return receipts.add(transaction, self._fleet, self._receipt, "open")

    def _void(self) -> Receipt | None:
        self._store.prepare(self._transaction)
        with self._transaction() as transaction:
            return receipts.add(transaction, self._fleet, self._receipt, "void")

    def _told_by(self, receipt: Receipt | None) -> Output | AttemptResult | None:
        """Returns the call's result, or None if nothing has been committed."""
        match receipt:
            case Receipt("succeeded", (shown, whole, *rest)):
                return Output(shown, whole and Whole(*whole), *rest)
            case Receipt("succeeded", None):  # its turn has ended since, so its output has been pruned
                return Output("null")
            case Receipt("deferred", started) if started:
                return AttemptResult(AttemptOutcome.DEFERRED, started=Started(*started))
            case Receipt("open" | "deferred"):
                return AttemptResult(AttemptOutcome.UNANSWERED, problems.CRASHED, error="CommittedByHandler")
        return None


def blocking(store: Store, work: Callable[[], Any]) -> Callable[[Any], Any]:
    """Returns a hook that does some work on the store: an async one if the store is async."""

    async def awaiting(_: Any) -> Any:
        return await awaited(store.run(work))

    return awaiting if store.is_async else lambda _: work()


def _catching_deferred(call: Callable[[Any], Any], is_async: bool) -> Callable[[Any], Any]:
    """A handler that defers its call has done its part, so its transaction commits."""

    def plain(db: Any) -> Any:
        try:
            return call(db)
        except Deferred as deferred:
            return deferred

    async def awaiting(db: Any) -> Any:
        try:
            return await call(db)
        except Deferred as deferred:
            return deferred

    return awaiting if is_async else plain
