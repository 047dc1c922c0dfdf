import copy
import itertools
import json

import pytest
from google.genai import types as genai

from tests.formats.sdk_types import ALL_FORMATS, FORMATS, as_objects, check_messages
from tests.formats.wire import chunk, delta, stream, whole
from tests.support.turns import USER, codes, where
from toolfleet_contracts import FleetError, InvalidRequest, UnrecognisedResponse, follow_up, formats

PAY = [("a", "pay", '{"to":"s3cret","amount":5}')]


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_finish_reason_that_is_not_known_to_be_clean_runs_nothing(client, paid, format):
    (result,) = client.run(whole(format, PAY, finish="brand_new"), **where()).results
    assert (result.code, paid) == ("INCOMPLETE_CALL", [])
    assert "brand_new" in result.message


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("text", "code"), [('{"amount":NaN}', "INVALID_JSON"), ('{"amount":true}', "INVALID_ARGUMENTS")]
)
def test_an_sdk_object_repairs_and_coerces_nothing(client, paid, format, text, code):
    assert codes(client.run(as_objects(format, whole(format, [("a", "pay", text)])), **where())) == [code]
    assert paid == []


@pytest.mark.parametrize("format", ["anthropic", "gemini", "bedrock"])
def test_a_string_in_place_of_an_object_is_read_only_if_it_is_exactly_one(client, paid, format):
    for text, code in [('{"amount":5}', None), ("{'amount':6}", "INVALID_ARGUMENTS")]:
        assert codes(client.run(whole(format, [("a", "pay", json.dumps(text))]), **where())) == [code]
    assert paid == [("nobody", 5)]


@pytest.mark.parametrize("format", ["openai-chat", "gemini"])
def test_of_several_choices_only_a_named_one_runs(client, paid, format):
    response, other = whole(format, PAY), whole(format, [("b", "pay", '{"amount":7}')])
    (key,) = response
    response[key] += [other[key][0] | {"index": 1}]
    with pytest.raises(InvalidRequest, match="2 choices"):
        client.run(response, **where())
    with pytest.raises(InvalidRequest, match="no choice 2"):
        formats.read(response, choice=2)
    client.run(formats.read(response, choice=1), **where())
    assert paid == [("nobody", 7)]


def test_the_choices_of_a_stream_are_kept_apart():
    events = [chunk(delta(0, "a", "f", "{}"), finish="length"), chunk(delta(0, "b", "g", "{}"), finish="stop", index=1)]
    with pytest.raises(InvalidRequest, match="2 choices"):
        formats.read(events)
    assert [(p.calls[0].name, p.cut_off) for p in (formats.read(events, choice=n) for n in (0, 1))] == [
        ("f", "length"),
        ("g", None),
    ]


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        (json.dumps(whole("anthropic", PAY)), "parse its JSON"),
        (whole("openai-chat", PAY)["choices"][0]["message"], "only part"),
        (whole("anthropic", PAY)["content"], "only part"),
        (stream("openai-chat", PAY)[0], "one event"),
        (iter(stream("anthropic", PAY)), "collect its events"),
        ({"stream": iter(())}, "list(response"),
        ({"error": {"message": "s3cret"}}, "provider's error"),
        (None, "NoneType"),
        ({"s3cret": 1}, "dict"),
    ],
)
def test_unrecognised_input_is_told_what_is_accepted(given, hint):
    with pytest.raises(UnrecognisedResponse) as raised:
        formats.read(given)
    assert hint in str(raised.value) and formats.names() in str(raised.value)
    assert "s3cret" not in str(raised.value)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


@pytest.mark.parametrize("make", [whole, stream])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_response_damaged_anywhere_is_read_or_refused_without_quoting_it(format, make):
    junks = [None, 7, "s3cret", [], ["s3cret"], {}, {"s3cret": 1}, True]
    for place, junk in itertools.product(range(len(list(places(make(format, PAY))))), junks):
        response = make(format, PAY)
        owner, key = list(places(response))[place]
        owner[key] = junk
        try:
            assert formats.read(response).format == format
        except FleetError as error:
            assert "s3cret" not in str(error) and error.__context__ is None


def test_responses_items_are_run_handed_back_or_left_to_the_provider():
    mine = [
        {"type": "custom_tool_call", "call_id": "1", "name": "pay", "input": "{}"},
        {"type": "computer_call", "call_id": "2"},
        {"type": "shell_call", "call_id": "3", "environment": {"type": "local"}},
        {"type": "video_read_call", "call_id": "4", "execution": "client"},
        {"type": "not_invented_yet", "call_id": "5", "name": "pay", "arguments": "{}"},
    ]
    theirs = [
        {"type": "mcp_call", "id": "6", "name": "pay", "arguments": "{}"},
        {"type": "shell_call", "call_id": "7", "environment": {"type": "container_reference"}},
        {"type": "clock_call", "call_id": "8"},
        {"type": "function_call", "call_id": "9", "name": "pay", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "9", "output": "done"},
    ]
    response = whole("openai-responses", PAY)
    response["output"] += mine + theirs
    proposal = formats.read(response)
    assert ([call.id for call in proposal.calls], proposal.handed_back) == (["a"], mine)
    assert {item["status"] for item in formats.read(response | {"status": "failed"}).handed_back} == {"incomplete"}


def test_custom_tools_toolsets_and_named_tools_are_handed_back():
    custom = {"id": "b", "type": "custom", "custom": {"name": "pay", "input": "{}"}}
    assert formats.read([chunk(custom | {"index": 0}, finish="tool_calls")]).handed_back == [custom]
    response = whole("anthropic", [*PAY, ("b", "click", "{}"), ("c", "bash", "{}")])
    response["content"][1]["toolset_name"] = "browser"
    proposal = formats.read(response, hand_back={"bash"})
    assert ([call.id for call in proposal.calls], proposal.handed_back) == (["a"], response["content"][1:])


def test_a_call_before_a_fallback_may_be_cut_off():
    response = whole("anthropic", PAY)
    response["content"].append({"type": "fallback"})
    assert formats.read(response).cut_off


@pytest.mark.parametrize("make", [whole, stream])
@pytest.mark.parametrize("format", FORMATS)
def test_calls_without_ids_pair_up_in_the_history(client, format, make):
    response = make(format, [(None, "pay", "{}"), ("", "pay", "{}")])
    before, sent = copy.deepcopy(response), where()
    turn = client.run(response, **sent)
    history = turn.history(response)
    check_messages(format, history)
    assert response == before
    ids = {result.call_id for result in turn.results}
    assert [json.dumps(history).count(each) for each in ids] == ([0, 0] if format == "gemini" else [2, 2])
    attached = client.attach(actor=USER, conversation="c", turn=sent["turn"]).result()
    assert attached.messages() == turn.messages()


@pytest.mark.parametrize("format", FORMATS)
def test_arguments_that_are_no_object_stay_out_of_the_history(client, paid, format):
    broken = ['"s3cret"', '["s3cret"]', *(['{"to":"s3cret",', '{"to":"s3cret\ud800"}'] if "openai" in format else [])]
    response = whole(format, [("good", "pay", '{"to": "bob", "amount": 5}'), *(("bad", "pay", b) for b in broken)])
    turn = client.run(response, **where())
    assert [result.ok for result in turn.results] == [True] + [False] * len(broken)
    history = turn.history(response)
    check_messages(format, history)
    assert "s3cret" not in json.dumps(history)
    assert json.dumps(formats.read(response).calls[0].echo) in json.dumps(history)


@pytest.mark.parametrize("format", FORMATS)
def test_images_and_errors_go_where_the_format_takes_them(client, format):
    turn = client.run(whole(format, [("a", "photo", "{}"), ("b", "nothing", "{}")]), **where())
    messages, (image,) = turn.messages(), turn.results[0].images
    check_messages(format, [*messages, follow_up(turn.results[0], format)])
    url = f"data:image/png;base64,{image.base64}"
    match format:
        case "openai-chat":
            assert [message["role"] for message in messages] == ["tool", "tool", "user"]
            assert messages[2]["content"][1]["image_url"]["url"] == url
        case "openai-responses":
            assert messages[0]["output"][1]["image_url"] == url
        case "anthropic":
            good, bad = messages[0]["content"]
            assert (good["content"][1]["source"]["data"], good["is_error"], bad["is_error"]) == (
                image.base64,
                False,
                True,
            )
        case "gemini":
            good, bad = (part.function_response for part in genai.Content.model_validate(messages[0]).parts)
            assert (good.parts[0].inline_data.data, list(bad.response)) == (image.data, ["error"])
        case "bedrock":
            good, bad = (block["toolResult"] for block in messages[0]["content"])
            assert (good["content"][1]["image"]["source"]["bytes"], bad["status"]) == (image.data, "error")


def test_a_thought_signature_goes_back_as_it_came(client):
    body = whole("gemini", PAY)
    body["candidates"][0]["content"]["parts"][0]["thoughtSignature"] = "+/+/AA=="
    response = as_objects("gemini", body)
    said, _ = client.run(response, **where()).history(response)
    assert genai.Content.model_validate(said) == response.candidates[0].content


def test_a_responses_result_repeats_the_namespace_and_the_caller(client):
    response = whole("openai-responses", PAY)
    echoed = {"namespace": "bank", "caller": {"type": "program", "caller_id": "p"}}
    response["output"][0] |= echoed
    (item,) = client.run(response, **where()).messages()
    assert echoed.items() <= item.items()


def test_formats_are_named():
    assert formats.named("openai") is formats.named("openai-chat")
    with pytest.raises(InvalidRequest, match="gemini, bedrock"):
        formats.named("cohere")
