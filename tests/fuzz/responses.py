"""Targets for providers' responses and streams."""

import contextlib
import json
import time
import zlib

import pytest

from tests.formats import wire
from tests.fuzz.mutation import slots
from tests.fuzz.target import Skip, Target, sendable, strict_json
from tests.support.corpus import corpus_lines
from toolfleet_contracts import Actor, InvalidRequest, Result, Turn, UnrecognisedResponse, formats, messages
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.merge import Outcome
from toolfleet_contracts.states import State
from toolfleet_producers.proposing import propose

_CALLS = [("c1", "pay", '{"to": "Zoë", "amount": 12.5}'), ("c2", "look", '{"q": "a"}')]
_LIMITS = InputLimits()
_ACTOR = Actor(tenant="t", id="a")
#: The fields in which a provider says how a response ended.
_ENDINGS = {"finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "status"}
_ERRORS = {"anthropic": {"type": "error"}, "vercel-ai": {"type": "error"}, "bedrock": {"throttlingException": {}}}
_ODD_PARTS = [
    {"choices": [{"delta": {"content": '<tool_call>{"name": "pay", "arguments": {}}'}, "finish_reason": "stop"}]},
    {"choices": [{"message": {"content": '```json\n{"name": "a", "parameters": {}}```'}, "finish_reason": "stop"}]},
    {"finishReason": "stop", "steps": [{"finishReason": "stop", "text": "a", "toolCalls": [], "toolResults": []}]},
    {
        "finishReason": {"unified": "tool-calls", "raw": "tool_use"},
        "messages": [
            {"role": "assistant", "content": [{"type": "tool-call", "toolCallId": "a", "toolName": "b", "input": {}}]},
            {"role": "tool", "content": [{"type": "tool-error", "toolCallId": "a", "toolName": "b", "error": "c"}]},
            {"role": "assistant", "content": [{"type": "tool-approval-request", "toolCallId": "a", "invalid": True}]},
        ],
    },
]


def _recorded(streamed):
    with contextlib.suppress(pytest.skip.Exception):  # the recorded responses are not distributed
        lines = corpus_lines("provider_turns.jsonl")
        return [e["response"] for e in lines if bool(e["stream"]) == streamed and len(json.dumps(e["response"])) < 6000]
    return []


def _wholes():
    return [wire.whole(name, _CALLS) for name in formats.FORMATS] + _ODD_PARTS[1:] + _recorded(False)


def _streams():
    return [wire.stream(name, _CALLS, 12) for name in formats.FORMATS] + [_ODD_PARTS[:1]] + _recorded(True)


def _proposed(response):
    """What a client would send for this response. None if it raises one of its documented errors."""
    try:
        proposal = formats.read(response)
        return proposal, propose(proposal, "c", "t", None, {}, _LIMITS)
    except (UnrecognisedResponse, InvalidRequest):
        return None, []


def _runnable(response):
    return [call for call in _proposed(response)[1] if not call.refusal]


def _history(response, proposal, calls):
    results = [Result(call_id=call.id, tool=call.name, status=State.SUCCEEDED, output_json="1") for call in calls]
    turn = Turn("c", "t", results, Outcome.COMPLETE, format=proposal.format, calls=proposal.calls)
    return [turn.history(response), turn.messages()]


def _value(text):
    value = strict_json(text) if text.strip() else None
    return (strict_json(value) if isinstance(value, str) else value) or {}


def check_response(response):
    before = json.dumps(response)
    proposal, calls = _proposed(response)
    if proposal:
        sendable(_history(response, proposal, calls))
        request = messages.Submit(id="r", actor=_ACTOR, conversation="c", turn="t", calls=calls)
        assert messages.REQUEST.validate_json(request.model_dump_json()) == request, "a worker reads other calls"
    assert json.dumps(response) == before, "the response was changed"
    if not (runnable := [call for call in calls if not call.refusal]):
        return
    assert not proposal.cut_off
    assert all(isinstance(_value(call.arguments), dict) for call in runnable)
    if isinstance(response, list):
        error = _ERRORS.get(proposal.format, {"error": {"message": "Overloaded"}})
        assert not _runnable([*response, error]), "calls run from a stream that ended in an error"
    for owner, key in slots(response):
        if key in _ENDINGS and isinstance(owner[key], str | int | dict):
            owner[key] = "length"
    if proposal.format != "openai-responses" or not isinstance(response, list):  # there an event's type says it too
        assert not _runnable(response), "calls run from a response that hit its length limit"


def check_cut_stream(case):
    """A well-formed stream gives back the arguments that went in, and no part of them ever runs."""
    match case:
        case {"arguments": dict(arguments), "size": int(size), "cut": int(cut)} if 0 < size < 1000 and arguments:
            with contextlib.suppress(ValueError):
                if len(text := sendable(arguments).decode()) < 40 * size and text.count("[") + text.count("{") < 60:
                    return _check_cuts(text, size, cut)
    raise Skip


def _check_cuts(text, size, cut):
    for name in formats.FORMATS.keys() - {"gemini"}:  # Gemini streams values, not text
        events = wire.stream(name, [("c1", "pay", text)], size)
        assert [_value(call.arguments) for call in _runnable(events)] == [json.loads(text)], name
        assert not _runnable(events[: cut % len(events)]), name
        if name not in ("ollama", "vercel-ai"):  # these two send parsed arguments
            part = text[: 1 + cut % (len(text) - 1)]
            assert not _runnable(wire.stream(name, [("c1", "pay", part)], size)), name


def check_growth(response):
    """One string or one item of a list is repeated, or one value is nested. The work must grow in proportion."""
    text = json.dumps(response)
    if not isinstance(response, dict | list) or not response:
        raise Skip
    way, place = divmod(zlib.crc32(text.encode()), len(slots(response)))

    def seconds(times):
        grown = json.loads(text)
        owner, key = slots(grown)[place]
        if way % 4 == 0:
            for _ in range(times * 900 // 1000):  # `json.loads` gives a caller up to about 990 levels
                owner[key] = {"content": owner[key]} if way % 8 else [owner[key]]
        elif isinstance(owner, list):
            owner[key:key] = [owner[key]] * times
        elif isinstance(owner[key], str):
            owner[key] = owner[key][:40] * times * 4
        began = time.process_time()
        proposal, calls = _proposed(grown)
        if proposal:
            _history(grown, proposal, calls)
        return time.process_time() - began

    if (long := seconds(1000)) > 0.25:
        assert min(long, seconds(1000)) < 9 * max(seconds(250), seconds(250)), "the work grows faster than the input"


def _cut_cases():
    examples = [{"a": 1}, {"text": 'é😀 "{}" \\', "items": [1.5, None, {"b": {}}]}]
    return [{"arguments": arguments, "size": size, "cut": 5} for arguments in examples for size in (2, 7)]


TARGETS = {
    "streams": Target(check_response, _streams, "json", weight=8),
    "responses": Target(check_response, _wholes, "json", weight=5),
    "cut_streams": Target(check_cut_stream, _cut_cases, "json", weight=2),
    "long_responses": Target(check_growth, lambda: _streams()[:40] + _wholes()[:40], "json", weight=3),
}
