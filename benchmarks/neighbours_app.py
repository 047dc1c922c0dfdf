"""The fleet of the bad-neighbour benchmark. A tenant whose name starts with "bad" misbehaves in every hook."""

import asyncio
import os
import threading
import time
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from toolfleet_workers import Context, Fleet, Limit

fleet = Fleet(os.environ.get("FLEET", "neighbours"))


@fleet.tool(resource="{n}")
async def pay(n: int) -> int:
    """The healthy tenant's async write."""
    return n


@fleet.tool(resource="{n}")
def pay_sync(n: int) -> int:
    """The healthy tenant's sync write."""
    return n


@pay.authorize
async def may_pay(ctx: Context, args) -> bool:
    if ctx.actor.tenant == "bad-exit":
        raise SystemExit
    if ctx.actor.tenant.startswith("bad-slow"):
        await asyncio.sleep(8)
    return True


@pay_sync.authorize
def may_pay_sync(ctx: Context, args) -> bool:
    if ctx.actor.tenant == "bad-hung":
        threading.Event().wait()
    return True


class Equals(BaseModel):
    op: Literal["eq"]
    value: str


class And(BaseModel):
    op: Literal["and"]
    args: list["Filter"]


class Or(BaseModel):
    op: Literal["or"]
    args: list["Filter"]


Filter = Annotated[And | Or | Equals, Field(discriminator="op")]


@fleet.tool(effect="read")
async def search(where: Filter | None = None, ids: list[int] | None = None) -> int:
    """Takes arguments that can be costly to refuse."""
    return 0


fleet.add_tool(
    name="match",
    description="Takes text under a pattern with a look-ahead.",
    schema={"type": "object", "properties": {"text": {"type": "string", "pattern": r"(?=.*\d)(?=.*[A-Z]).{8,}"}}},
    handler=lambda ctx, args: 0,
    effect="read",
)


@fleet.tool(effect="read")
async def get(n: int, size: int = 1) -> str:
    """Returns so many bytes."""
    return "x" * size


@fleet.tool(effect="read", timeout=1)
def hang(n: int) -> None:
    """Never returns."""
    threading.Event().wait()


@fleet.tool(effect="read")
async def block(seconds: float) -> None:
    """Blocks the event loop."""
    time.sleep(seconds)  # noqa: ASYNC251


@fleet.tool(resource="{account}")
async def post(account: str, n: int, seconds: float = 0) -> int:
    """Writes to an account."""
    await asyncio.sleep(seconds)
    return n


@fleet.tool(key="{n}", resource="{n}", approval=True)
async def refund(n: int) -> int:
    """Waits for approval."""
    return n


@fleet.tool(effect="read", limits=[Limit("everyone", rate="1/h")])
async def under_shared_rate(n: int) -> int:
    """Waits for a rate that all tenants share."""
    return n


@fleet.tool(effect="read", limits=[Limit("each", rate="1/h", per="tenant")])
async def under_own_rate(n: int) -> int:
    """Waits for its tenant's rate."""
    return n
