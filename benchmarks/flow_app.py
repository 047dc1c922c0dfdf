"""The fleet of the flow-control benchmarks. All of their timings are measured by the upstream."""

import asyncio
import os

from pydantic import BaseModel
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from tests.support.upstream import ask
from toolfleet_workers import Batch, BatchItem, Context, Deferred, Fleet, Limit, Retry

fleet = Fleet(os.environ.get("FLEET", "flow"))


@fleet.tool(effect="read", limits=[Limit("paced", rate="50/s")])
async def paced():
    """At 50 a second for the whole fleet."""
    await ask(verb="start")


@fleet.tool(effect="read")
async def slow(ctx: Context, seconds: float):
    """With no limit, so that a backlog could take every slot."""
    await ask(verb="start", tenant=ctx.actor.tenant, seconds=seconds)


@fleet.tool
async def pay(number: int):
    """A payment that takes 200 ms."""
    await ask(verb="pay", number=number)


@fleet.tool(resource="{number}")
async def ship(number: int):
    """Deferred for a day."""
    raise Deferred(job=number)


if url := os.environ.get("ROWS_URL"):

    @fleet.tool(database=create_engine(url, pool_size=20))
    def pay_in_database(db: Session, number: int):
        """A payment that takes 200 ms, as a row that nothing but its receipt keeps from being repeated."""
        db.execute(text("INSERT INTO payments VALUES (:number)"), {"number": number})
        asyncio.run(ask(verb="pay", number=number))


class Tagging(BaseModel):
    contact: int


@fleet.tool(batch=Batch(100, 0.5), resource="{contact}", limits=[Limit("crm", rate="10/s", per="tenant")])
async def tag(ctx: Context, items: list[BatchItem[Tagging]]):
    """Tag one contact."""
    answer = await ask(verb="tag", contacts=[item.args.contact for item in items])
    if "retry_after" in answer:
        raise Retry(after=answer["retry_after"])
    for item in items:
        if item.args.contact in answer["refused"]:
            item.fail("LOCKED", "Locked.")
        else:
            item.succeed()


@fleet.bulk(tag)
async def tag_all(count: int):
    """Tag every contact."""
    for start in range(0, count, 1000):
        yield [{"contact": contact} for contact in range(start, min(start + 1000, count))]
