"""What the bad neighbours do. Each runs in a process of its own, calls `begun`, and goes on until it is killed."""

import asyncio
import itertools
import socket
from collections.abc import Callable
from typing import NamedTuple

import psycopg

from tests.support.turns import call, where
from toolfleet_contracts import Actor, Call
from toolfleet_producers import AsyncClient

WAITING_TENANTS = 100_000
_UNSETTLED = "SELECT count(due_at), count(waits_for) FROM toolfleet_calls"


class Scene(NamedTuple):
    client: AsyncClient
    begun: Callable[[], None]
    database_url: str
    #: The HTTP server's port and a token for it, if there is one.
    http: tuple[int, str] | None

    def submit(self, calls: list[Call], tenant: str = "bad", **options):
        return self.client.submit(calls, **where(actor=Actor(tenant=tenant, id="u"), **options))

    def run(self, calls: list[Call], tenant: str = "bad", **options):
        return self.client.run(calls, **where(actor=Actor(tenant=tenant, id="u"), timeout=600, **options))


def repeating(calls: list[Call], tenants: tuple[str, ...] = ("bad",), **options):
    """Each tenant sends this turn again as soon as it has the last one's results."""

    async def keep_sending(scene: Scene, tenant: str) -> None:
        while True:
            await scene.run(calls, tenant, **options)

    async def neighbour(scene: Scene) -> None:
        sending = asyncio.gather(*(keep_sending(scene, tenant) for tenant in tenants))
        await asyncio.sleep(0.5)
        scene.begun()
        await sending

    return neighbour


def waiting_tenants(calls: list[Call]):
    async def neighbour(scene: Scene) -> None:
        for first in range(0, WAITING_TENANTS, 2000):
            await asyncio.gather(*(scene.submit(calls, f"t{n}") for n in range(first, first + 2000)))
        with psycopg.connect(scene.database_url, autocommit=True) as ledger:
            before = None  # once these counts stand still, each call has run or is waiting
            while before != (before := ledger.execute(_UNSETTLED).fetchone()):
                await asyncio.sleep(3)
        scene.begun()

    return neighbour


async def waiting_duplicates(scene: Scene) -> None:
    for _, tenant in itertools.product(range(2), range(16)):
        await scene.run([call("refund", n=n) for n in range(250)], f"t{tenant}")
    scene.begun()


async def locked_row(scene: Scene) -> None:
    await scene.submit([call("post", account="a", n=1, seconds=1)])
    with psycopg.connect(scene.database_url) as outside:
        outside.execute("SELECT 1 FROM toolfleet_turns WHERE tenant = 'bad' FOR UPDATE")
        await asyncio.sleep(1)
        scene.begun()
        await asyncio.Future()


async def unread_replies(scene: Scene) -> None:
    await scene.run([call("get", n=n, size=10_000) for n in range(1000)], reply_queue="nobody")
    scene.begun()


async def waiting_gets(scene: Scene) -> None:
    assert scene.http
    (port, token), connections = scene.http, []
    for n in range(900):
        turn = (await scene.submit([call("refund", n=n)])).refs[0].partition("-")[0]
        connections.append(socket.create_connection(("127.0.0.1", port)))
        headers = f"Host: bench\r\nAuthorization: Bearer {token}"
        connections[-1].sendall(f"GET /v1/turns/{turn}?wait=60&until=decided HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    await asyncio.sleep(1)
    scene.begun()
    await asyncio.Future()


def _deep_filter() -> dict:
    found: dict = {"op": "eq", "value": 3}
    for depth in range(15):
        found = {"op": ("and", "or")[depth % 2], "args": [found]}
    return found


class Neighbour(NamedTuple):
    title: str
    act: Callable
    #: Whether it does nothing more once it has begun, so that the worker should be idle.
    rests: bool = False
    #: The seconds that are added to each round trip to PostgreSQL.
    delay: float = 0
    over_http: bool = False


_ORDERED = [call("post", account="a", n=n) for n in range(1000)]
_DENSE = {n: list(range(n)) for n in range(1, 300)}
NEIGHBOURS = {
    "filter": Neighbour("A filter 15 deep with one wrong leaf", repeating([call("search", where=_deep_filter())])),
    "list": Neighbour("A 1 MB list of wrong items", repeating([call("search", ids=["x"] * 200_000)])),
    "pattern": Neighbour("30 kB against a look-ahead", repeating([call("match", text="a" * 30_000)])),
    "outputs": Neighbour("100 outputs of 8 MB", repeating([call("get", n=n, size=8_000_000) for n in range(100)])),
    "dense": Neighbour("300 calls, each after all before it", repeating(_ORDERED[:300], after=_DENSE)),
    "ordered": Neighbour("1,000 ordered calls", repeating(_ORDERED)),
    "exit": Neighbour("A hook that raises `SystemExit`", repeating([call("pay", n=1)], ("bad-exit",))),
    "hung-hooks": Neighbour(
        "470 sync hooks that hang", repeating([call("pay_sync", n=n) for n in range(470)], ("bad-hung",))
    ),
    "slow-hooks": Neighbour(
        "400 hooks of 8 s", repeating([call("pay", n=n) for n in range(100)], tuple(f"bad-slow{n}" for n in range(4)))
    ),
    "hung-reads": Neighbour("16 sync reads that hang", repeating([call("hang", n=n) for n in range(16)])),
    "blocked": Neighbour("A handler that blocks the loop for 1 s", repeating([call("block", seconds=1)])),
    "shared-rate": Neighbour(
        f"{WAITING_TENANTS:,} tenants waiting for one rate", waiting_tenants([call("under_shared_rate", n=1)]), True
    ),
    "own-rate": Neighbour(
        f"{WAITING_TENANTS:,} tenants waiting for their own rates",
        waiting_tenants([call("under_own_rate", n=n) for n in range(2)]),
        True,
    ),
    "duplicates": Neighbour("4,000 waiting duplicates, with PostgreSQL 5 ms away", waiting_duplicates, True, 0.005),
    "lock": Neighbour("A row locked from outside", locked_row, True),
    "replies": Neighbour("An unread reply queue", unread_replies, True),
    "gets": Neighbour("900 waiting HTTP requests (the healthy calls are posted)", waiting_gets, True, over_http=True),
}
