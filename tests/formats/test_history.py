"""Whatever came in, the provider accepts the history."""

import base64
import copy
import json
import random
import re
import struct

import pytest

from tests.formats.sdk_types import ALL_FORMATS, FORMATS, check_messages
from tests.formats.wire import chunk, stream, whole
from toolfleet_contracts import Image, Outcome, Result, State, Turn, formats
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_producers.proposing import propose

IDS = ["a", "a", "b", None, "", "null", "functions.pay:0", "x" * 200, "sig+/=", "\ud83d", "é"]
NAMES = ["pay", "pay", "shot<|channel|>commentary", "", "a b", "n" * 300, "\udc00", "支付"]
OBJECTS = ["{}", '{"a":1}', '{"a":"\\ud83d"}', '{"\\udc00":1}', '{"a":NaN}', '{"a":1e999}', '{"a":"é\\u0000"}']
VALUES = [*OBJECTS, "null", "[1]", '"text"', '"{\\"a\\":1}"', '{"a":' * 250 + "1" + "}" * 250]
TEXTS = [*VALUES, "", '{"a":', "{oops", '{}{"a":1}', '{"a":"\ud83d"}']
ID_PATTERNS = {"anthropic": r"[A-Za-z0-9_-]+", "bedrock": r"[A-Za-z0-9_.:-]{1,64}", "openai-responses": ".{1,64}"}


def answered(response, **fields):
    """A turn with a result for each call, under the ids that a client gives them."""
    proposal = formats.read(response)
    results = [
        Result(call_id=call.id, tool=call.name, status=State.SUCCEEDED, **fields)
        for call in propose(proposal, "c", "t", None, {}, InputLimits())
    ]
    return Turn("c", "t", results, Outcome.COMPLETE, format=proposal.format, calls=proposal.calls)


def pairs(format, history):
    """The id, name and arguments of each call, and the id of each result."""
    said, *rest = history
    match format:
        case "openai-chat" | "ollama":
            calls = [(c.get("id"), c["function"]["name"], c["function"]["arguments"]) for c in said["tool_calls"]]
            return calls, [message.get("tool_call_id") for message in rest]
        case "openai-responses":
            calls = [(i["call_id"], i["name"], i["arguments"]) for i in history if i["type"] == "function_call"]
            return calls, [item["call_id"] for item in history[len(calls) :]]
        case "anthropic":
            calls = [(block["id"], block["name"], block["input"]) for block in said["content"]]
            return calls, [block["tool_use_id"] for block in rest[0]["content"]]
        case "vercel-ai":
            calls = [(part["toolCallId"], part["toolName"], part["input"]) for part in said["content"]]
            return calls, [part["toolCallId"] for part in rest[0]["content"]]
        case "bedrock":
            calls = [(u["toolUseId"], u["name"], u["input"]) for u in (block["toolUse"] for block in said["content"])]
            return calls, [block["toolResult"]["toolUseId"] for block in rest[0]["content"]]
    calls = [(c.get("id"), c["name"], c.get("args") or {}) for c in (part["functionCall"] for part in said["parts"])]
    answers = [part["functionResponse"] for part in rest[0]["parts"]]
    assert [answer["name"] for answer in answers] == [name for _, name, _ in calls]
    return calls, [answer.get("id") for answer in answers]


@pytest.mark.parametrize("make", [whole, stream])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_any_history_can_be_encoded_and_fits_the_sdks_types_and_patterns(format, make):
    chance = random.Random(14)
    as_text = format.startswith("openai") or (make is stream and format in ("anthropic", "bedrock"))
    in_paths = (format, make) == ("gemini", stream)  # there, only a named call with an object can be written
    texts, names = (OBJECTS, list(filter(None, NAMES))) if in_paths else (TEXTS if as_text else VALUES, NAMES)
    for _ in range(60):
        given = [tuple(map(chance.choice, (IDS, names, texts))) for _ in range(chance.randint(1, 4))]
        response = whole(format, given) if make is whole else stream(format, given, 40)
        before = json.dumps(response)
        history = answered(response, output_json=chance.choice(['{"a":"\\ud83d"}', '""', None])).history(response)
        assert json.dumps(response) == before
        json.dumps(history, ensure_ascii=False, allow_nan=False).encode()
        if format in FORMATS:
            check_messages(format, history)
        calls, answers = pairs(format, history)
        assert [call_id for call_id, _, _ in calls] == answers, given
        ids = list(filter(None, answers)) if format in ("gemini", "ollama") else answers
        assert len(set(ids)) == len(ids) and "null" not in ids
        assert all(re.fullmatch(ID_PATTERNS.get(format, ".+"), call_id) for call_id in ids)
        for _, name, arguments in calls:
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
            value = json.loads(arguments) if format.startswith("openai") else arguments
            assert json.dumps(value, ensure_ascii=False, allow_nan=False).encode().startswith(b"{")


def said(*deltas):
    events = [{"choices": [{"delta": delta}]} for delta in deltas] + [chunk(finish="stop")]
    before = copy.deepcopy(events)
    (message,) = answered(events).history(events)
    assert events == before
    return message


def test_reasoning_in_pieces_is_joined_with_its_signature():
    text, secret = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "index": 0, "data": "x"}
    pieces = [{"text": "a", "signature": ""}, {"text": "b"}, {"signature": "S"}, {"text": "c"}, {"signature": "T"}]
    message = said(*({"reasoning_details": [piece]} for piece in [*(text | each for each in pieces), secret, secret]))
    signed = [text | {"text": "ab", "signature": "S"}, text | {"text": "c", "signature": "T"}]
    assert message["reasoning_details"] == [*signed, secret, secret]


@pytest.mark.parametrize("last", ["", "ab"])
def test_thinking_blocks_in_pieces_are_joined(last):
    pieces = [{"thinking": "a"}, {"thinking": "b"}, {"thinking": last, "signature": "S"}]
    message = said(*({"thinking_blocks": [{"type": "thinking"} | piece]} for piece in pieces))
    assert message["thinking_blocks"] == [{"type": "thinking", "thinking": "ab", "signature": "S"}]


def test_content_in_blocks_and_then_in_text_is_all_kept():
    def thought(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    message = said({"content": [thought("a")]}, {"content": [thought("b")]}, {"content": "c"}, {"content": "d"})
    assert message["content"] == [thought("ab"), {"type": "text", "text": "cd"}]


def test_empty_reasoning_stays_and_a_split_character_is_made_whole():
    message = said(
        {"reasoning_content": "", "content": "\ud83d"}, {"reasoning_content": None, "content": "\ude00\ud83d"}
    )
    assert message == {"role": "assistant", "reasoning_content": "", "content": "😀\ufffd"}


def png(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)


def shown(format, *files):
    turn = answered(whole(format, [("a", "photo", "{}")]), images=tuple(map(Image.from_bytes, files)))
    return json.dumps(turn.messages(), default=lambda data: base64.b64encode(data).decode())


@pytest.mark.parametrize("format", ["anthropic", "bedrock", "vercel-ai"])
def test_an_image_over_the_providers_limit_is_left_out_and_the_model_is_told(format):
    for data in (
        png(1, 1) + bytes(4_000_000),
        png(10, 8001),
        b"GIF89a" + struct.pack("<HH", 8001, 10),
        b"\xff\xd8\xff\xe0\0\4..\xff\xc0\0\x11\x08" + struct.pack(">HH", 8001, 10),
        b"RIFF....WEBPVP8X" + bytes(8) + (8000).to_bytes(3, "little") + bytes(3),
    ):
        text, kept, gone = (
            shown(format, png(8000, 1), data),
            *(Image.from_bytes(x).base64 for x in (png(8000, 1), data)),
        )
        assert "Image 2 was left out" in text and kept in text and gone not in text
    assert "left out" not in shown("openai-chat", png(10, 8001))


def test_images_are_counted_and_get_the_type_that_their_data_has():
    assert shown("bedrock", *[png(1, 1)] * 22).count('"format": "png"') == 20
    assert "image/jpeg" in shown("anthropic", b"\xff\xd8\xff\xe0")
    assert "not an image" in shown("ollama", b"some text")


@pytest.mark.parametrize("in_the_call", [False, True])
@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}], ids=["lists", "objects"])
def test_a_deeply_nested_field_is_cut_short_and_valid_arguments_stay_whole(wrap, in_the_call):
    arguments = '{"a":' * 190 + "1" + "}" * 190
    response, deep = whole("anthropic", [("a", "pay", arguments)]), "bottom"
    for _ in range(900):
        deep = wrap(deep)
    response["content"].insert(0, {"type": "text", "text": "Paying."})
    response["content"][in_the_call]["extra"] = deep
    said, answer = answered(response).history(response)
    assert "bottom" not in json.dumps(said)
    assert said["content"][1]["input"] == json.loads(arguments)
    assert answer["content"][0]["tool_use_id"] == "a"
