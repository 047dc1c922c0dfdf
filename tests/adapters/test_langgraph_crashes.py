"""No crash, outage or upgrade makes a LangGraph run repeat a write."""

import asyncio
import itertools
import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolErrorMiddleware, ToolRetryMiddleware, before_model
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from tests.adapters.approving import APPROVER
from tests.adapters.graphs import GO, THREAD, agent, answers, calls, graph, scripted, shown
from tests.support.turns import COLLEAGUE, USER
from toolfleet_contracts import Call, ConfigurationError, FleetError, FleetUnavailable, ResultTimeout
from toolfleet_producers.adapters.langchain import FleetMiddleware, fleet_node
from toolfleet_producers.adapters.langgraph_internals import GraphLoop

PAY = ("pay", {"amount": 5})
either = pytest.mark.parametrize("make", [agent, graph])


class HeldSaver(InMemorySaver):
    """Stores nothing of one graph until it is released, and loses whatever comes after the first effect."""

    def __init__(self, effects, held_at_depth):
        super().__init__()
        self.effects, self.depth, self.released, self.restarted = effects, held_at_depth, threading.Event(), False

    def put(self, config, *args):
        if bool(config["configurable"]["checkpoint_ns"]) == bool(self.depth):
            assert self.released.wait(60)
        return config if self.effects and not self.restarted else super().put(config, *args)

    def put_writes(self, *args, **options):
        if self.released.is_set() and (self.restarted or not self.effects):
            super().put_writes(*args, **options)

    async def aput(self, *args):
        return await asyncio.to_thread(self.put, *args)


def around(inner, saver):
    return StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile(checkpointer=saver)


@either
@pytest.mark.parametrize("held", ["graph", "subgraph", "parent"])
async def test_a_write_waits_for_its_checkpoint(client, effects, invoke, monkeypatch, make, held):
    saver, looks = HeldSaver(effects, held == "subgraph"), itertools.count()
    is_stored = GraphLoop.is_stored

    def look(result):
        """The store catches up only once the adapter has been seen to wait for it."""
        if not result and next(looks) == 5:
            saver.released.set()
        return result

    monkeypatch.setattr(GraphLoop, "is_stored", lambda run: look(is_stored(run)))
    model = scripted(calls(PAY))
    if held == "graph":
        app = make(client, model, saver=lambda: saver)
    else:
        app = around(make(client, model, saver=lambda: None), saver)
    await invoke(app, GO)
    saver.restarted = True
    assert shown(await invoke(app, None)) == [{"paid": 5, "by": "u-1"}]
    assert effects == [("pay", 5)]


@either
async def test_a_checkpoint_that_cannot_be_stored_lets_no_write_out(client, effects, invoke, make):
    class Full(InMemorySaver):
        def put(self, config, checkpoint, metadata, versions):
            if metadata["step"] > 0:
                raise OSError("The disk is full.")
            return super().put(config, checkpoint, metadata, versions)

    with pytest.raises(OSError, match="full"):
        await invoke(make(client, scripted(calls(PAY)), saver=Full), GO)
    assert effects == []


@either
async def test_saving_only_on_exit_refuses_writes_and_runs_reads(client, effects, invoke, make):
    app = make(client, scripted(calls(("photo", {})), calls(PAY)))
    with pytest.raises(ConfigurationError, match='Pass durability="async"'):
        await invoke(app, GO, durability="exit")
    assert effects == []
    assert [message.status for message in answers(await invoke(app, None))] == ["success"] * 2


@either
async def test_a_subgraph_that_saves_nothing_refuses_writes(client, effects, invoke, make):
    app = around(make(client, scripted(calls(PAY)), saver=lambda: False), InMemorySaver())
    with pytest.raises(ConfigurationError, match="checkpointer=False"):
        await invoke(app, GO)
    assert effects == []


async def test_a_graph_in_between_that_saves_nothing_refuses_writes(client, effects):
    app = around(around(agent(client, scripted(calls(PAY)), saver=lambda: None), False), InMemorySaver())
    with pytest.raises(ConfigurationError, match="checkpointer=False"):
        await app.ainvoke(GO, THREAD)
    assert effects == []


@either
@pytest.mark.parametrize("own", ["inherited", "kept", "thread"])
async def test_an_agent_within_a_tool_pays_once(client, effects, invoke, make, own):
    saver = {"inherited": lambda: None, "kept": lambda: True, "thread": InMemorySaver}[own]
    inner = make(client, scripted(calls(PAY)), saver=saver)

    @tool
    def delegate():
        """Ask the other agent."""
        return answers(inner.invoke(GO, {"configurable": {"thread_id": "d"}} if own == "thread" else None))[0].content

    outer = create_agent(scripted(calls(("delegate", {}))), [delegate], checkpointer=InMemorySaver())
    assert (shown(await invoke(outer, GO)), effects) == ([{"paid": 5, "by": "u-1"}], [("pay", 5)])


@either
async def test_without_a_thread_a_write_in_doubt_is_not_repeated_and_a_finished_one_is(client, effects, make):
    for step in (("wire", {}), ("wire", {}), PAY, PAY):
        await make(client, scripted(calls(step, id="reused")), saver=lambda: None).ainvoke(GO)
    assert effects == [("wire", 0), ("pay", 5), ("pay", 5)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("error", [FleetUnavailable(), ResultTimeout(), FleetError("The client is closed."), OSError()])
async def test_a_write_that_may_have_been_sent_is_told_as_in_doubt(client, effects, invoke, lose_replies, error, order):
    lose_replies(error)
    retrying = [ToolRetryMiddleware(initial_delay=0), ToolErrorMiddleware(lambda error, request: "Try again.")]
    app = create_agent(
        scripted(calls(PAY, ("photo", {}))), middleware=[*retrying, FleetMiddleware(client, USER)][::order]
    )
    told = [(body["status"], body["next_step"]) for body in shown(await invoke(app, GO))]
    assert (told, effects) == ([("unknown", "do_not_retry"), ("failed", "retry_later")], [("pay", 5)])


async def test_the_model_hears_of_the_doubt_though_the_fleet_stays_away(client):
    def steps():
        client.close_now()
        yield calls(PAY)
        yield "It is not confirmed."

    model = scripted()
    model.messages = steps()
    app = agent(client, model)
    state = await app.ainvoke(GO, THREAD)
    assert (shown(state)[0]["status"], state["messages"][-1].content) == ("unknown", "It is not confirmed.")
    with pytest.raises(FleetError, match="closed"):
        await app.ainvoke(GO, THREAD)


@pytest.mark.parametrize("saver", [InMemorySaver, lambda: None], ids=["saved", "unsaved"])
async def test_the_node_tells_the_model_of_an_outage(client, effects, lose_replies, saver):
    lose_replies(FleetUnavailable())
    state = await graph(client, scripted(calls(PAY)), saver=saver).ainvoke(GO, THREAD)
    assert (shown(state)[0]["status"], effects) == ("unknown", [("pay", 5)])


async def test_an_outage_after_a_sub_agents_write_does_not_start_it_again(client, effects, invoke, outage):
    @before_model
    def fail_after_the_write(state, runtime):
        if effects:
            outage()

    inner = create_agent(scripted(calls(PAY)), middleware=[fail_after_the_write, FleetMiddleware(client, USER)])

    @tool
    def delegate():
        """Ask the other agent."""
        return answers(inner.invoke(GO))[0].content

    retry = ToolRetryMiddleware(initial_delay=0)
    outer = create_agent(scripted(calls(("delegate", {}))), [delegate], middleware=[retry])
    assert (shown(await invoke(outer, GO)), effects) == ([{"paid": 5, "by": "u-1"}], [("pay", 5)])


async def test_retrying_middleware_hides_no_unsafe_set_up(client, effects, invoke):
    fleet = FleetMiddleware(client, lambda context: context["by"])
    step = calls(PAY, ("pay", {"amount": 6}))
    app = create_agent(scripted(step), middleware=[ToolRetryMiddleware(), fleet], checkpointer=InMemorySaver())
    with pytest.raises(ConfigurationError, match="durability"):
        await invoke(app, GO, context={"by": USER}, durability="exit")
    with pytest.raises(ConfigurationError, match="gives no actor"):
        await invoke(app, None)
    await invoke(app, None, context={"by": USER})
    assert effects == [("pay", 5), ("pay", 6)]


@either
async def test_a_turn_paused_in_a_subgraph_resumes_once(client, effects, invoke, make):
    inner = make(client, scripted(calls(("refund", {"amount": 9}), PAY)), saver=lambda: None, on_approval="pause")
    app = around(inner, InMemorySaver())
    await invoke(app, GO)
    (pause,) = (await invoke(app, Command(resume=True)))["__interrupt__"]
    await client.approve(pause.value["awaiting_approval"][0]["ref"], approver=APPROVER)
    assert len(answers(await invoke(app, Command(resume=True)))) == 2
    assert effects == [("refund", 9), ("pay", 5)]


async def test_a_pause_that_another_actor_resumes_sends_nothing_again(client, effects):
    app = agent(client, scripted(calls(("refund", {"amount": 5}))), lambda context: context["by"], on_approval="pause")
    await app.ainvoke(GO, THREAD, context={"by": USER})
    state = await app.ainvoke(Command(resume=True), THREAD, context={"by": COLLEAGUE})
    assert (shown(state)[0]["status"], len(await client.approvals(APPROVER))) == ("unknown", 1)


async def test_calls_that_the_first_release_sent_one_by_one_are_not_sent_again(client, effects, invoke):
    steps = [PAY, ("refund", {"amount": 9}), ("pay", {"amount": 7})]
    app = agent(client, scripted(), on_approval="pause")
    app.update_state(THREAD, {"messages": [("user", "Go."), calls(*steps, id="m")]}, as_node="model")
    for n, turn in enumerate(["3d1fc7f247a14393fa21a3da46066fac", "5b2bc39ce3e77118b64efbb5bf693294"]):
        await client.run([Call(*steps[n], f"c{n}")], actor=USER, conversation="c", turn=turn)
    (pause,) = (await invoke(app, None))["__interrupt__"]
    await client.approve(pause.value["awaiting_approval"][0]["ref"], approver=APPROVER)
    assert shown(await invoke(app, Command(resume=True)))[1] == {"refunded": 9}
    assert effects == [("pay", 5), ("pay", 7), ("refund", 9)]


async def test_a_turn_that_the_first_release_sent_without_a_thread_is_not_sent_again(client, effects):
    await client.run([Call(*PAY, "c0")], actor=USER, conversation="first", turn="m")
    app = around(fleet_node(client, USER), None)
    state = await app.ainvoke({"messages": [HumanMessage("Go.", id="first"), calls(PAY, id="m")]})
    assert (shown(state)[0]["paid"], effects) == (5, [("pay", 5)])
