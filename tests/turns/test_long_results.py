"""Outputs that are cut, and the tool that reads the rest."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr
from pydantic_core import to_json

from tests.support.turns import BOSS, COLLEAGUE, STRANGER, call, one
from toolfleet_workers.tools.cutting import cut

ORDERS = {"orders": [{"id": n, "note": "é" * 40} for n in range(300)], "total": 300, "a/b": "x" * 9000}
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=200),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.text(max_size=20), inner, max_size=8),
)


def is_part_of(part, whole):
    if isinstance(whole, dict):
        return all(name in whole and is_part_of(item, whole[name]) for name, item in part.items())
    if isinstance(whole, list):
        return len(part) <= len(whole) and all(map(is_part_of, part, whole))
    return whole.startswith(part) if isinstance(whole, str) else part in (whole, None)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(VALUES, st.integers(40, 400), st.none() | st.integers(40, 600))
def test_a_cut_fits_keeps_the_shape_and_invents_nothing(value, room, most_read):
    text, left_out = cut(data := to_json(value), room, most_read)
    assert len(text.encode()) <= room and is_part_of(json.loads(text), value)
    assert (json.loads(text) == value) <= (len(data) <= room) and (left_out or json.loads(text) == value)


def test_json_that_is_too_deep_to_read_is_cut_as_text():
    assert json.loads(cut(b"[" * 5000 + b"]" * 5000, 100).text) == "[" * 98


@pytest.fixture
def client(start, fleet):
    @fleet.tool(effect="read")
    def orders(pin: SecretStr | None = None):
        """List."""
        return ORDERS | {"log": "." * 5000 + (pin.get_secret_value() if pin else "")}

    fleet.add_result_reader(roles={"verified"})
    return start(max_shown_bytes=4000, max_output_bytes=100_000)


def test_the_cut_mark_says_what_was_left_out_and_how_to_get_it(client):
    result = one(client, call("orders"))
    kept = len(result.output["orders"])
    assert (result.output["total"], result.output["orders"]) == (300, ORDERS["orders"][:kept])
    assert f"the last {300 - kept} of the 300 items of /orders" in result.text()
    assert f'call read_result with ref "{result.ref}"' in result.message
    assert "read_result" not in one(client, call("orders"), actor=BOSS).text()


@pytest.mark.parametrize(("pointer", "whole"), [("/orders", ORDERS["orders"]), ("/a~1b", ORDERS["a/b"])])
def test_the_pages_add_up_to_the_part(client, pointer, whole):
    ref = one(client, call("orders")).ref
    pages = [one(client, call("read_result", ref=ref, pointer=pointer))]
    pages += [
        one(client, call("read_result", ref=ref, pointer=pointer, page=n + 1))
        for n in range(1, pages[0].output["pages"])
    ]
    assert not any(page.truncated for page in pages)
    assert [each for page in pages for each in page.output["value"]] == list(whole)


def test_the_reader_names_what_a_page_lacks_and_what_is_not_there(client):
    ref = one(client, call("orders")).ref
    assert "items of /orders" in one(client, call("read_result", ref=ref)).output["left_out"]
    assert one(client, call("read_result", ref=ref, pointer="/orders/7/id")).output["value"] == 7
    for wrong, told in [
        ({"pointer": "/orders/300"}, "300 items"),
        ({"pointer": "orders"}, "slash"),
        ({"page": 9}, "last page"),
    ]:
        assert told in one(client, call("read_result", ref=ref, **wrong)).message


def test_only_its_own_actor_reads_it_and_never_its_secrets(client):
    ref = one(client, call("orders", pin="hunter22")).ref
    asked = call("read_result", ref=ref, pointer="/log", page=3)
    assert one(client, asked).output["value"].endswith(".**********")
    refusals = [one(client, asked, actor=actor) for actor in (COLLEAGUE, STRANGER)]
    refusals.append(one(client, call("read_result", ref="nonsense")))
    assert {(result.code, result.message) for result in refusals} == {
        ("NO_SUCH_RESULT", "No output is kept under this ref.")
    }
