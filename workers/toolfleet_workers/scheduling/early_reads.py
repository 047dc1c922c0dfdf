"""Starting a turn of reads before it is recorded, so that one transaction can record it along with its results.

A read is safe to repeat. So where nothing orders or limits a turn's reads, the scheduler only makes sure that the
ledger has never had the turn, and starts them under claims that are in memory alone. The turn is recorded, with those
claims, as soon as any operation names it, and at the latest after `RECORD_AFTER`. From then on it is like any other.

If the worker dies before that, the ledger knows nothing, and the turn comes again. A turn that comes again is never
started early, so the losses of a read that kills its workers are counted from the second on.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from toolfleet_contracts import Effect
from toolfleet_workers.drafts import Draft
from toolfleet_workers.ledger import turns
from toolfleet_workers.lifecycle import settling
from toolfleet_workers.lifecycle.advance import advance
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.transaction import Operation, Transaction
from toolfleet_workers.tools.options import Options
from toolfleet_workers.tools.registry import Registry

#: The seconds after which a turn is recorded although its reads still run.
RECORD_AFTER = 0.05
#: How many seconds beyond that a handler waits for the record.
_PATIENCE = 1.0


class EarlyTurn(Operation):
    """Records a turn whose reads have started. It joins each transaction that names the turn, until one commits."""

    def __init__(self, admit: Operation, turn: TurnRecord, claims: Sequence[Claim], owner: "EarlyReads") -> None:
        self.identities, self.weight = admit.identities, admit.weight
        self.identity, self.due_at = turn.identity, time.monotonic() + RECORD_AFTER
        self._admit, self._claims, self._owner = admit, claims, owner
        self._started_at, self._first_events = turn.created_at, turn.events
        turn.forget_changes()
        self._unused: TurnRecord | None = turn
        self._ended = False

    def new_turn(self, transaction: Transaction) -> TurnRecord:
        """A transaction that fails may have changed the record, so the next gets one that is built again."""
        turn, self._unused = self._unused, None
        if turn is None:
            assert self._admit.draft is not None
            advance(turn := self._admit.draft.record(transaction.registry, self._started_at), self._started_at)
            for claim in self._claims:
                call = turn.calls[claim.calls[0].position]
                settling.start(turn, call, Effect.READ, claim.token, claim.worker, self._started_at)
                call.loaded = None  # the handler has those, and may have changed them
            turn.forget_changes()
        turn.revision = 2
        return turn

    def apply(self, transaction: Transaction) -> None:
        if self.identity in transaction.created:
            turns.add_first_events(transaction.tx, transaction.turns[self.identity], self._first_events)
        self._admit.apply(transaction)

    def committed(self, transaction: Transaction) -> None:
        if self._end(transaction):
            self._admit.committed(transaction)

    def failed(self, error: Exception) -> None:
        if self._end(None):
            self._admit.failed(error)

    def _end(self, committed: Transaction | None) -> bool:
        if self._ended:
            return False
        self._ended = True
        is_own = committed is not None and self.identity in committed.created
        for claim in self._claims:
            claim.is_void = not (is_own or (committed and committed.call_of(claim.calls[0])))
            claim.is_recorded = True
            if claim.needs_record:
                self._owner.leave_out(claim.tool_name)
        self._owner.forget(self)
        return True


class _Naming(Operation):
    """It only names a turn, which has it recorded. `on_failure` is told if that cannot be done."""

    is_result = is_routine = True

    def __init__(self, identity: str, on_failure: Callable[[Exception], None] = lambda _: None) -> None:
        self.identities, self.done, self._on_failure = (identity,), threading.Event(), on_failure

    def apply(self, transaction: Transaction) -> None:
        pass

    def committed(self, transaction: Transaction) -> None:
        self.done.set()

    def failed(self, error: Exception) -> None:
        self._on_failure(error)


def wait_for_record(claim: Claim, submit: Callable[[Operation], None]) -> bool:
    """Has the claim's turn recorded now, if it is not yet. Returns whether the ledger has had this claim.

    It blocks, even on a loop, so the claim's tool starts early no more.
    """
    if not claim.is_recorded:
        claim.needs_record = True
        submit(needed := _Naming(claim.calls[0].identity))
        needed.done.wait(claim.made_at + RECORD_AFTER + _PATIENCE - time.monotonic())
    return claim.is_recorded and not claim.is_void


class EarlyReads:
    """Its methods are for whichever thread holds the scheduler's lock."""

    def __init__(self, registry: Registry) -> None:
        self._tools = {name for name, tool in registry.tools.items() if _is_free(tool.options) and not tool.bulk}
        self._unrecorded: dict[str, EarlyTurn] = {}
        #: Those that are not overdue yet, oldest first.
        self._waiting: dict[EarlyTurn, None] = {}

    @property
    def due_at(self) -> float:
        """When `take_overdue` next has something, on the monotonic clock."""
        return next(iter(self._waiting)).due_at if self._waiting else math.inf

    def may_start(self, operations: Sequence[Operation]) -> dict[str, Operation]:
        """Returns, by their turns' identities, the operations that admit a turn which may start early."""
        if not self._tools:
            return {}
        found = {each.draft.identity: each for each in operations if each.draft and self._may_start(each.draft)}
        for operation in operations:
            for identity in operation.identities:
                if identity in found and (found[identity] is not operation or identity in self._unrecorded):
                    del found[identity]
        return found

    def started(self, admits: dict[str, Operation], started: Iterable[TurnRecord], claims: Sequence[Claim]) -> None:
        by_token = {claim.token: claim for claim in claims}
        for turn in started:
            its_claims = [by_token[call.token or ""] for call in turn.calls]
            for claim in its_claims:
                claim.is_recorded, claim.calls[0].is_early = False, True
            early = EarlyTurn(admits[turn.identity], turn, its_claims, self)
            self._unrecorded[turn.identity], self._waiting[early] = early, None

    def named_by(self, operations: Sequence[Operation]) -> list[Operation]:
        if not self._unrecorded:
            return []
        named = dict.fromkeys([identity for operation in operations for identity in operation.identities])
        return [self._unrecorded[identity] for identity in named if identity in self._unrecorded]

    def take_overdue(self) -> list[Operation]:
        overdue: list[Operation] = []
        while self.due_at <= time.monotonic():
            del self._waiting[early := next(iter(self._waiting))]
            overdue.append(_Naming(early.identity, early.failed))
        return overdue

    def leave_out(self, tool: str) -> None:
        self._tools.discard(tool)

    def forget(self, early: EarlyTurn) -> None:
        self._waiting.pop(early, None)
        if self._unrecorded.get(early.identity) is early:
            del self._unrecorded[early.identity]

    def _may_start(self, draft: Draft) -> bool:
        if not (draft.is_first_copy and draft.watcher):
            return False
        request = draft.request
        if request.confirm or request.dry_run or request.reply_queue or request.deadline or request.merge != "collect":
            return False
        return all(call.name in self._tools and not (call.refusal or "after" in call.policy) for call in draft.calls)


def _is_free(options: Options) -> bool:
    """Whether it is a read that needs nothing of the ledger to start, and may be run again after a lost worker."""
    needs_ledger = options.limits or options.budgets or options.batch or options.cache or options.may_need_approval
    # A child process is always given the completion token.
    return options.effect is Effect.READ and options.retries > 0 and not (needs_ledger or options.isolation)
