"""`toolfleet demo`: the support shop, on the real path, with no servers."""

import json
from typing import Annotated

import typer
from rich.text import Text

from toolfleet_contracts import State, Turn
from toolfleet_producers import Client
from toolfleet_workers.cli.bars import Bars
from toolfleet_workers.cli.common import err, out, plain, start_logging, status
from toolfleet_workers.cli.serve import LOOPBACK, Port, listen, require_extra, url_of
from toolfleet_workers.ledger import tokens
from toolfleet_workers.ledger.tokens import Purpose

_LABEL_WIDTH = 19


def demo(
    serve: Annotated[bool, typer.Option("--serve", help="Open the console and the API on a shop at work.")] = False,
    port: Port = 8000,
) -> None:
    """See a fleet handle a model's good and bad calls. It needs no server and no API key."""
    if serve:
        _serve(port)
    else:
        _play()


def _play() -> None:
    from toolfleet_workers.demo.script import CUSTOMER, SCENES
    from toolfleet_workers.demo.shop import Shop, fleet

    _print("A support shop on an embedded fleet. The model's responses are scripted; everything else is real.")
    out.print()
    shop, asked = Shop(), 0
    with fleet.testing(deps=shop) as client:
        client.tools(CUSTOMER)
        for number, scene in enumerate(SCENES, 1):
            _print(Text(scene.title, "bold"), Text(f"{number}. ", "bold"))
            for name, text in scene.texts():
                _say(scripted_model=f"{name}({text})")
                asked += name == "request_refund"
            shop.rate_limited = scene.rate_limited
            handle = client.submit(scene.response(), actor=CUSTOMER, conversation="c-42", turn=scene.turn)
            Bars(err.is_terminal).draw(handle.events(until="ready"))
            _show(turn := handle.result())
            if turn.results[0].status is State.PENDING:
                _say(webhook="The carrier confirms.")
                client.complete(shop.callbacks["A-100"], {"collection": "Tuesday, 9 to 12"})
                _show(handle.result(until="decided"))
            if turn.results[0].status is State.PENDING_APPROVAL:
                _approve(client, turn)
            out.print()
    _print(f"The model asked for {asked} refunds.")
    _print(f"By its own count, the shop paid {_paid(shop.refunds)}.")


def _serve(port: int) -> None:
    require_extra()
    from toolfleet_workers.demo import back_office, staging
    from toolfleet_workers.demo.script import APPROVER, CUSTOMER, SCENES
    from toolfleet_workers.demo.shop import Shop, fleet
    from toolfleet_workers.server.access import Backend
    from toolfleet_workers.server.app import run

    start_logging()
    shop = Shop()
    fleet.include(back_office.tools)
    embedded = fleet.testing(deps=shop)
    with listen(LOOPBACK, port) as listener, embedded as client:
        for scene in SCENES:
            shop.rate_limited = scene.rate_limited
            client.run(scene.response(), actor=CUSTOMER, conversation="c-42", turn=scene.turn)
        staging.stage(client, shop)
        database, tenants = embedded.worker.database, [CUSTOMER.tenant]
        with database.transaction() as tx:
            _, to_approve = tokens.issue(
                tx, fleet.name, APPROVER.id, Purpose.APPROVE, tenants, APPROVER.roles, by="demo"
            )
            _, to_submit = tokens.issue(tx, fleet.name, "orchestrator", Purpose.SUBMIT, tenants, by="demo")
            _, to_operate = tokens.issue(tx, fleet.name, "on-call", Purpose.OPERATE, None, by="demo")
        url = url_of(listener)
        _print("A support shop on an embedded fleet, with a refund waiting, a call in every state, and live traffic.")
        out.print(
            f"\nOpen {url} and sign in with:\n  {to_approve}\n\n"
            f"For the API:\n  export TOOLFLEET_URL={url}\n  export TOOLFLEET_TOKEN={to_submit}\n\n"
            f"To pause and resume tools, sign in with:\n  {to_operate}\n\n"
            "Ctrl-C stops it. Nothing is kept.",
            soft_wrap=True,
        )
        try:
            with staging.traffic(client, shop):
                run(Backend(fleet.registry, embedded.worker.settings, database, client.aio), listener)
        finally:
            out.print(f"\nBy its own count, the shop paid {_paid(shop.refunds)}.", soft_wrap=True)


def _paid(refunds: list[dict[str, str]]) -> str:
    return f"{len(refunds)}: " + ", ".join(f"{refund['order_id']} {refund['amount']}" for refund in refunds)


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
        detail = result.message or json.dumps(result.output)  # with spaces, so that it wraps between its fields
        _say(result=heading.append("\n").append(plain(detail, "dim")))
    if len(turn.results) > 1:
        _say(turn=turn.outcome)


def _say(**row: object) -> None:
    """Print each value after its label, wrapped within its own column."""
    for name, value in row.items():
        label = Text(f"   {name.replace('_', ' ')}".ljust(_LABEL_WIDTH), "cyan")
        _print(value if isinstance(value, Text) else plain(value), label)


def _print(text: Text | str, label: Text | None = None) -> None:
    """Wrap between words. Rich's own wrapping and its tables would leave spaces at the ends of lines."""
    label = label or Text()
    text = text if isinstance(text, Text) else Text(text)
    for number, line in enumerate(text.wrap(out, max(out.width - len(label), 20))):
        line.rstrip()
        out.print(Text.assemble(" " * len(label) if number else label, line), soft_wrap=True)
