"""The agents of one run may reuse call ids, and one agent may have several sets of a fleet's tools."""

import asyncio
import gc
from dataclasses import replace

import pytest
from agents import Agent, Runner
from agents.testing import ScriptedModel, assistant_message

from tests.adapters.test_openai_agents import agent_with, calls, outputs, shown
from tests.support.turns import COLLEAGUE, USER
from toolfleet_producers.adapters import collector
from toolfleet_producers.adapters.openai_agents import fleet_tools


async def run_alone(client, *pairs):
    """As a new process would: nothing is remembered of what earlier agents sent."""
    gc.collect()
    agent = await agent_with(client, calls(*pairs))
    await Runner.run(agent, "Go.")
    return shown(agent)


@pytest.fixture(autouse=True)
def wait_for_ever(monkeypatch):
    """A wait for a call that never comes must fail the test, and not merely slow it."""
    monkeypatch.setattr(collector, "MAX_WAIT_SECONDS", float("inf"))


@pytest.mark.parametrize("together", [False, True])
async def test_agents_that_reuse_an_id_each_set_their_own_secret(bank, effects, together):
    agents = [await agent_with(bank, calls(("set_pin", {"pin": pin}))) for pin in ("1111", "2222")]
    for group in [agents] if together else zip(agents):
        await asyncio.gather(*(Runner.run(agent, "Go.") for agent in group))
    assert (list(map(shown, agents)), sorted(effects)) == ([[{"set": True}]] * 2, ["1111", "2222"])


async def test_a_secret_that_cannot_be_compared_is_not_told_as_set(bank, effects):
    await run_alone(bank, ("set_pin", {"pin": "1111"}))
    (told,) = await run_alone(bank, ("set_pin", {"pin": "2222"}))
    assert (told["status"], told["next_step"], effects) == ("unknown", "do_not_retry", ["1111"])


async def test_a_call_that_leaves_out_an_argument_is_another_call(bank, effects):
    for arguments, to in [({"amount": 5, "to": "credit"}, "credit"), ({"amount": 5}, "card")] * 2:
        assert await run_alone(bank, ("send", arguments)) == [{"to": to}]
    assert effects == [(5, "credit"), (5, "card")]


async def test_calls_that_the_worker_cannot_tell_apart_are_neither_sent_nor_told_as_done(bank, effects):
    await run_alone(bank, ("send", {"amount": 1, "to": "a"}), ("send", {"amount": 2, "to": "b"}))
    told = await run_alone(bank, ("send", {"amount": 1}), ("send", {"amount": 2}))
    assert ([each["status"] for each in told], effects) == (["unknown"] * 2, [(1, "a"), (2, "b")])


async def test_identical_writes_that_are_approved_one_by_one_run_once(bank, effects):
    approved = {"c0"}

    async def asks(context, arguments, call_id):
        return call_id not in approved

    agent = await agent_with(bank, calls(*[("send", {})] * 3))
    next(tool for tool in agent.tools if tool.name == "send").needs_approval = asks
    run = await Runner.run(agent, "Go.")
    while run.interruptions:
        state = run.to_state()
        state.approve(run.interruptions[0])
        run = await Runner.run(agent, state)
    assert (effects, sum("was not run again" in output for output in outputs(agent))) == ([(100, "card")], 2)


@pytest.mark.parametrize("second", ["waiting", "renamed", "another actor", "another merge"])
async def test_two_sets_of_tools_serve_one_agent(bank, effects, second):
    actor = COLLEAGUE if second == "another actor" else USER
    options = {"waiting": {"on_approval": "wait"}, "another merge": {"merge": "fail_fast"}}.get(second, {})
    first = {tool.name: tool for tool in await fleet_tools(bank, USER, conversation="c", run="r")}
    other = {tool.name: tool for tool in await fleet_tools(bank, actor, conversation="c", run="r", **options)}
    ring = replace(other["ring"], name="bank_ring") if second == "renamed" else other["ring"]
    step = calls(("send", {"amount": 1}), (ring.name, {}), ("send", {"amount": 2}))
    agent = Agent(name="a", tools=[first["send"], ring], model=ScriptedModel([step, [assistant_message("Done.")]]))
    await asyncio.wait_for(Runner.run(agent, "Go."), 60)
    expected = [(1, "card"), "ring", (2, "card")]
    if second.startswith("another"):  # a turn each, so there is no order between them
        assert sorted(effects, key=str) == sorted(expected, key=str)
    else:
        assert effects == expected
