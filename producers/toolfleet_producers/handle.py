"""A handle on a submitted turn, to wait for it, look at it or cancel it."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from toolfleet_contracts import Actor, InvalidRequest, Outcome, State, Turn, TurnConflict
from toolfleet_contracts.formats import Proposal
from toolfleet_contracts.messages import Cancel, Reply, TurnReport, Watch
from toolfleet_producers.replies import value_or_raise
from toolfleet_producers.rpc_channel import RpcChannel

#: How long to wait: until every call has a result; until none awaits approval; until none is unknown either.
Until = Literal["ready", "decided", "known"]

_STILL_OPEN: dict[str, set[State]] = {
    "ready": set(),
    "decided": {State.PENDING_APPROVAL},
    "known": {State.PENDING_APPROVAL, State.UNKNOWN},
}

R = TypeVar("R", Watch, Cancel)


def still_open(until: Until) -> set[State]:
    """The statuses of a result that keep a wait for `until` going."""
    if until not in _STILL_OPEN:
        raise InvalidRequest(f"until is one of {', '.join(_STILL_OPEN)}; got {until!r}.")
    return _STILL_OPEN[until]


def reached(until: Until) -> Callable[[Reply], bool]:
    """A test of whether a reply about a turn ends a wait for `until`."""
    waiting = still_open(until)

    def is_final(reply: Reply) -> bool:
        results = reply.report.results if reply.report else None
        return results is not None and not (waiting and any(result.status in waiting for result in results))

    return is_final


def stored_as(sent: Proposal, reply: Reply) -> Proposal | None:
    """What to send instead after a conflict: the ledger may hold this response with its repeated calls.

    Nothing can run twice by that, because the conflict shows that the turn's name is taken.
    """
    try:
        value_or_raise(reply, reply.report)
    except TurnConflict:
        return sent.literal
    return None


def to_turn(report: TurnReport, sent: Proposal | None, ids: Sequence[str]) -> Turn:
    """Build a `Turn` from a worker's report and, if it is at hand, the response that was sent.

    The results get the call ids in `ids`. For a replayed turn, these may differ from the stored ids.
    """
    results = report.results or []
    turn = Turn(report.conversation, report.turn, results, report.outcome, report.replayed, report.revision)
    turn.format = report.format
    if sent:
        turn.format, turn.calls, turn.handed_back = sent.format, sent.calls, sent.handed_back
        # A replayed turn may have run when its response was taken for whole.
        if sent.cut_off and all(result.status is State.REJECTED for result in results):
            turn.cut_off, turn.outcome = sent.cut_off, Outcome.FAILED
        for result, call_id in zip(results, ids, strict=True):
            result.call_id = call_id
    return turn


class AsyncHandle:
    """A turn that the fleet has recorded. `submit`, `attach` and `retry_failed` return one."""

    def __init__(
        self,
        channel: Callable[[], RpcChannel],
        actor: Actor,
        report: TurnReport,
        dry_run: bool = False,
        sent: Proposal | None = None,
        ids: Sequence[str] = (),
    ) -> None:
        self._channel = channel
        self._actor = actor
        self._first_report = report
        self._dry_run = dry_run
        self._sent = sent
        self._ids = ids
        self.conversation = report.conversation
        self.turn = report.turn
        #: Each call's ref, in call order.
        self.refs = report.refs

    async def result(self, timeout: float | None = None, until: Until = "ready") -> Turn:
        """Wait for the results. `ResultTimeout` cancels nothing."""
        is_final = reached(until)
        if not self.refs:
            return self._turn(self._first_report)
        reply = await self._channel().request(self._new_request(Watch), is_final, timeout, accepted=True)
        return self._turn(value_or_raise(reply, reply.report))

    async def peek(self) -> Turn | None:
        """The results as they stand, or None while any call waits or runs."""
        if not self.refs:
            return self._turn(self._first_report)
        reply = await self._channel().request(self._new_request(Watch))
        report = value_or_raise(reply, reply.report)
        return None if report.results is None else self._turn(report)

    async def cancel(self) -> None:
        """Stop what has not started and interrupt reads. A write that is running is left to finish."""
        if self.refs:
            reply = await self._channel().request(self._new_request(Cancel))
            value_or_raise(reply, reply.report)

    def _new_request(self, kind: type[R]) -> R:
        return kind(
            id=self._channel().new_id(),
            actor=self._actor,
            conversation=self.conversation,
            turn=self.turn,
            dry_run=self._dry_run,
        )

    def _turn(self, report: TurnReport) -> Turn:
        report.replayed = self._first_report.replayed
        return to_turn(report, self._sent, self._ids)
