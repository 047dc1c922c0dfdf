"""Which reply ends the wait for a request."""

from toolfleet_contracts import InvalidRequest, State
from toolfleet_contracts.http_messages import Until
from toolfleet_contracts.messages import Reply
from toolfleet_contracts.states import UNDECIDED
from toolfleet_producers.event_stream import EventStream

_STILL_OPEN: dict[str, set[State]] = {
    "ready": set(),
    "decided": {*UNDECIDED},
    "known": {*UNDECIDED, State.UNKNOWN},
}


def still_open(until: Until) -> set[State]:
    """The statuses of a result that keep a wait for `until` going."""
    if until not in _STILL_OPEN:
        raise InvalidRequest(f"until is one of {', '.join(_STILL_OPEN)}; got {until!r}.")
    return _STILL_OPEN[until]


class Goal:
    """Calling it tests a reply. Without `until`, any reply will do. For a reader of events, so will any news."""

    def __init__(self, until: Until | None = None, events: EventStream | None = None) -> None:
        self.until = until
        self._waiting = None if until is None else still_open(until)
        self._events = events

    def __call__(self, reply: Reply) -> bool:
        if self._events:
            return not reply.events or self._events.has_news(reply.events)
        if (waiting := self._waiting) is None:
            return True
        if reply.calls is not None:
            return all(view.result and view.result.status not in waiting for view in reply.calls)
        results = reply.report.results if reply.report else None
        return results is not None and not (waiting and any(result.status in waiting for result in results))


ANY_REPLY = Goal()
