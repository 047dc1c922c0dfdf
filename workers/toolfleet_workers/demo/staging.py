"""Puts a call in every state for `demo --serve`, and keeps calls coming. Only the model and the people are scripted."""

import contextlib
import itertools
import random
import threading
from collections.abc import Iterator
from typing import Any

from toolfleet_contracts import Actor, FleetError
from toolfleet_producers import Client, Handle
from toolfleet_workers.demo.script import CUSTOMER, Scene
from toolfleet_workers.demo.shop import Shop

BUYER = Actor(tenant=CUSTOMER.tenant, id="buyer-3")
COLLEAGUE = Actor(tenant=CUSTOMER.tenant, id="finance-2", roles=frozenset({"finance"}))

_ITEMS = ("Kettle", "Mugs", "Toaster", "Filters", "Teapot", "Espresso machine", "Grinder")
_turns = itertools.count(1)


def stage(client: Client, shop: Shop) -> None:
    _send(client, "mailing", ("print_statements", {"customers": 1800}))
    _send(client, "mailing", ("announce_recall", {"item": "Kettle", "customers": 40})).result()
    _stage_payments(client)
    for item, count in (("Mugs", 2), ("Filters", 5)):  # the first is undone, and the undo of the second is in doubt
        calls = [("reserve_stock", {"item": name, "count": count}) for name in (item, "Grinder")]
        _send(client, "warehouse", *calls, merge="all_or_nothing")
    for order_id in ("A-104", "A-105"):
        _send(client, "warehouse", ("send_parcel", {"order_id": order_id})).result()
    # The carrier says that it has lost a parcel, and then that it has delivered it.
    client.fail(shop.callbacks["A-105"], "PARCEL_LOST", "The carrier has lost the parcel.")
    client.complete(shop.callbacks["A-105"], {"delivered": True})
    _send(client, "warehouse", ("waive_fee", {"order_id": "A-104"})).result()


def _stage_payments(client: Client) -> None:
    def ask(supplier: str, amount: int) -> str:
        return _send(client, "invoices", _payment(supplier, amount)).result().results[0].ref

    client.approve(ask("Northwind Steel", 12500), approver=COLLEAGUE, arguments={"amount": 11250})
    ask("Paper & Twine", 310)
    client.deny(ask("Gilded Lily Gifts", 980), approver=COLLEAGUE, reason="There is no purchase order.")
    client.approve(ask("Blue Kiln Ceramics", 640), approver=COLLEAGUE)
    client.approve(ask("Hollow Oak Timber", 2200), approver=COLLEAGUE)
    # A payment that is approved, and a reservation, wait behind a read that runs for hours.
    reservation = ("reserve_stock", {"item": "Toaster", "count": 1})
    handle = _send(client, "year-end", ("audit_accounts", {"year": 2026}), _payment("Quill Audit", 1500), reservation)
    waiting = next(event for event in handle.events() if event.state == "pending_approval")
    client.approve(waiting.ref, approver=COLLEAGUE)
    cancelled = _send(client, "year-end", ("audit_accounts", {"year": 2025}))
    cancelled.cancel()


@contextlib.contextmanager
def traffic(client: Client, shop: Shop) -> Iterator[None]:
    """Sends a turn every second or so, until the shop closes."""
    closing = threading.Event()

    def send() -> None:
        while not closing.wait(random.uniform(0.3, 2)):
            calls = [("check_stock", {"item": item}) for item in random.sample(_ITEMS, random.randint(1, 3))]
            customer = Actor(tenant=CUSTOMER.tenant, id=f"u-{random.randint(20, 60)}")
            with contextlib.suppress(FleetError):
                _send(client, f"chat-{customer.id}", *calls, actor=customer)

    thread = threading.Thread(target=send, name="demo-traffic")
    thread.start()
    try:
        yield
    finally:
        shop.is_open = False
        closing.set()
        thread.join()


def _payment(supplier: str, amount: int) -> tuple[str, dict[str, Any]]:
    return "pay_supplier", {"supplier": supplier, "invoice": f"INV-{7000 + next(_turns)}", "amount": amount}


def _send(
    client: Client, conversation: str, *calls: tuple[str, Any], actor: Actor = BUYER, merge: str = "collect"
) -> Handle:
    scene = Scene("", f"t{next(_turns)}", list(calls))
    return client.submit(scene.response(), actor=actor, conversation=conversation, turn=scene.turn, merge=merge)
