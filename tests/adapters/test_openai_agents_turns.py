"""In the Agents SDK, a response is one turn. These also hold `openai_agents_internals` to the installed SDK."""

import asyncio
import json

import pytest
from agents import (
    ModelSettings,
    RunConfig,
    RunHooks,
    Runner,
    RunState,
    ToolExecutionConfig,
    ToolGuardrailFunctionOutput,
    Usage,
    tool_input_guardrail,
)
from agents.testing import ModelStep
from agents.tool_context import ToolContext

from tests.adapters.test_openai_agents import agent_with, calls, outputs, shown
from tests.support.turns import COLLEAGUE, USER
from toolfleet_contracts import Call, FleetError, ResultTimeout
from toolfleet_producers.adapters.openai_agents import fleet_tools


def booking(*seats):
    return calls(*(("book", {"seat": seat}) for seat in seats))


def booked(*seats):
    return [("book", seat) for seat in seats]


def limited(concurrency):
    return RunConfig(tool_execution=ToolExecutionConfig(max_function_tool_concurrency=concurrency))


@tool_input_guardrail
async def guard(data):
    """Refuses the seat 13, and takes longer over lower seats."""
    seat = json.loads(data.context.tool_arguments)["seat"]
    for _ in range(200 // abs(seat)):
        await asyncio.sleep(0)
    return ToolGuardrailFunctionOutput.reject_content('"No."') if seat == 13 else ToolGuardrailFunctionOutput.allow()


@pytest.mark.parametrize("way", ["plain", "streamed", "limited", "guarded", "timed", "hooked"])
@pytest.mark.parametrize(("last", "seats"), [(4, [1, 2, 3, 4]), (-1, [])])
async def test_a_response_keeps_its_order_and_merge_rule(travel, effects, way, last, seats):
    class Hooks(RunHooks):
        async def on_tool_start(self, context, agent, tool):
            await guard.guardrail_function(type("Data", (), {"context": context}))

    agent = await agent_with(travel, booking(1, 2, 3, last), merge="all_or_nothing")
    agent.tools[0].tool_input_guardrails = [guard] if way == "guarded" else None
    agent.tools[0].timeout_seconds = 60 if way == "timed" else None
    if way == "streamed":
        assert [event async for event in Runner.run_streamed(agent, "Go.").stream_events()]
    else:
        hooks = Hooks() if way == "hooked" else None
        await Runner.run(agent, "Go.", hooks=hooks, run_config=limited(1 if way == "limited" else None))
    assert (effects, shown(agent)[0].get("undone")) == (booked(*seats), None if seats else True)


@pytest.mark.parametrize("concurrency", [None, 1])
@pytest.mark.parametrize(("merge", "seats"), [("collect", [1, 2]), ("all_or_nothing", [])])
async def test_a_call_that_a_guardrail_stops_counts_in_the_merge(travel, effects, merge, seats, concurrency):
    agent = await agent_with(travel, booking(1, 13, 2), merge=merge)
    agent.tools[0].tool_input_guardrails = [guard]
    await Runner.run(agent, "Go.", run_config=limited(concurrency))
    assert (effects, shown(agent)[1]) == (booked(*seats), "No.")


async def test_a_state_resumed_with_other_approvals_repeats_no_call(travel, effects):
    async def asks(context, arguments, call_id):
        return arguments["seat"] > 1

    async def gated(*steps):
        agent = await agent_with(travel, *steps)
        agent.tools[0].needs_approval = asks
        return agent

    saved = (await Runner.run(await gated(booking(1, 2, 3, 4)), "Go.")).to_state().to_string()
    assert effects == booked(1)
    for approved in ({"c1", "c2"}, {"c2"}, {"c1", "c2", "c3"}):
        agent = await gated()
        state = await RunState.from_string(agent, saved)
        for item in state.get_interruptions():
            (state.approve if item.call_id in approved else state.reject)(item)
        await Runner.run(agent, state)
        assert '{"booked":3}' in outputs(agent)
    assert effects == booked(1, 2, 3, 4)


async def test_a_reused_id_with_other_arguments_or_another_actor_is_a_new_call(travel, effects):
    for seat in (1, 2, 1):
        await Runner.run(await agent_with(travel, booking(seat)), "Go.")
    agent = await agent_with(travel, booking(3))
    agent.tools = await fleet_tools(travel, COLLEAGUE, conversation="c", run="m-1")
    await Runner.run(agent, "Go.")
    assert effects == booked(1, 2, 3)


async def test_a_call_that_the_first_release_sent_is_not_sent_again(travel, effects):
    step = calls(("book", '{"seat": 1}'), ("book", '{"seat": 2}'))
    await travel.run(
        [Call("book", '{"seat": 1}', "c0")], actor=USER, conversation="c", turn="77668db00ea75ae921994fc84805d59e"
    )
    agent = await agent_with(travel, step)
    await Runner.run(agent, "Go.")
    assert (shown(agent), effects) == ([{"booked": 1}, {"booked": 2}], booked(1, 2))


@pytest.mark.parametrize("mark", ["status", "tokens", '{"seat": 2', '{"se', ""])
async def test_no_call_of_a_response_that_was_cut_off_runs(travel, effects, mark):
    step = calls(("book", {"seat": 1}), ("book", {"seat": 2} if mark in ("status", "tokens") else mark))
    step[-1].status = "incomplete" if mark == "status" else None
    used = 50 if mark == "tokens" else 49
    agent = await agent_with(
        travel, ModelStep(output=step, usage=Usage(requests=1, output_tokens=used, total_tokens=99))
    )
    agent.model_settings = ModelSettings(max_tokens=50)
    await Runner.run(agent, "Go.")
    assert ([body["code"] for body in shown(agent)], effects) == (["INCOMPLETE_CALL"] * 2, [])


@pytest.mark.parametrize("error", [ResultTimeout(), FleetError("The client is closed.")])
async def test_a_write_that_may_have_been_sent_is_told_as_in_doubt(client, lose_replies, error):
    lose_replies(error)
    agent = await agent_with(client, calls(("pay", {}), ("photo", {})))
    await Runner.run(agent, "Go.")
    assert [body["next_step"] for body in shown(agent)] == ["do_not_retry", "retry_later"]


async def test_the_sdks_own_timeout_leaves_a_write_in_doubt(client):
    agent = await agent_with(client, calls(("refund", {"amount": 5})), on_approval="wait")
    agent.tools[1].timeout_seconds = 0.01
    await Runner.run(agent, "Go.")
    assert (shown(agent)[0]["status"], shown(agent)[0]["next_step"]) == ("unknown", "do_not_retry")


async def test_a_tool_can_be_invoked_without_a_runner(travel):
    (book,) = await fleet_tools(travel, USER, conversation="c", run="m-1")
    context = ToolContext(None, tool_name="book", tool_call_id="a", tool_arguments='{"seat": 1}')
    assert json.loads(await book.on_invoke_tool(context, '{"seat": 1}')) == {"booked": 1}
