"""Which of a turn's calls may start.

One pass in call order. Each call leaves behind how firmly it bars later calls that conflict with
it; two calls conflict if one writes and they may touch the same thing. A call starts when nothing
that it conflicts with, or depends on, is still in the way.
"""

from collections.abc import Sequence

from toolfleet_contracts import Code, State
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.merge import run_order
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord

CLEAR, APPROVAL, BUSY, UNKNOWN = range(4)


class _Bars:
    """The firmest bar so far among writes, and among all calls: for each resource, and overall."""

    def __init__(self, unordered: bool) -> None:
        # A bulk call's items are independent unless they name the same resource.
        self._unordered = unordered
        self._writes: dict[str | None, int] = {}
        self._calls: dict[str | None, int] = {}
        self._any_write = self._any_call = CLEAR

    def before(self, call: CallRecord) -> int:
        if not self._calls:
            return CLEAR
        bars = self._calls if call.writes else self._writes
        if resource := call.policy.get("resource"):
            return max(bars.get(resource, CLEAR), bars.get(None, CLEAR))
        return CLEAR if self._unordered else self._any_call if call.writes else self._any_write

    def add(self, call: CallRecord, bar: int) -> None:
        resource = call.policy.get("resource")
        if resource is None and self._unordered:
            return
        self._calls[resource] = max(bar, self._calls.get(resource, CLEAR))
        self._any_call = max(bar, self._any_call)
        if call.writes:
            self._writes[resource] = max(bar, self._writes.get(resource, CLEAR))
            self._any_write = max(bar, self._any_write)


def release(turn: TurnRecord, now: float, all_held: bool) -> tuple[set[int], bool]:
    """Plan the calls that may start, and cancel those that never may.

    Returns the positions of the calls that wait only for approvals, and whether any was cancelled.
    """
    bars = _Bars(turn.parent is not None)
    left: dict[int, int] = {}
    held, cancelled = set(), False
    for call in in_order(turn.calls):
        if call.in_doubt:
            bar = UNKNOWN
        elif call.state in FINAL:
            continue
        elif call.state is State.UNKNOWN or (call.step is not None and not call.duplicate_of):
            bar = BUSY
        else:
            if call.duplicate_of:  # it changes nothing, so only its original and its dependencies are in its way
                bar = _bar_of_original(turn, call, left)
            else:
                bar = max(bars.before(call), APPROVAL if all_held or call.state is State.PENDING_APPROVAL else CLEAR)
            problem = problems.cancelled(Code.BEHIND_UNKNOWN) if bar == UNKNOWN else None
            for position in call.policy.get("after", ()):
                earlier, its_bar = turn.calls[position], left.get(position, CLEAR)
                bar = max(bar, its_bar)
                if its_bar in (CLEAR, UNKNOWN) and (not earlier.went_well or earlier.mixed):
                    state = "only partly done" if earlier.mixed else earlier.state
                    problem = problems.dependency_failed(position, earlier.tool, state)
            if problem:
                turn.end(
                    call, State.CANCELLED, problems.leaving_original(problem) if call.duplicate_of else problem, now
                )
                cancelled = True
                continue
            if bar == APPROVAL:
                held.add(call.position)
            elif bar == CLEAR:
                if not call.duplicate_of:
                    turn.plan(call, _first_step(turn, call), now)
                bar = BUSY
        left[call.position] = bar
        bars.add(call, bar)
    return held, cancelled


def dependencies_met(turn: TurnRecord, call: CallRecord) -> bool:
    return all(turn.calls[each].went_well and not turn.calls[each].mixed for each in call.policy.get("after", ()))


def _bar_of_original(turn: TurnRecord, call: CallRecord, left: dict[int, int]) -> int:
    if turn.repeats_own(call):
        return left.get(split_ref(call.duplicate_of or "")[1], CLEAR)
    return APPROVAL if call.state is State.PENDING_APPROVAL else CLEAR


def _first_step(turn: TurnRecord, call: CallRecord) -> Step:
    if call.policy.get("bulk"):
        return Step.GATHER if call.frozen else Step.EXPAND
    return Step.DRY_RUN if turn.dry_run and (call.writes or "approval_ttl" in call.policy) else Step.RUN


def in_order(calls: list[CallRecord]) -> Sequence[CallRecord]:
    if len(calls) == 1 or not any("after" in call.policy for call in calls):
        return calls
    return [calls[position] for position in run_order([call.policy.get("after", ()) for call in calls])]
