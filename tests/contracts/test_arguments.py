import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolfleet_contracts.arguments import canonical, parse, to_text
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.schemas import Schema

LIMITS = InputLimits()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
OBJECTS = st.dictionaries(st.text(), VALUES, max_size=4)


def refusal(text):
    with pytest.raises(Refused) as caught:
        canonical(parse(text, LIMITS))
    return caught.value.problem


@pytest.mark.parametrize("text", ["", "  \n", "null", "{}"])
def test_no_arguments_mean_an_empty_object(text):
    assert parse(text, LIMITS) == {}


@pytest.mark.parametrize(
    "text",
    ['{"a": 1', '{"a": 1,}', "{'a': 1}", '{"a": NaN}', '{"a": 1e999}', '{"a": 1, "a": 2}', '{"a": "\\ud800"}', "{}{}"],
)
def test_json_is_never_repaired_or_guessed_at(text):
    assert refusal(text).code == "INVALID_JSON"


@pytest.mark.parametrize("value", [{"a": float("nan")}, {"a": "\ud800"}, '{"a": "\\\ud800"}'])
def test_what_json_cannot_say_is_refused_and_not_altered(value):
    assert refusal(to_text(value)).code == "INVALID_JSON"


@pytest.mark.parametrize("text", ["[]", "3", '"[]"', '"{"', '""', json.dumps(json.dumps("{}"))])
def test_arguments_are_an_object(text):
    assert refusal(text).code == "INVALID_ARGUMENTS"


def nested(levels):
    return '{"a":' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


def test_the_limits_are_exact_and_named():
    assert parse(nested(64), LIMITS)
    assert "max_argument_depth" in refusal(nested(65)).message
    assert "max_argument_depth" in refusal(nested(100_000)).message
    assert parse('{"a":"' + "x" * (2**20 - 8) + '"}', LIMITS)
    assert "max_argument_bytes" in refusal('{"a":"' + "é" * 2**19 + '"}').message


@given(OBJECTS)
def test_arguments_survive_and_their_order_does_not_matter(value):
    assert parse(to_text(value), LIMITS) == value
    assert canonical(parse(json.dumps(dict(reversed(value.items())), indent=1), LIMITS)) == canonical(value)


@given(OBJECTS, st.data())
def test_no_beginning_of_the_arguments_passes_for_them(value, data):
    text = to_text(value)
    assert refusal(text[: data.draw(st.integers(1, len(text) - 1))]).code == "INVALID_JSON"


SCHEMA = Schema(
    {
        "type": "object",
        "required": ["size"],
        "additionalProperties": False,
        "properties": {
            "size": {"enum": ["S", "M"]},
            "count": {"type": "integer", "minimum": 1},
            "day": {"type": "string", "format": "date"},
            "note": {"type": ["string", "null"]},
            "labels": {"type": "object", "additionalProperties": {"type": "string"}},
            "to": {"anyOf": [{"$ref": "#/$defs/address"}, {"type": "null"}]},
        },
        "$defs": {"address": {"type": "object", "properties": {"zip": {"type": "string"}}}},
    }
)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, '`size` is required (one of "S", "M").'),
        ({"size": None}, '`size` is required (one of "S", "M").'),
        ({"size": "XL"}, '`size` must be one of "S", "M".'),
        ({"size": "S", "count": "two"}, "`count` must be of type integer."),
        ({"size": "S", "count": True}, "`count` must be of type integer."),
        ({"size": "S", "count": 0}, "`count` is invalid: the value is less than the minimum of 1."),
        ({"size": "S", "day": "2026-02-30"}, "`day` must be a valid date (YYYY-MM-DD)."),
        ({"size": "S", "colour": None}, "`colour` is not a known argument."),
        ({"size": "S", "to": {"zip": 1}}, "`to.zip` must be of type string."),
        ({"size": "S", "to": 1}, "`to` must be of type object, or must be of type null."),
        ({"size": "S", "labels": {"a": None}}, "`labels.a` must be of type string."),
    ],
)
def test_a_refusal_names_the_field_and_the_rule(arguments, message):
    with pytest.raises(Refused) as caught:
        SCHEMA.check(arguments)
    assert caught.value.problem.message == message


def test_null_means_absent_only_where_the_schema_forbids_it():
    arguments = {"size": "S", "count": None, "note": None, "to": {"zip": None}}
    assert SCHEMA.check(arguments)
    assert arguments == {"size": "S", "note": None, "to": {}}


def test_a_schema_never_reaches_for_another_document(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ValueError, match="other.json"):  # noqa: RUF043
        Schema({"$ref": (tmp_path / "other.json").as_uri()})
