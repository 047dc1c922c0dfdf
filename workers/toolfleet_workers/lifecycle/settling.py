"""Starting a claimed step, and what its ending means for the call.

The rule behind every branch: once an attempt is in doubt, a call that changes things can end only
`succeeded` or `unknown`, unless something proves that the attempt changed nothing.
"""

import zlib
from dataclasses import dataclass

from toolfleet_contracts import Code, Effect, State
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.results import Undo
from toolfleet_contracts.states import FINAL, NO_EFFECT, WAITING
from toolfleet_workers.lifecycle import approval, problems
from toolfleet_workers.lifecycle.advance import doubt
from toolfleet_workers.lifecycle.endings import HARMLESS, Ending, How
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord

#: A call is given up when it has been on this many workers that died.
MAX_LOSSES = 4
MAX_READ_BACKS = 12
LONGEST_BACKOFF = 60.0
GATHER_BACKSTOP = 1.0


@dataclass(slots=True)
class Ticket:
    """Which claim an ending belongs to."""

    token: str
    step: Step
    attempt: int
    claimed_at: float


def start(turn: TurnRecord, call: CallRecord, token: str, worker: str, now: float) -> Ticket:
    assert call.step is not None
    call.token, call.worker = token, worker
    call.due_at = call.waits_for = None
    turn.touch(call)
    if call.state in WAITING:
        call.attempts += call.step is not Step.GATHER
        call.started_at = call.started_at or now
        call.astray = call.astray or (call.doubts > 0 and call.stopped_at is None)
        call.last_token, call.stopped_at = token, None
        turn.move(call, State.RUNNING, attempt=call.attempts, worker=worker)
    elif call.step is Step.UNDO:
        turn.note(call, "undo_started", worker=worker)
    return Ticket(token, call.step, call.attempts, now)


def settle(turn: TurnRecord, call: CallRecord, ticket: Ticket, ending: Ending, now: float, backoff: float) -> None:
    """Safe to apply twice, as happens when a commit succeeds and reports an error."""
    if call.token != ticket.token:
        _late(turn, call, ticket, ending, now)
    elif ending.approval:
        call.attempts -= ticket.step is not Step.GATHER
        approval.request_late(turn, call, ending.approval, now)
    elif ticket.step is Step.READ_BACK:
        _read_back(turn, call, ticket, ending, now, backoff)
    elif ticket.step is Step.UNDO:
        _undo(turn, call, ending, now, backoff)
    elif ticket.step is Step.GATHER:
        _gather(turn, call, ending, now)
    else:
        _attempt(turn, call, ticket, ending, now, backoff)


def _attempt(turn: TurnRecord, call: CallRecord, ticket: Ticket, ending: Ending, now: float, backoff: float) -> None:
    how = ending.how
    call.request_id = ending.request_id or call.request_id
    call.stopped_at = None if how in (How.TIMED_OUT, How.LOST) else now
    if how is How.SUCCEEDED:
        _succeed(turn, call, ending, now, request_id=ending.request_id)
    elif call.output is not None:
        turn.end(call, State.SUCCEEDED, None, now, by="late_result")
    elif how is How.REHEARSED:
        _keep_output(turn, call, ending)
        turn.end(call, State.CANCELLED, problems.rehearsed("approval_ttl" in call.terms), now)
    elif how is How.FROZEN:
        call.frozen, call.items, call.preview = ticket.token, ending.items, ending.preview
        turn.unplan(call)
        if "approval_ttl" in call.terms and call.items:
            approval.request(turn, call, now)
        else:
            turn.move(call, State.REQUESTED, items=call.items)
    elif how is How.NOT_ENTERED:
        call.attempts -= 1
        _again(turn, call, ticket.step, ending, now)
    else:
        _setback(turn, call, ticket.step, ending, now, backoff)


def _setback(turn: TurnRecord, call: CallRecord, step: Step, ending: Ending, now: float, backoff: float) -> None:
    how, problem = ending.how, ending.problem or problems.CRASHED
    writes = call.writes and step is Step.RUN
    if writes and how not in HARMLESS:
        if call.batch and not call.doubts:
            call.retries = 0  # from here on, the batch's members spend their budgets in step
        call.doubts += 1
        call.checked = call.checked or how is not How.LOST
        repeatable = call.effect is Effect.IDEMPOTENT and how is not How.UNANSWERED
    elif how is How.RETRY:
        # An item in doubt may be sent again only in the batch that it was in.
        repeatable = not (call.doubts and ending.alone)
    else:
        repeatable = how in (How.TIMED_OUT, How.LOST, How.UNANSWERED) or ending.transient
    call.losses += how is How.LOST
    if repeatable and _spend(call, how):
        _again(turn, call, step, ending, now + _pause(turn, call, ending, backoff))
    elif call.doubts:
        doubt(turn, call, problem.code, now, error=ending.error, request_id=ending.request_id)
    else:
        state = State.REJECTED if how is How.REFUSED else State.FAILED
        turn.end(call, state, problem, now, error=ending.error, request_id=ending.request_id)
    if ending.traceback and call.message:
        call.message += f"\n{ending.traceback}"


def _spend(call: CallRecord, how: How) -> bool:
    """Whether the budget allows another try. A lost worker is seldom the call's fault, so it costs no retry."""
    budget = call.terms.get("retries", 0)
    if how is How.LOST:
        return budget > 0 and call.losses < MAX_LOSSES
    call.retries += 1
    return call.retries <= budget


def _pause(turn: TurnRecord, call: CallRecord, ending: Ending, backoff: float) -> float:
    if ending.how is How.LOST:
        return 0.0
    if ending.after is not None:
        return ending.after
    # The jitter comes from the batch, if there is one, so that its members fall due together.
    jitter = zlib.crc32(f"{call.batch or turn.ref(call)}/{call.retries}".encode()) / 2**32
    return min(backoff * 2.0 ** min(call.retries - 1, 30), LONGEST_BACKOFF) * (0.5 + jitter / 2)


def _again(turn: TurnRecord, call: CallRecord, step: Step, ending: Ending, at: float) -> None:
    if not call.doubts:
        call.batch = None
    state = State.APPROVED if call.approver else State.REQUESTED
    turn.move(call, state, after=ending.how.value, error=ending.error, request_id=ending.request_id)
    turn.plan(call, step, at)


def _succeed(turn: TurnRecord, call: CallRecord, ending: Ending, now: float, **detail: object) -> None:
    _keep_output(turn, call, ending)
    call.request_id = ending.request_id or call.request_id
    call.evidence = ending.evidence
    turn.end(call, State.SUCCEEDED, None, now, **detail)
    if call.terms.get("read_back") and "by" not in detail:
        turn.note(call, "read_back", found=ending.evidence is not None, error=ending.error)


def _keep_output(turn: TurnRecord, call: CallRecord, ending: Ending) -> None:
    if output := ending.output:
        call.output, call.truncated, call.images = (
            output.shown,
            bool(output.whole),
            list(output.images) or None,
        )
        if output.unmasked and Merge.parse(turn.merge).atomic:
            call.unmasked = output.unmasked
        if output.whole:
            turn.whole_outputs[call.position] = output.whole


def _late(turn: TurnRecord, call: CallRecord, ticket: Ticket, ending: Ending, now: float) -> None:
    """The claim was closed without this ending: by a timeout, a lost lease or a cancellation."""
    how = ending.how
    if ticket.step is Step.UNDO and how is How.SUCCEEDED:
        if call.undo == "unknown":
            _undone(turn, call, "done", ending)
        elif call.undo == "failed":  # as a person said, too soon
            turn.note(call, "contradicted", step="undo")
    if ticket.step is not Step.RUN or how in (How.TIMED_OUT, How.LOST):
        return
    if how is How.SUCCEEDED:
        if call.state is State.UNKNOWN or (call.state in WAITING and not call.batch):
            _succeed(turn, call, ending, now, by="late_result", attempt=ticket.attempt)
        elif call.writes and call.state is State.RUNNING and not call.batch:
            _keep_output(turn, call, ending)  # it stands, whatever the attempt that now runs comes to
            turn.note(call, "late_success", attempt=ticket.attempt, request_id=ending.request_id)
        elif call.writes and call.state in NO_EFFECT:
            turn.note(call, "contradicted", attempt=ticket.attempt, request_id=ending.request_id)
    elif call.doubts and call.state not in FINAL and ticket.token == call.last_token and call.stopped_at is None:
        call.stopped_at = now
        call.request_id = ending.request_id or call.request_id
        if how in HARMLESS and call.doubts == 1 and call.state is State.UNKNOWN:
            problem = ending.problem if how in (How.FAILED, How.REFUSED) else problems.NOT_APPLIED
            turn.end(call, State.FAILED, problem, now, by="late_result", attempt=ticket.attempt)
            return
        turn.note(call, "handler_stopped", attempt=ticket.attempt, error=ending.error)
        if call.step is None and call.terms.get("read_back"):
            turn.plan(call, Step.READ_BACK, now)


def _landed_by(call: CallRecord) -> float | None:
    """When the write must have shown, if it happened.

    A lost worker may be only paused, and a thread outlives its timeout, so this takes word from
    every attempt in doubt that it has stopped.
    """
    if call.stopped_at is None or call.astray or "lands_within" not in call.terms:
        return None
    return call.stopped_at + call.terms["lands_within"]


def _read_back(turn: TurnRecord, call: CallRecord, ticket: Ticket, ending: Ending, now: float, backoff: float) -> None:
    if ending.how is How.NOT_ENTERED:
        turn.plan(call, Step.READ_BACK, now)
        return
    if ending.how is How.SUCCEEDED:
        _succeed(turn, call, ending, now, by="read_back")
        return
    call.read_backs += 1
    absent, landed_by = ending.how is How.NOT_FOUND, _landed_by(call)
    turn.note(call, "read_back", found=False if absent else None, error=ending.error)
    if absent and landed_by is not None and ticket.claimed_at >= landed_by:
        turn.end(call, State.FAILED, problems.NOT_APPLIED, now, by="read_back")
    elif call.read_backs < MAX_READ_BACKS:
        at = now + backoff * 2**call.read_backs
        turn.plan(call, Step.READ_BACK, min(at, max(now, landed_by)) if absent and landed_by else at)
    elif absent and landed_by is not None:
        turn.plan(call, Step.READ_BACK, landed_by)
    else:
        turn.unplan(call)


def _undo(turn: TurnRecord, call: CallRecord, ending: Ending, now: float, backoff: float) -> None:
    how = ending.how
    if how is How.SUCCEEDED:
        _undone(turn, call, "done", ending)
    elif how is How.NOT_ENTERED:
        turn.plan(call, Step.UNDO, now)
    else:
        call.doubts += how not in HARMLESS
        call.losses += how is How.LOST
        repeatable = how is How.RETRY or (how not in HARMLESS and call.effect is Effect.IDEMPOTENT)
        if repeatable and _spend(call, how):
            turn.note(call, "undo_retried", after=how.value, error=ending.error)
            turn.plan(call, Step.UNDO, now + _pause(turn, call, ending, backoff))
        else:
            _undone(turn, call, "unknown" if call.doubts else "failed", ending)


def _undone(turn: TurnRecord, call: CallRecord, undo: Undo, ending: Ending) -> None:
    turn.undone(call, undo, code=ending.problem and ending.problem.code, error=ending.error)


def _gather(turn: TurnRecord, call: CallRecord, ending: Ending, now: float) -> None:
    """Gathering keeps no state of its own, so after any mishap it simply starts again."""
    if ending.how is How.REFUSED:
        turn.end(call, State.REJECTED, ending.problem, now)
    elif ending.problem and ending.problem.code == Code.CHECK_UNAVAILABLE and not _spend(call, ending.how):
        turn.end(call, State.FAILED, ending.problem, now)  # `check` runs only while no item has been admitted
    elif ending.how is How.SUCCEEDED:
        turn.plan(call, Step.JOIN, now)
    else:
        pause = GATHER_BACKSTOP if ending.after is None else ending.after
        turn.plan(call, Step.GATHER, now + pause, waits_for=turn.ref(call))
