"""What happens to a turn's calls, in order, for an application to show."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, StringConstraints

from toolfleet_contracts.results import Result
from toolfleet_contracts.states import State

#: The turn's revision, and a place among that revision's events.
EventId = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}-[0-9]{1,9}$")]
BEFORE_ALL = "0-0"


class CallProgress(BaseModel):
    done: int | float
    total: int | float | None = None
    message: str | None = None


class Event(BaseModel):
    """A call has reached a new `state`, has made `progress`, or has a new `result`."""

    #: Pass it as `after` to get the events that follow this one.
    id: EventId
    kind: Literal["state", "progress", "result"]
    at: datetime
    ref: str
    position: int
    call_id: str
    tool: str
    #: The call's state at this event.
    state: State
    progress: CallProgress | None = None
    result: Result | None = None

    def to_dict(self) -> dict[str, Any]:
        """Every field as plain JSON, with the result's output parsed."""
        return self.model_dump(mode="json", exclude={"result"}) | {"result": self.result and self.result.to_dict()}


class EventPage(BaseModel):
    """The events that follow an id."""

    events: list[Event] = []
    #: The id to ask from next. It is past the changes that make no event, too.
    next: EventId
    #: Whether the ledger has further events already.
    more: bool = False
    #: The counts of bulk calls as they are now. They are not stored, so they have no place among the events.
    counts: list[Event] = []
    #: The statuses of the turn's results. None while any call waits or runs.
    statuses: list[State] | None = None


def place_of(event_id: str) -> tuple[int, int]:
    revision, _, index = event_id.partition("-")
    return int(revision), int(index)
