"""What a person's resolution does, where a later report disagrees with it."""

from tests.support.records import NOW, admitted, attempt, claim, record, settle
from toolfleet_contracts import Actor
from toolfleet_workers.lifecycle import resolving
from toolfleet_workers.lifecycle.attempts import AttemptOutcome
from toolfleet_workers.lifecycle.verdicts import verdict

PERSON = Actor(tenant="acme", id="ops")


def test_an_undo_that_succeeds_after_a_person_said_it_had_failed_is_contradicted_and_resolved():
    turn = admitted(first := record(), second := record(), merge="all_or_nothing")
    attempt(turn, first)
    attempt(turn, second, AttemptOutcome.FAILED)
    undoing = claim(turn, first, "undo")
    settle(turn, first, undoing, AttemptOutcome.TIMED_OUT)
    labels = [verdict(first, NOW).label]
    resolving.resolve(turn, first, None, PERSON, True, None, "", NOW)
    labels.append(verdict(first, NOW).label)
    settle(turn, first, undoing)
    labels.append(verdict(first, NOW).label)
    resolving.resolve(turn, first, None, PERSON, False, None, "", NOW, contradiction=True)
    assert [*labels, verdict(first, NOW).label] == ["Undo in doubt", "Undo failed", "Contradicted", "Undone"]
