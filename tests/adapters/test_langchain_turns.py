"""In `create_agent`, a response is one turn. These also hold `langgraph_internals` to the installed LangGraph."""

import asyncio
import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from tests.adapters.approving import APPROVER
from tests.adapters.graphs import GO, THREAD, agent, answers, calls, scripted, shown
from tests.support.turns import USER
from toolfleet_contracts import InvalidRequest
from toolfleet_producers.adapters import collector
from toolfleet_producers.adapters.langchain import FleetMiddleware

either_order = pytest.mark.parametrize("order", [1, -1])


class Guard(AgentMiddleware):
    """Answers for the seat 13 itself."""

    def wrap_tool_call(self, request, handler):
        return self._refusal(request) or handler(request)

    async def awrap_tool_call(self, request, handler):
        return self._refusal(request) or await handler(request)

    def _refusal(self, request):
        call = request.tool_call
        return ToolMessage('"No."', tool_call_id=call["id"]) if call["args"] == {"seat": 13} else None


def booking(*seats):
    return calls(*(("book", {"seat": seat}) for seat in seats))


def booked(*seats):
    return [("book", seat) for seat in seats]


def build(step, *middleware, tools=()):
    return create_agent(scripted(step), tools, middleware=middleware, checkpointer=InMemorySaver())


def turns(state):
    return {message.artifact["ref"].partition("-")[0] for message in answers(state) if message.artifact}


def codes(state):
    return [message.artifact and message.artifact["code"] for message in answers(state)]


@pytest.mark.parametrize("limit", [None, 1])
async def test_more_calls_than_run_at_once_are_one_turn_in_order(travel, effects, invoke, limit):
    stock = [ToolRetryMiddleware(), PIIMiddleware("email", apply_to_tool_results=True), HumanInTheLoopMiddleware({})]
    app = build(booking(*range(40)), stock[0], FleetMiddleware(travel, USER), *stock[1:])
    state = await invoke(app, GO, THREAD | {"max_concurrency": limit})
    assert (effects, len(turns(state))) == (booked(*range(40)), 1)
    assert shown(state) == [{"booked": seat} for seat in range(40)]


@pytest.mark.parametrize("others", [[], [Guard()]])
async def test_the_merge_rule_spans_the_response(travel, effects, invoke, others):
    state = await invoke(build(booking(1, -1, 2), *others, FleetMiddleware(travel, USER, merge="all_or_nothing")), GO)
    assert (shown(state)[0]["undone"], codes(state)[2], effects) == (True, "SIBLING_FAILED", [])


async def test_a_streamed_run_is_one_turn(travel, effects):
    app = build(booking(1, 2, 3), Guard(), FleetMiddleware(travel, USER))
    states = [state async for state in app.astream(GO, THREAD, stream_mode="values")]
    assert (effects, len(turns(states[-1]))) == (booked(1, 2, 3), 1)


@either_order
@pytest.mark.parametrize(("merge", "seats"), [("collect", [1, 2]), ("fail_fast", []), ("all_or_nothing", [])])
async def test_a_call_that_a_guard_stops_counts_in_the_merge(travel, effects, invoke, order, merge, seats):
    state = await invoke(build(booking(1, 13, 2), *[Guard(), FleetMiddleware(travel, USER, merge=merge)][::order]), GO)
    assert (effects, len(turns(state)), shown(state)[1]) == (booked(*seats), 1, "No.")


async def test_a_call_over_the_agents_limit_counts_in_the_merge(travel, effects):
    fleet = FleetMiddleware(travel, USER, merge="all_or_nothing")
    state = await build(booking(1, 2), fleet, ToolCallLimitMiddleware(run_limit=1)).ainvoke(GO, THREAD)
    assert (effects, "SIBLING_FAILED" in codes(state)) == ([], True)


@pytest.mark.parametrize(
    ("merge", "seats"), [("collect", [1, 2, 3, 4]), ("fail_fast", [1, 2, 3]), ("all_or_nothing", [])]
)
async def test_guarded_calls_that_cannot_all_start_keep_order_and_rule(travel, effects, invoke, merge, seats):
    app = build(booking(1, 2, 3, -1, 4), Guard(), FleetMiddleware(travel, USER, merge=merge))
    await invoke(app, GO, THREAD | {"max_concurrency": 2})
    assert effects == booked(*seats)


async def test_guarded_calls_beyond_the_default_thread_pool_keep_their_order(travel, effects, invoke):
    await invoke(build(booking(*range(20, 60)), Guard(), FleetMiddleware(travel, USER)), GO)
    assert effects == booked(*range(20, 60))


async def test_nothing_runs_behind_an_unknown_write_of_an_earlier_part(client, effects):
    app = build(calls(("wire", {}), ("pay", {})), Guard(), FleetMiddleware(client, USER))
    state = await app.ainvoke(GO, THREAD | {"max_concurrency": 1})
    assert (codes(state), effects) == (["OUTCOME_UNKNOWN", "BEHIND_UNKNOWN"], [("wire", 0)])


async def test_a_replay_that_groups_the_calls_otherwise_repeats_none(travel, effects):
    app = build(booking(1, 2, 3), Guard(), FleetMiddleware(travel, USER))
    first = await app.ainvoke(GO, THREAD | {"max_concurrency": 2})
    before_tools = next(state for state in app.get_state_history(THREAD) if "tools" in state.next)
    for limit in (1, None):
        assert shown(await app.ainvoke(None, before_tools.config | {"max_concurrency": limit})) == shown(first)
    assert effects == booked(1, 2, 3)


async def test_a_guard_that_admits_one_call_at_a_time_does_not_hang(travel, effects, monkeypatch):
    monkeypatch.setattr(collector, "MAX_WAIT_SECONDS", 0)
    lock = asyncio.Lock()

    class OneByOne(AgentMiddleware):
        async def awrap_tool_call(self, request, handler):
            async with lock:
                return await handler(request)

    await build(booking(1, 2), OneByOne(), FleetMiddleware(travel, USER)).ainvoke(GO, THREAD)
    assert effects == booked(1, 2)


async def test_the_turn_does_not_wait_for_the_agents_own_tools(travel, invoke):
    done = threading.Event()

    class Watch(Guard):
        def _refusal(self, request):
            return None

    @tool
    def local():
        """Wait for the booking."""
        return str(done.wait(60)).lower()

    run = travel.run

    async def running(*args, **options):
        done.set()
        return await run(*args, **options)

    travel.run = running
    app = build(calls(("local", {}), ("book", {"seat": 1})), Watch(), FleetMiddleware(travel, USER), tools=[local])
    assert shown(await invoke(app, GO)) == [True, {"booked": 1}]


@either_order
async def test_a_reviewers_edits_and_rejections_hold_in_the_turn(travel, effects, invoke, order):
    app = build(booking(1, 2, 3), *[HumanInTheLoopMiddleware({"book": True}), FleetMiddleware(travel, USER)][::order])
    await invoke(app, GO)
    edit = {"type": "edit", "edited_action": {"name": "book", "args": {"seat": 9}}}
    state = await invoke(app, Command(resume={"decisions": [{"type": "approve"}, {"type": "reject"}, edit]}))
    assert (effects, len(turns(state))) == (booked(1, 9), 1)


@either_order
async def test_calls_wait_for_one_that_a_reviewer_is_asked_about(client, effects, invoke, order):
    reviewer = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")
    app = build(calls(("pay", {"amount": 1}), ("wire", {})), *[reviewer, FleetMiddleware(client, USER)][::order])
    assert (len((await invoke(app, GO))["__interrupt__"]), effects) == (1, [])
    state = await invoke(app, Command(resume={"type": "approve"}))
    assert (effects, len(turns(state))) == ([("pay", 1), ("wire", 0)], 1)


async def test_a_reviewer_may_answer_for_one_call_at_a_time(travel, effects, invoke):
    reviewer = HumanInTheLoopMiddleware({"book": True}, interrupt_mode="per_call")
    app = build(booking(1, 2), reviewer, FleetMiddleware(travel, USER))
    asked = {each.value["tool_call_id"]: each.id for each in (await invoke(app, GO))["__interrupt__"]}
    for call_id in ("c0", "c1"):
        state = await invoke(app, Command(resume={asked[call_id]: {"type": "approve"}}))
    assert (effects, state["messages"][-1].content) == (booked(1, 2), "Done.")


async def test_a_paused_turn_is_one_interrupt(client, effects, invoke):
    step = calls(("refund", {"amount": 1}), ("pay", {"amount": 2}), ("refund", {"amount": 3}))
    app = agent(client, scripted(step), on_approval="pause")
    state = await invoke(app, GO)
    for _ in range(2):
        (pause,) = state["__interrupt__"]
        waiting = (await client.approvals(APPROVER))[0]
        assert waiting.ref in [each["ref"] for each in pause.value["awaiting_approval"]]
        await client.approve(waiting.ref, approver=APPROVER)
        state = await invoke(app, Command(resume=True))
    assert (effects, state["messages"][-1].content) == ([("refund", 1), ("pay", 2), ("refund", 3)], "Done.")


async def test_a_call_that_did_not_parse_counts_in_the_merge(client, effects):
    broken = [{"name": "pay", "args": "{oops", "id": "b", "error": None}]
    app = agent(client, scripted(calls(("pay", {}), invalid_tool_calls=broken)), merge="fail_fast")
    assert ("SIBLING_FAILED" in codes(await app.ainvoke(GO, THREAD)), effects) == (True, [])


@either_order
async def test_two_fleets_each_get_their_own_calls(client, travel, effects, invoke, order):
    step = calls(("pay", {"amount": 1}), ("book", {"seat": 1}), ("fly", {}), ("book", {"seat": 2}))
    app = build(step, *[FleetMiddleware(client, USER), FleetMiddleware(travel, USER)][::order])
    state = await invoke(app, GO)
    assert codes(state) == [None, None, "TOOL_NOT_AVAILABLE", None]
    for fleet, tools in ((client, ["pay"]), (travel, ["book", "book"])):
        handle = await fleet.attach(actor=USER, conversation="c", turn=state["messages"][1].id)
        assert [result.tool for result in (await handle.result()).results] == tools


async def test_two_fleets_resume_in_a_new_process(client, travel, effects):
    saver = InMemorySaver()

    def started(*steps):
        middleware = [FleetMiddleware(each, USER, on_approval="pause") for each in (travel, client)]
        return create_agent(scripted(*steps), middleware=middleware, checkpointer=saver)

    await started(calls(("refund", {"amount": 1}), ("book", {"seat": 1}))).ainvoke(GO, THREAD)
    await client.approve((await client.approvals(APPROVER))[0].ref, approver=APPROVER)
    assert shown(await started().ainvoke(Command(resume=True), THREAD)) == [{"refunded": 1}, {"booked": 1}]
    assert effects == [("book", 1), ("refund", 1)]


async def test_two_fleets_may_not_share_a_tools_name(client):
    with pytest.raises(InvalidRequest, match=r"another fleet .* named 'pay'; rename one"):
        await build("Hello.", FleetMiddleware(client, USER), FleetMiddleware(client, USER)).ainvoke(GO, THREAD)
