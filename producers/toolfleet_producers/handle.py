"""A turn that the ledger has."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from toolfleet_contracts import Actor, InvalidRequest, State, Turn
from toolfleet_contracts.formats import Proposal
from toolfleet_contracts.messages import Cancel, Reply, TurnReport, Watch
from toolfleet_producers.line import Line
from toolfleet_producers.replies import part

#: How long to wait: until every call has a result; until none awaits approval; until none is unknown either.
Until = Literal["ready", "decided", "known"]

_STILL_OPEN: dict[str, set[State]] = {
    "ready": set(),
    "decided": {State.PENDING_APPROVAL},
    "known": {State.PENDING_APPROVAL, State.UNKNOWN},
}

R = TypeVar("R", Watch, Cancel)


def still_open(until: Until) -> set[State]:
    if until not in _STILL_OPEN:
        raise InvalidRequest(f"until is one of {', '.join(_STILL_OPEN)}; got {until!r}.")
    return _STILL_OPEN[until]


def reached(until: Until) -> Callable[[Reply], bool]:
    waiting = still_open(until)

    def enough(reply: Reply) -> bool:
        results = reply.report.results if reply.report else None
        return results is not None and not (waiting and any(result.status in waiting for result in results))

    return enough


def to_turn(report: TurnReport, sent: Proposal | None, ids: Sequence[str]) -> Turn:
    """The results carry the ids that were just sent, which may differ from those of the first sending."""
    results = report.results or []
    turn = Turn(report.conversation, report.turn, results, report.outcome, report.replayed, report.revision)
    turn.format = report.format
    if sent:
        turn.format, turn.calls, turn.handed_back = sent.format, sent.calls, sent.handed_back
        turn.cut_off = sent.cut_off
        for result, call_id in zip(results, ids, strict=True):
            result.call_id = call_id
    return turn


class AsyncHandle:
    def __init__(
        self,
        line: Callable[[], Line],
        actor: Actor,
        report: TurnReport,
        dry_run: bool = False,
        sent: Proposal | None = None,
        ids: Sequence[str] = (),
    ) -> None:
        self._line = line
        self._actor = actor
        self._first = report
        self._dry_run = dry_run
        self._sent = sent
        self._ids = ids
        self.conversation = report.conversation
        self.turn = report.turn
        #: Each call's ref, in call order.
        self.refs = report.refs

    async def result(self, timeout: float | None = None, until: Until = "ready") -> Turn:
        """Wait for the results. `ResultTimeout` cancels nothing."""
        enough = reached(until)
        if not self.refs:
            return self._turn(self._first)
        reply = await self._line().ask(self._request(Watch), enough, timeout, accepted=True)
        return self._turn(part(reply, reply.report))

    async def peek(self) -> Turn | None:
        """The results as they stand, or None while any call waits or runs."""
        if not self.refs:
            return self._turn(self._first)
        reply = await self._line().ask(self._request(Watch))
        report = part(reply, reply.report)
        return None if report.results is None else self._turn(report)

    async def cancel(self) -> None:
        """Stop what has not started and interrupt reads. A write that is running runs on."""
        if self.refs:
            reply = await self._line().ask(self._request(Cancel))
            part(reply, reply.report)

    def _request(self, kind: type[R]) -> R:
        return kind(
            id=self._line().new_id(),
            actor=self._actor,
            conversation=self.conversation,
            turn=self.turn,
            dry_run=self._dry_run,
        )

    def _turn(self, report: TurnReport) -> Turn:
        report.replayed = self._first.replayed
        return to_turn(report, self._sent, self._ids)
