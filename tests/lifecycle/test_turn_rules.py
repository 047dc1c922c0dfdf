"""Admission, approval, keys, notices and bulk pages, as rules over records."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import NOW, admitted, attempt, new_turn, record
from toolfleet_contracts import Actor, Code, Effect, NotAllowed, Outcome, State
from toolfleet_workers.lifecycle import admitting, approval, keys, notices, paging
from toolfleet_workers.lifecycle.advance import advance, cancel
from toolfleet_workers.lifecycle.attempts import AttemptOutcome
from toolfleet_workers.lifecycle.steps import Step

BOSS = Actor(tenant="acme", id="boss", roles={"approver"})


@pytest.mark.parametrize(
    ("rule", "effect", "can_undo", "allowed"),
    [
        ("collect", Effect.WRITE, False, True),
        ("all_or_nothing", Effect.WRITE, False, False),
        ("all_or_nothing", Effect.WRITE, True, True),
        ("all_or_nothing", Effect.READ, False, True),
        ("quorum(1)", Effect.IDEMPOTENT, True, False),
    ],
)
def test_a_merge_rule_admits_only_calls_that_it_can_keep_its_promise_for(rule, effect, can_undo, allowed):
    assert (admitting.merge_refusal(rule, effect, can_undo) is None) == allowed


@given(st.lists(st.tuples(st.sampled_from("xyz"), st.booleans()), min_size=1, max_size=6))
def test_of_turns_admitted_together_one_real_call_gets_each_key(sent):
    turns = [
        new_turn(record(key=key, key_ttl=60), name=str(n), dry_run=dry_run) for n, (key, dry_run) in enumerate(sent)
    ]
    admitting.admit(turns, admitting.first_with_each_key(turns), NOW)
    originals = [turn.calls[0].key for turn in turns if not turn.dry_run and not turn.calls[0].duplicate_of]
    assert sorted(originals) == sorted({key for key, dry_run in sent if not dry_run})


@pytest.mark.parametrize(
    ("outcome", "freed", "expiring"),
    [(AttemptOutcome.SUCCEEDED, 0, [NOW + 60]), (AttemptOutcome.FAILED, 1, []), (AttemptOutcome.RAISED, 0, [])],
)
def test_a_key_is_freed_only_when_its_call_changed_nothing(outcome, freed, expiring):
    turn = admitted(call := record(key="k", key_ttl=60))
    attempt(turn, call, outcome)
    changes = keys.changes([turn], NOW)
    assert (len(changes.freed), [at for _, _, at in changes.expiring], changes.changed) == (freed, expiring, {"k"})


def test_a_call_that_needs_approval_is_not_due_until_someone_else_with_the_role_approves():
    turn = admitted(call := record(approval_ttl=60))
    for person in (Actor(tenant="acme", id="u-1", roles={"approver"}), Actor(tenant="acme", id="other")):
        with pytest.raises(approval.Forbidden):
            approval.decide(turn, call, None, person, True, "", NOW)
    with pytest.raises(NotAllowed, match="has run out"):
        approval.decide(turn, call, None, BOSS, True, "", NOW + 60)
    assert (call.state, call.due_at) == (State.PENDING_APPROVAL, None)
    approval.decide(turn, call, None, BOSS, True, "", NOW)
    advance(turn, NOW)
    assert (call.step, call.due_at) == (Step.RUN, NOW)


def test_each_new_result_is_owed_to_the_reply_queue_and_the_listeners_that_take_it():
    turn = admitted(call := record(approval_ttl=60), reply_queue="q", listeners=[notices.APPROVAL, notices.SETTLED])
    assert [notice.kind for notice in notices.owed(turn)] == [notices.RESULT, notices.APPROVAL]
    turn.forget_changes()
    assert list(notices.owed(turn)) == []
    cancel(turn, NOW)
    advance(turn, NOW)
    assert list(notices.owed(turn)) == [
        notices.Owed(notices.RESULT, turn.ref(call), "q"),
        notices.Owed(notices.SETTLED, turn.ref(call)),
    ]


@given(st.lists(st.sampled_from([AttemptOutcome.SUCCEEDED, AttemptOutcome.FAILED]), min_size=1, max_size=5))
def test_all_or_nothing_undoes_every_success_once_a_call_fails(outcomes):
    turn = admitted(*(record() for _ in outcomes), merge="all_or_nothing")
    while due := [call for call in turn.calls if call.due_at is not None]:
        call = due[0]
        attempt(turn, call, AttemptOutcome.SUCCEEDED if call.step is Step.UNDO else outcomes[call.position])
    standing = [call for call in turn.calls if call.state is State.SUCCEEDED and call.undo != "done"]
    assert turn.ready
    assert standing == ([] if AttemptOutcome.FAILED in outcomes else turn.calls)


page_states = st.sampled_from([None, Outcome.PENDING, Outcome.FAILED])


@given(st.lists(page_states, max_size=40), st.sampled_from([None, Code.CANCELLED, Code.SIBLING_FAILED]))
def test_pages_are_admitted_once_in_order_and_only_a_few_ahead(states, turn_stop):
    pages = {
        first: paging.PageTurn(f"p{first}", state, state is not Outcome.PENDING, None)
        for first, state in enumerate(states)
        if state
    }
    plan = paging.plan(range(len(states)), pages, turn_stop)
    waiting, running = [n for n, state in enumerate(states) if not state], states.count(Outcome.PENDING)
    assert plan.to_admit == waiting[: len(plan.to_admit)]
    assert (plan.result.outcome is AttemptOutcome.SUCCEEDED) == (not waiting and not running)
    if turn_stop is Code.CANCELLED:
        assert (plan.stop, len(plan.to_stop)) == (turn_stop, running)
    else:
        assert (plan.stop, len(plan.to_admit)) == (None, min(len(waiting), max(paging.OPEN_PAGES - running, 0)))


def test_items_inherit_an_approval_only_if_it_was_given():
    policy = {"approvers": ["finance"], "approved_as": ["finance"], "bulk": True, "approval_ttl": 60}
    assert paging.item_policy(policy, True) == {"covered": True, "approvers": ["finance"], "approved_as": ["finance"]}
    assert paging.item_policy(policy, False) == {"covered": False}
