"""A value with one meaning is read as that, and everything that is kept of the call comes from the reading."""

import json
from datetime import date, datetime, time
from decimal import Decimal
from ipaddress import IPv4Network

import pytest
from pydantic import UUID4, AwareDatetime, BaseModel, NaiveDatetime, SecretStr

from tests.support.turns import BOSS, USER, call, codes, one, run, submit
from tests.turns.test_outputs import everything_stored
from toolfleet_contracts import Call
from toolfleet_contracts.arguments import parse
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.schemas import Schema

INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
INTS, DATE = {"type": "array", "items": INT}, TEXT | {"format": "date"}


def record(**properties):
    return {"type": "object", "properties": properties}


def either(*branches):
    return {"anyOf": list(branches)}


def read(schema, value):
    arguments = {"x": value}
    Schema(record(x=schema), makes_integers=True).check(arguments)
    return arguments["x"]


@pytest.mark.parametrize(
    ("schema", "sent", "meant"),
    [
        (INT, "130", 130),
        (INT, "1.0", 1),
        (INT, 1.0, 1),
        (INT, 1e23, 10**23),
        (INTS, "[1, 2.0]", [1, 2]),
        (INTS, ["1", 2.0], [1, 2]),
        ({"type": "number"}, 1.0, 1.0),
        ({"type": "boolean"}, "false", False),
        ({"enum": [1, 2]}, "2", 2),
        ({"allOf": [{"minimum": 1}, INT]}, "2", 2),
        (either(INT, NULL), "null", None),
        (either(INT, {"type": "number"}), 1.0, 1.0),
        (either(INT, TEXT), "130", "130"),
        ({}, "130", "130"),
        (
            either(record(op={"const": "is"}, v=TEXT), record(op={"const": "gt"}, v=INT)),
            {"op": "gt", "v": "3"},
            {"op": "gt", "v": 3},
        ),
        (either(record(v=INT, n=INT), record(v=TEXT, n=INT)), {"v": "3", "n": None}, {"v": "3"}),
    ],
)
def test_a_value_with_one_meaning_is_read_as_that(schema, sent, meant):
    assert repr(read(schema, sent)) == repr(meant)


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        *((INT, text) for text in ("", "007", "1,000", "1 2", "1.5", "true", "null", '"1"', "+1", "0x1", "\u0661")),
        *(({"type": "number"}, text) for text in ("NaN", "Infinity", "1e999")),
        *((INTS, text) for text in ("[1,]", "[1", "1", '["1"]')),
        ({"type": "boolean"}, "True"),
        ({"type": "boolean"}, "1"),
        (TEXT, 130),
        (INT, 9007199254740993.0),
        (INT | {"maximum": 5}, "6"),
        (record(), '{"a": 1, "a": 2}'),
        (either(INT, DATE), "130"),
        (either(record(v=INT), record(v=DATE)), {"v": "130"}),
        (either(record(a=INT, b=TEXT), record(a=TEXT, b=INT)), {"a": "1", "b": "2"}),
        (INTS | {"uniqueItems": True}, ["1", 1]),
    ],
)
def test_anything_else_is_refused(schema, sent):
    with pytest.raises(Refused, match="`x"):
        read(schema, sent)


@pytest.mark.parametrize("name", ["NaN", "-Infinity", "nan", "-inf"])
def test_a_number_that_json_lacks_is_named(name):
    with pytest.raises(Refused, match=f"{name} is not a JSON number"):
        parse(f'{{"a": [{name}]}}', InputLimits())


class Login(BaseModel):
    user: str
    password: SecretStr


@pytest.mark.parametrize("producer_knows_schemas", [False, True])
def test_approvers_keys_masks_and_resends_go_by_the_value_as_read(start, fleet, producer_knows_schemas):
    got = []

    @fleet.tool(key="{order}", approval=lambda args: args.amount > 100)
    def pay(order: int, amount: int, login: Login, note: str = ""):
        """Pay."""
        got.append((order, amount, login.password.get_secret_value()))

    client, login = start(), {"user": "ann", "password": "hunter-22"}
    if producer_knows_schemas:
        client.tools(USER)
    quoted = {"order": "7", "amount": "130", "login": json.dumps(login), "note": "use hunter-22"}
    sent = Call("pay", json.dumps(json.dumps(quoted)), id="a")
    plain = call("pay", order=7, amount=130, login=login, note="use hunter-22")
    handle = submit(client, sent, plain, turn="t")
    (waiting,) = client.approvals(BOSS)
    masked = {"user": "ann", "password": "**********"}
    assert waiting.arguments == {"order": 7, "amount": 130, "login": masked, "note": "use **********"}
    client.approve(waiting.ref, approver=BOSS)
    assert [(each.ok, each.duplicate) for each in handle.result(30, until="decided").results] == [
        (True, False),
        (True, True),
    ]
    assert run(client, sent, plain, turn="t").replayed
    assert got == [(7, 130, "hunter-22")]
    assert "hunter-22" not in everything_stored(start.embedded)


def test_quotes_get_nothing_past_the_other_checks(start, fleet):
    @fleet.tool(effect="read")
    def add(amounts: list[Decimal] | None = None, tree: list | None = None):
        """Add."""

    calls = [call("add", amounts="[0.10000000000000000001]"), call("add", tree="[" * 70 + "]" * 70)]
    assert codes(run(start(), *calls, call("add", amounts="[0.1]"))) == [
        "INVALID_ARGUMENTS",
        "ARGUMENTS_TOO_LARGE",
        None,
    ]


def test_a_time_may_lack_its_offset_where_the_author_allows_that(start, fleet):
    @fleet.tool(effect="read")
    def book(at: datetime | None = None, daily: time | None = None, exactly: AwareDatetime | None = None):
        """Book."""
        return str(at or daily)

    schema = record(at=TEXT | {"format": "date-time"})
    fleet.add_tool(name="plain", description="Book.", schema=schema, handler=print)
    client, local = start(), "2026-06-27T09:35:00"
    client.tools(USER)
    assert one(client, call("book", at=local)).output == "2026-06-27 09:35:00"
    assert one(client, call("book", daily="09:35:00")).output == "09:35:00"
    for text in ("2026-06-27 09:35:00", "2026-06-27T09:35", "2026-06-27 09:35"):
        assert one(client, call("book", at=text)).output == "2026-06-27 09:35:00"
        assert one(client, call("plain", at=text)).code == "INVALID_ARGUMENTS"
    assert one(client, call("book", daily="09:35")).output == "09:35:00"
    assert codes(run(client, call("book", daily="25:00"), call("book", daily=local))) == ["INVALID_ARGUMENTS"] * 2
    assert "`exactly` is invalid: Input should have timezone" in one(client, call("book", exactly=local)).message
    assert "YYYY-MM-DDTHH:MM:SS with an offset" in one(client, call("plain", at=local)).message
    assert "YYYY-MM-DD" in one(client, call("book", at="2026-06-27")).message


@pytest.mark.parametrize(
    ("kind", "sent", "told"),
    [
        (AwareDatetime, "2026-06-27T09:35:00", "such as Z or +01:00"),
        (NaiveDatetime, "2026-06-27T09:35:00Z", "as in 2026-01-31T09:30:00"),
        (date, 20260627, "YYYY-MM-DD"),
        (UUID4, "x", "8-4-4-4-12"),
        (IPv4Network, "x", "192.0.2.0/24"),
        (Decimal, "1,5", "1234.50"),
        (Decimal, "NaN", "NaN"),
        (float, "NaN", "NaN"),
    ],
)
def test_a_refusal_shows_the_form_wanted(start, fleet, kind, sent, told):
    @fleet.tool(effect="read")
    def take(value: kind):
        """Take."""

    assert told in one(start(), call("take", value=sent)).message
