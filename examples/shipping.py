"""A refund in the shop's own database happens exactly once, and a shipment ends when its carrier calls back.

python examples/shipping.py
"""

import tempfile
import threading
import time
from collections.abc import Callable

from sqlalchemy import Engine, create_engine, text
from sqlalchemy.orm import Session

from toolfleet_contracts import Actor, Call
from toolfleet_workers import Context, Deferred, Fleet, ToolError


class Carrier:
    """Stands for a service that answers at once with a job's id, and calls a webhook when the job is done."""

    webhook: Callable[[str, dict[str, str]], object]

    def book(self, order_id: str, callback: str) -> str:
        threading.Timer(0.5, self.webhook, [callback, {"tracking": f"1Z-{order_id}"}]).start()
        return f"job-{order_id}"


def make_fleet(engine: Engine) -> Fleet:
    fleet = Fleet("shipping")

    @fleet.tool(database=engine, key="{order_id}", resource="order:{order_id}")
    def credit_customer(ctx: Context, db: Session, order_id: str, cents: int) -> str:
        """Give store credit for a damaged order, once."""
        if cents > 5000:
            raise ToolError("TOO_MUCH", "Store credit is limited to 50.00.", "ask_user")
        db.execute(text("INSERT INTO credits VALUES (:who, :cents)"), {"who": ctx.actor.id, "cents": cents})
        return f"Credited {cents / 100:.2f}."

    @fleet.tool(key="{order_id}", resource="order:{order_id}")
    def ship_replacement(ctx: Context, order_id: str) -> None:
        """Send a new parcel for an order."""
        for done, step in enumerate(["Picking", "Packing"]):
            ctx.progress(done, 2, step)
            time.sleep(0.3)
        job = ctx.deps.book(order_id, callback=ctx.completion_token)
        raise Deferred(job=job, within=3600, note="The carrier is booking it.")

    return fleet


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        engine, carrier = create_engine(f"sqlite:///{folder}/shop.db"), Carrier()
        with engine.begin() as connection:
            connection.execute(text("CREATE TABLE credits (customer text, cents integer)"))

        with make_fleet(engine).testing(deps=carrier) as client:
            carrier.webhook = client.complete
            order = {"order_id": "A-1"}
            calls = [Call("credit_customer", order | {"cents": 500}), Call("ship_replacement", order)]
            handle = client.submit(calls, actor=Actor(tenant="acme", id="u-17"), conversation="c-42", turn=1)
            for event in handle.events():
                if event.progress:
                    print(f"{event.tool}: {event.progress.message}")
                elif event.result:
                    print(f"{event.tool}: {event.result.text()}")

        with engine.connect() as connection:
            print("Credits:", connection.execute(text("SELECT * FROM credits")).all())
        engine.dispose()


if __name__ == "__main__":
    main()
