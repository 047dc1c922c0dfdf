"""The turns in `released_0002.json`, and the fleet that ran them.

That file is what this module printed when it was run with toolfleet 0.1.0.
"""

import json
import sqlite3
import tempfile
import time

from pydantic import SecretStr

from toolfleet_contracts import Actor, Call
from toolfleet_workers import Fleet, Limit, ToolError

ANN, BOB = Actor(tenant="acme", id="ann"), Actor(tenant="acme", id="bob")
PIN = "4711"
FOR_EVER = 1e9
#: The turns by name, in the order in which they are sent. The first two are purged.
TURNS = {
    "purged": (ANN, [Call("pay", {"card": "p"}, "id-1")]),
    "purged secret": (ANN, [Call("unlock", {"pin": PIN}, "id-1")]),
    "paid": (ANN, [Call("pay", {"card": "a"})]),
    "unknown": (ANN, [Call("pay", {"card": "silent"})]),
    "repeat": (ANN, [Call("pay", {"card": "silent"})]),
    "another actor's repeat": (BOB, [Call("pay", {"card": "silent"})]),
    "secret": (ANN, [Call("unlock", {"pin": PIN}), Call("withdraw", {"card": "a", "pin": PIN})]),
    "refused secret": (ANN, [Call("unlock", {"pim": PIN})]),
    "secret list": (ANN, [Call("withdraw_all", {"pin": PIN})]),
    "failed items": (ANN, [Call("pay_all", {"cards": ["b", "declined"]})]),
    "unknown items": (ANN, [Call("pay_all", {"cards": ["silent 1", "silent 2"]})]),
    "approval": (ANN, [Call("refund", {"order": "a"})] * 2),
    "first": (ANN, [Call("slow", {"n": 1})]),
    "held": (ANN, [Call("slow", {"n": 2})]),
}


def make_fleet(done, upgraded=True):
    fleet = Fleet("bank")

    @fleet.tool(key="{card}", key_ttl=FOR_EVER)
    def pay(card: str):
        """Pay."""
        if card == "declined" and not upgraded:
            raise ToolError("DECLINED", "No.")
        done.append(card)
        if card.startswith("silent"):
            raise ConnectionError
        return card

    @fleet.tool(resource="{pin}")
    def unlock(pin: SecretStr):
        """Unlock."""
        done.append("unlock")

    @fleet.tool(key="{card}", key_ttl=FOR_EVER)
    def withdraw(card: str, pin: SecretStr):
        """Withdraw."""
        if card == "declined":
            raise ToolError("DECLINED", "No.")
        done.append("withdraw")

    @fleet.bulk(withdraw)
    def withdraw_all(pin: SecretStr):
        """Withdraw from all."""
        yield [{"card": card, "pin": pin} for card in ("b", "declined")]

    @fleet.bulk(pay)
    def pay_all(cards: list[str]):
        """Pay all."""
        yield [{"card": card} for card in cards]

    @fleet.tool(approval=True, approval_ttl=FOR_EVER, key="{order}")
    def refund(order: str, to: str = "credit"):
        """Refund."""
        done.append(to)

    @fleet.tool(limits=[] if upgraded else [Limit("slow", rate="1/h")])
    def slow(n: int):
        """Wait."""
        done.append(n)

    return fleet


def record():
    with tempfile.TemporaryDirectory() as folder:
        path, fleet = f"{folder}/ledger.db", make_fleet([], upgraded=False)
        for names, settings in [(list(TURNS)[:2], {"retention_days": 1e-6}), (list(TURNS)[2:], {})]:
            with fleet.embedded(path, **settings) as client:
                for name in names:
                    actor, calls = TURNS[name]
                    handle = client.submit(calls, actor=actor, conversation="c", turn=name)
                    if name != "held":
                        handle.result(30)
                time.sleep(4)  # for the purge
        connection = sqlite3.connect(path)
        connection.row_factory = sqlite3.Row
        tables = [row["name"] for row in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        kept = [table for table in tables if table.startswith("toolfleet_") and table != "toolfleet_schema"]
        return {table: [dict(row) for row in connection.execute(f"SELECT * FROM {table}")] for table in kept}


if __name__ == "__main__":
    rows = [json.dumps([table, row]) for table, its_rows in record().items() for row in its_rows]
    print("[\n" + ",\n".join(rows) + "\n]")
