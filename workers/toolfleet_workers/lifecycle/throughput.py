"""Sums calls up by time and by tool: how many ended, how, and how long they waited to start."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from toolfleet_contracts import State
from toolfleet_contracts.states import FINAL, WAITING

#: The states that count as failures, though an unknown call may yet turn out to have succeeded.
FAILURES = (State.FAILED, State.REJECTED, State.UNKNOWN)


class Call(NamedTuple):
    tool: str
    state: str
    created_at: float
    started_at: float | None
    settled_at: float | None
    asked_a_person: bool


@dataclass(slots=True)
class Tally:
    #: By state, how many calls ended.
    ended: Counter[str] = field(default_factory=Counter)
    waits: list[float] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.ended.total()

    @property
    def failures(self) -> int:
        return sum(self.ended[state] for state in FAILURES)

    def wait(self, share: float) -> float | None:
        """Returns the wait that this share of the calls did not exceed."""
        self.waits.sort()
        return self.waits[math.ceil(share * len(self.waits)) - 1] if self.waits else None


class Series:
    """A tally for each step of a period, and one for all of it."""

    def __init__(self) -> None:
        self.steps: dict[int, Tally] = defaultdict(Tally)
        self.whole = Tally()


def tallied(calls: Iterable[Call], start: float, step: float, now: float) -> tuple[Series, dict[str, Series]]:
    """Returns the series of all calls, and of each tool's. A call counts when it ended, and its wait when it started.

    One that still waits counts with its wait so far, or a fleet that has stopped would seem to keep nobody waiting.
    The time that people take to decide is no wait for the fleet, so calls that were put to one have none.
    """
    every, by_tool = Series(), defaultdict[str, Series](Series)
    last = int((now - start) // step)
    for tool, state, created_at, started_at, settled_at, asked_a_person in calls:
        waited_until = started_at or (now if state in WAITING else None)
        for series in (every, by_tool[tool]):
            if settled_at and (state in FINAL or state == State.UNKNOWN):
                series.whole.ended[state] += 1
                series.steps[min(max(int((settled_at - start) // step), 0), last)].ended[state] += 1
            if waited_until and not asked_a_person:
                series.whole.waits.append(wait := max(waited_until - created_at, 0))
                series.steps[min(max(int((waited_until - start) // step), 0), last)].waits.append(wait)
    return every, dict(by_tool)
