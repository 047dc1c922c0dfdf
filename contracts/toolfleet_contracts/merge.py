"""Merge rules: what one call's failure means for the rest of its turn."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from toolfleet_contracts.codes import Code
from toolfleet_contracts.errors import InvalidRequest


class Outcome(StrEnum):
    COMPLETE = "complete"
    PARTIAL = "partial"
    FAILED = "failed"
    PENDING = "pending"


def quorum(n: int) -> str:
    """The rule that ends a turn of reads once `n` have succeeded."""
    return f"quorum({n})"


@dataclass(slots=True)
class Tally:
    """A turn's calls, counted by outcome."""

    succeeded: int = 0
    #: Succeeded with a flaw: a bulk call with failed items, or a call whose undo failed.
    mixed: int = 0
    undone: int = 0
    failed: int = 0
    unknown: int = 0
    #: Not finished yet.
    open: int = 0


@dataclass(frozen=True, slots=True)
class Merge:
    name: str
    #: The `n` of `quorum(n)`; 0 for the other rules.
    needed: int = 0

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(rule: str) -> "Merge":
        if rule in ("collect", "fail_fast", "all_or_nothing"):
            return Merge(rule)
        if match := re.fullmatch(r"quorum\(([1-9][0-9]{0,5})\)", rule):
            return Merge("quorum", int(match[1]))
        raise InvalidRequest(f"merge is collect, fail_fast, all_or_nothing or quorum(n); got {rule[:80]!r}.")

    @property
    def atomic(self) -> bool:
        return self.name == "all_or_nothing"

    def reason_to_stop(self, tally: Tally) -> Code | None:
        """The code with which to cancel the calls that have not started, or None if they may still run."""
        if self.needed:
            decided = tally.succeeded >= self.needed or tally.succeeded + tally.open < self.needed
            return Code.QUORUM_ENDED if decided else None
        if self.name != "collect" and (tally.failed or tally.unknown or tally.mixed):
            return Code.SIBLING_FAILED
        return None

    def outcome(self, tally: Tally) -> Outcome:
        if tally.open:
            return Outcome.PENDING
        if self.needed:
            return Outcome.COMPLETE if tally.succeeded >= self.needed else Outcome.FAILED
        if tally.unknown or tally.mixed:
            return Outcome.PARTIAL
        if not tally.failed and not tally.undone:
            return Outcome.COMPLETE
        return Outcome.PARTIAL if tally.succeeded and not self.atomic else Outcome.FAILED


def run_order(after: Sequence[Sequence[int]]) -> list[int]:
    """Positions in call order, except that each comes after those it depends on."""
    waiting_on = [set(earlier) for earlier in after]
    followers: list[list[int]] = [[] for _ in after]
    for position, earlier in enumerate(waiting_on):
        for other in earlier:
            if not 0 <= other < len(after):
                raise InvalidRequest(f"Call {position} depends on call {other}, which is not in the turn.")
            followers[other].append(position)
    free = [position for position, earlier in enumerate(waiting_on) if not earlier]
    order = []
    while free:
        order.append(done := heapq.heappop(free))
        for follower in followers[done]:
            waiting_on[follower].remove(done)
            if not waiting_on[follower]:
                heapq.heappush(free, follower)
    if len(order) < len(after):
        stuck = [position for position, earlier in enumerate(waiting_on) if earlier]
        raise InvalidRequest(f"The dependencies hold a cycle: calls {stuck[:20]} could never start.")
    return order
