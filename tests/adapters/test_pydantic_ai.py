import asyncio
import json

import openai
import pytest
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    ModelMessagesTypeAdapter,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UsageLimitExceeded,
    UsageLimits,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel as AutomaticModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.adapters.approving import APPROVER, approve_next
from tests.formats.mock_provider import mock_provider
from tests.support.turns import USER
from toolfleet_producers.adapters.pydantic_ai import FleetTools


def agent_that_calls(*turns, **fields):
    """Every turn uses the same call ids, as some providers do."""

    def model(messages, info):
        step = sum(isinstance(message, ModelResponse) for message in messages)
        if step >= len(turns):
            return ModelResponse([TextPart(" ".join(sorted(tool.name for tool in info.function_tools)))])
        return ModelResponse([ToolCallPart(*call, f"c{n}") for n, call in enumerate(turns[step])], **fields)

    return Agent(FunctionModel(model), output_type=[str, DeferredToolRequests])


def returns(run):
    return [part for message in run.all_messages() for part in message.parts if isinstance(part, ToolReturnPart)]


def shown(run):
    return [(part.outcome, json.loads(part.content)) for part in returns(run)]


async def drain(ctx, events):
    async for _ in events:
        pass


def stored(messages):
    return ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(messages))


async def test_nothing_runs_if_the_last_call_stops_mid_json(client, effects):
    agent = agent_that_calls([("pay", {"amount": 1}), ("pay", '{"amount": 12')])
    run = await agent.run("Go.", capabilities=[FleetTools(client, USER)])
    assert ([body["code"] for _, body in shown(run)], effects) == (["INCOMPLETE_CALL"] * 2, [])


async def test_parallel_calls_run_in_order_and_refusals_are_results(client, effects):
    calls = [("pay", {"amount": 1}), ("pay", '{"amount": 12'), ("pay", {"amount": "x"}), ("pay", '{"amount": 4}')]
    run = await agent_that_calls(calls).run("Go.", capabilities=[FleetTools(client, USER)])
    assert [(outcome, body.get("code")) for outcome, body in shown(run)] == [
        ("success", None),
        ("failed", "INVALID_JSON"),
        ("failed", "INVALID_ARGUMENTS"),
        ("success", None),
    ]
    assert (effects, run.output) == ([("pay", 1), ("pay", 4)], "pay photo refund wire")


async def test_the_same_call_and_id_in_a_later_turn_or_run_is_a_new_call(client, effects):
    agent = agent_that_calls([("pay", {})], [("pay", {})])
    for _ in range(2):
        await agent.run("Go.", capabilities=[FleetTools(client, USER)], conversation_id="c")
    assert len(effects) == 4


@pytest.mark.parametrize("fields", [{"finish_reason": "length"}, {"provider_name": "openai"}])
async def test_a_response_that_did_not_finish_runs_nothing(client, effects, fields):
    run = await agent_that_calls([("pay", "")], **fields).run("Go.", capabilities=[FleetTools(client, USER)])
    assert (shown(run)[0][1]["code"], effects) == ("INCOMPLETE_CALL", [])


@pytest.mark.parametrize(("cut_at", "paid"), [(None, [("pay", 12)]), (-1, [])])
async def test_a_real_stream_runs_only_if_its_finish_came(client, effects, cut_at, paid):
    with mock_provider(lambda _: [("a", "pay", '{"amount":12}')]) as server:
        server.cut_at = cut_at
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
            agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(openai_client=sdk)))
            with pytest.raises(UsageLimitExceeded):
                await agent.run(
                    "Go.",
                    capabilities=[FleetTools(client, USER)],
                    event_stream_handler=drain,
                    usage_limits=UsageLimits(request_limit=1),
                )
    assert (effects, len(server.requests)) == (paid, 1)


async def test_pending_and_unknown_are_told_as_they_are(client, effects):
    agent = agent_that_calls([("refund", {"amount": 5})], [("wire", {})])
    run = await agent.run("Go.", capabilities=[FleetTools(client, USER)])
    assert [body["status"] for _, body in shown(run)] == ["pending_approval", "unknown"]
    assert effects == [("wire", 0)]


async def test_a_run_can_wait_for_approval(client):
    tools = FleetTools(client, USER, on_approval="wait")
    running = agent_that_calls([("refund", {"amount": 5})]).run("Go.", capabilities=[tools])
    run, _ = await asyncio.gather(running, approve_next(client))
    assert shown(run) == [("success", {"refunded": 5})]


@pytest.mark.parametrize("approved", [True, False])
async def test_a_paused_run_resumed_twice_repeats_no_effect(client, effects, approved):
    agent = agent_that_calls([("pay", {"amount": 1}), ("local", {}), ("refund", {"amount": 5})])

    @agent.tool_plain
    def local():
        return "{}"

    paused = await agent.run("Go.", capabilities=[FleetTools(client, USER, on_approval="pause")])
    assert isinstance(paused.output, DeferredToolRequests)
    tools, history = FleetTools(client, USER, on_approval="pause"), stored(paused.all_messages())
    assert await tools.resume(history) is None
    (waiting,) = await client.approvals(APPROVER)
    await (client.approve if approved else client.deny)(waiting.ref, approver=APPROVER)
    for _ in range(2):
        results = await tools.resume(history)
        run = await agent.run(message_history=stored(history), deferred_tool_results=results, capabilities=[tools])
        assert ("refunded" if approved else "APPROVAL_DENIED") in returns(run)[-1].content
    assert effects == [("pay", 1), ("refund", 5)][: 1 + approved]


async def test_a_run_pauses_for_a_deferred_call_and_names_it(carrier, effects):
    agent, tools = agent_that_calls([("ship", {})]), FleetTools(carrier, USER, on_approval="pause")
    paused = await agent.run("Go.", capabilities=[tools])
    (named,) = paused.output.metadata.values()
    history = stored(paused.all_messages())
    assert await tools.resume(history) is None
    assert named == {"ref": (await carrier.complete(effects[0], "T1")).ref, "status": "pending"}
    results = await tools.resume(history)
    run = await agent.run(message_history=stored(history), deferred_tool_results=results, capabilities=[tools])
    assert (returns(run)[-1].content, len(effects)) == ("T1", 1)


async def test_a_history_saved_before_the_results_came_repeats_no_effect(client, effects):
    agent = agent_that_calls([("pay", {"amount": 1})])
    first = await agent.run("Go.", capabilities=[FleetTools(client, USER)])
    again = await agent.run(message_history=stored(first.all_messages()[:2]), capabilities=[FleetTools(client, USER)])
    assert (shown(again), effects) == (shown(first), [("pay", 1)])


async def test_an_image_reaches_the_model(client):
    run = await Agent(AutomaticModel(call_tools=["photo"]), capabilities=[FleetTools(client, USER)]).run("Go.")
    assert returns(run)[0].content[1].data == b"png"
