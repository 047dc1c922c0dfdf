import http.client
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.site import call, submission
from toolfleet_workers.server import exact_json

JSON = {"Content-Type": "application/json"}


def post_raw(site, arguments):
    """Post an Anthropic response, a format in which the arguments are part of the body's own JSON."""
    block = {"type": "tool_use", "id": "t", "name": "echo", "input": "@"}
    body = submission(response={"type": "message", "content": [block], "stop_reason": "tool_use"})
    return site.submitter.post("/v1/turns", content=json.dumps(body).encode().replace(b'"@"', arguments), headers=JSON)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b'{"\\ud800": 1, "\\ud800": 2}', "appears twice"),
        (b'{"a": NaN}', "NaN"),
        (b'{"a": -Infinity}', "Infinity"),
        (b'{"a": "\x00"}', "control character"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"a": "\xed\xa0\x80"}', "UTF-8"),
        (b'{"a": 1', "not valid JSON"),
        pytest.param(b'{"a": ' + b"9" * 5000 + b"}", "digits", id="long integer"),
        pytest.param(b"[" * 100_000 + b"]" * 100_000, "200 levels", id="deep"),
        pytest.param(b'"' + b'\\"' * 400_000, "not valid JSON", id="open string"),
    ],
)
def test_a_body_that_is_ambiguous_or_broken_runs_nothing(site, arguments, told):
    response = post_raw(site, arguments)
    assert (response.status_code, response.headers["content-type"]) == (400, "application/problem+json")
    assert told in response.json()["detail"]
    assert site.bank.echoed == []


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (b'{"a": "\\ud800"}', "INVALID_JSON"),
        (b'{"a": 1e999}', "INVALID_JSON"),
        (b'"[1]"', "INVALID_ARGUMENTS"),
        pytest.param(b'{"a":' * 190 + b"1" + b"}" * 190, "ARGUMENTS_TOO_LARGE", id="deep"),
    ],
)
def test_bad_arguments_in_a_sound_body_are_that_calls_result(site, arguments, code):
    turn = json.loads(post_raw(site, arguments).content, parse_constant=pytest.fail)
    assert turn["results"][0]["code"] == code
    assert site.bank.echoed == []


def test_arguments_reach_the_handler_unchanged(site):
    arguments = {"nul": "a\x00b", "big": 2**80 + 1, "emoji": "\U0001f600", "brackets": "[" * 500, "small": 1e-7}
    assert post_raw(site, json.dumps(arguments).encode()).json()["outcome"] == "complete"
    assert site.bank.echoed == [arguments]


def test_a_long_number_reaches_the_ledger_and_the_page_with_all_its_digits(site):
    amount = "12345678901234567.89"
    (ref,) = post_raw(site, b'{"amount": %s}' % amount.encode()).json()["refs"]
    assert amount in site.approver.get(f"/v1/calls/{ref}").json()["arguments_json"]
    assert f"<bdi>{amount}</bdi>" in site.console(site.approver.secret).get(f"/calls/{ref}").text


@pytest.mark.parametrize(
    "fields",
    [
        {"conversation": "a\x00b"},
        {"turn": "\ud800"},
        {"turn": True},
        {"dryrun": True},
        {"dry_run": "no"},
        {"\ud800": 1},
        {"merge": "some"},
        {"actor": {"tenant": "acme", "id": "\udfff"}},
        {"response": {}},
        {"calls": None, "response": {"hello": 1}},
        {"calls": [call("echo") | {"after": [0]}]},
    ],
    ids=ascii,
)
def test_a_malformed_submission_is_refused(site, fields):
    response = site.submitter.post("/v1/turns", content=json.dumps(submission(call("echo")) | fields), headers=JSON)
    assert (response.status_code, response.json()["status"]) == (422, 422)
    assert site.bank.echoed == []


def test_a_format_that_does_not_exist_is_refused_before_anything_runs(site):
    assert site.submitter.post("/v1/turns?format=none", json=submission(call("echo"))).status_code == 422
    assert site.bank.echoed == []


def test_an_error_does_not_quote_the_arguments(site):
    response = site.submitter.post("/v1/turns", json=submission({"name": "echo", "arguments": ["hunter2"]}))
    assert response.status_code == 422 and "hunter2" not in response.text


def test_a_body_that_does_not_say_it_is_json_is_refused(site):
    assert site.submitter.post("/v1/turns", data={"a": "b"}).status_code == 415


@pytest.mark.parametrize(
    ("calls", "limit"),
    [([call("echo")] * 101, "max_turn_calls"), ([call("echo", a="x" * 200_000)] * 2, "max_turn_bytes")],
)
def test_a_turn_past_a_limit_is_refused_by_its_name(site, calls, limit):
    response = site.submitter.post("/v1/turns", json=submission(*calls))
    assert response.status_code == 413 and limit in response.json()["detail"]


@pytest.mark.parametrize(("with_token", "status"), [(True, 413), (False, 401)])
def test_a_huge_body_is_refused_before_it_is_sent(site, with_token, status):
    connection = http.client.HTTPConnection(site.url.removeprefix("http://"), timeout=30)
    token = {"Authorization": f"Bearer {site.submitter.secret}"} if with_token else {}
    connection.request("POST", "/v1/turns", headers={"Content-Length": str(2**40), **JSON, **token})
    assert connection.getresponse().status == status
    connection.close()


def test_a_body_of_no_stated_length_is_held_to_the_limit(site):
    response = site.submitter.post("/v1/turns", content=iter([b" " * 100_000] * 13), headers=JSON)
    assert response.status_code == 413 and "max_turn_bytes" in response.json()["detail"]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(values)
def test_exact_json_agrees_with_the_standard_library(value):
    read = exact_json.loads(json.dumps(value))
    assert exact_json.dumps(read) == json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    assert exact_json.dumps(read, "") == json.dumps(value, ensure_ascii=False, indent=2)
