"""toolfleet with default settings. Each order is a resource of its own."""

import asyncio
import sys
import time

from benchmarks.systems import NOTE
from toolfleet_contracts import Actor, Call
from toolfleet_producers import AsyncClient
from toolfleet_workers import Fleet, Limit

fleet = Fleet("bench")
ACTORS = [Actor(tenant=f"tenant-{number}", id="user") for number in range(1000)]
PAYMENTS = Limit("payments", rate="100/s", concurrency=5, per="tenant")
#: For each kind of workload, the tools that a turn's calls take one after another.
TOOLS = {"write": ["touch"], "read": ["look"], "sync": ["touch_in_thread"], "mix": ["look", "look", "look", "pay"]}


async def echo(order_id: str, note: str, wait: float) -> str:
    """Return the order's id."""
    if wait:
        await asyncio.sleep(wait)
    return order_id


fleet.tool(name="touch", resource="order:{order_id}")(echo)
fleet.tool(name="look", resource="order:{order_id}", effect="read")(echo)
fleet.tool(name="pay", resource="order:{order_id}", key="{order_id}", limits=[PAYMENTS])(echo)


@fleet.tool(resource="order:{order_id}")
def touch_in_thread(order_id: str, note: str, wait: float) -> str:
    """Return the order's id."""
    time.sleep(wait)
    return order_id


def worker(many: bool) -> list[str]:
    return [sys.executable, "-m", "toolfleet_workers", "worker", "--app", f"{__name__}:fleet"]


class Driver:
    def __init__(self) -> None:
        self._client, self.loop = AsyncClient("bench"), asyncio.new_event_loop()

    def run(self, turns: list[list[str]], wait: float, kind: str) -> list[str]:
        actors = ACTORS if kind == "mix" else ACTORS[:1]

        async def run_all() -> list[str]:
            sent = (self._turn(orders, wait, kind, actors[n % len(actors)]) for n, orders in enumerate(turns))
            return [order for orders in await asyncio.gather(*sent) for order in orders]

        return self.loop.run_until_complete(run_all())

    async def one(self, order_id: str, kind: str = "write") -> str:
        return (await self._turn([order_id], 0, kind, ACTORS[0]))[0]

    one_of_many = one

    async def _turn(self, orders: list[str], wait: float, kind: str, actor: Actor) -> list[str]:
        tools = TOOLS[kind]
        calls = [
            Call(tools[n % len(tools)], {"order_id": order, "note": NOTE, "wait": wait})
            for n, order in enumerate(orders)
        ]
        turn = await self._client.run(calls, actor=actor, conversation=orders[0], turn=1)
        return [result.output for result in turn.results]
