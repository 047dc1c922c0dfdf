"""A turn is found again in a history that a UI has held, and is never taken for another."""

import asyncio
import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import tool
from pydantic_ai import Agent, DeferredToolRequests, ModelRequest, ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.capabilities import AbstractCapability, PrefixTools
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from tests.adapters.approving import APPROVER
from tests.adapters.graphs import GO, answers, calls, scripted
from tests.adapters.test_pydantic_ai import agent_that_calls, drain, returns, shown, stored
from tests.support.turns import USER
from toolfleet_contracts import Call, FleetUnavailable, NotFound, TurnForgotten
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


@pytest.mark.parametrize("handler", [None, drain], ids=["whole", "streamed"])
@pytest.mark.parametrize(("when", "status"), [("naming", "failed"), ("sending", "unknown"), ("listing", "succeeded")])
async def test_an_outage_is_told_to_the_model_and_ends_no_run(client, effects, outage, handler, when, status):
    class Failing(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            if when == "naming":
                outage()
            return request_context

        async def before_node_run(self, ctx, *, node):
            if Agent.is_call_tools_node(node) if when == "sending" else effects:
                outage()
            return node

    run = await paying().run("Pay.", capabilities=[Failing(), FleetTools(client, USER)], event_stream_handler=handler)
    assert (shown(run)[0][1].get("status", "succeeded"), run.output) == (status, "Done.")
    assert effects == [("pay", 5)] * (status == "succeeded")
    with pytest.raises(FleetUnavailable):
        await paying().run("Pay.", capabilities=[FleetTools(client, USER)])


async def test_an_agent_within_another_frameworks_tool_pays_once_in_an_outage(client, effects, lose_replies):
    lose_replies(FleetUnavailable())

    @tool
    async def delegate():
        """Ask the other agent."""
        run = await agent_that_calls([STEP[0]]).run("Pay.", capabilities=[FleetTools(client, USER)])
        return shown(run)[0][1]["status"]

    retry = ToolRetryMiddleware(initial_delay=0)
    state = await create_agent(scripted(calls(("delegate", {}))), [delegate], middleware=[retry]).ainvoke(GO)
    assert (answers(state)[0].content, effects) == ("unknown", [("pay", 5)])


async def test_paused_histories_that_differ_by_an_optional_argument_each_get_their_own_result(bank):
    histories = []
    for arguments in ({"amount": 5000}, {"amount": 5000, "to": "credit"}):
        agent = agent_that_calls([("send", arguments)])
        run = await agent.run("Go.", capabilities=[pausing(bank)], conversation_id="chat")
        histories.append(ag_ui(run.all_messages()))
    await bank.approve((await bank.approvals(APPROVER))[1].ref, approver=APPROVER)
    first, second = [await pausing(bank).resume(history, conversation_id="chat") for history in histories]
    assert (first, json.loads(second.calls["c0"].return_value)) == (None, {"to": "credit"})


async def test_a_history_found_only_by_its_calls_is_not_told_that_an_erased_secret_was_set(bank, effects):
    options = {"capabilities": [pausing(bank)], "conversation_id": "chat"}
    run = await agent_that_calls([("set_pin", {"pin": "1111"})]).run("Go.", **options)
    other = bare([run.all_messages()[0], ModelResponse([ToolCallPart("set_pin", {"pin": "2222"}, "c0")])])
    assert shown(await agent_that_calls().run(message_history=other, **options))[0][1]["status"] == "unknown"
    assert "unknown" in (await pausing(bank).resume(other, conversation_id="chat")).calls["c0"].message
    assert shown(await agent_that_calls().run(message_history=run.all_messages()[:2], **options)) == shown(run)
    assert effects == ["1111"]


@pytest.mark.parametrize("trip", [stored, ag_ui])
async def test_tools_may_be_given_a_prefix(client, bank, effects, trip):
    def options():
        prefixed = [PrefixTools(pausing(client), "shop"), PrefixTools(pausing(bank), "bank")]
        return {"capabilities": prefixed, "conversation_id": "chat"}

    agent = agent_that_calls([("bank_ring", {}), ("shop_refund", {"amount": 9})])
    history = trip((await agent.run("Go.", **options())).all_messages())
    await approve(client)
    results = await pausing(client).resume(history, conversation_id="chat")
    run = await agent.run(message_history=history, deferred_tool_results=results, **options())
    (refund,) = (part for part in returns(run) if part.tool_call_id == "c1")
    assert (json.loads(refund.content), effects) == ({"refunded": 9}, ["ring", ("refund", 9)])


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


async def test_a_deleted_turn_is_not_sent_again_and_does_not_keep_a_new_response_from_its_name(fleet, effects):
    @fleet.tool(description="Pay.")
    def pay(amount: int):
        effects.append(amount)

    async with fleet.testing(audit_days=30) as client:
        agent, tools = agent_that_calls(STEP[:1]), [FleetTools(client, USER)]
        first = await agent.run("Pay.", capabilities=tools, conversation_id="chat")
        await client.advance(31 * 86400)
        asked, response = first.all_messages()[:2]
        for resumed in (response, replace(response, metadata=None)):
            with pytest.raises(TurnForgotten):
                await agent.run(message_history=[asked, resumed], capabilities=tools)
        assert effects == [5]
        await agent.run("Pay.", capabilities=tools, conversation_id="chat")
        assert effects == [5, 5]
