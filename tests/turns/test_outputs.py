"""Whatever a tool returns can be stored and shown, and secrets are not."""

import dataclasses
import json

import pytest
from pydantic import BaseModel, SecretStr
from sqlalchemy import select

from tests.support.turns import BOSS, USER, call, one, run, submit
from toolfleet_contracts import Call, Image
from toolfleet_workers import ToolError
from toolfleet_workers.ledger.schema import metadata


class Card(BaseModel):
    holder: str
    number: SecretStr


@dataclasses.dataclass
class Note:
    text: str


def returning(fleet, value):
    fleet.add_tool(name="give", description="Give.", schema={}, handler=lambda ctx, args: value)


def cycle():
    loop = {"a": 1}
    loop["self"] = loop
    return loop


@pytest.mark.parametrize(
    ("value", "output"),
    [
        (None, None),
        pytest.param([10**5000, 7], ["1" + "0" * 5000, 7], id="more digits than Python reads"),
        ("", ""),
        ("a\x00b", "a\x00b"),
        ({"k\ud800": Note("v\udfff")}, {"k\ufffd": {"text": "v\ufffd"}}),
        (float("nan"), "NaN"),
        (b"\xff", {"bytes": 1, "base64": "/w=="}),
        ({"it": object()}, {"it": "[a object that cannot be shown]"}),
        (cycle(), {"a": 1, "self": "[a dict that cannot be shown]"}),
        (Card(holder="A", number="4242"), {"holder": "A", "number": "**********"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_write_that_happened_succeeds_whatever_it_returns(start, fleet, value, output):
    returning(fleet, value)
    client = start()
    turn = run(client, call("give"))
    assert (turn.results[0].status, turn.results[0].output) == ("succeeded", output)
    assert client.call(turn.results[0].ref, actor=USER).result.output == output
    content = turn.messages("openai-chat")[0]["content"]
    assert content.encode()
    assert "\x00" not in content


def test_awkward_text_from_the_model_or_a_tool_breaks_nothing(start, fleet):
    def refuse(ctx, args):
        raise ToolError("BAD\x00", f"{args['text']}\ud800")

    fleet.add_tool(name="refuse", description="Refuse.", schema={}, handler=refuse)
    turn = run(start(), Call("no\x00\ud800'; --", {"\x00": 1}, id="id\x00\ud800"), call("refuse", text="a\x00%s"))
    assert [result.code for result in turn.results] == ["TOOL_NOT_AVAILABLE", "BAD\ufffd"]
    assert json.dumps(turn.messages("anthropic"), ensure_ascii=False).encode()


@pytest.mark.parametrize("value", ["é" * 100_000, ['"quoted"'] * 20_000], ids=["text", "list"])
def test_a_long_output_is_cut_for_the_model_and_kept_whole_in_the_ledger(start, fleet, value):
    returning(fleet, value)
    client = start()
    result = one(client, call("give"))
    assert result.truncated
    assert 60_000 < len(result.output_json.encode()) <= 64 * 1024
    assert "only a part of it is shown" in result.text()
    whole = client.call(result.ref, actor=USER).result
    assert (whole.output, whole.truncated) == (value, False)


def test_the_ledger_keeps_no_more_than_its_limit(start, fleet):
    returning(fleet, "x" * 5000)
    client = start(max_shown_bytes=300, max_output_bytes=1000)
    whole = client.call(one(client, call("give")).ref, actor=USER).result
    assert (whole.output, whole.truncated) == ("x" * 998, True)


def test_the_results_of_a_wide_turn_fit_one_message(start, fleet):
    fleet.add_tool(name="give", description="Give.", schema={}, handler=lambda ctx, args: '"' * 30_000, effect="read")
    turn = run(start(), *[call("give")] * 300)
    assert all(result.ok and result.truncated and result.output for result in turn.results)


def test_images_travel_beside_the_text(start, fleet):
    image = Image.from_bytes(b"\x89PNG" * 50_000)
    returning(fleet, ["The chart:", image])
    result = one(start(), call("give"))
    assert (result.output, list(result.images), result.truncated) == (["The chart:", "[image 1]"], [image], False)


def everything_stored(embedded):
    with embedded.worker.database.direct() as tx:
        return repr([tx.run(select(table)).all() for name, table in metadata.tables.items() if "token" not in name])


def test_secret_arguments_reach_the_handler_alone_and_are_then_erased(start, fleet):
    got = []

    @fleet.tool(approval=True, secret={"pin", "session"})
    def charge(card: Card, pin: str):
        """Charge."""
        got.append((card.number.get_secret_value(), pin))
        return {"receipt": [{"session": "sess-9931"}]}

    charge.preview(lambda ctx, args: f"Charge with {args.pin}")
    client = start()
    handle = submit(client, call("charge", card={"holder": "A", "number": "4242-7777"}, pin="pin-8842"))
    (waiting,) = client.approvals(BOSS)
    assert waiting.arguments == {"card": {"holder": "A", "number": "**********"}, "pin": "**********"}
    assert waiting.preview == "Charge with **********"
    client.approve(waiting.ref, approver=BOSS)
    assert handle.result(30, until="decided").results[0].output == {"receipt": [{"session": "**********"}]}
    assert got == [("4242-7777", "pin-8842")]
    run(client, call("charge", pin_code="pin-8842"), call("charg", pin="pin-8842"), Call("charge", '{"pin": "pin-8842'))
    stored = everything_stored(start.embedded)
    assert "receipt" in stored
    assert not [secret for secret in ("4242-7777", "pin-8842", "sess-9931") if secret in stored]


def test_undo_gets_an_outputs_secrets_and_they_are_then_erased(start, fleet):
    got = []

    @fleet.tool(secret={"token"})
    def hold():
        """Hold."""
        return {"token": "tok-5521", "card": Card(holder="A", number="4242-1111")}

    hold.undo(lambda ctx, args, output: got.append(output))
    hold_then_fail = [call("hold"), call("refuse")]
    fleet.add_tool(name="refuse", description="No.", schema={}, handler=lambda ctx, args: 1 / 0, effect="read")
    result = run(start(), *hold_then_fail, merge="all_or_nothing").results[0]
    assert got == [{"token": "tok-5521", "card": {"holder": "A", "number": "4242-1111"}}]
    assert result.undone
    assert "tok-5521" not in result.text() + everything_stored(start.embedded)


def test_a_preview_that_is_not_text_hides_secrets_too(start, fleet):
    tool = fleet.add_tool(name="pay", description="Pay.", schema={}, handler=print, secret={"pin"})
    tool.preview(lambda ctx, args: {"with": args["pin"]})
    assert one(start(), call("pay", pin='a"b\\c'), dry_run=True).output == '{"with":"**********"}'
