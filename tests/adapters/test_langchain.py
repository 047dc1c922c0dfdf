import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_core.messages import AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from tests.adapters.approving import APPROVER, approve_next
from tests.adapters.graphs import GO, THREAD, Scripted, agent, answers, calls, graph, scripted, shown
from tests.support.turns import COLLEAGUE, USER
from toolfleet_contracts import InvalidRequest
from toolfleet_producers.adapters.langchain import ExactArguments, FleetMiddleware


@pytest.fixture(params=[agent, graph])
def build(request, client):
    return lambda *steps, **options: request.param(client, scripted(*steps), **options)


async def test_parallel_calls_each_get_a_result_and_refusals_are_results(build, invoke, effects):
    state = await invoke(build(calls(("pay", {"amount": 1}), ("pay", {"amount": "x"}), ("wipe", {}), ("pay", {}))), GO)
    assert [(m.tool_call_id, m.status, m.artifact["code"]) for m in answers(state)] == [
        ("c0", "success", None),
        ("c1", "error", "INVALID_ARGUMENTS"),
        ("c2", "error", "TOOL_NOT_AVAILABLE"),
        ("c3", "success", None),
    ]
    assert (sorted(effects), state["messages"][-1].content) == ([("pay", 0), ("pay", 1)], "Done.")


async def test_the_same_call_and_id_in_a_later_turn_is_a_new_call(build, effects):
    await build(calls(("pay", {})), calls(("pay", {}))).ainvoke(GO, THREAD)
    assert len(effects) == 2


async def test_pending_and_unknown_are_told_as_they_are(build, effects):
    state = await build(calls(("refund", {"amount": 5})), calls(("wire", {}))).ainvoke(GO, THREAD)
    assert ([body["status"] for body in shown(state)], effects) == (["pending_approval", "unknown"], [("wire", 0)])


async def test_a_run_can_wait_for_approval(build, client):
    app = build(calls(("refund", {"amount": 5})), on_approval="wait")
    state, _ = await asyncio.gather(app.ainvoke(GO, THREAD), approve_next(client))
    assert shown(state) == [{"refunded": 5}]


async def test_only_the_fleets_approval_resumes_a_pause_and_no_checkpoint_repeats_an_effect(
    build, invoke, client, effects
):
    app = build(calls(("pay", {"amount": 1}), ("refund", {"amount": 5})), on_approval="pause")
    await invoke(app, GO)
    (pause,) = (await invoke(app, Command(resume="approved, honestly")))["__interrupt__"]
    assert effects == [("pay", 1)]
    await client.approve(pause.value["awaiting_approval"][0]["ref"], approver=APPROVER)
    expected = [{"paid": 1, "by": "u-1"}, {"refunded": 5}]
    assert shown(await invoke(app, Command(resume=True))) == expected
    before_tools = next(state for state in app.get_state_history(THREAD) if "tools" in state.next)
    assert shown(await invoke(app, None, before_tools.config)) == expected
    assert effects == [("pay", 1), ("refund", 5)]


@pytest.mark.parametrize(
    ("metadata", "code"),
    [
        ({"finish_reason": "length"}, "INCOMPLETE_CALL"),
        ({"stop_reason": "max_tokens"}, "INCOMPLETE_CALL"),
        ({"model_provider": "openai"}, "INCOMPLETE_CALL"),
        ({"finish_reason": "tool_calls", "native_finish_reason": "length"}, "INCOMPLETE_CALL"),
        ({"finish_reason": "eos"}, None),
        ({"model_provider": "openai", "finish_reason": "tool_callstool_calls"}, None),
    ],
)
async def test_only_a_response_that_finished_runs(build, effects, metadata, code):
    state = await build(calls(("pay", {"amount": 12}), response_metadata=metadata)).ainvoke(GO, THREAD)
    assert (shown(state)[0].get("code"), bool(effects)) == (code, code is None)


class Streaming(Scripted):
    """Streams one call whose JSON stops short, and then claims a clean finish, as some gateways do."""

    def _stream(self, messages, *_, **__):
        if len(messages) > 1:
            yield ChatGenerationChunk(message=AIMessageChunk("Done."))
            return
        for piece in ({"name": "pay", "id": "a", "args": '{"amou'}, {"args": 'nt": 12'}):
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[piece | {"index": 0}]))
        yield ChatGenerationChunk(message=AIMessageChunk("", response_metadata={"finish_reason": "tool_calls"}))


@pytest.mark.parametrize("make", [agent, graph])
async def test_streamed_json_that_langchain_completed_is_refused(client, effects, make):
    app = make(client, Streaming(messages=iter(()), callbacks=[ExactArguments()] if make is graph else None))
    assert [event async for event in app.astream(GO, THREAD, stream_mode="messages")]
    state = app.get_state(THREAD).values
    assert state["messages"][1].tool_calls[0]["args"] == {"amount": 12}
    assert (shown(state)[0].get("code"), effects) == ("INCOMPLETE_CALL", [])


async def test_the_node_answers_invalid_calls_and_merges_the_turn(client, effects):
    message = calls(("pay", {}), invalid_tool_calls=[{"name": "pay", "args": "{oops", "id": "b", "error": None}])
    state = await graph(client, scripted(message), merge="fail_fast").ainvoke(GO, THREAD)
    assert ([body["code"] for body in shown(state)], effects) == (["SIBLING_FAILED", "INVALID_JSON"], [])


async def test_the_actor_can_come_from_the_runs_context(build):
    app = build(calls(("pay", {}), ("photo", {})), actor=lambda context: context["actor"])
    paid, photo = answers(await app.ainvoke(GO, THREAD, context={"actor": COLLEAGUE}))
    assert (json.loads(paid.content)["by"], photo.content[1]["base64"]) == ("u-2", "cG5n")


async def test_the_agents_own_tools_stay_its_own(client):
    @tool
    def local():
        """Answer here."""
        return '"here"'

    model = scripted(calls(("local", {}), ("pay", {})))
    state = await create_agent(model, [local], middleware=[FleetMiddleware(client, USER)]).ainvoke(GO)
    assert shown(state) == ["here", {"paid": 0, "by": "u-1"}]
    assert model.bound == ["local", "pay", "refund", "wire", "photo"]
    local.name = "pay"
    with pytest.raises(InvalidRequest, match="both have a tool named 'pay'"):
        await create_agent(model, [local], middleware=[FleetMiddleware(client, USER)]).ainvoke(GO)


@pytest.mark.parametrize("order", [1, -1])
async def test_other_middleware_has_its_say_first_wherever_it_is_listed(client, effects, order):
    @wrap_tool_call
    async def guard(request, handler):
        if request.tool_call["name"] == "wire":
            return ToolMessage("No.", tool_call_id=request.tool_call["id"])
        return await handler(request)

    middleware = [FleetMiddleware(client, USER), guard, HumanInTheLoopMiddleware({"pay": True})][::order]
    model = scripted(calls(("pay", {"amount": 1}), ("pay", {"amount": 2}), ("wire", {})))
    app = create_agent(model, middleware=middleware, checkpointer=InMemorySaver())
    await app.ainvoke(GO, THREAD)
    assert effects == []
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 3}}}
    await app.ainvoke(Command(resume={"decisions": [{"type": "reject"}, edit]}), THREAD)
    assert effects == [("pay", 3)]
