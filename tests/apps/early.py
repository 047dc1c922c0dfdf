"""A fleet of reads that start before their turn is recorded."""

import asyncio
import os

import psycopg

from tests.apps.counter import enter, gate
from toolfleet_producers import AsyncClient
from toolfleet_workers import Context, Deferred, Fleet, Limit, Retry
from toolfleet_workers.fault_points import FaultPoint, injected
from toolfleet_workers.ledger.guesses import WrongGuess
from toolfleet_workers.scheduling import early_reads

fleet = Fleet(os.environ.get("FLEET", "early"))
early_reads.RECORD_AFTER = float(os.environ.get("RECORD_AFTER", early_reads.RECORD_AFTER))


def is_recorded(ref):
    with psycopg.connect(os.environ["TOOLFLEET_DATABASE_URL"]) as connection:
        return bool(connection.execute("SELECT 1 FROM toolfleet_turns WHERE identity = %s", [ref[:32]]).fetchone())


async def look(ctx: Context, name: str, until: str = ""):
    """Say whether the ledger had the turn when the handler began."""
    recorded = is_recorded(ctx.ref)
    enter("look", name)
    await gate(until)
    return {"name": name, "recorded": recorded}


fleet.tool(effect="read")(look)
fleet.tool(name="limited", effect="read", limits=[Limit("api", concurrency=5)])(look)
fleet.tool(name="only_once", effect="read", retries=0)(look)
fleet.tool(name="write")(look)


@fleet.tool(effect="read")
async def poison():
    """Kill the worker at once."""
    enter("poison", "")
    os._exit(1)


@fleet.tool(effect="read")
async def called_back(ctx: Context):
    """Be completed before the handler has ended."""
    async with AsyncClient(fleet.name) as client:
        await asyncio.wait_for(client.complete(ctx.completion_token, "from the webhook"), 20)
    raise Deferred(within=60)


@fleet.tool(effect="read")
async def consume(ctx: Context, items: list[str]):
    """Use up its argument, have the first try at recording the turn fail, and ask for a retry."""

    def fail_once(point, transaction):
        if point is FaultPoint.BEFORE_COMMIT and ctx.ref[:32] in transaction.created:
            injected.remove(fail_once)
            raise WrongGuess

    taken = [items.pop() for _ in range(len(items))]
    if ctx.attempt == 1:
        injected.append(fail_once)
        raise Retry(after=0.2)
    return taken


@fleet.tool(effect="read")
async def hand_out(ctx: Context, until: str = ""):
    """Give its completion token to the test, and say whether the ledger had the turn before."""
    enter("hand_out", is_recorded(ctx.ref))
    await gate(until)
    try:
        enter("token", ctx.completion_token)
    except Retry:
        enter("token", None)
        raise
    enter("recorded", is_recorded(ctx.ref))
