"""Calls from the Berkeley Function Calling Leaderboard and from tau-bench."""

import asyncio
import json

from tests.apps.counter import entries
from tests.support.corpus import corpus_lines, corpus_path
from tests.support.turns import USER, run
from toolfleet_contracts import Actor, Call
from toolfleet_workers import Fleet


def twin_in_quotes(call, calls):
    """The valid call that this one was made from, if all that was done to it was to put a value in quotes."""
    if call.get("broken") != "wrong_type" or not isinstance(text := call["arguments"][call["field"]], str):
        return None
    twin = calls[call["twin_of"]]
    return twin if text == json.dumps(twin["arguments"][call["field"]]) else None


def test_every_bfcl_call_is_run_or_refused_as_its_label_says():
    cases, fleet, entered = corpus_lines("bfcl_calls.jsonl"), Fleet("bfcl"), []
    for number, case in enumerate(cases):
        for tool in case["tools"]:
            fleet.add_tool(
                name=f"{number}.{tool['name']}",
                description=tool["description"],
                schema=tool["parameters"],
                handler=lambda ctx, arguments: entered.append(ctx.idempotency_key) or arguments,
            )
    succeeded, repeats = [], []
    with fleet.testing() as client:
        for number, case in enumerate(cases):
            tools = [fleet.registry.find(f"{number}.{call['name']}") for call in case["calls"]]
            calls = [
                Call(tool.name, json.dumps(call["arguments"])) for tool, call in zip(tools, case["calls"], strict=True)
            ]
            for tool, call, result in zip(tools, case["calls"], run(client, *calls).results, strict=True):
                if call["valid"]:
                    assert (result.status, result.output) == ("succeeded", call["arguments"]), case["id"]
                    (repeats if result.duplicate else succeeded).append(result.ref)
                elif twin := twin_in_quotes(call, case["calls"]):
                    assert (result.status, result.output) == ("succeeded", twin["arguments"]), case["id"]
                    succeeded += [] if result.duplicate else [result.ref]
                else:
                    assert (result.status, result.code) == ("rejected", "INVALID_ARGUMENTS"), case["id"]
                    fields = [call["field"]] if "field" in call else tool.signature.names
                    assert any(f"`{field}" in result.message for field in fields), (case["id"], result.message)
    assert sorted(entered) == sorted(succeeded)
    assert len(repeats) == 2  # the same call twice in a row, in one response


def as_response(domain, calls):
    made = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": f"{domain}_{call['name']}", "arguments": json.dumps(call["arguments"])},
        }
        for call in calls
    ]
    return {"choices": [{"finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": made}}]}


async def test_recorded_conversations_whose_ids_repeat_run_once_on_two_workers(deploy):
    conversations = corpus_lines("retail_calls.jsonl")
    fleet = deploy("tests.apps.retail:fleet", TOOLS=corpus_path("retail_tools.json"))
    workers, client = fleet.start(2), fleet.client().aio

    async def converse(conversation):
        actor, answered = Actor(tenant=conversation["domain"], id=USER.id), []
        for number, calls in enumerate(conversation["turns"]):
            response = as_response(conversation["domain"], calls)
            turn = await client.run(response, actor=actor, conversation=conversation["id"], turn=number, timeout=120)
            answered += [(call, result, turn.replayed) for call, result in zip(calls, turn.results, strict=True)]
        return answered

    first = [row for rows in await asyncio.gather(*map(converse, conversations)) for row in rows]
    ids = [call["id"] for call, _, _ in first if call["id"]]
    assert len(set(ids)) < len(ids)
    for call, result, replayed in first:
        assert (result.ok, result.duplicate, replayed) == (call["valid"], False, False)
        assert result.call_id == (call["id"] or result.call_id)
        if result.ok:
            assert (result.output["name"], result.output["arguments"]) == (result.ref, call["arguments"])
    ran = entries(fleet.folder)
    assert sorted(entry["name"] for entry in ran) == sorted(result.ref for _, result, _ in first if result.ok)
    assert {entry["pid"] for entry in ran} == {worker.pid for worker in workers}

    again = [row for rows in await asyncio.gather(*map(converse, conversations)) for row in rows]
    assert again == [(call, result, True) for call, result, _ in first]
    assert entries(fleet.folder) == ran
