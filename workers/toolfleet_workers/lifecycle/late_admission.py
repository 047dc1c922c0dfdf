"""Admitting the calls that were recorded by a worker without their tools' code.

Their keys and resources are not known until then, and with those the turn's order and duplicates. So nothing in the
turn starts, takes a key or asks for approval until every call has its verdict.
"""

from toolfleet_contracts import State
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step

_TRIES = 5


def settle(turn: TurnRecord, call: CallRecord, result: AttemptResult, now: float, backoff: float) -> None:
    if not (verdict := result.verdict):
        call.retries += result.outcome is not AttemptOutcome.NOT_ENTERED
        if call.retries < _TRIES:
            turn.plan(call, Step.ADMIT, now + backoff * call.retries)
        else:
            turn.end(call, State.REJECTED, problems.UNCHECKED, now, error=result.error)
        return
    call.digest, call.arguments, call.masked = verdict.digest, verdict.arguments, verdict.masked
    call.policy = verdict.policy | call.policy
    call.preview, call.effect, call.retries = verdict.preview, verdict.effect, 0
    if not call.digest:
        turn.fingerprint = ""
    turn.amend(call)
    if verdict.refusal:
        turn.end(call, State.REJECTED, verdict.refusal, now)
    else:
        call.key = None if "retry_of" in call.policy else verdict.key
        turn.note(call, "admitted")
        turn.unplan(call)


def finish(turn: TurnRecord) -> bool:
    """Ends the turn's wait if every call has its verdict, and returns whether it did."""
    if any(call.step is Step.ADMIT for call in reversed(turn.calls)):
        return False
    turn.admitting, turn.standing = None, None
    for call in turn.calls:
        if call.key:
            call.key = None if call.state in FINAL else call.key
            turn.amend(call)  # it may yet lose its key to another call
    return True
