"""A call that repeats an earlier one, its original. It never runs, and it is done only if its original is."""

from collections.abc import Mapping

from toolfleet_contracts import NextStep, Outcome, State
from toolfleet_contracts.codes import Problem
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.results import Undo
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle import order, problems
from toolfleet_workers.lifecycle.records import CALLED_OFF, CallRecord, Step, TurnRecord


def recognise(turn: TurnRecord, owners: Mapping[str, tuple[TurnRecord, CallRecord]], now: float) -> None:
    """Join a new turn's repeats to their originals. `owners` has the call that holds each key."""
    writes = _Writes()
    #: By key, the last call that has it and is not a repeat within the turn, and its place.
    latest: dict[str, tuple[int, CallRecord]] = {}
    for place, call in enumerate(order.in_order(turn.calls)):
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
        """Whether one has the call's resource or its tool, so that an earlier turn's call cannot stand for it."""
        resource = call.policy.get("resource")
        return resource in self._last_on if resource else (call.tool, None) in self._tools


def _join(turn: TurnRecord, call: CallRecord, first_turn: TurnRecord, first: CallRecord, now: float) -> None:
    if first_turn.actor_id != turn.actor_id:
        problem = problems.key_of_another_actor(first.state is State.SUCCEEDED and not _may_be_undone(first_turn))
    elif call.digest != first.digest:
        problem = problems.KEY_CONFLICT if first.digest else problems.KEY_OF_ERASED
    else:
        call.duplicate_of = first_turn.ref(first)
        turn.note(call, "duplicate", original=call.duplicate_of)
        turn.plan(call, Step.JOIN, now)
        return
    call.key = None
    turn.end(call, State.REJECTED, problem, now, original=first_turn.ref(first))


def share_approval(turn: TurnRecord, call: CallRecord, first: CallRecord) -> None:
    """A duplicate of another turn's call awaits approval for as long as that call does."""
    if State.PENDING_APPROVAL in (first.state, first.reported):
        if call.state is State.REQUESTED:
            turn.move(call, State.PENDING_APPROVAL)
    elif call.state is State.PENDING_APPROVAL:
        turn.move(call, State.REQUESTED)


def follow(
    turn: TurnRecord, call: CallRecord, first_turn: TurnRecord, first: CallRecord, now: float, patience: float
) -> None:
    """Bring a duplicate up to date with its original, and plan its next look if it needs one.

    patience: the seconds for which it waits for an original that has started.
    """
    since = max(turn.created_at, first.started_at or now)
    if first_turn.identity != turn.identity:
        _follow_other_turn(turn, call, first_turn, first, now, impatient=now - since >= patience)
    if call.state not in FINAL or call.unknown_items:
        turn.watch(call, call.key, turn.created_at, now)
        if call.due_at and now < since + patience < call.due_at:
            call.due_at = since + patience


def follow_within(turn: TurnRecord, now: float) -> None:
    """Bring up to date the duplicates whose originals are in the same turn."""
    for call in order.in_order(turn.calls):
        if not turn.repeats_own(call):
            continue
        first = turn.calls[split_ref(call.duplicate_of or "")[1]]
        if call.state is State.SUCCEEDED:
            _follow_success(turn, call, first, first.undo)
        elif call.state in FINAL:
            continue
        elif not order.dependencies_met(turn, call):
            if turn.stop:
                _cancel(turn, call, problems.cancelled(turn.stop), now)
        elif first.state in FINAL:
            _mirror(turn, call, first, now)
            call.undo = first.undo
        elif first.in_doubt and call.state is not State.UNKNOWN:
            turn.end(call, State.UNKNOWN, problems.UNKNOWN, now, cause="duplicate")
        elif call.state is State.PENDING_APPROVAL and first.state is not State.PENDING_APPROVAL:
            turn.move(call, State.REQUESTED)


def _follow_other_turn(
    turn: TurnRecord, call: CallRecord, first_turn: TurnRecord, first: CallRecord, now: float, impatient: bool
) -> None:
    may_end = order.dependencies_met(turn, call)
    settled = first.state in FINAL and not (first.state is State.SUCCEEDED and _may_be_undone(first_turn))
    if call.state is State.SUCCEEDED:
        _follow_success(turn, call, first, None)
    elif first_turn.actor_id != turn.actor_id:  # a ledger may hold such duplicates, though none is made
        call.duplicate_of = None
        turn.end(call, State.REJECTED, problems.key_of_another_actor(settled and first.went_well), now)
    elif first.undo == "done":
        turn.end(call, State.CANCELLED, problems.ORIGINAL_UNDONE, now)
        call.undo = "done"
    elif may_end and settled and first.undo != "unknown":
        _mirror(turn, call, first, now)
    elif call.state is State.UNKNOWN:
        return
    elif turn.stop and (first.untouched or not may_end):
        _cancel(turn, call, problems.cancelled(turn.stop), now)
    elif first.untouched and _cannot_wait(turn, first):
        _cancel(turn, call, problems.ORIGINAL_WAITING, now)
    elif may_end and (
        first.in_doubt or first.undo == "unknown" or turn.stop in CALLED_OFF or (impatient and not first.untouched)
    ):
        turn.end(call, State.UNKNOWN, problems.UNKNOWN, now, cause="duplicate")
    else:
        share_approval(turn, call, first)


def _may_be_undone(turn: TurnRecord) -> bool:
    return turn.outcome is Outcome.PENDING and Merge.parse(turn.merge).atomic


def _cannot_wait(turn: TurnRecord, first: CallRecord) -> bool:
    if turn.parent:  # an original that waits for its place in its turn may be waiting for this item's bulk call
        return first.step is None
    # Reporting an all_or_nothing turn as pending would show successes that may yet be undone.
    started = any(not call.duplicate_of and (call.step or call.attempts) for call in turn.calls)
    return started and first.reported is State.PENDING_APPROVAL and Merge.parse(turn.merge).atomic


def _cancel(turn: TurnRecord, call: CallRecord, problem: Problem, now: float) -> None:
    turn.end(call, State.CANCELLED, problems.leaving_original(problem), now)


def _mirror(turn: TurnRecord, call: CallRecord, first: CallRecord, now: float) -> None:
    problem = None
    if first.code:
        message = f"That call's result was: {first.message}" if first.state is State.CANCELLED else first.message
        problem = Problem(first.code, message or "", NextStep(first.next_step or NextStep.DO_NOT_RETRY))
    turn.end(call, first.state, problem, now)
    _copy_output(call, first)


def _follow_success(turn: TurnRecord, call: CallRecord, first: CallRecord, undo: Undo | None) -> None:
    """What can still change after a success: it is undone, or a bulk call's unknown items are settled."""
    if (call.undo, call.unknown_items) != (undo, first.unknown_items):
        call.undo = undo
        _copy_output(call, first)
        turn.touch(call)
        if not call.unknown_items:
            turn.unplan(call)
            turn.new_results.append(call)


def _copy_output(call: CallRecord, first: CallRecord) -> None:
    call.output, call.truncated, call.images = first.output, first.truncated, first.images
    call.request_id, call.mixed, call.unknown_items = first.request_id, first.mixed, first.unknown_items
