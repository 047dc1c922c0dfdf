"""Django's ORM in every place where an application's code runs. Nothing here sets Django up or closes a connection."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from pydantic import AfterValidator

from tests.guest.djangoshop.models import Order
from toolfleet_workers import Context, Fleet

fleet = Fleet(os.environ.get("FLEET", "shop"))
ONCE = {"retries": 0, "description": "Use the ORM."}
ISOLATED = {"isolation": "process"}


def execute(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0]


@fleet.tool(**ONCE)
def blocking():
    return Order.objects.count()


@fleet.tool(**ONCE)
async def awaiting():
    return await Order.objects.acount()


@fleet.tool(**ONCE)
async def in_threads():
    await asyncio.to_thread(Order.objects.count)
    return await sync_to_async(Order.objects.count, thread_sensitive=False)()


@fleet.tool(**ONCE, **ISOLATED)
def isolated():
    return Order.objects.count()


@fleet.tool(**ONCE, **ISOLATED)
async def isolated_awaiting():
    return await Order.objects.acount()


@fleet.tool(**ONCE)
async def hooked(order: Annotated[int, AfterValidator(lambda id: Order.objects.get(id=id).id)] = 1):
    return 5


@hooked.authorize
async def authorize(ctx, args):
    return await Order.objects.aexists()


@hooked.check
def check(ctx, args):
    return Order.objects.exists()


@fleet.on_settled
async def hear(call):
    await Order.objects.aget(id=1)
    await asyncio.to_thread(Path(os.environ["FOLDER"], f"heard-{call.ref}").touch)


@fleet.on_settled
def hear_blocking(call):
    Order.objects.get(id=1)


@fleet.tool(effect="read", **ONCE)
async def item(id: int):
    return id


@fleet.bulk(item, **ONCE)
def every_order():
    with transaction.atomic():
        for order in Order.objects.iterator(chunk_size=1):  # a cursor on the server, kept between pages
            yield [{"id": order.id}]


@fleet.bulk(item, **ONCE)
async def every_order_awaiting():
    async for order in Order.objects.aiterator(chunk_size=1):
        yield [{"id": order.id}]


@fleet.tool(effect="read", **ONCE)
async def locking():
    return await sync_to_async(execute)("SELECT pg_advisory_xact_lock(1)")


@fleet.tool(effect="read", description="Run a statement at the first attempt.")
def first_try(ctx: Context, statement: str):
    return execute(statement if ctx.attempt == 1 else "SELECT 1")


@fleet.tool(effect="read", description="Run a statement at the first attempt.", **ISOLATED)
def first_try_isolated(ctx: Context, statement: str):
    return first_try(ctx, statement)


@fleet.tool(database="default", description="Add an order.")
def add_order(id: int, then: str = ""):
    with transaction.atomic():
        Order.objects.create(id=id)
    if then == "commit":
        transaction.commit()
    if then == "fail after the commit":
        transaction.on_commit(lambda: 1 / 0)
    if then == "die" and not (died := Path(os.environ["FOLDER"], "died")).exists():
        died.touch()
        transaction.on_commit(lambda: os._exit(1))
    return f"Added {id}."
