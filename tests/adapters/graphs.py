"""Scripted models, agents and graphs for the LangChain tests."""

import json

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

from tests.support.turns import USER
from toolfleet_producers.adapters.langchain import FleetMiddleware, fleet_node

GO = {"messages": [("user", "Go.")]}
THREAD = {"configurable": {"thread_id": "c"}}


class Scripted(GenericFakeChatModel):
    bound: list = []  # noqa: RUF012

    def bind_tools(self, tools, **_):
        self.bound = [each["function"]["name"] if isinstance(each, dict) else each.name for each in tools]
        return self


def scripted(*steps):
    return Scripted(messages=iter([*steps, *["Done."] * 3]))


def calls(*pairs, **fields):
    made = [{"name": name, "args": args, "id": f"c{n}"} for n, (name, args) in enumerate(pairs)]
    return AIMessage("", tool_calls=made, **fields)


def agent(client, model, actor=USER, saver=InMemorySaver, **options):
    return create_agent(model, middleware=[FleetMiddleware(client, actor, **options)], checkpointer=saver())


def graph(client, model, actor=USER, saver=InMemorySaver, **options):
    built = StateGraph(MessagesState)
    built.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    built.add_node("tools", fleet_node(client, actor, **options))
    built.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return built.compile(checkpointer=saver())


def answers(state):
    return [message for message in state["messages"] if isinstance(message, ToolMessage)]


def shown(state):
    return [json.loads(message.content) for message in answers(state)]
