"""One reader's place in a turn's events. Pages may come late or twice, and it passes each event on once."""

import time
from collections.abc import Set

from pydantic import TypeAdapter, ValidationError

from toolfleet_contracts import InvalidRequest, State
from toolfleet_contracts.events import BEFORE_ALL, CallProgress, Event, EventId, EventPage, place_of

#: The seconds between two looks at a turn. Workers tell of changes, but not of a bulk call's counts.
_PAUSE, _PAUSE_WHILE_COUNTING = 1.0, 0.25

_EVENT_ID = TypeAdapter(EventId)


class EventStream:
    """waiting: the statuses that keep the stream going once every call has a result."""

    def __init__(self, after: str | None, waiting: Set[State], name: str = "") -> None:
        try:
            self.after = _EVENT_ID.validate_python(after or BEFORE_ALL)
        except ValidationError:
            raise InvalidRequest(f"{str(after)[:40]!r} is not the id of an event.") from None
        self.name = name
        self.ended = False
        self.pause = _PAUSE
        self._waiting = waiting
        self._counts: dict[int, CallProgress | None] = {}
        self._count_at = 0.0

    def has_news(self, page: EventPage) -> bool:
        return self._is_last(page) or bool(self._new_events(page) or page.more or self._new_counts(page))

    def take(self, page: EventPage) -> list[Event]:
        events, counts = self._new_events(page), self._new_counts(page)
        self.ended = self._is_last(page)
        self.after = max(self.after, page.next, key=place_of)
        self.pause = _PAUSE_WHILE_COUNTING if page.counts else _PAUSE
        if counts:
            self._counts |= {event.position: event.progress for event in counts}
            self._count_at = time.monotonic() + _PAUSE_WHILE_COUNTING
        return events + [event.model_copy(update={"id": self.after}) for event in counts]

    def _is_last(self, page: EventPage) -> bool:
        return not page.more and page.statuses is not None and self._waiting.isdisjoint(page.statuses)

    def _new_events(self, page: EventPage) -> list[Event]:
        seen = place_of(self.after)
        return [event for event in page.events if place_of(event.id) > seen]

    def _new_counts(self, page: EventPage) -> list[Event]:
        if time.monotonic() < self._count_at or place_of(page.next) < place_of(self.after):
            return []
        return [event for event in page.counts if event.progress != self._counts.get(event.position)]
