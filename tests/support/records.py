"""Records for testing the rules in `lifecycle` without a ledger."""

from toolfleet_contracts import Effect, State
from toolfleet_workers.lifecycle import admitting, settling
from toolfleet_workers.lifecycle.advance import advance
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord

NOW = 1000.0


def record(effect=Effect.WRITE, key=None, **policy):
    return CallRecord(0, "id", "tool", "digest", policy, queue="default", key=key, arguments="{}", effect=effect)


def new_turn(*calls, name="a", **fields):
    turn = TurnRecord(name * 32, "fleet", "acme", "c", name, "u-1", [], "print", NOW, revision=1, **fields)
    for position, call in enumerate(calls):
        call.position = position
        turn.calls.append(call)
        turn.note(call, State.REQUESTED)
    return turn


def admitted(*calls, **fields):
    turn = new_turn(*calls, **fields)
    admitting.admit([turn], admitting.first_with_each_key([turn]), NOW)
    advance(turn, NOW)
    return turn


def claim(turn, call, value="token"):
    return settling.start(turn, call, call.effect, value, "worker", NOW)


def settle(turn, call, token, outcome=AttemptOutcome.SUCCEEDED):
    settling.settle(turn, call, token, AttemptResult(outcome), NOW, 0.5)
    advance(turn, NOW)


def attempt(turn, call, outcome=AttemptOutcome.SUCCEEDED):
    settle(turn, call, claim(turn, call), outcome)
