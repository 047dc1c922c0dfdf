"""Starting a claimed step, and what its result means for the call.

The rule behind every branch: once an attempt is in doubt, a call that changes things can end only
`succeeded` or `unknown`, unless something proves that the attempt changed nothing.
"""

import zlib
from dataclasses import dataclass

from toolfleet_contracts import Code, Effect, State
from toolfleet_contracts.results import Undo
from toolfleet_contracts.states import FINAL, NO_EFFECT, WAITING
from toolfleet_workers.lifecycle import approval, deferrals, deploys, late_admission, problems, read_backs
from toolfleet_workers.lifecycle.attempts import HARMLESS, AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.results import contradict, end_unknown, keep_output, plan_read_back, succeed
from toolfleet_workers.lifecycle.steps import Step

#: A call is given up when it has been on this many workers that died.
MAX_LOSSES = 4
LONGEST_BACKOFF = 60.0
GATHER_BACKSTOP = 1.0


@dataclass(slots=True)
class ClaimToken:
    """Identifies the claim that a result belongs to, so that a late result is told from a current one."""

    value: str
    step: Step
    attempt: int
    claimed_at: float


def start(turn: TurnRecord, call: CallRecord, effect: Effect, value: str, worker: str, now: float) -> ClaimToken:
    """Claims the call's next step for `worker`, under the token `value`. `effect` is its tool's, as deployed now."""
    assert call.step is not None
    if (effect := deploys.stricter_effect(call.effect, effect)) is not call.effect:
        call.effect, turn.standing = effect, None  # it may now conflict with other calls
    call.token, call.worker = value, worker
    call.due_at = None
    if call.waits_for:
        turn.stop_waiting(call)
    turn.touch(call)
    if call.state in WAITING and call.step is not Step.ADMIT:
        call.attempts += call.step is not Step.ADMIT_PAGES
        call.started_at = call.started_at or now
        call.maybe_running = call.maybe_running or (call.uncertain_attempts > 0 and call.stopped_at is None)
        call.last_token, call.stopped_at = value, None
        turn.move(call, State.RUNNING, attempt=call.attempts, worker=worker)
    elif call.step is Step.UNDO:
        turn.note(call, "undo_started", worker=worker)
    return ClaimToken(value, call.step, call.attempts, now)


def settle(
    turn: TurnRecord, call: CallRecord, token: ClaimToken, result: AttemptResult, now: float, backoff: float
) -> None:
    """Applies a step's result. Doing so twice is safe, as happens when a commit succeeds but reports an error."""
    if call.token != token.value:
        _late(turn, call, token, result, now, backoff)
    elif token.step is Step.ADMIT:
        late_admission.settle(turn, call, result, now, backoff)
    elif result.approval:
        call.attempts -= token.step is not Step.ADMIT_PAGES
        approval.request_late(turn, call, result.approval, now)
    elif token.step is Step.READ_BACK:
        read_backs.settle(turn, call, token.claimed_at, result, now, backoff)
    elif token.step is Step.UNDO:
        _undo(turn, call, result, now, backoff)
    elif token.step is Step.POLL:
        deferrals.polled(turn, call, result, now)
    elif token.step is Step.CANCEL:
        deferrals.cancelled(turn, call, result, now, backoff)
    elif token.step is Step.ADMIT_PAGES:
        _gather(turn, call, result, now)
    else:
        _attempt(turn, call, token, result, now, backoff)


def keep_request_id(turn: TurnRecord, call: CallRecord, token: ClaimToken, request_id: str) -> None:
    """Records the request id of the call's last attempt while that still runs, even after its timeout."""
    is_open = call.last_token == token.value and call.stopped_at is None and call.state not in FINAL
    if is_open and call.request_id != request_id:
        call.request_id = request_id
        turn.note(call, "request_sent", attempt=token.attempt, request_id=request_id)


def recover(turn: TurnRecord, call: CallRecord, value: str, never_started: bool, now: float, backoff: float) -> None:
    """Closes the claim `value`, which nobody is acting on, if it is still open.

    never_started: the claim is this worker's own, from a commit that seemed to fail. Otherwise its worker was lost.
    """
    if call.token == value and call.step:
        lost = AttemptResult(AttemptOutcome.LOST, problems.LOST)
        result = AttemptResult(AttemptOutcome.NOT_ENTERED) if never_started else lost
        settle(turn, call, ClaimToken(value, call.step, call.attempts, now), result, now, backoff)


def _attempt(
    turn: TurnRecord, call: CallRecord, token: ClaimToken, result: AttemptResult, now: float, backoff: float
) -> None:
    outcome = result.outcome
    call.request_id = result.request_id or call.request_id
    call.stopped_at = None if outcome in (AttemptOutcome.TIMED_OUT, AttemptOutcome.LOST) else now
    if (call.code or call.output is not None) and not _must_go_on(call, outcome):
        deferrals.end_as_completed(turn, call, result, now)
    elif outcome is AttemptOutcome.SUCCEEDED:
        succeed(turn, call, result, now, request_id=result.request_id)
    elif result.started:
        deferrals.begin(turn, call, result.started, now, backoff)
    elif outcome is AttemptOutcome.DRY_RUN:
        keep_output(turn, call, result)
        turn.end(call, State.CANCELLED, problems.dry_run("approval_ttl" in call.policy), now)
    elif outcome is AttemptOutcome.FROZEN:
        call.frozen, call.items, call.preview = token.value, result.items, result.preview
        turn.unplan(call)
        if "approval_ttl" in call.policy and call.items:
            approval.request(turn, call, now)
        else:
            turn.move(call, State.REQUESTED, items=call.items)
    elif outcome is AttemptOutcome.NOT_ENTERED:
        call.attempts -= 1
        _plan_retry(turn, call, token.step, result, now)
    else:
        _no_success(turn, call, token.step, result, now, backoff)


def _must_go_on(call: CallRecord, outcome: AttemptOutcome) -> bool:
    """Whether a completion cannot end the call yet: its batch may be sent again whole, or its transaction is owed."""
    if deferrals.awaits_receipt(call):
        return outcome not in (AttemptOutcome.SUCCEEDED, AttemptOutcome.DEFERRED)
    answered = outcome in (AttemptOutcome.SUCCEEDED, AttemptOutcome.DEFERRED, AttemptOutcome.FAILED)
    return call.batch is not None and call.effect is Effect.IDEMPOTENT and not answered


def _no_success(
    turn: TurnRecord, call: CallRecord, step: Step, result: AttemptResult, now: float, backoff: float
) -> None:
    outcome, problem = result.outcome, result.problem or problems.CRASHED
    writes = call.writes and step is Step.RUN
    if result.proven:
        call.uncertain_attempts = 0
    if writes and outcome not in HARMLESS:
        if call.batch and not call.uncertain_attempts:
            call.retries = 0  # from here on the batch is retried whole, so its calls need equal retry counts
        call.uncertain_attempts += 1
        call.checked = call.checked or outcome is not AttemptOutcome.LOST
        repeatable = call.effect is Effect.IDEMPOTENT and outcome is not AttemptOutcome.UNANSWERED
    elif outcome is AttemptOutcome.RETRY:
        # An item in doubt may be sent again only in the batch that it was in.
        repeatable = not (call.uncertain_attempts and result.alone)
    else:
        repeatable = (
            outcome in (AttemptOutcome.TIMED_OUT, AttemptOutcome.LOST, AttemptOutcome.UNANSWERED) or result.transient
        )
    call.worker_losses += outcome is AttemptOutcome.LOST
    if repeatable and _count_retry(call, outcome):
        _plan_retry(turn, call, step, result, now + _retry_delay(turn, call, result, backoff))
    elif call.code or (call.output is not None and not (call.uncertain_attempts and deferrals.awaits_receipt(call))):
        deferrals.end_as_completed(turn, call, result, now)
    elif call.uncertain_attempts:
        end_unknown(turn, call, problem.code, now, error=result.error, request_id=result.request_id)
    else:
        state = State.REJECTED if outcome is AttemptOutcome.REFUSED else State.FAILED
        turn.end(call, state, problem, now, error=result.error, request_id=result.request_id)
    if result.traceback and call.message:
        call.message += f"\n{result.traceback}"


def _count_retry(call: CallRecord, outcome: AttemptOutcome) -> bool:
    """Counts a retry, and returns whether it is allowed. A lost worker is seldom the call's fault, and costs none."""
    budget = call.policy.get("retries", 0)
    if outcome is AttemptOutcome.LOST:
        return budget > 0 and call.worker_losses < MAX_LOSSES
    call.retries += 1
    return call.retries <= budget


def _retry_delay(turn: TurnRecord, call: CallRecord, result: AttemptResult, backoff: float) -> float:
    if result.outcome is AttemptOutcome.LOST:
        return 0.0
    if result.after is not None:
        return result.after
    # The jitter comes from the batch, if there is one, so that its calls fall due together.
    jitter = zlib.crc32(f"{call.batch or turn.ref(call)}/{call.retries}".encode()) / 2**32
    return min(backoff * 2.0 ** min(call.retries - 1, 30), LONGEST_BACKOFF) * (0.5 + jitter / 2)


def _plan_retry(turn: TurnRecord, call: CallRecord, step: Step, result: AttemptResult, at: float) -> None:
    if not call.uncertain_attempts:
        call.batch = None
    state = State.APPROVED if call.approver else State.REQUESTED
    turn.move(call, state, after=result.outcome.value, error=result.error, request_id=result.request_id)
    turn.plan(call, step, at)


def _late(
    turn: TurnRecord, call: CallRecord, token: ClaimToken, result: AttemptResult, now: float, backoff: float
) -> None:
    """Applies a result whose claim was already closed, by a timeout, a lost lease or a cancellation."""
    outcome = result.outcome
    if token.step is Step.UNDO and outcome is AttemptOutcome.SUCCEEDED:
        if call.undo == "unknown":
            _undone(turn, call, "done", result)
        elif call.undo == "failed":  # a person resolved it as failed while it still ran
            contradict(turn, call, step="undo")
    elif token.step is Step.POLL and outcome in (AttemptOutcome.SUCCEEDED, AttemptOutcome.FAILED):
        deferrals.complete(turn, call, result, now, "poll")
    elif token.step is Step.CANCEL and outcome is AttemptOutcome.SUCCEEDED and call.state not in FINAL:
        deferrals.cancelled(turn, call, result, now, backoff)
    if token.step is not Step.RUN or outcome in (AttemptOutcome.TIMED_OUT, AttemptOutcome.LOST):
        return
    if outcome is AttemptOutcome.SUCCEEDED:
        if call.state in (State.UNKNOWN, State.PENDING) or (call.state in WAITING and not call.batch):
            succeed(turn, call, result, now, by="late_result", attempt=token.attempt)
        elif call.writes and call.state is State.RUNNING and not call.batch:
            keep_output(turn, call, result)  # this success stands, however the current attempt ends
            turn.note(call, "late_success", attempt=token.attempt, request_id=result.request_id)
        elif call.writes and call.state in NO_EFFECT:
            call.request_id = result.request_id or call.request_id
            contradict(turn, call, attempt=token.attempt, request_id=result.request_id)
    elif result.started:
        if call.state is State.UNKNOWN and not call.deferral:
            deferrals.begin(turn, call, result.started, now, backoff)
        elif call.state not in FINAL and not call.deferral:
            call.maybe_running = True
            turn.touch(call)
    elif (
        call.uncertain_attempts
        and not call.deferral
        and call.state not in FINAL
        and token.value == call.last_token
        and call.stopped_at is None
    ):
        call.stopped_at = now
        call.request_id = result.request_id or call.request_id
        sole_doubt = call.uncertain_attempts == 1 and not deferrals.awaits_receipt(call)
        if outcome in HARMLESS and sole_doubt and call.state is State.UNKNOWN:
            problem = (
                result.problem if outcome in (AttemptOutcome.FAILED, AttemptOutcome.REFUSED) else problems.NOT_APPLIED
            )
            turn.end(call, State.FAILED, problem, now, by="late_result", attempt=token.attempt)
            return
        turn.note(call, "handler_stopped", attempt=token.attempt, error=result.error)
        if call.step is None:
            plan_read_back(turn, call, now)


def _undo(turn: TurnRecord, call: CallRecord, result: AttemptResult, now: float, backoff: float) -> None:
    outcome = result.outcome
    if outcome is AttemptOutcome.SUCCEEDED:
        _undone(turn, call, "done", result)
    elif outcome is AttemptOutcome.NOT_ENTERED:
        turn.plan(call, Step.UNDO, now)
    else:
        call.uncertain_attempts += outcome not in HARMLESS
        call.worker_losses += outcome is AttemptOutcome.LOST
        # A receipt covers only the handler's own transaction.
        idempotent = call.effect is Effect.IDEMPOTENT and "receipt" not in call.policy
        repeatable = outcome is AttemptOutcome.RETRY or (outcome not in HARMLESS and idempotent)
        if repeatable and _count_retry(call, outcome):
            turn.note(call, "undo_retried", after=outcome.value, error=result.error)
            turn.plan(call, Step.UNDO, now + _retry_delay(turn, call, result, backoff))
        else:
            _undone(turn, call, "unknown" if call.uncertain_attempts else "failed", result)


def _undone(turn: TurnRecord, call: CallRecord, undo: Undo, result: AttemptResult) -> None:
    turn.undone(call, undo, code=result.problem and result.problem.code, error=result.error)


def _gather(turn: TurnRecord, call: CallRecord, result: AttemptResult, now: float) -> None:
    """Admitting a bulk call's pages keeps no state of its own, so after any failure it simply starts again."""
    if result.outcome is AttemptOutcome.REFUSED:
        turn.end(call, State.REJECTED, result.problem, now)
    elif result.problem and result.problem.code == Code.CHECK_UNAVAILABLE and not _count_retry(call, result.outcome):
        turn.end(call, State.FAILED, result.problem, now)  # `check` runs only while no item has been admitted
    elif result.outcome is AttemptOutcome.SUCCEEDED:
        turn.plan(call, Step.FOLLOW, now)
    else:
        pause = GATHER_BACKSTOP if result.after is None else result.after
        turn.plan(call, Step.ADMIT_PAGES, now + pause, waits_for=turn.ref(call))
