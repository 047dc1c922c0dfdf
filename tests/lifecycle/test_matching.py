import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import new_turn, record
from toolfleet_workers.lifecycle.matching import matches
from toolfleet_workers.tools.masking import Secrets


def call_with(arguments, **fields):
    call = record()
    call.arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    for name, value in fields.items():
        setattr(call, name, value)
    return new_turn(call), call


@pytest.mark.parametrize("text", [f" {'A' * 32}-0", "a" * 32, "C", "U-1\t", "REQ_9", "  "])
def test_ids_match_whatever_their_case_and_outer_spaces(text):
    assert matches(*call_with({}, request_id="req_9"), text)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        *((text, True) for text in ("a-100", "STRASSE", "late parcel", "39.9", "39.900", "7", "7.00", "東京", '"x"')),
        *((text, False) for text in ("a-10", "order", "39", "9", "parc", "true", "null", "u-", ".*", "%")),
    ],
)
def test_values_match_as_whole_words_or_equal_amounts(text, found):
    arguments = r'{"order": "A-100", "to": [{"at": "Stra\u00dfe", "n": 7}], "sum": 39.90, "ok": true, "none": null,'
    assert matches(*call_with(arguments + r' "memo": "A late parcel, 在東京都, \"x\""}'), text) is found


@given(st.text(min_size=1).filter(lambda text: text.strip() and "*" not in text), st.booleans())
def test_every_value_finds_its_own_call(value, escaped):
    assert matches(*call_with(json.dumps({"a": [value]}, ensure_ascii=escaped)), f" {value} ")


@pytest.mark.parametrize(("text", "found"), [("hunter2", False), ("*", False), ("is", True)])
def test_neither_a_secret_nor_its_mask_matches(text, found):
    arguments = {"pin": "hunter2", "memo": "It is hunter2"}
    masked = Secrets(frozenset({"pin"}), frozenset({"hunter2"})).mask_arguments(arguments)
    assert matches(*call_with(arguments, masked=masked), text) is found


def test_edited_arguments_match_as_they_were_but_not_for_a_duplicate_which_does_not_show_them():
    versions = json.dumps(['{"amount": 500}', '{"amount": 50}'])
    assert matches(*call_with({"amount": 50}, versions=versions), "500")
    assert not matches(*call_with({"amount": 50}, versions=versions, duplicate_of="b" * 32 + "-0"), "500")
