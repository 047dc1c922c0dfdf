import json
import random

import pytest

from tests.formats.sdk_types import ALL_FORMATS
from tests.formats.wire import chunk, delta, parts, stream, whole
from tests.support.turns import codes, where
from toolfleet_contracts import UnrecognisedResponse, formats

PAY = [("a", "pay", '{"to":"bob","amount":1200}')]


def calls(events):
    proposal = formats.read(events)
    assert proposal.cut_off is None
    return [(call.id, call.name, call.arguments) for call in proposal.calls]


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_stream_cut_at_any_event_before_its_finish_runs_nothing(client, paid, format):
    chance = random.Random(5)  # not Hypothesis, which objects to a running fleet's use of `random`
    for _ in range(8):
        names = ["".join(chance.choices('ab"\\}é😀', k=3)) for _ in range(chance.randint(1, 3))]
        payments, size = [{"to": name, "amount": chance.randrange(10_000)} for name in names], chance.randint(4, 12)
        paid.clear()
        events = stream(format, [(f"c{n}", "pay", json.dumps(each)) for n, each in enumerate(payments)], size)
        for length in range(len(events)):
            assert set(codes(client.run(events[:length], **where()))) <= {"INCOMPLETE_CALL"}
        assert paid == []
        client.run(events, **where())
        assert paid == [(each["to"], each["amount"]) for each in payments]


@pytest.mark.parametrize(
    ("format", "error"),
    [
        ("openai-chat", {"error": {"message": "overloaded"}}),
        ("openai-responses", {"type": "error", "message": "overloaded"}),
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error"}}),
        ("ollama", {"error": "overloaded"}),
        ("vercel-ai", {"type": "error", "error": {}}),
        ("gemini", {"error": {"code": 503}}),
        ("bedrock", {"modelStreamErrorException": {"message": "overloaded"}}),
    ],
)
def test_an_error_in_a_stream_runs_nothing_even_if_a_finish_follows(client, paid, format, error):
    *events, last = stream(format, PAY)
    assert codes(client.run([*events, error, last], **where())) == ["INCOMPLETE_CALL"]
    assert paid == []


@pytest.mark.parametrize("format", ["openai-chat", "openai-responses", "anthropic", "bedrock"])
def test_half_a_json_is_not_completed_though_the_stream_ends_cleanly(client, paid, format):
    events = stream(format, [("a", "pay", '{"to":"bob","amount":12')])
    assert codes(client.run(events, **where())) == ["INCOMPLETE_CALL"]
    assert paid == []


@pytest.mark.parametrize(("format", "stop"), [("anthropic", -3), ("bedrock", -2), ("gemini", -2), ("vercel-ai", -2)])
def test_a_call_that_was_never_closed_is_cut_off(format, stop):
    events = stream(format, PAY)
    del events[stop]
    assert formats.read(events).cut_off == "a call was never closed"


@pytest.mark.parametrize("format", ["openai-responses", "anthropic", "bedrock", "ollama", "vercel-ai"])
def test_the_events_of_two_responses_are_refused(format):
    with pytest.raises(UnrecognisedResponse, match="more than one response"):
        formats.read(stream(format, PAY) * 2)


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        pytest.param(
            [delta(0, "a", "f", '{"x"'), delta(1, "b", "g", "{"), delta(0, arguments=":1}"), delta(1, arguments="}")],
            [("a", "f", '{"x":1}'), ("b", "g", "{}")],
            id="interleaved",
        ),
        pytest.param(
            [delta(0, "a", "f", "{"), delta(0, arguments="}"), delta(0, "b", "f", "{"), delta(0, arguments="}")],
            [("a", "f", "{}"), ("b", "f", "{}")],
            id="one index for all",
        ),
        pytest.param(
            [
                delta(None, "a", "f", "{"),
                delta(None, "b", "g", "{"),
                delta(arguments="}"),
                delta(id="a", arguments="}"),
            ],
            [("a", "f", "{}"), ("b", "g", "{}")],
            id="no index",
        ),
        pytest.param(
            [delta(0, "", "f", '{"x":1}'), delta(0, "", "f", '{"x":2}')],
            [(None, "f", '{"x":1}'), (None, "f", '{"x":2}')],
            id="one index and no ids",
        ),
        pytest.param(
            [delta(0, "a", "f", '{"x":1}'), delta(1, "a", "f", '{"x":2}')],
            [("a", "f", '{"x":1}'), ("a", "f", '{"x":2}')],
            id="one id for all",
        ),
        pytest.param(
            [delta(0, "a", "f", "{"), delta(0, "b", None, "}")], [("a", "f", "{}")], id="a new id in every delta"
        ),
        pytest.param([delta(0, "a", "get_"), delta(0, None, "it", "{}")], [("a", "get_it", "{}")], id="name in pieces"),
        pytest.param([delta(0, "a", "f", {"x": 1})], [("a", "f", '{"x":1}')], id="arguments as an object"),
    ],
)
def test_chat_deltas_find_their_calls(deltas, expected):
    assert calls([*map(chunk, deltas), chunk(finish="tool_calls")]) == expected


def test_a_chat_call_that_is_streamed_twice_does_not_run_twice(client, paid):
    twice = [chunk(delta(0, *PAY[0]))] * 2
    assert codes(client.run([*twice, chunk(finish="tool_calls")], **where())) == [None]
    assert paid == [("bob", 1200)]


def test_a_finish_does_not_cover_what_follows_it_nor_mend_an_earlier_cut():
    assert formats.read([*stream("openai-chat", PAY), chunk(delta(1, "b", "pay", ""))]).cut_off
    assert formats.read([*stream("gemini", PAY), parts({"name": "pay"})]).cut_off
    assert formats.read([chunk(delta(0, *PAY[0]), finish="length"), chunk(finish="stop")]).cut_off == "length"


def test_responses_arguments_that_came_only_as_deltas_are_kept():
    events = stream("openai-responses", PAY)
    events[-2]["item"]["arguments"] = ""
    assert calls(events) == PAY
    events[-1]["response"]["output"] = []
    assert calls(events) == PAY
    del events[-2]
    assert formats.read(events).cut_off


def partial(*pieces):
    return [parts({"name": "f", "willContinue": True}), parts({"partialArgs": list(pieces)}, finish="STOP")]


def test_gemini_builds_arguments_from_paths():
    events = partial(
        {"jsonPath": "$.a[0].b", "stringValue": "x", "willContinue": True},
        {"jsonPath": "$.a[0].b", "stringValue": "y"},
        {"jsonPath": "$.a[1]", "boolValue": False},
        {"jsonPath": "$['it\\'s a.b']", "numberValue": 0},
        {"jsonPath": '$["n"]', "nullValue": "NULL_VALUE"},
    )
    assert calls(events) == [(None, "f", {"a": [{"b": "xy"}, False], "it's a.b": 0, "n": None})]
    assert formats.read(partial({"jsonPath": "$.a", "stringValue": "x", "willContinue": True})).cut_off


@pytest.mark.parametrize("paths", [["$.a[999999]"], ["$.a", "$.a"], ["$.a", "$.a.b"], ["$..a"], ["$[0]"], ["a"]])
def test_gemini_paths_that_do_not_fit_are_refused(paths):
    with pytest.raises(UnrecognisedResponse):
        formats.read(partial(*({"jsonPath": path, "numberValue": 1} for path in paths)))


def test_events_that_gateways_repeat_or_move_are_read():
    anthropic, responses = stream("anthropic", PAY), stream("openai-responses", PAY)
    assert calls([anthropic[0], *anthropic]) == calls([*responses, responses[-1]]) == PAY
    assert calls([chunk(), whole("openai-chat", PAY)]) == PAY


def test_half_a_thought_and_empty_text_are_kept_out_of_the_history():
    start, *_ = stream("anthropic", PAY)
    blocks = [{"type": "text", "text": ""}, {"type": "thinking", "thinking": "Hm", "signature": ""}]
    events = [{"type": "content_block_start", "index": n, "content_block": block} for n, block in enumerate(blocks)]
    assert formats.read([start, *events]).said == []


@pytest.mark.parametrize(("format", "key"), [("openai-chat", "id"), ("gemini", "responseId")])
def test_a_retrys_finish_does_not_cover_the_calls_of_a_stream_that_dropped(format, key):
    dropped, retried = ([event | {key: name} for event in stream(format, PAY)] for name in "AB")
    with pytest.raises(UnrecognisedResponse, match="more than one response"):
        formats.read([*dropped[:-1], *retried])


def test_a_server_may_give_each_chunk_an_id_of_its_own():
    proposal = formats.read([event | {"id": str(n)} for n, event in enumerate(stream("openai-chat", PAY), 1)])
    assert (len(proposal.calls), proposal.cut_off) == (len(PAY), None)
