"""What gateways and local servers do to a response: repeat it, split it, and lose its calls."""

import pytest

from tests.formats.sdk_types import ALL_FORMATS, as_objects
from tests.formats.wire import chunk, delta, stream, whole
from tests.support.turns import codes, where
from toolfleet_contracts import TurnConflict, UnrecognisedResponse, formats
from toolfleet_contracts.formats.lost_calls import IN_TEXT, MID_JSON, stops_mid_json

BOB, ANN = '{"to":"bob","amount":5}', '{"to":"ann","amount":7}'
END = chunk(finish="tool_calls")


def calls(response):
    proposal = formats.read(response)
    assert proposal.cut_off is None
    return [call.arguments for call in proposal.calls]


def saying(format, text, *made):
    response = whole(format, made, {"openai-chat": "stop", "anthropic": "end_turn", "bedrock": "end_turn"}.get(format))
    match format:
        case "openai-chat":
            response["choices"][0]["message"]["content"] = text
        case "openai-responses":
            response["output"].append({"type": "message", "content": [{"type": "output_text", "text": text}]})
        case "gemini":
            response["candidates"][0]["content"]["parts"].append({"text": text})
        case "bedrock":
            response["output"]["message"]["content"].append({"text": text})
        case "ollama":
            response["message"]["content"] = text
        case _:
            response["content"].append({"type": "text", "text": text})
    return response | {"finishReason": "stop"} if format == "vercel-ai" else response


@pytest.mark.parametrize("make", [whole, stream])
@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("first", [BOB, '{"amount": 5, "to": "bob"}', "{}"])
def test_a_call_repeated_under_its_id_is_one_call(client, paid, format, make, first):
    response = make(format, [("id_a", "pay", first), ("id_b", "pay", ANN), ("id_a", "pay", BOB)])
    turn = client.run(response, **where())
    assert paid == [("bob", 5), ("ann", 7)]
    history = str(turn.history(response))
    assert (history.count("id_a"), history.count("bob")) == (2, 1)


@pytest.mark.parametrize("call_id", ["a", None, "null"])
@pytest.mark.parametrize("index", [0, None])
@pytest.mark.parametrize("first", [BOB, "{}"])
@pytest.mark.parametrize("name", ["pay", None])
def test_a_chat_stream_may_repeat_a_call_or_begin_it_with_a_placeholder(call_id, index, first, name):
    assert calls([chunk(delta(index, call_id, "pay", first)), chunk(delta(index, call_id, name, BOB)), END]) == [BOB]


@pytest.mark.parametrize("format", ["openai-chat", "openai-responses", "anthropic", "bedrock"])
def test_only_a_placeholder_and_whole_copies_are_taken_out_of_streamed_arguments(format):
    for text, expected in [("{}" + BOB, BOB), (BOB * 3, BOB), (BOB + ANN, BOB + ANN), (BOB + "x", BOB + "x")]:
        assert calls(stream(format, [("a", "pay", text)])) == [expected]
    for text in ("{}" + BOB[:-1], BOB + BOB[:-1]):
        assert formats.read(stream(format, [("a", "pay", text)])).cut_off == MID_JSON
    assert calls(whole("openai-chat", [("a", "pay", BOB * 2)])) == [BOB * 2]


@pytest.mark.parametrize(("format", "end"), [("anthropic", -2), ("bedrock", -1)])
def test_a_block_or_its_start_may_come_twice_without_an_id(format, end):
    events = stream(format, [(None, "pay", BOB)])
    assert calls([*events[:end], *events[1:]]) == calls([*events[:2], *events[1:]]) == [BOB]


def test_equal_calls_that_may_be_meant_stay_apart():
    assert len(calls(whole("gemini", [(None, "roll", "{}")] * 3))) == 3
    assert len(calls([chunk(*[delta(0, None, "roll", "{}")] * 3), END])) == 3
    assert len(calls(whole("openai-chat", [("same", name, "{}") for name in ("on", "off", "on")]))) == 3
    assert len(calls(whole("openai-chat", [("a", "pay", f'{{"amount":1.0000000000000000{n}}}') for n in (1, 2)]))) == 2


@pytest.mark.parametrize(
    "response", [whole("anthropic", [("a", "pay", BOB)] * 2), stream("bedrock", [("a", "pay", BOB * 2)])]
)
def test_a_turn_that_was_stored_with_its_repeats_is_replayed(client, paid, response):
    sent = where()
    stored = client.run(formats.read(response).literal, **sent)
    before = list(paid)
    for again in (client.run(response, **sent), client.submit(response, **sent).result()):
        assert (again.replayed, again.results, paid) == (True, stored.results, before)
        assert len(again.history(response)[1]["content"]) == len(stored.results)
    with pytest.raises(TurnConflict):
        client.run(whole("anthropic", [("a", "pay", ANN)] * 2), **sent)


def test_a_replayed_turn_that_ran_is_not_called_cut_off(client):
    response, sent = whole("openai-chat", [("a", "pay", BOB), ("b", "pay", ANN[:-1])]), where()
    client.run(formats.read(response).calls, **sent)
    again = client.run(response, **sent)
    assert (codes(again), again.cut_off) == ([None, "INVALID_JSON"], None)


@pytest.mark.parametrize("make", [whole, stream])
@pytest.mark.parametrize("format", ["openai-chat", "anthropic", "bedrock", "vercel-ai"])
def test_a_finish_that_announces_calls_without_any_fails_the_turn(client, format, make):
    turn = client.run(make(format, []), **where())
    assert turn.outcome == "failed" and "it has none" in turn.cut_off


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_call_left_in_the_text_is_a_cut_and_a_mention_is_not(format):
    markup = f'<tool_call>\n{{"name": "pay", "arguments": {BOB}}}\n</tool_call>'
    for text in (
        f"One moment. {markup}",
        "<function=pay><parameter=to>bob</parameter></function>",
        '<function_calls>\n<invoke name="pay">',
        f"[TOOL_CALLS]pay[ARGS]{BOB}",
        f"<|channel|>commentary to=functions.pay <|constrain|>json<|message|>{BOB}",
        f'```json\n{{"name": "pay", "parameters": {BOB}}}\n```',
        f"<think>{markup}</think>",
    ):
        assert formats.read(saying(format, text)).cut_off == IN_TEXT, text
    for text in ("Qwen uses <tool_call> tags.", f"Like this:\n```\n{markup}\n```", f"<think>{markup}</think>No.", BOB):
        assert formats.read(saying(format, text)).cut_off is None, text
    assert formats.read(saying(format, markup, ("a", "pay", BOB))).cut_off is None  # parsed, and left in the text too
    assert formats.read(saying(format, markup, ("a", "pay", ANN))).cut_off == IN_TEXT


def test_every_beginning_of_some_json_is_a_cut_and_other_faults_are_not():
    text = '{"a": [-1.5e+3, true, null, "\\u00e9\\ud83d\\ude00\\n\n"], "b": {}}'
    assert [text[:n] for n in range(1, len(text)) if not stops_mid_json(text[:n])] == []
    assert not any(map(stops_mid_json, [text, "", "{oops", '{"a": 1,}', '{"a": "b"c"}', {"a": 1}]))


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_choices_without_distinct_indexes_are_one_message(index):
    parts = [saying("openai-chat", "Hm."), *(whole("openai-chat", [(text, "pay", text)]) for text in (BOB, ANN))]
    choices = [{k: v for k, v in part["choices"][0].items() if k != "index"} | index for part in parts]
    assert calls({"choices": choices}) == calls(as_objects("openai-chat", {"choices": choices})) == [BOB, ANN]
    (said,) = formats.read({"choices": choices}).said
    assert (said["content"], len(said["tool_calls"])) == ("Hm.", 2)
    choices[1]["finish_reason"] = "length"
    assert formats.read({"choices": choices}).cut_off == "length"


@pytest.mark.parametrize("format", ["anthropic", "bedrock"])
def test_whole_calls_run_after_end_turn_and_not_after_a_stop_sequence(format):
    assert len(calls(whole(format, [("a", "pay", BOB)], "end_turn"))) == 1
    assert formats.read(whole(format, [("a", "pay", BOB)], "stop_sequence")).cut_off == "stop_sequence"


def test_mistral_wraps_each_chunk():
    assert calls([{"data": event} for event in stream("openai-chat", [("a", "pay", BOB)])]) == [BOB]


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ({"finish_reason": "TOOL_CALL", "message": {"tool_calls": []}}, "Cohere's Compatibility API"),
        ([{"type": "message-start"}, {"type": "tool-call-start"}], "Cohere's Compatibility API"),
        ({"object": "interaction", "steps": [{"type": "function_call"}]}, "Use generateContent"),
        ({"response": "Hi", "done": True}, "Ollama's generate API"),
        ({"object": "text_completion", "choices": [{"text": "Hi"}]}, "Use Chat Completions"),
        ([{"role": "assistant", "content": whole("vercel-ai", [("a", "pay", BOB)])["content"]}], "finishReason"),
        ([{"type": "start"}, {"type": "tool-input-available", "toolCallId": "a"}], "fullStream"),
        ({"finishReason": "tool-calls", "toolCalls": [{"toolName": "pay", "args": {}}]}, "version 5"),
    ],
)
def test_a_known_format_that_is_not_read_is_refused_with_what_to_use(given, told):
    with pytest.raises(UnrecognisedResponse, match=told):
        formats.read(given)


def test_the_vercel_sdks_own_calls_are_not_run_again(client, paid):
    step = whole("vercel-ai", [("done", "pay", BOB), ("asked", "pay", BOB), ("new", "pay", ANN)])
    done, asked, _ = step["content"]
    step["content"] += [
        done | {"type": "tool-result", "output": {"ok": True}},
        {"type": "tool-approval-request", "approvalId": "x", "toolCall": asked},
    ]
    turn = client.run({"steps": [step]}, **where())
    assert (paid, turn.handed_back) == ([("ann", 7)], [asked])
    _, theirs, ours = history = turn.history({"steps": [step]})
    assert theirs["content"][0]["output"] == {"type": "json", "value": {"ok": True}}
    assert ours["content"] == [
        {
            "type": "tool-result",
            "toolCallId": "new",
            "toolName": "pay",
            "output": {"type": "text", "value": '{"paid":7.0}'},
        }
    ]
    assert calls({"finishReason": "tool-calls", "messages": history[:2]}) == [{"to": "ann", "amount": 7}]


WRITTEN = f'{{"name": "pay", "arguments": {BOB}}}'


@pytest.mark.parametrize(
    "text",
    [
        f"{WRITTEN}\n{WRITTEN}",
        f"{WRITTEN}; {WRITTEN}",
        f"{WRITTEN}\n</tool_call>",
        WRITTEN[:-4],
        f'{{"tool_calls": [{WRITTEN}]}}',
        f'{{"type": "tool_use", "id": "a", "name": "pay", "input": {BOB}}}',
        f"functools[{WRITTEN}]",
        f"<tools>\n{WRITTEN}\n</tools>",
        "Sure.\n```tool_code\nprint(default_api.pay(to='bob'))\n```",
        "<tool_call>balance</tool_call>",
        "One moment. <tool_call>",
        "[TOOL_CALLS]",
    ],
)
def test_other_forms_of_a_call_in_the_text_are_cuts(text):
    assert formats.read(saying("openai-chat", text)).cut_off == IN_TEXT


@pytest.mark.parametrize(
    "text",
    [
        "Qwen wraps a call in <tool_call> and </tool_call> tags.",
        "It writes <tool_call>...</tool_call> around each.",
        "It uses <tool_call> tags (like XML).",
        "The token is [TOOL_CALLS]",
        '[{"name": "Llama", "parameters": "8B"}]',
        '{"name": "ResNet", "parameters": 25000000}',
        '{"name": "Rail", "arguments": ["cheap", "fast"]}',
        '{"name": "Nightly build", "parameters": {"branch": "main"}}',
        f"{WRITTEN} is how a call looks.",
    ],
)
def test_an_answer_that_only_resembles_a_call_is_final(text):
    assert formats.read(saying("openai-chat", text)).cut_off is None


def test_a_copy_without_arguments_may_follow_the_call_in_a_stream():
    assert calls([chunk(delta(0, "a", "pay", BOB)), chunk(delta(0, "a", "pay", "{}")), END]) == [BOB]


def test_a_signature_that_came_with_the_repeat_stays_in_the_history(client):
    signed = delta(1, "a", "pay", BOB) | {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    gemini = whole("gemini", [("a", "pay", BOB)] * 2)
    first, second = gemini["candidates"][0]["content"]["parts"][-2:]
    first.pop("thoughtSignature", None)
    second["thoughtSignature"] = "c2ln"
    for response in ([chunk(delta(0, "a", "pay", BOB)), chunk(signed), END], gemini):
        history = str(client.run(response, **where()).history(response))
        assert (history.count("c2ln"), history.count("bob")) == (1, 1)


def test_ollama_may_repeat_a_call_at_its_index():
    def count(*groups):
        messages = [{"tool_calls": [{"function": {"name": "roll"} | each} for each in group]} for group in groups]
        events = [{"done": False, "message": message} for message in messages]
        return len(calls([*events, {"done": True, "done_reason": "stop", "message": {}}]))

    roll = {"index": 0, "arguments": {"sides": 6}}
    assert count([roll], [roll]) == 1
    assert count([roll, roll]) == count([roll], [roll | {"index": 1}]) == count([{}], [{}]) == 2
    assert count([roll], [roll | {"arguments": {}}]) == 2
