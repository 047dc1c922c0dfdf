"""What attempts' results mean for a call, over every order in which they can come."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import NOW, admitted, attempt, claim, record, settle
from toolfleet_contracts import Effect, State
from toolfleet_contracts.states import NO_EFFECT
from toolfleet_workers import Limit, Retry
from toolfleet_workers.lifecycle import batches, deploys, errors, problems, settling
from toolfleet_workers.lifecycle.attempts import HARMLESS, AttemptResult
from toolfleet_workers.lifecycle.attempts import AttemptOutcome as Outcome
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.tools.options import Options
from toolfleet_workers.tools.signals import lineage

IN_DOUBT = [Outcome.RAISED, Outcome.UNANSWERED, Outcome.TIMED_OUT, Outcome.LOST]
outcomes = st.sampled_from([Outcome.SUCCEEDED, *sorted(HARMLESS), *IN_DOUBT])
effects = st.sampled_from(Effect)


def run_through(effect, retries, results):
    """Returns the call, and the outcomes of the attempts that it was given."""
    turn, used = admitted(call := record(effect, retries=retries)), []
    for outcome in results:
        if call.step is Step.RUN:
            attempt(turn, call, outcome)
            used.append(outcome)
    return call, used


@given(st.integers(0, 3), st.lists(outcomes, max_size=8))
def test_a_write_is_never_entered_after_it_may_have_happened(retries, results):
    _, used = run_through(Effect.WRITE, retries, results)
    assert all(outcome in HARMLESS for outcome in used[:-1])


@given(st.sampled_from([Effect.WRITE, Effect.IDEMPOTENT]), st.integers(0, 3), st.lists(outcomes, max_size=8))
def test_a_call_in_doubt_never_ends_as_having_changed_nothing(effect, retries, results):
    call, used = run_through(effect, retries, results)
    assert (call.state is State.SUCCEEDED) == (Outcome.SUCCEEDED in used)
    assert not (call.state in NO_EFFECT and set(used) & set(IN_DOUBT))


@given(effects, st.integers(0, 3), st.lists(outcomes.filter(lambda o: o is not Outcome.NOT_ENTERED), min_size=9))
def test_attempts_end_within_the_budget(effect, retries, results):
    call, used = run_through(effect, retries, results)
    assert call.reported is not None
    assert len(used) <= retries + settling.MAX_LOSSES


@given(effects, outcomes)
def test_a_result_applied_twice_changes_no_more_than_once(effect, outcome):
    turn = admitted(call := record(effect, retries=1))
    settle(turn, call, token := claim(turn, call), outcome)
    once = copy.copy(call)
    settle(turn, call, token, outcome)
    for name in ("state", "attempts", "retries", "uncertain_attempts", "step", "code"):
        assert getattr(call, name) == getattr(once, name)


@pytest.mark.parametrize(
    ("late", "state"),
    [(Outcome.SUCCEEDED, State.SUCCEEDED), (Outcome.FAILED, State.FAILED), (Outcome.RAISED, State.UNKNOWN)],
)
def test_a_late_result_settles_a_timeout_only_if_it_proves_something(late, state):
    turn = admitted(call := record())
    settle(turn, call, token := claim(turn, call), Outcome.TIMED_OUT)
    assert call.state is State.UNKNOWN
    settle(turn, call, token, late)
    assert call.state is state


@pytest.mark.parametrize(
    ("token", "never_started", "state"),
    [("token", True, State.REQUESTED), ("token", False, State.UNKNOWN), ("an older one", False, State.RUNNING)],
)
def test_an_abandoned_write_runs_again_only_if_it_never_started(token, never_started, state):
    turn = admitted(call := record(retries=3))
    claim(turn, call)
    settling.recover(turn, call, token, never_started, NOW, 0.5)
    assert call.state is state


@given(effects, effects)
def test_a_deploy_never_makes_a_call_safer_to_repeat(before, after):
    turn = admitted(call := record(before))
    settling.start(turn, call, after, "token", "worker", NOW)
    assert (call.effect is Effect.WRITE) == (Effect.WRITE in (before, after))
    assert (call.effect is Effect.READ) == (before is after is Effect.READ)


@pytest.mark.parametrize(("before", "state"), [([], State.REJECTED), ([Outcome.RAISED], State.UNKNOWN)])
def test_a_call_whose_tool_is_gone_is_refused_only_if_it_never_ran(before, state):
    turn = admitted(call := record(Effect.IDEMPOTENT, retries=3))
    for outcome in before:
        attempt(turn, call, outcome)
    deploys.give_up(turn, call, problems.not_available(call.tool), NOW)
    assert (call.state, call.step) == (state, None)


@pytest.mark.parametrize(
    ("error", "outcome"),
    [(ConnectionRefusedError, Outcome.RETRY), (PermissionError, Outcome.FAILED), (KeyError, Outcome.RAISED)],
)
def test_the_nearest_named_ancestor_of_an_exception_decides(error, outcome):
    options = Options.model_validate({"retry_on": [ConnectionError], "fail_on": [OSError]})
    result = errors.classify(lineage(error), options, is_connection_error=False)
    assert (result.outcome, result.error) == (outcome, error.__name__)


def test_a_pause_falls_on_the_narrowest_limit_unless_one_is_named():
    everyone, tenant = Limit("all", rate="1/s"), Limit("each", rate="1/s", per="tenant")
    limits = [(everyone, "all:"), (tenant, "each:acme")]
    assert errors.pauses(Retry(5), limits) == {"each:acme": 5}
    assert errors.pauses(Retry(5, everyone), limits) == {"all:": 5}
    assert errors.pauses(Retry(), limits) == errors.pauses(Retry(5), []) == {}


@given(st.sampled_from([Outcome.RAISED, Outcome.TIMED_OUT]), effects, st.booleans())
def test_no_call_leaves_a_batch_that_is_to_be_sent_again(outcome, effect, in_doubt):
    assert batches.answers_count(AttemptResult(outcome), effect, in_doubt) == (effect is not Effect.IDEMPOTENT)


def test_one_refusal_stops_a_batch_only_if_it_is_in_doubt():
    refusals = [AttemptResult(Outcome.RETRY), AttemptResult(Outcome.REFUSED)]
    assert batches.refusal_of_all(refusals, in_doubt=True) is refusals[1]
    assert batches.refusal_of_all(refusals, in_doubt=False) is None


def test_items_of_a_batch_retry_after_the_longest_pause():
    results = [AttemptResult(Outcome.RETRY, after=9), AttemptResult(Outcome.RETRY), AttemptResult(Outcome.SUCCEEDED)]
    batches.share_longest_pause(results)
    assert [result.after for result in results] == [9, 9, None]
