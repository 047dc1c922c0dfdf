"""Duplicates: calls that repeat an earlier call, their original.

A duplicate never runs. It takes its result from its original, so it succeeds only if the original does.
"""

import math
from collections.abc import Mapping

from toolfleet_contracts import Code, NextStep, Outcome, State
from toolfleet_contracts.codes import Problem
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.results import Undo
from toolfleet_contracts.states import FINAL, UNDECIDED
from toolfleet_workers.lifecycle import order, problems
from toolfleet_workers.lifecycle.barriers import in_order
from toolfleet_workers.lifecycle.records import CALLED_OFF, FORGOTTEN, CallRecord, TurnRecord
from toolfleet_workers.lifecycle.standing import standing_of
from toolfleet_workers.lifecycle.steps import Step

#: The least time after which a duplicate that is sure to be woken looks at its original anyway.
_BACKSTOP = 600.0


def recognise(turn: TurnRecord, owners: Mapping[str, tuple[TurnRecord, CallRecord]], now: float) -> None:
    """Find the duplicates in a new turn, and link each to its original.

    `owners` maps each key to the turn and the call that hold it.
    """
    writes = _Writes()
    #: For each key, the place in run order and the record of the last call that does not repeat one in this turn.
    latest: dict[str, tuple[int, CallRecord]] = {}
    for place, call in enumerate(in_order(turn.calls)):
        if not call.key:
            continue
        since, earlier = latest.get(call.key, (-1, None))
        owner, declared = owners.get(call.key), "key_ttl" in call.policy
        # After a different write to the same thing, the same call is a new action, as in on, off, on.
        is_new = earlier is not None and not declared and writes.last_that_may_touch(call) > since
        if owner and owner[0] is not turn and not is_new and (earlier is None or earlier.duplicate_of or declared):
            if not (declared or turn.parent) and writes.has_one_that_counters(call):
                turn.end(call, State.REJECTED, problems.STILL_OPEN, now, original=owner[0].ref(owner[1]))
                call.key = None
                continue
            latest[call.key] = (place, call)
            _join(turn, call, *owner, now)
        elif earlier and not is_new and "repeatable" not in call.policy:
            _join(turn, call, turn, earlier, now)
        else:
            latest[call.key] = (place, call)
            writes.add(place, call)
            if turn.dry_run:
                call.key = None


class _Writes:
    """The writes of a turn that will run, so far."""

    def __init__(self) -> None:
        self._last = -1
        self._last_on: dict[str | None, int] = {}
        self._tools: set[tuple[str, str | None]] = set()

    def add(self, place: int, call: CallRecord) -> None:
        resource = call.policy.get("resource")
        self._last = self._last_on[resource] = place
        self._tools.add((call.tool, resource))

    def last_that_may_touch(self, call: CallRecord) -> int:
        if resource := call.policy.get("resource"):
            return max(self._last_on.get(resource, -1), self._last_on.get(None, -1))
        return self._last

    def has_one_that_counters(self, call: CallRecord) -> bool:
        """Whether one of the writes might reverse this call, so that an earlier turn's call cannot stand in for it.

        That is a write to the same resource or, if the call names none, a write by the same tool.
        """
        resource = call.policy.get("resource")
        return resource in self._last_on if resource else (call.tool, None) in self._tools


def _join(turn: TurnRecord, call: CallRecord, original_turn: TurnRecord, original: CallRecord, now: float) -> None:
    """Make the call a duplicate of the original, or reject it if their actors or their arguments differ."""
    if original is FORGOTTEN[1]:
        call.key = None
        turn.end(call, State.REJECTED, problems.KEY_OF_FORGOTTEN, now)
        return
    if original_turn.actor_id != turn.actor_id:
        problem = problems.key_of_another_actor(original.state is State.SUCCEEDED and not _may_be_undone(original_turn))
    elif call.digest != original.digest:
        problem = problems.KEY_CONFLICT if original.digest else problems.KEY_OF_ERASED
    else:
        call.duplicate_of = original_turn.ref(original)
        turn.note(call, "duplicate", original=call.duplicate_of)
        turn.plan(call, Step.FOLLOW, now)
        return
    call.key = None
    turn.end(call, State.REJECTED, problem, now, original=original_turn.ref(original))


def share_wait(turn: TurnRecord, call: CallRecord, original: CallRecord) -> None:
    """A duplicate of another turn's call is pending or awaits approval for as long as that call does."""
    waits = next((state for state in (original.state, original.reported) if state in UNDECIDED), State.REQUESTED)
    if call.state is not waits and (call.state is State.REQUESTED or call.state in UNDECIDED):
        turn.move(call, waits)
    # Its result says whether it is the actor or an approver that the original waits for.
    if (confirmed := original.policy.get("confirmed", True)) != call.policy.get("confirmed", True):
        call.policy["confirmed"] = confirmed
        turn.amend(call)


def follow(
    turn: TurnRecord,
    call: CallRecord,
    original_turn: TurnRecord,
    original: CallRecord,
    now: float,
    patience: float,
    is_still: bool = False,
) -> None:
    """Bring a duplicate up to date with its original, and plan another check if it needs one.

    `patience` is how many seconds it waits for an original that has started, before it reports `unknown`.
    `is_still` says that the original cannot change before this check commits, so its next change wakes this call.
    """
    if original is FORGOTTEN[1]:
        _end_without_original(turn, call, now)
        return
    if original.versions and original.key and call.key != original.key:  # an approver's edit has changed it
        call.key = original.key
        turn.amend(call)
    # The time that an original is pending does not count: it may be verified afterwards, or its turn may still run.
    since = max(turn.created_at, (original.settled_at if original.deferral else original.started_at) or now)
    if original_turn.identity != turn.identity:
        _follow_other_turn(turn, call, original_turn, original, now, impatient=now - since >= patience)
    if call.state not in FINAL and is_still and (original.untouched or original.state is State.PENDING):
        patience = math.inf if original.reported else patience  # one that has no result yet may start unseen
        turn.plan(call, Step.FOLLOW, now + min(patience, max(_BACKSTOP, now - turn.created_at)), waits_for=call.key)
    elif call.state not in FINAL or call.unknown_items:
        changes = (original.started_at, original.settled_at, original.due_at)
        turn.watch(call, call.key, max([turn.created_at, *(at for at in changes if at and at <= now)]), now)
        if call.due_at and now < since + patience < call.due_at:
            call.due_at = since + patience


def follow_within(turn: TurnRecord, now: float) -> None:
    """Bring up to date the duplicates whose originals are in the same turn."""
    for call in standing_of(turn).stale_repeats:
        if original := turn.own_original(call):
            _follow_own(turn, call, original, now)
            standing_of(turn)  # another duplicate may depend on this one


def _follow_own(turn: TurnRecord, call: CallRecord, original: CallRecord, now: float) -> None:
    if call.state is State.SUCCEEDED:
        _follow_success(turn, call, original, original.undo)
    elif call.state in FINAL:
        return
    elif not order.dependencies_met(turn, call):
        if turn.stop:
            _cancel(turn, call, problems.cancelled(turn.stop), now)
    elif original.state in FINAL:
        _mirror(turn, call, original, now)
        call.undo = original.undo
    elif original.in_doubt and call.state is not State.UNKNOWN:
        turn.end(call, State.UNKNOWN, problems.UNKNOWN, now, cause="duplicate")
    elif call.state is State.PENDING_APPROVAL and original.state is not State.PENDING_APPROVAL:
        turn.move(call, State.REQUESTED)


def _follow_other_turn(
    turn: TurnRecord, call: CallRecord, original_turn: TurnRecord, original: CallRecord, now: float, impatient: bool
) -> None:
    may_end, deferred = order.dependencies_met(turn, call), original.state is State.PENDING
    settled = original.state in FINAL and not (original.state is State.SUCCEEDED and _may_be_undone(original_turn))
    if call.state is State.SUCCEEDED:
        _follow_success(turn, call, original, None)
    elif original_turn.actor_id != turn.actor_id:  # only older versions made duplicates across actors
        call.duplicate_of = None
        turn.end(call, State.REJECTED, problems.key_of_another_actor(settled and original.went_well), now)
    elif original.undo == "done":
        turn.end(call, State.CANCELLED, problems.ORIGINAL_UNDONE, now)
        call.undo = "done"
    elif may_end and settled and original.undo != "unknown":
        _mirror(turn, call, original, now)
        if original_turn.has_purged(original):
            call.message = problems.PURGED
    elif call.state is State.UNKNOWN:
        return
    elif turn.stop and (original.untouched or not may_end or (deferred and turn.stop == Code.CANCELLED)):
        _cancel(turn, call, problems.cancelled(turn.stop), now)
    elif original.untouched and _cannot_wait(turn, original):
        _cancel(turn, call, problems.ORIGINAL_WAITING, now)
    elif may_end and (
        original.in_doubt
        or original.undo == "unknown"
        or (not deferred and (turn.stop in CALLED_OFF or (impatient and not original.untouched)))
    ):
        turn.end(call, State.UNKNOWN, problems.UNKNOWN, now, cause="duplicate")
    else:
        share_wait(turn, call, original)


def _end_without_original(turn: TurnRecord, call: CallRecord, now: float) -> None:
    if call.state in FINAL:
        call.unknown_items = 0
        turn.unplan(call)
    else:
        turn.end(call, State.CANCELLED, problems.KEY_OF_FORGOTTEN, now)


def _may_be_undone(turn: TurnRecord) -> bool:
    return turn.outcome is Outcome.PENDING and Merge.parse(turn.merge).atomic


def _cannot_wait(turn: TurnRecord, original: CallRecord) -> bool:
    """Whether a duplicate in this turn must be cancelled rather than wait for an original that has not started."""
    if turn.parent:  # the original may be queued behind this item's own bulk call, which would deadlock
        return original.step is None
    # Reporting an all_or_nothing turn as pending would show successes that may yet be undone.
    started = any(not call.duplicate_of and (call.step or call.attempts) for call in turn.calls)
    return started and original.reported is State.PENDING_APPROVAL and Merge.parse(turn.merge).atomic


def _cancel(turn: TurnRecord, call: CallRecord, problem: Problem, now: float) -> None:
    turn.end(call, State.CANCELLED, problems.leaving_original(problem), now)


def _mirror(turn: TurnRecord, call: CallRecord, original: CallRecord, now: float) -> None:
    """End the duplicate with its original's result."""
    problem = None
    if original.code:
        message = (
            f"That call's result was: {original.message}" if original.state is State.CANCELLED else original.message
        )
        problem = Problem(original.code, message or "", NextStep(original.next_step or NextStep.DO_NOT_RETRY))
    turn.end(call, original.state, problem, now)
    _copy_output(call, original)


def _follow_success(turn: TurnRecord, call: CallRecord, original: CallRecord, undo: Undo | None) -> None:
    """Copy to a succeeded duplicate what can still change: an undo, or a bulk call's unknown items being resolved."""
    if (call.undo, call.unknown_items) != (undo, original.unknown_items):
        call.undo = undo
        _copy_output(call, original)
        turn.touch(call)
        if not call.unknown_items:
            turn.note(call, "followed")
            turn.unplan(call)
            turn.new_results.append(call)


def _copy_output(call: CallRecord, original: CallRecord) -> None:
    call.output, call.truncated, call.images = original.output, original.truncated, original.images
    call.contradicted, call.versions = original.contradicted, original.versions
    if original.truncated and not original.code:
        call.message = original.message
    call.request_id, call.mixed, call.unknown_items = original.request_id, original.mixed, original.unknown_items
