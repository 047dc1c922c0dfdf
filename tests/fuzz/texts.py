"""Targets for arguments, broker messages, JSON over HTTP and in files, and the small grammars."""

import contextlib
import io
import json
import math
from decimal import Decimal, InvalidOperation
from types import SimpleNamespace

from pydantic import TypeAdapter, ValidationError

from tests.fuzz.target import Skip, Target, sendable, strict_json
from toolfleet_contracts import Actor, InvalidRequest, NotFound, arguments, messages
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.events import EventId, place_of
from toolfleet_contracts.identity import make_ref, split_ref
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.merge import Merge, quorum, run_order
from toolfleet_producers.broker import envelope
from toolfleet_producers.traceparent import TraceParent
from toolfleet_workers.cli.json_records import read_records
from toolfleet_workers.server import exact_json
from toolfleet_workers.tools.limit import Limit
from toolfleet_workers.tools.templates import Template

_LIMITS = InputLimits(max_argument_depth=8, max_argument_bytes=3000)
_EVENT_ID = TypeAdapter(EventId)
_CONTEXT = SimpleNamespace(actor=Actor(tenant="t", id="a"))
_REF = "0123456789abcdef" * 2 + "-3"
_JSON = [
    '{"a": [1, 2.50, 1e-7, null, {"b": "\\u00e9\\ud83d\\ude00"}], "c": 12345678901234567890.5}',
    '"{\\"a\\": 1}"',
    "",
]


def _text(data):
    return data.decode(errors="surrogateescape")


def _depth(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(value, dict | list) else 0


def check_arguments(data):
    text = arguments.to_text(_text(data))
    try:
        value = arguments.parse(text, _LIMITS)
        canonical = arguments.canonical(value)
    except Refused as refused:
        sendable(refused.problem.message)
        return
    assert value == ((strict_json(arguments.without_quotes(text)) or {}) if text.strip() else {}), "parsers disagree"
    assert _depth(value) <= _LIMITS.max_argument_depth
    assert arguments.canonical(json.loads(sendable(value))) == canonical


def check_envelope(body):
    try:
        header, payloads = envelope.unwrap(body)
    except ValueError:
        return
    assert envelope.unwrap(envelope.wrap("task", header, payloads)["body"]) == (header, payloads)


def check_request(data):
    try:
        request = messages.REQUEST.validate_json(data)
    except ValidationError as error:
        sendable([fault["msg"] for fault in error.errors(include_input=False)])
        return
    assert messages.REQUEST.validate_json(request.model_dump_json()) == request
    if isinstance(request, messages.Submit):
        with contextlib.suppress(InvalidRequest):
            order = run_order([call.after for call in request.calls])
            assert sorted(order) == list(range(len(request.calls)))
            assert all(set(request.calls[at].after) <= set(order[:place]) for place, at in enumerate(order))


def _requests():
    actor = {"id": "r1", "actor": {"tenant": "t", "id": "a", "roles": ["clerk"]}}
    turn, call = actor | {"conversation": "c", "turn": "1", "dry_run": False}, actor | {"ref": _REF}
    refusal = {"code": "INVALID_JSON", "message": "No.", "next_step": "fix_arguments"}
    calls = [{"id": "a", "name": "n", "arguments": "{}", "after": [1]}, {"id": "b", "name": "n", "arguments": ""}]
    extras = {"deadline": 1.5, "trace": {"trace_id": "ab"}, "metadata": {"a": [1, 0.5]}, "priority": 1}
    return [
        turn | {"kind": "submit", "calls": calls, "merge": "quorum(1)", "reply_queue": "q"} | extras,
        turn | {"kind": "events", "after": "1-2"},
        actor | {"kind": "tools", "tags": ["a"], "only": ["n"], "query": "q", "limit": 2},
        call | {"kind": "decide", "approve": True, "reason": "r", "version": 1},
        call | {"kind": "edit", "arguments_json": "{}"},
        call | {"kind": "items", "status": "failed", "start": 0},
        {"id": "r1", "kind": "complete", "token": "t", "output_json": "1", "failure": refusal},
        {"id": "r1", "kind": "received", "reply_queue": "q", "deliveries": [1]},
    ]


def _exactly(text):
    try:
        return strict_json(text, parse_float=Decimal)
    except InvalidOperation:  # the exponent is beyond a Decimal
        raise Skip from None


def check_exact_json(data):
    try:
        value = exact_json.loads(text := data.decode())
    except ValueError:
        return
    assert _depth(value) <= exact_json.MAX_DEPTH
    for indent in (None, ""):
        assert _exactly(exact_json.dumps(value, indent)) == _exactly(text), "a value changed on its way through"


def _records(text, longest):
    return list(read_records(io.StringIO(text, newline=""), longest))


def check_json_records(data):
    text = _text(data)
    records = _records(text, 300)
    assert [record.end for record in records] == sorted({record.end for record in records})
    assert all(0 < record.size <= record.end <= len(data) for record in records)
    assert not any(record.fault and record.values for record in records), "part of a broken record would run"
    sendable([record.fault for record in records])
    after = _records(f'{text}\n{{"last": 1}}\n', 300)[-1]
    assert after.values == [{"last": 1}], "a bad record spoils the next one"
    with contextlib.suppress(ValueError, RecursionError):
        value = strict_json(data.decode())
        if isinstance(value, dict) and _depth(value) < 100 and sendable(value):
            for layout in (json.dumps(value, indent=2), json.dumps([value], indent=2), json.dumps([value])):
                assert [each for record in _records(layout, 10**6) for each in record.values] == [value]


def check_template(source):
    try:
        template = Template(source)
    except ValueError:
        return
    values = dict.fromkeys(template.arguments, "1")
    identity = template.identify(_CONTEXT, values, None)
    rendered = template.render(_CONTEXT, values, None)
    for name in values:
        assert template.identify(_CONTEXT, values | {name: "11"}, None) != identity, "two calls share a key"
        assert (
            template.render(_CONTEXT, values | {name: "{actor.id}"}, None)
            == template.render(_CONTEXT, values | {name: "\U0010ffff"}, None).replace("\U0010ffff", "{actor.id}")
            or "\U0010ffff" in source
        ), "a value was read as a template"
    assert rendered == template.render(_CONTEXT, values | {"\x00unused": "x"}, None) or "\x00unused" in values


def check_key_values(values):
    """Whatever arguments the parser lets through can be made into a key, and unequal strings make unequal keys."""
    try:
        values = arguments.parse(arguments.to_text(values), _LIMITS)
        arguments.canonical(values)
    except Refused:
        raise Skip from None
    template = Template("{a}{b}")
    identity = template.identify(_CONTEXT, values, None)
    sendable([identity, template.render(_CONTEXT, values, None)])
    assert template.identify(_CONTEXT, json.loads(json.dumps(values, sort_keys=True)), None) == identity
    if isinstance(a := values.get("a"), str) and isinstance(b := values.get("b"), str) and b:
        assert template.identify(_CONTEXT, {"a": a + b, "b": ""}, None) != identity


def check_rate(rate):
    for text in (rate, rate.replace("9", "9" * 120), rate.replace("0", "0" * 107)):
        try:
            limit = Limit("limit", rate=text)
        except ValueError as error:
            assert "rate" in str(error), "the error does not name its cause"
        else:
            assert 0 < limit.interval < math.inf, "a rate that limits nothing, or lets nothing run"


def check_names(text):
    """Merge rules, refs, event ids and trace headers."""
    with contextlib.suppress(InvalidRequest):
        merge = Merge.parse(text)
        assert text == (quorum(merge.needed) if merge.needed else merge.name)
    with contextlib.suppress(NotFound):
        identity, position = split_ref(text)
        assert position < 2**31 and split_ref(make_ref(identity, position)) == (identity, position)
    try:
        event_id = _EVENT_ID.validate_python(text)
    except ValidationError:
        pass
    else:
        assert all(0 <= number < 2**31 for number in place_of(event_id))
    parent, _, state = text.partition("|")
    if trace := TraceParent.parse({"traceparent": parent, "tracestate": state}):
        assert TraceParent.parse(trace.headers()) == trace
        messages.Submit(id="r", actor=_CONTEXT.actor, conversation="c", turn="t", calls=[], trace=trace.headers())


_FILES = ['{"a": 1}\n# note\n{"b": 0.12345678901234567}\n', '\ufeff[\n {\n  "a": [1]\n },\n {"b": "}"}\n]\n', *_JSON]
_NAMES = ["collect", "all_or_nothing", "quorum(12)", _REF, "12-0", f"00-{'a1' * 16}-{'b2' * 8}-01|a=1, b@c=2"]

TARGETS = {
    "arguments": Target(check_arguments, lambda: _JSON, "json text", weight=2),
    "envelope": Target(
        check_envelope, lambda: [[["{}", "é"], {"version": 1, "reply_to": "q", "hops": 2}, {}]], "json text"
    ),
    "requests": Target(check_request, _requests, "json text", weight=2),
    "exact_json": Target(check_exact_json, lambda: _JSON, "json text"),
    "json_records": Target(check_json_records, lambda: _FILES, "json text", weight=2),
    "templates": Target(check_template, lambda: ["order:{order_id}", "{{a}}{actor.id}/{b}{actor.tenant}", "{a!r:>3}"]),
    "key_values": Target(
        check_key_values, lambda: [{"a": "1", "b": "23"}, {"a": 1.0, "b": [{"c": 2, "d": 0.5}]}], "json"
    ),
    "rates": Target(check_rate, lambda: ["20/s", " 0.5 / min", "59/10hour", "1/day"]),
    "names": Target(check_names, lambda: _NAMES),
}
