"""Narrowing, ranking and declaring a fleet's tools when it has many."""

import pytest
from anthropic.types import ToolUnionParam
from openai.types.responses import ToolParam
from pydantic import TypeAdapter

from benchmarks import recall
from tests.support.corpus import corpus_path
from tests.support.turns import BOSS, USER, call, one
from toolfleet_contracts import InvalidRequest
from toolfleet_contracts.many_tools import TooManyTools
from toolfleet_workers import Toolset


def add(group, name, description, **options):
    group.add_tool(name=name, description=description, schema={}, handler=lambda ctx, args: None, **options)


@pytest.fixture
def client(fleet):
    fleet.include(billing := Toolset("billing", tags={"billing"}))
    add(billing, "issueRefund", "Give money back for an order.", tags={"writes"})
    add(billing, "invoices.list", "List invoices.")
    add(billing, "refund_all_orders", "Refund every order.", roles={"finance"})
    add(fleet, "get_order", "Read an order. 查询订单")
    fleet.add_tool_search()
    with fleet.testing() as client:
        yield client


def names(client, actor=USER, **narrowing):
    return [spec.name for spec in client.specs(actor, **narrowing)]


def test_tags_and_names_narrow_and_never_show_what_roles_hide(client):
    assert names(client, tags=["billing"]) == ["issueRefund", "invoices_list"]
    assert names(client, tags={"writes", "absent"}) == ["issueRefund"]
    assert names(client, only=["invoices.list", "get_order", "refund_all_orders"]) == ["invoices_list", "get_order"]
    assert names(client, only=[]) == names(client, tags=["billing"], only=["get_order"]) == []
    with pytest.raises(InvalidRequest, match="tags"):
        client.tools(USER, tags="billing")


def test_a_query_ranks_and_stays_text(client):
    assert names(client, query="refunding the orders", limit=2) == ["issueRefund", "get_order"]
    assert names(client, BOSS, query="refund every order", limit=1) == ["refund_all_orders"]
    assert names(client, query="订单") == ["get_order"]
    assert names(client, query='name:* NEAR( "invoice') == ["invoices_list"]
    assert names(client, query="") == names(client, query="?!") == []


def test_a_model_finds_tools_that_its_actor_may_use(client):
    found = one(client, call("search_tools", query="find tools to refund")).output
    assert [(tool["name"], sorted(tool)) for tool in found] == [("issueRefund", ["description", "name", "parameters"])]


@pytest.mark.parametrize(("format", "kind"), [("anthropic", ToolUnionParam), ("openai-responses", ToolParam)])
def test_tools_are_declared_for_deferred_loading(client, format, kind):
    search, *tools = client.tools(USER, format, defer=True, loaded=["get_order"])
    assert search["type"].startswith("tool_search")
    assert [tool["name"] for tool in tools if not tool.get("defer_loading")] == ["get_order"]
    assert all(TypeAdapter(kind).validate_python(each).keys() == each.keys() for each in (search, *tools))
    with pytest.raises(InvalidRequest, match="add_tool_search"):
        client.tools(USER, "gemini", defer=True)


def test_more_tools_than_a_provider_takes_are_warned_of(fleet):
    for n in range(129):
        add(fleet, f"tool{n}", "Act.")
    with fleet.testing() as client:
        with pytest.warns(TooManyTools, match="at most 128.*query"):
            assert len(client.tools(USER)) == 129
        assert (len(client.tools(USER, limit=128)), len(client.tools(USER, "anthropic"))) == (128, 129)


def test_requests_find_real_tools():
    found, asked, _ = recall.measure(corpus_path("bfcl_calls.jsonl"))
    assert found > 0.7 * asked
