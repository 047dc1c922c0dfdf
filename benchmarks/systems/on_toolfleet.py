"""toolfleet with default settings. The tool is a write, with a resource for each order."""

import asyncio
import sys

from benchmarks.systems import NOTE
from toolfleet_contracts import Actor, Call
from toolfleet_producers import AsyncClient
from toolfleet_workers import Fleet

fleet = Fleet("bench")
ACTOR = Actor(tenant="acme", id="user")


@fleet.tool(resource="order:{order_id}")
async def touch(order_id: str, note: str, wait: float) -> str:
    """Write nothing."""
    if wait:
        await asyncio.sleep(wait)
    return order_id


def worker(waits: bool) -> list[str]:
    return [sys.executable, "-m", "toolfleet_workers", "worker", "--app", f"{__name__}:fleet"]


class Driver:
    def __init__(self) -> None:
        self._client, self._runner = AsyncClient("bench"), asyncio.Runner()

    def run(self, turns: list[list[str]], wait: float) -> list[str]:
        async def run_all() -> list[str]:
            answered = await asyncio.gather(*(self._turn(orders, wait) for orders in turns))
            return [order for orders in answered for order in orders]

        return self._runner.run(run_all())

    def one(self, order_id: str) -> str:
        return self._runner.get_loop().run_until_complete(self._turn([order_id], 0))[0]

    async def _turn(self, orders: list[str], wait: float) -> list[str]:
        calls = [Call("touch", {"order_id": order, "note": NOTE, "wait": wait}) for order in orders]
        turn = await self._client.run(calls, actor=ACTOR, conversation=orders[0], turn=1)
        return [result.output for result in turn.results]
