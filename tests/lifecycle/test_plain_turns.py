"""The short way of advancing a plain turn must give exactly what the general rules do."""

import random

from tests.lifecycle.test_standing import act, random_turn
from tests.support.records import NOW, admitted, record
from toolfleet_contracts import Effect
from toolfleet_workers.lifecycle import keys, plain_turns
from toolfleet_workers.lifecycle.advance import advance


def mostly_plain_turn(chance):
    def call(position):
        reads, resource = chance.random() < 0.3, chance.choice([*[f"r{position}"] * 10, "shared", None])
        policy = {"retries": 1} | ({"resource": resource} if resource else {})
        return record(Effect.READ if reads else Effect.WRITE, None if reads else f"k{position}", **policy)

    return admitted(*map(call, range(chance.randint(1, 5))), deadline_at=chance.choice([*[None] * 9, NOW + 5]))


def story(seed):
    chance, tokens, told = random.Random(seed), {}, []
    turn = (mostly_plain_turn if seed % 3 else random_turn)(chance)
    while True:
        changes = (list(turn.changed), turn.events, [call.position for call in turn.new_results], turn.to_follow)
        state = (turn.ready, turn.outcome, turn.closed_at, turn.wake_at, turn.deadline_at, turn.calls)
        told.append(repr((changes, state, keys.changes([turn], NOW).freed)))
        turn.forget_changes()
        if not act(turn, tokens, chance):
            return told, turn.standing is None
        advance(turn, NOW)


def test_it_changes_what_the_general_rules_would(monkeypatch):
    short = [story(seed) for seed in range(900)]
    monkeypatch.setattr(plain_turns, "advance", lambda *_: False)
    for seed, (told, _) in enumerate(short):
        assert told == story(seed)[0], seed
    assert sum(stayed_plain for _, stayed_plain in short) > 100
