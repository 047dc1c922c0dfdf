"""LangGraph's functional API keeps the model's message in a task's result, stored apart from the checkpoint."""

import asyncio
import copy
import itertools
import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph

from tests.adapters.graphs import GO, THREAD, agent, calls, graph, scripted, shown
from tests.support.turns import USER
from toolfleet_contracts import ConfigurationError
from toolfleet_producers.adapters import langgraph_durability
from toolfleet_producers.adapters.langchain import fleet_node

PAY = ("pay", {"amount": 5})
PAID = [{"paid": 5, "by": "u-1"}]


def new_messages():
    return (calls(PAY, id=f"message-{n}") for n in itertools.count())


class HeldResults(InMemorySaver):
    """Stores no task's result until the adapter has been seen to wait for one, or has paid without waiting."""

    def __init__(self):
        super().__init__()
        self.released, self.reads = threading.Event(), itertools.count()

    def get_tuple(self, config):
        if next(self.reads) == 3:
            self.released.set()
        return super().get_tuple(config)

    def put_writes(self, *args, **options):
        assert self.released.wait(60)
        super().put_writes(*args, **options)


@pytest.mark.parametrize("tools_in_task", [True, False])
async def test_a_crash_at_the_write_does_not_ask_the_model_again(client, effects, tools_in_task):
    node, messages = fleet_node(client, USER), new_messages()
    saver, after_crash = HeldResults(), InMemorySaver()

    @task
    def model():
        return next(messages)

    def tools(message):
        answered = node.invoke({"messages": [message]})
        if not after_crash.writes:
            kept = copy.deepcopy((saver.storage, saver.writes, saver.blobs))
            after_crash.storage, after_crash.writes, after_crash.blobs = kept
            saver.released.set()
        return answered

    def flow(given):
        message = model().result()
        return task(tools)(message).result() if tools_in_task else tools(message)

    for store, given in ((saver, 1), (after_crash, None)):
        assert shown(await asyncio.to_thread(entrypoint(checkpointer=store)(flow).invoke, given, THREAD)) == PAID
    assert effects == [("pay", 5)]


@pytest.mark.parametrize("with_ids", [True, False])
async def test_each_message_of_an_async_entrypoint_is_a_turn(client, effects, with_ids):
    node, messages = fleet_node(client, USER), new_messages()

    @task
    async def model():
        return next(messages) if with_ids else calls(PAY)

    @task
    async def tools(message):
        return await node.ainvoke({"messages": [message]})

    @entrypoint(checkpointer=InMemorySaver())
    async def flow(given):
        return [shown(await tools(await model())) for _ in range(2)]

    assert (await flow.ainvoke(1, THREAD), effects) == ([PAID] * 2, [("pay", 5)] * 2)


@pytest.mark.parametrize("where", ["entrypoint", "task", "node"])
async def test_a_message_that_is_stored_nowhere_sends_no_write(client, effects, where):
    node = fleet_node(client, USER)

    async def ask_and_run(given):
        return await node.ainvoke({"messages": [next(new_messages())]})

    async def in_task(given):
        return await task(ask_and_run)(given)

    if where == "node":
        built = StateGraph(MessagesState).add_node("both", ask_and_run).add_edge(START, "both")
        app = built.compile(checkpointer=InMemorySaver())
    else:
        app = entrypoint(checkpointer=InMemorySaver())(in_task if where == "task" else ask_and_run)
    with pytest.raises(ConfigurationError, match="Call the model in an earlier node or @task"):
        await app.ainvoke(GO, THREAD)
    assert effects == []


async def test_a_node_may_pass_on_messages_from_its_state(client, effects):
    node = fleet_node(client, USER)

    async def wrapper(state):
        return await node.ainvoke({"messages": state["messages"][-1:]})

    built = StateGraph(MessagesState).add_node("tools", wrapper).add_edge(START, "tools")
    state = await built.compile(checkpointer=InMemorySaver()).ainvoke({"messages": [next(new_messages())]}, THREAD)
    assert shown(state) == PAID


async def test_a_task_result_that_is_never_stored_sends_no_write(client, effects, monkeypatch):
    monkeypatch.setattr(langgraph_durability, "TASK_RESULTS_SECONDS", 0)

    class Forgetful(InMemorySaver):
        def put_writes(self, *args, **options):
            return None

    @task
    async def model():
        return next(new_messages())

    @entrypoint(checkpointer=Forgetful())
    async def flow(given):
        return await fleet_node(client, USER).ainvoke({"messages": [await model()]})

    with pytest.raises(ConfigurationError, match="earlier tasks have not been stored"):
        await flow.ainvoke(1, THREAD)
    assert effects == []


@pytest.mark.parametrize("make", [agent, graph])
@pytest.mark.parametrize("durability", ["async", "sync"])
async def test_an_agent_runs_within_a_task(client, effects, make, durability):
    inner = make(client, scripted(calls(PAY)), saver=lambda: None)

    @task
    def delegate():
        return inner.invoke(GO)

    flow = entrypoint(checkpointer=InMemorySaver())(lambda given: delegate().result())
    state = await asyncio.to_thread(flow.invoke, 1, THREAD, durability=durability)
    assert (shown(state), effects) == (PAID, [("pay", 5)])
