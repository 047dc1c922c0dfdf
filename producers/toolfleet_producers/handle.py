"""A handle on a submitted turn, to wait for it, look at it or cancel it."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeVar

from toolfleet_contracts import Actor, Outcome, State, Turn, TurnConflict
from toolfleet_contracts.events import Event
from toolfleet_contracts.formats import Proposal
from toolfleet_contracts.http_messages import Until as Until
from toolfleet_contracts.messages import FOLLOWER, Cancel, GetEvents, Reply, TurnReport, Watch
from toolfleet_producers.channel import Channel
from toolfleet_producers.event_stream import EventStream
from toolfleet_producers.goals import Goal, still_open
from toolfleet_producers.replies import value_or_raise

R = TypeVar("R", Watch, Cancel, GetEvents)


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
        channel: Callable[[], Channel],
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
        still_open(until)  # refuses None, too
        if not self.refs:
            return self._turn(self._first_report)
        reply = await self._channel().request(self._new_request(Watch), Goal(until), timeout, accepted=True)
        return self._turn(value_or_raise(reply, reply.report))

    async def peek(self) -> Turn | None:
        """The results as they stand, or None while any call waits or runs."""
        if not self.refs:
            return self._turn(self._first_report)
        reply = await self._channel().request(self._new_request(Watch))
        report = value_or_raise(reply, reply.report)
        return None if report.results is None else self._turn(report)

    async def events(
        self, after: str | None = None, until: Until = "decided", timeout: float | None = None
    ) -> AsyncGenerator[Event, None]:
        """Each call's changes of state, its progress and its results, from the first or from the id `after`.

        It ends once `until` holds. `timeout` is the longest wait for the next event.
        """
        stream = self.event_stream(after, until)
        while not stream.ended:
            for event in await self.next_events(stream, until, timeout):
                yield event

    def event_stream(self, after: str | None, until: Until) -> EventStream:
        stream = EventStream(after, still_open(until), FOLLOWER + self._channel().new_id())
        stream.ended = not self.refs
        return stream

    async def next_events(self, stream: EventStream, until: Until, timeout: float | None) -> list[Event]:
        """Waits for the stream's next events. There are none only if it has ended."""
        events: list[Event] = []
        while not (events or stream.ended):
            request = self._new_request(GetEvents).model_copy(update={"id": stream.name, "after": stream.after})
            reply = await self._channel().request(request, Goal(until, stream), timeout, True, stream.pause)
            if reply.events or reply.failure:  # any other reply only says that the turn has changed
                events = stream.take(value_or_raise(reply, reply.events))
        for event in events if self._ids else ():
            event.call_id = self._ids[event.position]
            if event.result:
                event.result.call_id = event.call_id
        return events

    async def cancel(self) -> None:
        """Stop what has not started, interrupt reads, and call the `cancel` hooks of pending calls.

        A write that is running is left to finish.
        """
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
