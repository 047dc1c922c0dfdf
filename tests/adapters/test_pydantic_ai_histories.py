"""A turn is found again in a history that a UI has held, and is never taken for another."""

import asyncio
import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from pydantic_ai import Agent, DeferredToolRequests, ModelRequest, ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from tests.adapters.approving import APPROVER
from tests.adapters.test_pydantic_ai import agent_that_calls, drain, shown, stored
from tests.support.turns import USER
from toolfleet_contracts import Call, FleetUnavailable, NotFound
from toolfleet_producers.adapters.pydantic_ai import FleetTools

STEP = [("pay", {"amount": 5}), ("refund", {"amount": 9})]


def vercel(messages):
    return VercelAIAdapter.load_messages(VercelAIAdapter.dump_messages(messages))


def ag_ui(messages):
    from pydantic_ai.ui.ag_ui import AGUIAdapter

    return AGUIAdapter.load_messages(AGUIAdapter.dump_messages(messages))


def bare(messages):
    """Only the parts, as a UI rebuilds them from a stream."""
    return [type(message)(list(message.parts)) for message in messages]


def pausing(client):
    return FleetTools(client, USER, on_approval="pause")


def paying():
    """Answers every prompt with the same calls and ids."""

    def asked(messages):
        return isinstance(messages[-1].parts[-1], UserPromptPart)

    def model(messages, info):
        parts = [ToolCallPart(*call, f"c{n}") for n, call in enumerate(STEP)]
        return ModelResponse(parts if asked(messages) else [TextPart("Done.")])

    async def stream(messages, info):
        deltas = {n: DeltaToolCall(call[0], json.dumps(call[1]), tool_call_id=f"c{n}") for n, call in enumerate(STEP)}
        yield deltas if asked(messages) else "Done."

    return Agent(FunctionModel(model, stream_function=stream), output_type=[str, DeferredToolRequests])


async def approve(client):
    (waiting,) = await client.approvals(APPROVER)
    await client.approve(waiting.ref, approver=APPROVER)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("trip", "chat"), [(stored, None), (vercel, None), (ag_ui, "chat"), (bare, "chat")])
async def test_a_paused_history_resumes_and_a_second_request_is_a_second_payment(client, effects, trip, chat, streamed):
    agent, history = paying(), []
    options = {"conversation_id": chat, "event_stream_handler": drain if streamed else None}
    for done in range(2):
        run = await agent.run("Pay.", message_history=history, capabilities=[pausing(client)], **options)
        assert await pausing(client).resume(trip(run.all_messages()), conversation_id=chat) is None
        run = await agent.run(message_history=trip(run.all_messages()), capabilities=[pausing(client)], **options)
        assert isinstance(run.output, DeferredToolRequests)
        await approve(client)
        paused = trip(run.all_messages())
        results = await pausing(client).resume(paused, conversation_id=chat)
        for given in (None, results):
            run = await agent.run(
                message_history=paused, deferred_tool_results=given, capabilities=[pausing(client)], **options
            )
            assert run.output == "Done."
        assert effects == [("pay", 5), ("refund", 9)] * (done + 1)
        history = run.all_messages()
        if trip in (vercel, ag_ui):  # pydantic-ai pairs results by id there, so it cannot hold an id twice
            history = []


async def test_run_stream_names_its_turn_too(client, effects):
    async with paying().run_stream("Pay.", capabilities=[pausing(client)]) as run:
        await run.get_output()
    await paying().run(message_history=vercel(run.all_messages()), capabilities=[pausing(client)])
    assert effects == [("pay", 5)]


async def test_the_vercel_adapter_resumes_what_it_streamed(client, effects):
    async def post(messages, **options):
        body = {"trigger": "submit-message", "id": "chat", "messages": messages}
        adapter = VercelAIAdapter(paying(), VercelAIAdapter.build_run_input(json.dumps(body).encode()))
        if len(messages) > 1:
            results = await pausing(client).resume(adapter.messages, conversation_id=adapter.conversation_id)
            options["deferred_tool_results"] = results
        return [chunk async for chunk in adapter.run_stream(capabilities=[pausing(client)], **options)]

    asking = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Pay."}]}
    parts = [
        {"type": f"tool-{c.tool_name}", "toolCallId": c.tool_call_id, "state": "input-available", "input": c.input}
        for c in await post([asking])
        if c.type == "tool-input-available"
    ]
    await approve(client)
    chunks = await post([asking, {"id": "2", "role": "assistant", "parts": parts}])
    assert [chunk.delta for chunk in chunks if chunk.type == "text-delta"] == ["Done."]
    assert effects == [("pay", 5), ("refund", 9)]


@pytest.mark.parametrize("trip", [ag_ui, bare])
async def test_a_history_whose_turn_cannot_be_found_sends_no_write(client, effects, trip):
    history = trip((await paying().run("Pay.", capabilities=[pausing(client)])).all_messages())
    with pytest.raises(NotFound, match="Pass the conversation_id"):
        await pausing(client).resume(history)
    with pytest.raises(NotFound, match="Pass the conversation_id"):
        await paying().run(message_history=history, capabilities=[pausing(client)])
    assert effects == [("pay", 5)]


@pytest.mark.parametrize("trip", [vercel, bare])
async def test_responses_that_share_their_ids_each_find_their_own_turn(client, effects, trip):
    async def run(amount, **options):
        agent = agent_that_calls([("pay", {"amount": amount})])
        return await agent.run(capabilities=[FleetTools(client, USER)], conversation_id="chat", **options)

    runs = await asyncio.gather(*(run(amount, user_prompt="Pay.") for amount in range(3)))
    runs += [await run(amount, user_prompt="Pay.") for amount in range(3, 7)]
    for amount, first in enumerate(runs):
        assert shown(await run(amount, message_history=trip(first.all_messages()[:2]))) == shown(first)
    assert sorted(effects) == [("pay", amount) for amount in range(7)]


async def test_an_outage_is_told_as_doubt_in_a_stream_and_is_raised_otherwise(client, lose_replies):
    lose_replies(FleetUnavailable())
    run = await paying().run("Pay.", capabilities=[FleetTools(client, USER)], event_stream_handler=drain)
    assert [body["next_step"] for _, body in shown(run)] == ["do_not_retry"] * 2
    with pytest.raises(FleetUnavailable):
        await paying().run("Pay.", capabilities=[FleetTools(client, USER)])


async def test_a_response_stays_cut_off_after_a_ui_has_held_it(client, effects):
    agent = agent_that_calls([("pay", {"amount": 1})], finish_reason="length")
    async with agent.iter("Pay.", capabilities=[FleetTools(client, USER)]) as unfinished:
        async for node in unfinished:
            if Agent.is_call_tools_node(node):
                break
        history = vercel(unfinished.all_messages())
    run = await agent.run(message_history=history, capabilities=[FleetTools(client, USER)])
    assert (shown(run)[0][1]["code"], effects) == ("INCOMPLETE_CALL", [])


async def test_a_history_that_the_first_release_paused_is_not_sent_again(client, effects):
    response = ModelResponse([ToolCallPart(*call, f"c{n}") for n, call in enumerate(STEP)])
    response = replace(response, timestamp=datetime(2026, 1, 1, tzinfo=UTC), run_id="r", conversation_id="chat")
    history = [ModelRequest([UserPromptPart("Pay.")]), response]
    await client.run(
        [Call(*call, f"c{n}") for n, call in enumerate(STEP)],
        actor=USER,
        conversation="chat",
        turn="20a736153b6ea60d1144a3a12208c4f3",
    )
    await approve(client)
    assert await pausing(client).resume(history)
    assert (await paying().run(message_history=history, capabilities=[pausing(client)])).output == "Done."
    with pytest.raises(NotFound):
        await paying().run(message_history=vercel(history), capabilities=[pausing(client)], conversation_id="chat")
    assert effects == [("pay", 5), ("refund", 9)]
