"""Deferred calls: their handler has started some work, and a completion, a poll or a timer ends them.

Where two reports disagree before the call has a final result, the one that says that it took effect wins.
"""

import zlib

from toolfleet_contracts import Code, NextStep, NotAllowed, State
from toolfleet_contracts.codes import Problem
from toolfleet_contracts.states import FINAL, NO_EFFECT, WAITING
from toolfleet_workers.lifecycle import problems, results
from toolfleet_workers.lifecycle.attempts import HARMLESS, AttemptOutcome, AttemptResult, Started
from toolfleet_workers.lifecycle.call_fields import Deferral
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step

SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 600.0
#: How long a call whose time has run out waits for its last poll.
LAST_POLL_SECONDS = 10.0
CANCEL_TRIES = 4
_GROWTH = 1.5


def begin(turn: TurnRecord, call: CallRecord, started: Started, now: float, backoff: float) -> None:
    """Makes a call wait for the work that its handler has started. One that is already unknown stays so meanwhile."""
    if awaits_receipt(call):  # it has come
        results.succeed(turn, call, AttemptResult(AttemptOutcome.SUCCEEDED), now, by="completion")
        return
    batch, call.job, call.stopped_at, call.batch = call.batch, started.job, None, None
    call.deferral = deferral = Deferral(until=now + started.within)
    if started.can_poll:
        deferral["pause"] = 2 * backoff if started.poll_after is None else started.poll_after
    if started.can_cancel:
        deferral["cancels"] = CANCEL_TRIES
    if call.state is State.UNKNOWN:
        turn.note(call, "deferred")
        if started.can_poll:
            _plan_poll(turn, call, now)
    else:
        call.message = started.note
        turn.move(call, State.PENDING, request_id=call.request_id, batch=batch)
        _plan_poll(turn, call, now)


def complete(turn: TurnRecord, call: CallRecord, result: AttemptResult, now: float, by: str) -> None:
    """Applies a report of how the work ended, whenever it comes."""
    succeeded = result.outcome is AttemptOutcome.SUCCEEDED
    if call.duplicate_of or not call.started_at or call.policy.get("bulk") or call.state is State.PENDING_APPROVAL:
        raise NotAllowed("This call has started no work that could end.")
    if call.state in FINAL:
        # A read that has failed never claimed that its work would not end.
        if (call.writes and call.state in NO_EFFECT) if succeeded else call.state is State.SUCCEEDED:
            results.contradict(turn, call, by=by, code=result.problem and result.problem.code)
    elif call.state is State.RUNNING or (call.state in WAITING and call.batch):
        _keep_for_later(turn, call, result, by)
    elif succeeded and "receipt" in call.policy and not call.deferral and call.step:
        _keep_for_later(turn, call, result, by)  # its transaction may not have committed
    elif succeeded:
        results.succeed(turn, call, result, now, by=by)
    else:
        turn.end(call, State.FAILED, result.problem, now, by=by)


def awaits_receipt(call: CallRecord) -> bool:
    """Whether a transactional call's work upstream has succeeded, and its own changes are yet to be committed."""
    if call.output is None or "receipt" not in call.policy or call.deferral:
        return False
    return call.code is None or call.state is State.UNKNOWN  # else a failure has been reported too


def end_as_completed(turn: TurnRecord, call: CallRecord, result: AttemptResult, now: float) -> None:
    """Ends a call whose work was reported to have ended while the attempt that gave `result` still ran."""
    returned, refused = result.outcome is AttemptOutcome.SUCCEEDED, result.outcome is AttemptOutcome.FAILED
    if returned or call.output is not None:
        # After an attempt in doubt, the output may be that attempt's own, and a refusal to repeat it no contradiction.
        by = "late_result" if call.uncertain_attempts else "completion"
        refused = refused or (result.outcome in HARMLESS and "receipt" in call.policy)
        disagree = call.code is not None or (refused and not call.uncertain_attempts)
        results.succeed(turn, call, result if call.output is None else AttemptResult(result.outcome), now, by=by)
        if disagree:
            results.contradict(turn, call, by="completion")
    else:
        problem = Problem(call.code or "", call.message or "", NextStep(call.next_step or NextStep.DO_NOT_RETRY))
        turn.end(call, State.FAILED, problem, now, by="completion")


def polled(turn: TurnRecord, call: CallRecord, result: AttemptResult, now: float) -> None:
    """An output, a `ToolError` or `Unknown` ends the call. Whatever else a poll does says nothing about its work."""
    assert call.deferral is not None
    if result.outcome in (AttemptOutcome.SUCCEEDED, AttemptOutcome.FAILED):
        complete(turn, call, result, now, "poll")
    elif result.outcome is AttemptOutcome.UNANSWERED and result.problem:
        _run_out(turn, call, now, result.problem)
    elif result.outcome is AttemptOutcome.NOT_ENTERED:
        turn.plan(call, Step.POLL, now)
    elif now >= call.deferral["until"] or call.deferral.get("last_poll"):
        _run_out(turn, call, now)
    else:
        started, pause = result.started, min(call.deferral.get("pause", 0) * _GROWTH, LONGEST_PAUSE)
        asked = started.poll_after if started else result.after
        call.deferral["pause"] = pause if asked is None else asked
        call.job = (started and started.job) or call.job
        if started and started.note and call.state is State.PENDING:
            call.message = started.note
        _plan_poll(turn, call, now)


def stop(turn: TurnRecord, call: CallRecord, reason: str, now: float) -> None:
    """Calls off a pending call whose turn has stopped, if that is wanted and can be done."""
    if not call.deferral or reason not in (Code.CANCELLED, Code.QUORUM_ENDED):
        return
    if not call.deferral.get("cancels"):
        if not call.writes:
            turn.end(call, State.CANCELLED, problems.cancelled(reason), now)
    elif call.step is not Step.CANCEL:
        turn.plan(call, Step.CANCEL, now)


def cancelled(turn: TurnRecord, call: CallRecord, result: AttemptResult, now: float, backoff: float) -> None:
    """Applies the result of the `cancel` hook. Unless that has succeeded, the work may still end either way."""
    assert call.deferral is not None
    outcome = result.outcome
    if outcome is AttemptOutcome.SUCCEEDED:
        turn.end(call, State.CANCELLED, problems.cancelled(turn.stop or Code.CANCELLED), now, by="cancel")
        return
    left = call.deferral.get("cancels", 1) - (outcome is not AttemptOutcome.NOT_ENTERED)
    call.deferral["cancels"] = left = 0 if outcome is AttemptOutcome.FAILED else left
    if left:
        turn.plan(call, Step.CANCEL, now + (result.after or backoff * 2 ** (CANCEL_TRIES - left - 1)))
    else:
        turn.note(call, "not_cancelled", error=result.error)
        _plan_poll(turn, call, now)


def expire(turn: TurnRecord, call: CallRecord, now: float) -> None:
    """Deals with a pending call whose time has run out. It may have ended unseen, so it is polled once more."""
    assert call.deferral is not None
    if "pause" not in call.deferral or call.deferral.get("last_poll"):
        _run_out(turn, call, now)
        return
    call.deferral |= {"until": now + LAST_POLL_SECONDS, "last_poll": True}
    if call.token:
        turn.touch(call)
    else:
        turn.plan(call, Step.POLL, now)


def do_without_hooks(turn: TurnRecord, call: CallRecord) -> None:
    """Leaves a call to its completion or its timer, because no worker can poll or cancel it."""
    assert call.deferral is not None
    call.deferral = Deferral(until=call.deferral["until"])
    turn.unplan(call)


def _keep_for_later(turn: TurnRecord, call: CallRecord, result: AttemptResult, by: str) -> None:
    """The handler may yet do more, so the call ends only with its attempt. See `end_as_completed`."""
    if result.problem and call.code is None:
        call.code, call.message, call.next_step = result.problem
        turn.note(call, "completed", by=by, code=call.code)
    elif not result.problem and call.output is None:
        results.keep_output(turn, call, result)
        turn.note(call, "completed", by=by)


def _plan_poll(turn: TurnRecord, call: CallRecord, now: float) -> None:
    assert call.deferral is not None
    if (pause := call.deferral.get("pause")) is None:
        turn.unplan(call)
        return
    call.deferral["pause"] = pause = max(pause, SHORTEST_PAUSE)
    jitter = zlib.crc32(turn.ref(call).encode()) / 2**32 / 10
    turn.plan(call, Step.POLL, min(now + pause * (1 + jitter), call.deferral["until"]))


def _run_out(turn: TurnRecord, call: CallRecord, now: float, why: Problem = problems.NOT_FINISHED) -> None:
    if call.state is State.UNKNOWN:
        turn.unplan(call)
        results.plan_read_back(turn, call, now)
    elif call.writes:
        call.uncertain_attempts += 1
        results.end_unknown(turn, call, why.code, now)
    else:
        turn.end(call, State.FAILED, why, now)
