"""The steps that a call can need, and the lanes in which due steps wait."""

from enum import StrEnum
from typing import NamedTuple


class Step(StrEnum):
    """What a worker has to do next for a call."""

    ADMIT = "admit"  # a call that a worker without its tool's code has recorded: validate and authorize it
    RUN = "run"
    DRY_RUN = "rehearse"  # a write in a dry run: its checks and its preview
    FOLLOW = "join"  # a duplicate: look at its original; a bulk call: sum up its items
    READ_BACK = "read_back"
    UNDO = "undo"
    POLL = "poll"  # a deferred call: ask whether its work has ended
    CANCEL = "cancel"  # a deferred call: try to stop its work
    LIST_ITEMS = "expand"  # a bulk call: freeze its list
    ADMIT_PAGES = "gather"  # a bulk call: admit more items


#: After this many lost workers a call is a suspect, and no worker runs two suspects at once.
SUSPECT_AFTER = 2
SUSPECT = "suspect"
#: How the name starts for which a call waits while an operator has paused it.
PAUSED = "paused|"


class Lane(NamedTuple):
    """One tenant's due calls to one tool, in order. Workers take turns between lanes, so none holds up another."""

    fleet: str
    queue: str
    tool: str
    #: A `Step`, `SUSPECT`, or the key of a batch that must be retried whole.
    kind: str
    tenant: str

    @classmethod
    def parse(cls, lane: str) -> "Lane":
        return cls(*lane.split("|", 4))

    @property
    def backlog(self) -> str:
        """The name of all tenants' lanes for this step of this tool. Each of their names starts with it."""
        return f"{self.fleet}|{self.queue}|{self.tool}|{self.kind}|"
