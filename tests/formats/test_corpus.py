"""Responses recorded from real providers."""

import copy
import json

import pytest

from tests.formats.sdk_types import FORMATS, as_objects, check_messages, check_tools
from tests.support.corpus import corpus_lines
from tests.support.turns import where
from toolfleet_contracts import ToolSpec, formats
from toolfleet_contracts.schemas import Schema

CUT_OFF = {
    "finish:length", "finish:max_tokens", "finish:incomplete", "finish:None", "finish:UNEXPECTED_TOOL_CALL",
    "stream_error", "truncated_but_finish_tool_calls",
}  # fmt: skip


@pytest.fixture(params=FORMATS)
def lines(request):
    return [line for line in corpus_lines("provider_turns.jsonl") if line["format"] == request.param]


def labels(format, messages):
    """What each result is paired by, grouped as the messages group them."""
    match format:
        case "openai-chat":
            return [m["tool_call_id"] for m in messages if m["role"] == "tool"]
        case "openai-responses":
            return [m["call_id"] for m in messages if m.get("type") == "function_call_output"]
        case "anthropic":
            return [b["tool_use_id"] for m in messages for b in m["content"] if b["type"] == "tool_result"]
        case "bedrock":
            return [b["toolResult"]["toolUseId"] for m in messages for b in m["content"] if "toolResult" in b]
    bodies = [p.get("functionResponse") or p.get("function_response") for m in messages for p in m["parts"]]
    return [body["name"] for body in bodies if body]


def test_each_line_runs_its_expected_calls_or_is_refused_as_cut_off(fleet, lines):
    entered = []

    def handler(ctx, arguments):
        entered.append(arguments)
        return {"got": arguments}

    for name in {call["name"] for line in lines for call in line["expected_calls"]}:
        fleet.add_tool(name=name, description="A stub.", schema={}, handler=handler, effect="read")
    with fleet.testing() as client:
        for line in lines:
            entered.clear()
            before = copy.deepcopy(line["response"])
            turn, expected = client.run(line["response"], **where()), line["expected_calls"]
            assert turn.format == line["format"]
            assert [(c.name, c.id) for c in turn.calls] == [(c["name"], c["id"]) for c in expected], line["id"]
            if CUT_OFF.intersection(line["tags"]):
                assert [r.code for r in turn.results] == ["INCOMPLETE_CALL"] * len(expected), line["id"]
                assert not entered
            else:
                assert [r.output for r in turn.results] == [{"got": c["arguments"] or {}} for c in expected], line["id"]
                assert len(entered) == len(expected)
            handed_back = [{"type": i["type"], "id": i.get("call_id") or i["id"]} for i in turn.handed_back]
            assert handed_back == (line.get("other_client_items") or []), line["id"]

            messages = turn.messages()
            check_messages(line["format"], messages)
            if line["next_request_results"] and expected:
                ours, theirs = (labels(line["format"], each) for each in (messages, line["next_request_results"]))
                rewritten = line["cross_check"] == "id_rewritten_by_client" or "client_made_up_id" in line["tags"]
                assert len(ours) == len(theirs) if rewritten else ours == theirs, line["id"]
            history = turn.history(line["response"])
            assert history[len(history) - len(messages) :] == messages
            assert line["response"] == before


def summary(proposal):
    calls = [(call.name, call.id, call.arguments) for call in proposal.calls]
    return proposal.format, calls, bool(proposal.cut_off), len(proposal.handed_back)


def test_the_sdks_objects_and_their_dumps_read_as_the_bodies_do(lines):
    for line in lines:
        if "finish:1" in line["tags"]:
            continue  # the SDK itself cannot load a numeric reason
        expected = summary(formats.read(line["response"]))
        objects = as_objects(line["format"], line["response"])
        assert summary(formats.read(objects)) == expected, line["id"]

        def dump(value):
            return value if isinstance(value, dict) else value.model_dump(warnings=False)

        dumped = [dump(event) for event in objects] if line["stream"] else dump(objects)
        assert summary(formats.read(dumped)) == expected, line["id"]


def finishes(format, event):
    match format:
        case "openai-chat":
            return any(choice.get("finish_reason") for choice in event.get("choices", ()))
        case "gemini":
            return any(candidate.get("finishReason") for candidate in event.get("candidates", ()))
    return "messageStop" in event or event.get("type") in ("message_stop", "response.completed")


def test_a_stream_cut_at_any_event_before_its_finish_is_cut_off(lines):
    cuts = 0
    for line in (line for line in lines if line["stream"]):
        events = line["response"]
        finish = next((n for n, event in enumerate(events) if finishes(line["format"], event)), len(events))
        for length in range(1, finish + 1):
            assert formats.read(events[:length]).cut_off, (line["id"], length)
            cuts += 1
    assert cuts > 50


def test_a_joined_stream_holds_the_same_calls_and_every_signature(lines):
    wrap = {
        "openai-chat": lambda said: {"choices": [{"message": said[0], "finish_reason": "stop"}]},
        "openai-responses": lambda said: {"output": said, "status": "completed"},
        "anthropic": lambda said: said[0] | {"stop_reason": "tool_use"},
        "gemini": lambda said: {"candidates": [{"content": said[0], "finishReason": "STOP"}]},
        "bedrock": lambda said: {"output": {"message": said[0]}, "stopReason": "tool_use"},
    }

    def signatures(node):
        if isinstance(node, dict):
            own = [v for k, v in node.items() if k in ("signature", "thoughtSignature") and v]
            return own + signatures(list(node.values()))
        return [each for child in node for each in signatures(child)] if isinstance(node, list) else []

    for line in lines:
        if line["stream"] and not CUT_OFF.intersection(line["tags"]) and line["expected_calls"]:
            said = formats.read(line["response"]).said
            calls = formats.read(wrap[line["format"]](said)).calls
            values = [json.loads(c.arguments or "{}") if isinstance(c.arguments, str) else c.arguments for c in calls]
            assert [value or {} for value in values] == [c["arguments"] or {} for c in line["expected_calls"]]
            assert signatures(said) == signatures(line["response"]), line["id"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("strict", [False, True])
def test_real_tools_are_declared_as_the_sdks_take_them(format, strict):
    functions = [
        tool["function"]
        for line in corpus_lines("provider_turns.jsonl")
        for tool in line["tools"] or ()
        if "parameters" in tool.get("function", ())
    ]
    assert len(functions) > 50
    for function in functions:
        spec = ToolSpec(name="t", description="A tool.", parameters={"type": "object"} | function["parameters"])
        declared = formats.named(format).declare([spec], strict)
        check_tools(format, declared)
        if format == "openai-responses":
            Schema(declared[0]["parameters"])
