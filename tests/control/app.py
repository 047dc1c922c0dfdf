"""A fleet with controls, for real worker processes."""

import os

from tests.apps.counter import enter, gate
from toolfleet_workers import Breaker, Budget, Fleet, Limit

fleet = Fleet(os.environ.get("FLEET", "control"))


@fleet.tool(effect="idempotent", resource="{name}", limits=[Budget("refunds", limit=3)])
async def refund(name: str):
    """Refund."""
    return enter("refund", name)


@refund.check
async def slowly(ctx, args):
    enter("check", args.name)
    await gate("checked")


@fleet.tool(resource="{name}", timeout=2, limits=[Limit("api", breaker=Breaker(1, 0.2))])
async def send(name: str, until: str = ""):
    """Send."""
    enter("send", name)
    await gate(until)
    if name == "lost":
        raise ConnectionError
