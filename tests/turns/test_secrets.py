"""Once a turn has ended, nothing in the ledger or in its results depends on its secrets."""

import re
from typing import Annotated
from urllib.parse import quote_plus

import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, Secret, SecretStr
from typing_extensions import TypeAliasType

from tests.apps import isolated
from tests.support.ledger import dump, resolve
from tests.support.turns import BOSS, USER, call, one, run, submit
from toolfleet_contracts import Call, NotAllowed, TurnConflict
from toolfleet_workers import Batch, BatchItem, Context, Fleet, Limit, Retry, ToolError

MASK = "**********"
PIN = 'sé "cret'
OWN_KEY = SecretStr("the-shops-own")


class Login(BaseModel):
    user: str
    pin: SecretStr


def make_bank(name):
    fleet, seen = Fleet(name), []

    def pay(ctx: Context, card: str, pin: SecretStr, answer: str = "ok"):
        """Pay."""
        seen.append(value := pin.get_secret_value())
        ctx.request_id = f"request-{value}"
        if answer == "declined":
            raise ToolError(value, f"{value!r} is wrong.")
        if answer == "busy":
            raise Retry(after=600)
        if answer == "silent":
            raise RuntimeError(value)
        return {"said": f"Used {value}.", value: [value], "url": f"/pay?pin={quote_plus(value)}"}

    fleet.tool(name="keyless", resource="pin:{pin}", retries=0, limits=[Limit("p", concurrency=1, per="{pin}")])(pay)
    fleet.tool(name="keyed", key="{card}")(pay)
    fleet.tool(name="guarded", approval=True)(pay).preview(lambda ctx, args: args.pin.get_secret_value())

    @fleet.tool
    def note(text: str, n: int):
        """Note."""
        seen.append(text)
        if n:
            raise ToolError("FULL", f"No room for {text.removeprefix('PIN ')}")
        return text

    @fleet.bulk(note)
    def note_all(pin: SecretStr):
        """Note all."""
        yield [{"text": f"PIN {pin.get_secret_value()}", "n": n} for n in (0, 1, "wrong")]

    @fleet.bulk(fleet.tools["keyed"])
    def pay_all():
        """Pay all."""
        yield [{"card": f"c{answer}", "pin": seen[0], "answer": answer} for answer in ("ok", "declined")]

    @fleet.tool(batch=Batch(2, 30))
    def log_in(ctx: Context, items: list[BatchItem[Login]]):
        """Log in."""
        raise ToolError("BAD", " ".join(item.args.pin.get_secret_value() for item in items))

    return fleet, seen


def use_everywhere(client, pin):
    calls = [
        call(tool, card=card, pin=pin, answer=card) for tool in ("keyless", "keyed") for card in ("ok", "declined")
    ]
    calls += [
        call("keyless", card="a", pin=pin, answer="busy"),
        call("keyed", card="a", pim=pin),
        call("keyd", pin=pin),
    ]
    calls += [Call("keyed", f'{{"pin": "{pin}'), call("note_all", pin=pin), call("pay_all")]
    results = [one(client, each, turn=number) for number, each in enumerate(calls)]
    handle = submit(client, call("guarded", card="a", pin=pin), turn="guarded")
    handle.result(30)
    (waiting,) = client.approvals(BOSS)
    client.approve(waiting.ref, approver=BOSS)
    return [waiting, *results, *handle.result(30, until="decided").results]


def test_the_ledger_is_the_same_whatever_the_secret_was(tmp_path):
    """If the ledger is the same for any secret, no digest in it can confirm a guess."""

    def digests_after(pin):
        fleet, _ = make_bank("bank")
        url = f"sqlite:///{tmp_path}/{pin}.db"
        with fleet.testing(database_url=url) as client:
            traces = {getattr(result, "trace_id", None) for result in use_everywhere(client, pin)}
        return set(re.findall(r"\b[0-9a-f]{32}\b", dump(url))) - traces

    first = digests_after("4711")
    assert len(first) > 10
    assert first == digests_after("4712")


def test_a_secret_is_masked_wherever_it_is_quoted_and_then_erased(start, fleet, database_url):
    bank, seen = make_bank(fleet.name)
    with bank.testing(database_url=database_url) as client:
        shown = use_everywhere(client, PIN)
        shown += [item for result in shown[-3:-1] for item in client.items(result.ref, actor=USER)]
        unknown = one(client, call("keyed", card="b", pin=PIN, answer="silent"))
        shown += [unknown, resolve(database_url, bank, unknown.ref, True, f"Paid with {PIN}", f"Found {PIN}")]
    assert set(seen) == {PIN, f"PIN {PIN}"}
    assert shown[1].output == {"said": f"Used {MASK}.", MASK: [MASK], "url": f"/pay?pin={MASK}"}
    assert not re.search(r"\Wcret|2cret", dump(database_url) + "".join(each.model_dump_json() for each in shown))


def test_a_batch_masks_each_calls_secret_in_what_the_others_are_told(fleet):
    bank, _ = make_bank(fleet.name)
    with bank.testing() as client:
        handles = [submit(client, call("log_in", user=pin[0], pin=pin)) for pin in ("first", "second")]
        assert [handle.result(30).results[0].message for handle in handles] == [f"{MASK} {MASK}"] * 2


@pytest.mark.parametrize("pin", ["4711", "4712"])
def test_a_repeat_whose_secret_cannot_be_compared_is_refused(fleet, database_url, pin):
    bank, seen = make_bank(fleet.name)
    with bank.testing(database_url=database_url) as client:
        one(client, call("keyed", card="a", pin="4711"))
        result = one(client, call("keyed", card="a", pin=pin))
    assert (result.code, "cannot be compared" in result.message, seen) == ("IDEMPOTENCY_CONFLICT", True, ["4711"])


def test_a_turn_whose_secret_is_erased_is_still_told_from_another(fleet, database_url):
    bank, seen = make_bank(fleet.name)
    with bank.testing(database_url=database_url) as client:
        first, again = (run(client, call("keyless", card="a", pin="4711"), turn=1) for _ in range(2))
        for other in (
            call("keyless", card="b", pin="4711"),
            call("keyed", card="a", pin="4711"),
            call("keyless", card="a"),
            Call("keyless", {"card": "a", "pin": "4712"}, id="another response's"),
        ):
            with pytest.raises(TurnConflict):
                run(client, other, turn=1)
    assert (again.replayed, again.results, seen) == (True, first.results, ["4711"])


def test_failed_items_are_never_retried_with_masks(fleet):
    bank, _ = make_bank(fleet.name)
    with bank.testing() as client:
        for result in use_everywhere(client, "4711")[-3:-1]:
            with pytest.raises(NotAllowed, match="erased"):
                client.retry_failed(result.ref, actor=USER)


def test_a_key_may_not_hold_a_secret(start, fleet):
    def redeem(code: SecretStr):
        """Redeem."""

    with pytest.raises(ValueError, match="HMAC"):
        fleet.tool(key="{code}")(redeem)
    fleet.tool(name="plain", key=lambda args: f"code:{args.code.get_secret_value()}")(redeem)
    fleet.tool(name="hashed", key=lambda args: f"x{args.code.get_secret_value()[::-1]}")(redeem)
    plain, hashed = run(start(), call("plain", code="4711"), call("hashed", code="4711")).results
    assert (plain.code, "SecretInKey" in plain.message, hashed.ok) == ("CHECK_UNAVAILABLE", True, True)


def test_an_isolated_tools_output_is_masked_too():
    with isolated.fleet.testing() as client:
        assert one(client, call("quote", pin="4711")).output == f"Used {MASK}."


class Aliased(BaseModel):
    card_pin: str = Field(alias="cardPin")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (TypeAliasType("Pin", SecretStr), "4711"),
        (RootModel[SecretStr], "4711"),
        (tuple[SecretStr, SecretStr], ["4711", "4711"]),
        (Secret[str], "4711"),
        (Secret[int] | None, 4711),
        (Aliased, {"cardPin": "4711"}),
    ],
)
def test_a_secret_of_any_shape_is_masked(fleet, annotation, value):
    def pay(given: annotation, note: str):
        """Pay."""

    fleet.tool(approval=True, secret={"card_pin"})(pay)
    with fleet.testing() as client:
        one(client, call("pay", given=value, note="The PIN is 4711."))
        (waiting,) = client.approvals(BOSS)
    assert "4711" not in waiting.arguments_json


def test_a_short_secret_is_not_masked_where_it_is_there_by_chance(start, fleet):
    @fleet.tool
    def pay(order: str, cents: int, cvv: SecretStr, year: SecretStr):
        """Pay."""
        return {"order": order, "cents": cents, "due": "2026-01-05", "said": f"year={year.get_secret_value()}"}

    result = one(start(), call("pay", order="ORD-925071", cents=250, cvv="250", year="2026"))
    assert result.output == {"order": "ORD-925071", "cents": 250, "due": "2026-01-05", "said": f"year={MASK}"}


def test_a_secret_is_masked_as_the_handler_gets_it(start, fleet):
    @fleet.tool(secret={"card"})
    def pay(card: Annotated[str, AfterValidator(lambda text: text.replace(" ", ""))], key: SecretStr = OWN_KEY):
        """Pay."""
        return f"{card} {key.get_secret_value()}"

    assert one(start(), call("pay", card="4111 1111")).output == f"{MASK} {MASK}"


def test_a_secret_that_reaches_a_key_by_any_way_refuses_the_call_and_a_lookalike_does_not(start, fleet):
    def pay(card: str, pin: SecretStr):
        """Pay."""

    fleet.tool(name="joined", key=lambda args: args.card + args.pin.get_secret_value())(pay)
    fleet.tool(name="apart", key=lambda args: args.card)(pay)

    @fleet.bulk(fleet.add_tool(name="use", description="Use.", schema={}, handler=lambda *_: 0, key="{code}"))
    def use_all(code: SecretStr):
        """Use all."""
        yield [{"code": code.get_secret_value()}]

    sent = [call(tool, card="5547115", pin="4711") for tool in ("joined", "apart")]
    joined, apart, bulk = run(start(), *sent, call("use_all", code="4711")).results
    assert (joined.code, apart.ok, list(bulk.output["failures"])) == ("CHECK_UNAVAILABLE", True, ["CHECK_UNAVAILABLE"])
