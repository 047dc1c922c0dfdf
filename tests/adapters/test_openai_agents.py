import asyncio
import json

import pytest
from agents import Agent, Runner, RunState
from agents.testing import ScriptedModel, assistant_message, function_call

from tests.adapters.approving import approve_next
from tests.support.turns import USER
from toolfleet_contracts import FleetUnavailable, InvalidRequest
from toolfleet_producers.adapters.openai_agents import fleet_tools


def calls(*pairs):
    return [function_call(name, arguments, call_id=f"c{n}") for n, (name, arguments) in enumerate(pairs)]


async def agent_with(client, *steps, run="m-1", **options):
    tools = await fleet_tools(client, USER, conversation="c", run=run, **options)
    return Agent(name="shop", tools=tools, model=ScriptedModel([*steps, [assistant_message("Done.")]]))


def outputs(agent):
    return [item["output"] for item in agent.model.last_call.input if item.get("type") == "function_call_output"]


def shown(agent):
    return list(map(json.loads, outputs(agent)))


async def test_parallel_calls_each_get_a_result_and_refusals_are_results(client, effects):
    step = calls(("pay", {"amount": 1}), ("pay", '{"amount": 12'), ("pay", {"amount": "x"}))
    agent = await agent_with(client, step)
    assert (await Runner.run(agent, "Go.")).final_output == "Done."
    assert [body.get("code") for body in shown(agent)] == [
        None,
        "INVALID_JSON",
        "INVALID_ARGUMENTS",
    ]
    assert effects == [("pay", 1)]
    assert {tool.name for tool in agent.tools} == {"pay", "photo", "refund", "wire"}
    assert "required" not in agent.tools[0].params_json_schema


async def test_the_same_call_and_id_is_new_only_in_another_run(client, effects):
    for run in ("m-1", "m-1", "m-2"):
        await Runner.run(await agent_with(client, calls(("pay", {})), run=run), "Go.")
    assert len(effects) == 2


async def test_pending_and_unknown_are_told_as_they_are(client, effects):
    agent = await agent_with(client, calls(("wire", {})), [function_call("refund", {"amount": 5}, call_id="r")])
    await Runner.run(agent, "Go.")
    assert ([body["status"] for body in shown(agent)], effects) == (["unknown", "pending_approval"], [("wire", 0)])


async def test_a_run_can_wait_for_approval(client):
    agent = await agent_with(client, calls(("refund", {"amount": 5})), on_approval="wait")
    await asyncio.gather(Runner.run(agent, "Go."), approve_next(client))
    assert shown(agent) == [{"refunded": 5}]
    with pytest.raises(InvalidRequest, match="report, wait"):
        await agent_with(client, on_approval="pause")


async def test_a_saved_approval_resumed_twice_repeats_no_effect(client, effects):
    async def gated(*steps):
        agent = await agent_with(client, *steps)
        agent.tools[0].needs_approval = True
        return agent

    paused = await Runner.run(await gated(calls(("pay", {"amount": 1}))), "Go.")
    assert effects == []
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    saved = state.to_string()
    for _ in range(2):
        agent = await gated()
        await Runner.run(agent, await RunState.from_string(agent, saved))
        assert shown(agent) == [{"paid": 1, "by": "u-1"}]
    assert effects == [("pay", 1)]


async def test_a_fleet_that_does_not_answer_leaves_the_call_unknown(client, monkeypatch):
    async def silent(*_, **__):
        raise FleetUnavailable

    agent = await agent_with(client, calls(("pay", {})))
    monkeypatch.setattr(client, "run", silent)
    await Runner.run(agent, "Go.")
    assert shown(agent)[0]["status"] == "unknown"


async def test_an_image_reaches_the_model(client):
    agent = await agent_with(client, calls(("photo", "")))
    await Runner.run(agent, "Go.")
    assert outputs(agent)[0][1]["image_url"] == "data:image/png;base64,cG5n"
