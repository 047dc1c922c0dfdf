"""Decides which of a turn's calls may start.

Two calls conflict if at least one of them writes and they may touch the same resource. In one pass over the calls, each
unfinished call sets a barrier for the later calls that conflict with it or depend on it. From weakest to strongest, the
barriers are CLEAR (the later call may start), APPROVAL (it waits for a person's decision), BUSY (it waits for the
earlier call to end) and UNKNOWN (it is cancelled, as the earlier call's outcome is unknown).
"""

from collections.abc import Sequence

from toolfleet_contracts import Code, State
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.merge import run_order
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step

CLEAR, APPROVAL, BUSY, UNKNOWN = range(4)


class _Barriers:
    """The strongest barrier so far among writes and among all calls, for each resource and overall."""

    def __init__(self, unordered: bool) -> None:
        # A bulk call's items are independent unless they name the same resource.
        self._unordered = unordered
        self._writes: dict[str | None, int] = {}
        self._calls: dict[str | None, int] = {}
        self._any_write = self._any_call = CLEAR

    def before(self, call: CallRecord) -> int:
        if not self._calls:
            return CLEAR
        barriers = self._calls if call.writes else self._writes
        if resource := call.policy.get("resource"):
            return max(barriers.get(resource, CLEAR), barriers.get(None, CLEAR))
        return CLEAR if self._unordered else self._any_call if call.writes else self._any_write

    def add(self, call: CallRecord, barrier: int) -> None:
        resource = call.policy.get("resource")
        if resource is None and self._unordered:
            return
        self._calls[resource] = max(barrier, self._calls.get(resource, CLEAR))
        self._any_call = max(barrier, self._any_call)
        if call.writes:
            self._writes[resource] = max(barrier, self._writes.get(resource, CLEAR))
            self._any_write = max(barrier, self._any_write)


def release(turn: TurnRecord, now: float, all_held: bool) -> tuple[set[int], bool]:
    """Plan the calls that may start, and cancel those that never can.

    Returns the positions of the calls that wait only for approvals, and whether any call was cancelled. With
    `all_held`, every call that has not started waits for approval.
    """
    barriers = _Barriers(turn.parent is not None)
    barrier_at: dict[int, int] = {}
    held, cancelled = set(), False
    for call in in_order(turn.calls):
        if call.in_doubt:
            barrier = UNKNOWN
        elif call.state in FINAL:
            continue
        elif call.state is State.UNKNOWN or (call.step is not None and not call.duplicate_of):
            barrier = BUSY
        else:
            if call.duplicate_of:  # a duplicate never runs, so it waits only for its original and dependencies
                barrier = _barrier_of_original(turn, call, barrier_at)
            else:
                barrier = max(
                    barriers.before(call), APPROVAL if all_held or call.state is State.PENDING_APPROVAL else CLEAR
                )
            problem = problems.cancelled(Code.BEHIND_UNKNOWN) if barrier == UNKNOWN else None
            for position in call.policy.get("after", ()):
                earlier, earlier_barrier = turn.calls[position], barrier_at.get(position, CLEAR)
                barrier = max(barrier, earlier_barrier)
                if earlier_barrier in (CLEAR, UNKNOWN) and (not earlier.went_well or earlier.mixed):
                    state = "only partly done" if earlier.mixed else earlier.state
                    problem = problems.dependency_failed(position, earlier.tool, state)
            if problem:
                turn.end(
                    call, State.CANCELLED, problems.leaving_original(problem) if call.duplicate_of else problem, now
                )
                cancelled = True
                continue
            if barrier == APPROVAL:
                held.add(call.position)
            elif barrier == CLEAR:
                if not call.duplicate_of:
                    turn.plan(call, _first_step(turn, call), now)
                barrier = BUSY
        barrier_at[call.position] = barrier
        barriers.add(call, barrier)
    return held, cancelled


def dependencies_met(turn: TurnRecord, call: CallRecord) -> bool:
    return all(turn.calls[each].went_well and not turn.calls[each].mixed for each in call.policy.get("after", ()))


def _barrier_of_original(turn: TurnRecord, call: CallRecord, barrier_at: dict[int, int]) -> int:
    if turn.repeats_own(call):
        return barrier_at.get(split_ref(call.duplicate_of or "")[1], CLEAR)
    return APPROVAL if call.state is State.PENDING_APPROVAL else CLEAR


def _first_step(turn: TurnRecord, call: CallRecord) -> Step:
    if call.policy.get("bulk"):
        return Step.ADMIT_PAGES if call.frozen else Step.LIST_ITEMS
    return Step.DRY_RUN if turn.dry_run and (call.writes or "approval_ttl" in call.policy) else Step.RUN


def in_order(calls: list[CallRecord]) -> Sequence[CallRecord]:
    """Return the calls in call order, except that each comes after the calls that it depends on."""
    if len(calls) == 1 or not any("after" in call.policy for call in calls):
        return calls
    return [calls[position] for position in run_order([call.policy.get("after", ()) for call in calls])]
