"""A turn's standing is kept up to date call by call. It must say what a look at the whole turn would."""

import copy
import random
import sys

import pytest

from tests.support.records import NOW, admitted, attempt, claim, record
from tests.support.turns import BOSS
from toolfleet_contracts import Effect, Outcome, State
from toolfleet_workers.lifecycle import approval, settling
from toolfleet_workers.lifecycle.advance import advance, cancel
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.steps import Step

OUTCOMES = [*[AttemptOutcome.SUCCEEDED] * 6, AttemptOutcome.FAILED, AttemptOutcome.RAISED, AttemptOutcome.RETRY]


def random_turn(chance):
    calls = []
    for position in range(chance.randint(2, 9)):
        policy = {"retries": 1}
        if resource := chance.choice(["x", "x", "y", "z", None]):
            policy["resource"] = resource
        if position and chance.random() < 0.3:
            policy["after"] = sorted(chance.sample(range(position), chance.randint(1, min(position, 3))))
        if chance.random() < 0.15:
            policy["approval_ttl"] = 60
        reads = chance.random() < 0.3
        key = None if reads else chance.choice([f"k{position}", f"k{position}", f"same-{resource}"])
        calls.append(record(Effect.READ if reads else Effect.WRITE, key, **policy))
    return admitted(*calls, merge=chance.choice(["collect", "collect", "fail_fast", "all_or_nothing"]))


def act(turn, tokens, chance):
    """Makes one random change to the turn. Returns False if there is none to make."""
    calls = [
        call
        for call in turn.calls
        if call.step in (Step.RUN, Step.UNDO) or (call.state is State.PENDING_APPROVAL and not call.duplicate_of)
    ]
    if not calls:
        return False
    call = chance.choice(calls)
    if chance.random() < 0.02:
        cancel(turn, NOW)
    elif call.state is State.PENDING_APPROVAL:
        approval.decide(turn, call, None, BOSS, chance.random() < 0.8, "", NOW)
    elif call.token is None:
        tokens[call.position] = claim(turn, call)
    else:
        settling.settle(turn, call, tokens[call.position], AttemptResult(chance.choice(OUTCOMES)), NOW, 0)
    return True


def seen(turn):
    calls = [(call.state, call.step, call.reported, call.code, call.undo) for call in turn.calls]
    return turn.ready, turn.outcome, turn.stop, turn.wake_at, calls


def test_a_turn_kept_in_memory_goes_the_same_way_as_one_loaded_afresh_at_each_step():
    outcomes = set()
    for seed in range(1500):
        kept = random_turn(random.Random(seed))
        kept.standing = None
        afresh = copy.deepcopy(kept)
        sides = [(turn, {}, random.Random(seed)) for turn in (kept, afresh)]
        while sum(act(*side) for side in sides):
            afresh.standing = None
            advance(kept, NOW)
            advance(afresh, NOW)
            assert seen(kept) == seen(afresh), seed
        outcomes.add(kept.outcome)
    assert outcomes >= {Outcome.COMPLETE, Outcome.PARTIAL, Outcome.FAILED}


def lines_run(calls):
    """Returns how many lines of Python it takes to run these calls one after another."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        turn = admitted(*calls)
        for call in calls:
            attempt(turn, call)
            turn.forget_changes()  # as a commit does
    finally:
        sys.settrace(tracer)
    assert turn.outcome is Outcome.COMPLETE
    return lines


@pytest.mark.parametrize(
    "make",
    [
        lambda n: record(key=str(n)),
        lambda n: record(key=str(n), resource="one"),
        lambda n: record(Effect.READ) if n % 2 else record(key=str(n), resource=str(n % 7)),
        lambda n: record(Effect.READ, **({"after": [n - 1]} if n else {})),
    ],
    ids=["writes to anything", "writes to one resource", "reads between writes", "a chain"],
)
def test_ten_times_the_ordered_calls_take_ten_times_the_work(make):
    few, many = (lines_run([make(n) for n in range(count)]) for count in (100, 1000))
    assert many < 11 * few


def test_calls_that_each_depend_on_all_before_them_take_work_in_step_with_their_dependencies():
    few, many = (
        lines_run([record(Effect.READ, **({"after": list(range(n))} if n else {})) for n in range(count)])
        for count in (30, 300)
    )
    assert many < 100 * few
