"""The fleet under test: every kind of tool, each a thin client of the upstream."""

import asyncio
import os
import time
from functools import partial
from typing import Annotated, Any

import psycopg
from pydantic import BaseModel
from sqlalchemy import Connection, NullPool, create_engine, text

from tests.chaos import sabotage
from tests.chaos.workload import CAP
from tests.support.upstream import ask
from toolfleet_workers import (
    Batch,
    BatchItem,
    Breaker,
    Budget,
    Context,
    Deferred,
    Depends,
    Fleet,
    Limit,
    Retry,
    ToolError,
    Toolset,
)

sabotage.install()

fleet = Fleet(os.environ.get("FLEET", "chaos"))
api = Limit("api", rate="200/s", concurrency=20)
TIMEOUT = 1.5


class Operation(BaseModel):
    name: str


async def send(verb, name, key=None):
    sabotage.point("in the handler, before the effect")
    answer = (await ask(verb=verb, names=[name], key=key))[name]
    sabotage.point("in the handler, after the effect")
    if answer == "busy":
        raise Retry(after=0.1)
    if answer == "declined":
        raise ToolError("DECLINED", name)
    return name


@fleet.tool(effect="read", timeout=TIMEOUT, resource="{name}")
async def read(name: str):
    """Change nothing."""
    return await send("read", name)


fleet.tool(name="cached", effect="read", timeout=TIMEOUT, resource="{name}", cache=30)(read.handler)


@fleet.tool(effect="idempotent", timeout=TIMEOUT, resource="{name}")
async def idempotent(ctx: Context, name: str):
    """Write under an idempotency key."""
    return await send("write", name, ctx.idempotency_key)


async def pay(name: str):
    """Write, with no protection upstream."""
    return await send("write", name)


def pay_blocking(name: str):
    """Write from a thread, which outlives a timeout."""
    return asyncio.run(asyncio.wait_for(pay(name), 2 * TIMEOUT))


def writer(name, handler=pay, **options):
    return fleet.tool(name=name, **{"timeout": TIMEOUT, "resource": "{name}"} | options)(handler)


writer("write")
writer("threaded", pay_blocking)
writer("ordered", resource=None)
writer("contended", resource=lambda args: args.name[:2])
writer("limited", limits=[api])
writer(
    "budgeted",
    limits=[Budget("cap", limit=CAP), Limit("fuse", breaker=Breaker(3, 0.5), rate="400/s", cost=lambda args: 2)],
)
writer("keyed", key="{name}")
writer("approved", approval=True)
# Each worker belongs to one of two teams, and has the code of only that team's tool.
TEAM = os.environ.get("TOOLFLEET_TEAM", "north")
writer(TEAM, queue=TEAM).authorize(lambda ctx, args: True)

wrapping = Toolset("wrapping", timeout=TIMEOUT, resource="{name}")
fleet.include(wrapping)


@wrapping.middleware
async def try_twice(call, proceed):
    try:
        return await proceed()
    except Exception:
        return await proceed()


async def sender():
    yield send
    await asyncio.sleep(0.01)


@wrapping.tool
async def wrapped(name: str, through: Annotated[Any, Depends(sender)]):
    """Write behind a middleware that retries, with a dependency."""
    return await through("write", name)


@writer("verified", lands_within=0.5).read_back
async def find(ctx, args):
    return (await ask(verb="find", names=[args.name]))[args.name] and args.name


@writer("undoable").undo
async def reverse(ctx, args, output):
    await send("reverse", args.name)


async def book(ctx: Context, name: str, call_back: bool):
    """Start a write that ends later."""
    answer = (await ask(verb="book", names=[name], token=call_back and ctx.completion_token))[name]
    if answer == "busy":
        raise Retry(after=0.1)
    raise Deferred(job=name, within=30)


writer("called_back", partial(book, call_back=True))


@writer("polled", partial(book, call_back=False), limits=[api]).poll
async def booked(ctx, args, job):
    if (answer := (await ask(verb="job", names=[job]))[job]) == "declined":
        raise ToolError("DECLINED", job)
    return answer and job


def insert_row(ctx: Context, db: Connection, name: str):
    """Write a row to the ledger's own database, which the faults strike too."""
    db.execute(text("INSERT INTO chaos_rows VALUES (:name)"), {"name": name})
    time.sleep(2 * TIMEOUT if name.endswith("silent") and ctx.attempt == 1 else 0.05)
    if name.endswith("busy") and ctx.attempt == 1:
        raise Retry(after=0.1)
    if name.endswith("declined"):
        raise ToolError("DECLINED", name)
    return name


def connect():
    return psycopg.connect(os.environ["TOOLFLEET_DATABASE_URL"], connect_timeout=2, target_session_attrs="read-write")


writer(
    "transactional", insert_row, database=create_engine("postgresql+psycopg://", creator=connect, poolclass=NullPool)
)


async def send_batch(items, key):
    answers = await ask(verb="write", names=[item.args.name for item in items], key=key)
    if "busy" in answers.values():
        raise Retry(after=0.1)
    for item in items:
        if answers[item.args.name] == "ok":
            item.succeed(item.args.name)
        else:
            item.fail("DECLINED", item.args.name)


@fleet.tool(batch=Batch(10, 0.05), timeout=TIMEOUT, resource="{name}", limits=[api])
async def batched(ctx: Context, items: list[BatchItem[Operation]]):
    """Write many at once."""
    await send_batch(items, None)


@fleet.tool(batch=Batch(10, 0.05), effect="idempotent", timeout=TIMEOUT, resource="{name}")
async def batched_idempotent(ctx: Context, items: list[BatchItem[Operation]]):
    """Write many at once, under the batch's key."""
    await send_batch(items, ctx.idempotency_key)


@fleet.bulk(batched)
async def bulk(name: str, size: int):
    """Write a list."""
    for start in range(0, size, 10):
        await asyncio.sleep(0.02)
        yield [{"name": f"{name}/{n}-{'ok' if n % 9 else 'declined'}"} for n in range(start, min(start + 10, size))]
