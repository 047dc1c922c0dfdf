"""`toolfleet demo`: the support shop, on the real path, with no servers."""

from rich.padding import Padding
from rich.text import Text

from toolfleet_contracts import State, Turn
from toolfleet_producers import Client
from toolfleet_workers.cli.common import fields, out, plain, status


def demo() -> None:
    """See a fleet handle a model's good and bad calls. It needs no server and no API key."""
    from toolfleet_workers.demo.script import CUSTOMER, SCENES
    from toolfleet_workers.demo.shop import Shop, fleet

    out.print("A support shop on an embedded fleet. The model's responses are scripted; everything else is real.\n")
    shop, asked = Shop(), 0
    with fleet.testing(deps=shop) as client:
        client.tools(CUSTOMER)
        for number, scene in enumerate(SCENES, 1):
            out.print(f"{number}. {scene.title}", style="bold")
            for name, text in scene.texts():
                _say(scripted_model=f"{name}({text})")
                asked += name == "request_refund"
            shop.rate_limited = scene.rate_limited
            turn = client.run(scene.response(), actor=CUSTOMER, conversation="c-42", turn=scene.turn)
            _show(turn)
            if turn.results[0].status is State.PENDING_APPROVAL:
                _approve(client, turn)
            out.print()
    paid = ", ".join(f"{refund['order_id']} {refund['amount']}" for refund in shop.refunds)
    out.print(f"The model asked for {asked} refunds. By its own count, the shop paid {len(shop.refunds)}: {paid}.")


def _approve(client: Client, turn: Turn) -> None:
    from toolfleet_workers.demo.script import APPROVER, CUSTOMER

    for call in client.approvals(APPROVER):
        _say(approver_sees=call.preview)
        client.approve(call.ref, approver=APPROVER)
        _say(approved_by=APPROVER.id)
    _show(client.attach(actor=CUSTOMER, conversation=turn.conversation, turn=turn.turn).result(until="decided"))


def _show(turn: Turn) -> None:
    for result in turn.results:
        notes = [
            result.code,
            turn.replayed and "replayed",
            result.duplicate and "duplicate",
            result.attempts > 1 and f"{result.attempts} attempts",
        ]
        heading = Text.assemble(f"{result.call_id} ", status(result.status), *(f", {note}" for note in notes if note))
        _say(result=heading.append("\n").append(plain(result.message or result.output_json, "dim")))
    if len(turn.results) > 1:
        _say(turn=turn.outcome)


def _say(**row: object) -> None:
    grid = fields(**row)
    grid.columns[0].width, grid.columns[0].style = 14, "cyan"
    out.print(Padding(grid, (0, 0, 0, 3), expand=False))
