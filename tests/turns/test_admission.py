"""A refused or half-received call never reaches its handler."""

import asyncio
import contextlib
import sys
from datetime import date
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel, field_validator

from tests.support.turns import BOSS, USER, call, codes, one, run, statuses, where
from toolfleet_contracts import Call, InvalidRequest, TurnTooLarge
from toolfleet_workers import Context, Fleet, ToolError


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    city: str

    @field_validator("city")
    @classmethod
    def served(cls, city):
        if city == "Atlantis":
            raise ValueError("we do not deliver there")
        return city


@pytest.fixture
def entered(fleet):
    entered = []

    @fleet.tool(roles={"verified", "admin"})
    def ship(
        to: Address, count: int = 1, price: Decimal = Decimal(0), on: date | None = None, speed: Speed = Speed.SLOW
    ):
        """Ship."""
        entered.append((to, count, price, on, speed))

    return entered


def test_a_typed_tool_gets_its_own_types(start, entered):
    arguments = {"to": {"city": "Oslo"}, "count": 2.0, "price": 19.99, "on": "2026-01-02", "speed": "fast"}
    assert one(start(), Call("ship", arguments)).ok
    assert entered == [(Address(city="Oslo"), 2, Decimal("19.99"), date(2026, 1, 2), Speed.FAST)]


def test_an_amount_is_never_rounded_on_its_way(start, entered):
    amount, text = "12345678901234567.89", '{"to": {"city": "Oslo"}, "count": null, "price": %s}'
    parsed_on_the_way = call("ship", to={"city": "Oslo"}, price=99999999999999.99)
    turn = run(start(), Call("ship", text % amount), Call("ship", text % f'"{amount}"'), parsed_on_the_way)
    assert codes(turn) == ["INVALID_ARGUMENTS", None, "INVALID_ARGUMENTS"]
    assert [price for _, _, price, _, _ in entered] == [Decimal(amount)]


def test_null_from_strict_mode_leaves_the_default(start, entered):
    assert one(start(), call("ship", to={"city": "Oslo"}, count=None, speed=None)).ok
    assert entered == [(Address(city="Oslo"), 1, 0, None, Speed.SLOW)]


@pytest.mark.parametrize("producer_knows_schemas", [False, True])
def test_bad_arguments_are_refused_by_name_and_good_siblings_run(start, entered, producer_knows_schemas):
    client, oslo = start(), {"city": "Oslo"}
    if producer_knows_schemas:
        client.tools(USER)
    bad = {
        "`to` is required": {},
        "`count` must be of type integer": {"to": oslo, "count": "2.5"},
        "`price`": {"to": oslo, "price": "NaN"},
        "`on` must be a valid date": {"to": oslo, "on": "tomorrow"},
        '"slow", "fast"': {"to": oslo, "speed": "warp"},
        "`actor` is not a known": {"to": oslo, "actor": "admin"},
        "`to.zip` is not a known": {"to": oslo | {"zip": 1}},
        "we do not deliver there": {"to": {"city": "Atlantis"}},
    }
    turn = run(client, *(Call("ship", arguments) for arguments in bad.values()), call("ship", to=oslo))
    assert codes(turn) == ["INVALID_ARGUMENTS"] * len(bad) + [None]
    for told, result in zip(bad, turn.results, strict=False):
        assert told in result.message
        assert (result.status, result.next_step) == ("rejected", "fix_arguments")
    assert (len(entered), turn.outcome) == (1, "partial")


def test_a_hidden_tool_is_refused_like_a_missing_one_whatever_the_arguments(start, entered):
    client = start()
    assert client.tools(BOSS) == []
    turn = run(client, call("ship", to={"city": "Oslo"}), call("ship"), Call("ship", '{"to'), call("shop"), actor=BOSS)
    assert len({result.text().replace("shop", "ship") for result in turn.results}) == 1
    assert (codes(turn), entered) == (["TOOL_NOT_AVAILABLE"] * 4, [])


def test_a_response_that_was_cut_off_runs_none_of_its_calls(start, entered):
    whole = {"id": "a", "type": "function", "function": {"name": "ship", "arguments": '{"to": {"city": "Oslo"}}'}}
    response = {"choices": [{"finish_reason": "length", "message": {"role": "assistant", "tool_calls": [whole]}}]}
    turn = start().run(response, **where())
    assert (codes(turn), turn.cut_off, entered) == (["INCOMPLETE_CALL"], "length", [])


def test_a_response_without_calls_is_an_empty_turn(start):
    turn = start().run({"choices": [{"finish_reason": "stop", "message": {"content": "Hi"}}]}, **where())
    assert (turn.results, turn.messages(), turn.outcome) == ([], [], "complete")


async def hang(ctx, args):
    await asyncio.sleep(60)


def refuse(ctx, args):
    raise ToolError("FROZEN", "The account is frozen.", "ask_user")


@pytest.mark.parametrize(
    ("hook", "code"),
    [
        (lambda ctx, args: False, "FORBIDDEN"),
        (lambda ctx, args: None, "FORBIDDEN"),
        (lambda ctx, args: "not your order", "FORBIDDEN"),
        (lambda ctx, args: 1 / 0, "CHECK_UNAVAILABLE"),
        (lambda ctx, args: sys.exit(), "CHECK_UNAVAILABLE"),
        (hang, "CHECK_UNAVAILABLE"),
        (refuse, "FROZEN"),
    ],
)
def test_authorize_fails_closed(start, fleet, entered, hook, code):
    fleet.tools["ship"].authorize(hook)
    result = one(start(hook_timeout_seconds=0.5), call("ship", to={"city": "Oslo"}))
    assert (result.status, result.code, entered) == ("rejected", code, [])


@pytest.mark.parametrize(
    ("hook", "status", "code"),
    [
        (lambda ctx, args: False, "rejected", "CHECK_FAILED"),
        (refuse, "rejected", "FROZEN"),
        (lambda ctx, args: 1 / 0, "failed", "CHECK_UNAVAILABLE"),
    ],
)
def test_check_fails_closed(start, fleet, entered, hook, status, code):
    fleet.tools["ship"].check(hook)
    result = one(start(), call("ship", to={"city": "Oslo"}))
    assert (result.status, result.code, entered) == (status, code, [])


def test_check_sees_what_earlier_calls_of_the_turn_did(start, fleet):
    balance = [10]

    @fleet.tool
    def spend(amount: int):
        """Spend."""
        balance[0] -= amount

    spend.check(lambda ctx, args: args.amount <= balance[0])
    assert statuses(run(start(), call("spend", amount=7), call("spend", amount=6))) == ["succeeded", "rejected"]
    assert balance == [3]


def test_a_schema_tool_gets_a_dict_under_either_name(start, fleet):
    schema = {"type": "object", "properties": {"q": {}}}
    fleet.add_tool(name="docs.find", description="Find.", schema=schema, handler=lambda ctx, args: [ctx.actor.id, args])
    marker = {"__type__": "decimal", "__value__": "1"}  # which Kombu's own JSON would convert
    turn = run(start(), call("docs_find", q=marker), call("docs.find"))
    assert [result.output for result in turn.results] == [["u-1", {"q": marker}], ["u-1", {}]]


def test_input_past_a_limit_is_refused_by_the_limits_name(start, entered):
    client = start(max_turn_calls=3, max_turn_bytes=400, max_argument_bytes=300)
    with pytest.raises(TurnTooLarge, match="max_turn_calls"):
        run(client, *[call("ship")] * 4)
    with pytest.raises(TurnTooLarge, match="max_turn_bytes"):
        run(client, *[call("ship", to={"city": "x" * 250})] * 2)
    turn = run(client, call("ship", to={"city": "x" * 5000}), call("ship", to={"city": "Oslo"}))
    assert codes(turn) == ["ARGUMENTS_TOO_LARGE", None]
    assert "max_argument_bytes" in turn.results[0].message


@pytest.mark.parametrize(
    "options",
    [{"turn": None}, {"turn": ""}, {"turn": True}, {"turn": 1.5}, {"conversation": "a\x00"}, {"conversation": "\ud800"},
     {"actor": "u-1"}, {"merge": "any"}, {"deadline": -1}, {"reply_queue": "a b"}],
)  # fmt: skip
def test_a_malformed_request_is_refused_before_it_is_sent(fleet, entered, options):
    with fleet.testing() as client, pytest.raises(InvalidRequest, match=next(iter(options))):
        run(client, call("ship", to={"city": "Oslo"}), **options)
    assert entered == []


def test_a_model_that_repeats_a_failing_call_is_told_to_stop(start, entered):
    client = start()
    results = [one(client, call("ship", count=1)) for _ in range(3)]
    assert [result.next_step for result in results] == ["fix_arguments", "fix_arguments", "do_not_retry"]
    assert "failed 3 times. Stop" in results[2].message
    assert one(client, call("ship", count=2)).next_step == "fix_arguments"
    assert one(client, call("ship", count=1), conversation="another").next_step == "fix_arguments"


@pytest.mark.parametrize("decorate", [contextlib.asynccontextmanager, lambda function: function])
def test_the_lifespan_runs_on_the_tool_loop_and_ends_with_the_worker(decorate):
    seen = []

    @decorate
    async def lifespan():
        yield asyncio.get_running_loop()
        seen.append("closed")

    fleet = Fleet("shop", lifespan=lifespan)

    @fleet.tool
    async def same_loop(ctx: Context):
        """Compare."""
        return ctx.deps is asyncio.get_running_loop()

    with fleet.testing() as client:
        assert (one(client, call("same_loop")).output, seen) == (True, [])
    assert seen == ["closed"]
