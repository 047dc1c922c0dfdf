"""An edited call is never taken for the stored one, and a repeated write runs once however a response is split."""

import pytest
from langgraph.types import Command

from tests.adapters.approving import APPROVER
from tests.adapters.graphs import GO, THREAD, agent, answers, calls, graph, scripted, shown
from tests.adapters.test_langchain_turns import Guard, build
from tests.support.turns import USER
from toolfleet_producers.adapters.langchain import FleetMiddleware

either = pytest.mark.parametrize("make", [agent, graph])
SEND, OTHER = ("send", {}), ("send", {"amount": 1})


def edit(app, config, message, arguments):
    message.tool_calls[0]["args"] = arguments
    return app.update_state(config, {"messages": [message]}, as_node="model")


@either
@pytest.mark.parametrize(
    ("others", "merge"),
    [([], "collect"), ([(2000, "card")], "collect"), ([(1, "card")], "fail_fast"), ([(1, "card")], "all_or_nothing")],
)
@pytest.mark.parametrize("arguments", [{"amount": 5000}, {"amount": 5000, "to": "card"}], ids=["dropped", "changed"])
async def test_an_edit_replaces_a_paused_call(bank, effects, make, others, merge, arguments):
    step = calls(("send", {"amount": 5000, "to": "mallory"}), *(("send", {"amount": n}) for n, _ in others))
    app = make(bank, scripted(step), on_approval="pause", merge=merge)
    edit(app, THREAD, (await app.ainvoke(GO, THREAD))["messages"][-1], arguments)
    state = await app.ainvoke(None, THREAD)
    while waiting := await bank.approvals(APPROVER):
        await bank.approve(waiting[0].ref, approver=APPROVER)
        state = await app.ainvoke(Command(resume=True), THREAD)
    assert (effects, shown(state)) == ([(5000, "card"), *others], [{"to": "card"}] * len(effects))


@either
async def test_a_secret_edited_after_it_was_erased_is_not_told_as_set(bank, effects, make):
    app = make(bank, scripted(calls(("set_pin", {"pin": "1111"}))))
    await app.ainvoke(GO, THREAD)
    before = next(state for state in app.get_state_history(THREAD) if "tools" in state.next)
    assert shown(await app.ainvoke(None, before.config)) == [{"set": True}]
    edited = edit(app, before.config, before.values["messages"][-1], {"pin": "2222"})
    assert (shown(await app.ainvoke(None, edited))[0]["status"], effects) == ("unknown", ["1111"])


@either
async def test_a_deploy_that_changes_the_merge_rule_repeats_no_write(bank, effects, make):
    app = make(bank, scripted(calls(("send", {"amount": 5000}))), on_approval="pause")
    await app.ainvoke(GO, THREAD)
    await bank.approve((await bank.approvals(APPROVER))[0].ref, approver=APPROVER)
    deployed = make(bank, scripted(), saver=lambda: app.checkpointer, on_approval="pause", merge="fail_fast")
    assert (shown(await deployed.ainvoke(Command(resume=True), THREAD)), len(effects)) == ([{"to": "card"}], 1)


@pytest.mark.parametrize("limit", [None, 1, 2])
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ([SEND, SEND, ("send", {"amount": 100})], [(100, "card")]),
        ([SEND, OTHER, SEND, SEND], [(100, "card"), (1, "card"), (100, "card")]),
        ([SEND, SEND, OTHER], [(100, "card"), (1, "card")]),
        ([("ring", {})] * 3, ["ring"] * 3),
    ],
    ids=["identical", "a write between", "a write after", "repeatable"],
)
async def test_a_split_response_keeps_the_duplicate_rule(bank, effects, limit, step, expected):
    app = build(calls(*step), Guard(), FleetMiddleware(bank, USER, merge="fail_fast"))
    state = await app.ainvoke(GO, THREAD | {"max_concurrency": limit})
    assert sum("was not run again" in each.content for each in answers(state)) == len(step) - len(expected)
    before = next(each for each in app.get_state_history(THREAD) if "tools" in each.next)
    assert (shown(await app.ainvoke(None, before.config)), effects) == (shown(state), expected)
