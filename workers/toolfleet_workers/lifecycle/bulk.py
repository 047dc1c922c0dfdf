"""A bulk call's result. It has no outcome of its own, and follows its items until none of them is unknown."""

from collections.abc import Sequence

import orjson

from toolfleet_contracts import Progress, State
from toolfleet_workers.lifecycle import paging, problems
from toolfleet_workers.lifecycle.paging import PageTurn
from toolfleet_workers.lifecycle.records import CALLED_OFF, CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step

#: Counting takes time, so a long list whose items keep settling is counted at most at this rate.
_ITEMS_A_SECOND = 20_000


def sum_up(turn: TurnRecord, call: CallRecord, progress: Progress | None, now: float, shown_bytes: int) -> None:
    """Gives a bulk call the result that its items' counts imply, or plans another look at them.

    progress: None if an item may be changing just now. Items that were never admitted count as cancelled.
    """
    if not progress:  # if that item stays as it is, nothing will wake this call
        turn.plan(call, Step.FOLLOW, now + max(0.1, (call.items or 0) / _ITEMS_A_SECOND))
    elif _take_counts(turn, call, progress, shown_bytes):
        turn.to_follow.append(call)
        _conclude(turn, call, progress, now)
        if call.unknown_items:
            turn.plan(call, Step.FOLLOW, now + (call.items or 0) / _ITEMS_A_SECOND)
    elif not progress.unknown:
        _conclude(turn, call, progress, now)
    else:
        turn.watch(call, turn.ref(call), call.settled_at or now - 0.5, now)


def wait_for_items(turn: TurnRecord, call: CallRecord, pages: Sequence[PageTurn], now: float) -> None:
    """Deals with a bulk call whose list is admitted, and that has these pages still open."""
    stop = turn.stop if turn.stop in CALLED_OFF else next((page.stop for page in pages if page.stop), None)
    if stop and any(paging.overrides(stop, page.stop) for page in pages):
        turn.plan(call, Step.ADMIT_PAGES, now)  # that step stops them
        return
    if call.state is State.RUNNING and all(page.ready for page in pages):
        turn.move(call, State.PENDING)
    turn.watch(call, turn.ref(call), call.settled_at or call.started_at or now, now)


def _take_counts(turn: TurnRecord, call: CallRecord, progress: Progress, shown_bytes: int) -> bool:
    """Writes the counts as the call's output, and returns whether they have changed."""
    summary = progress.model_dump(exclude={"remaining"}, exclude_none=True)
    summary["cancelled"] += progress.remaining
    call.mixed, call.unknown_items = 0 < progress.succeeded < (progress.total or 0), progress.unknown
    if call.mixed:
        summary["note"] = (
            "Only some items are known to have succeeded. Do not send this call again: that would repeat them."
        )
    if len(orjson.dumps(summary)) > shown_bytes:
        summary["failures"] = {code: {"count": cause.count} for code, cause in progress.failures.items()}
    before, call.output = call.output, orjson.dumps(summary).decode()
    turn.touch(call)
    return call.output != before


def _conclude(turn: TurnRecord, call: CallRecord, progress: Progress, now: float) -> None:
    if call.state not in (State.RUNNING, State.PENDING) and progress.unknown:
        return  # the model is told once more, when the last item is settled
    if call.state is State.SUCCEEDED:
        turn.unplan(call)
        turn.note(call, "items_settled")
        turn.new_results.append(call)
    elif progress.succeeded or not progress.total:
        turn.end(call, State.SUCCEEDED, None, now)
    elif progress.unknown:
        turn.end(call, State.UNKNOWN, problems.UNKNOWN, now, cause="items")
    elif turn.stop in CALLED_OFF:
        turn.end(call, State.CANCELLED, problems.cancelled(turn.stop), now)
    else:
        turn.end(call, State.FAILED, problems.ALL_ITEMS_FAILED, now)
