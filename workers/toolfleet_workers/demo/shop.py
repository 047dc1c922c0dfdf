"""The demo shop's tools. `Shop` stands in for its database and payment provider, and records what really happened."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field
from sqlalchemy import QueuePool, create_engine, text
from sqlalchemy.orm import Session

from toolfleet_workers import Context, Deferred, Fleet, Limit, Retry, ToolError, retry_after

APPROVAL_ABOVE = Decimal(100)


def _orders() -> dict[str, dict[str, Any]]:
    rows = [
        ("A-100", "u-17", "Kettle", "39.90", "delivered"),
        ("A-101", "u-17", "Espresso machine", "420.00", "delivered"),
        ("A-102", "u-17", "Teapot", "24.00", "delivered"),
        ("A-103", "u-17", "Mugs", "18.00", "shipped"),
        ("B-200", "u-99", "Toaster", "55.00", "delivered"),
    ]
    return {row[0]: dict(zip(("id", "customer", "item", "total", "status"), row, strict=True)) for row in rows}


@dataclass
class Shop:
    orders: dict[str, dict[str, Any]] = field(default_factory=_orders)
    tickets: list[dict[str, str]] = field(default_factory=list)
    refunds: list[dict[str, str]] = field(default_factory=list)
    #: The provider pays these orders' refunds and then never answers.
    silent_for: set[str] = field(default_factory=lambda: {"A-102"})
    #: The help desk answers this many requests with a 429.
    rate_limited: int = 0
    #: The completion token that the carrier was given for each order.
    callbacks: dict[str, str] = field(default_factory=dict)
    #: Long work ends early once this is False.
    is_open: bool = True


@contextlib.contextmanager
def open_shop() -> Iterator[Shop]:
    yield Shop()


fleet = Fleet("demo", lifespan=open_shop)
payments = Limit("payments", rate="20/s", concurrency=5)
help_desk = Limit("help-desk", rate="10/s", per="tenant")

#: The shop's own database, in memory.
points = create_engine(
    "sqlite://", poolclass=QueuePool, pool_size=1, max_overflow=0, connect_args={"check_same_thread": False}
)

OrderId = Annotated[str, Field(pattern=r"^[A-Z]-[0-9]{3}$", description="As on the receipt, such as A-100.")]


@fleet.tool(effect="read", resource="order:{order_id}")
async def get_order(ctx: Context, order_id: OrderId) -> dict[str, Any]:
    """Look up one of the customer's orders: its item, total and delivery status.

    Use it before you promise anything about an order. Do not use it to search: it needs the exact id.
    """
    return {name: value for name, value in ctx.deps.orders[order_id].items() if name != "customer"}


@fleet.tool(limits=[help_desk])
def create_ticket(
    ctx: Context,
    subject: Annotated[str, Field(max_length=120)],
    priority: Literal["low", "normal", "urgent"] = "normal",
) -> dict[str, str]:
    """Open a ticket for the support team.

    Use it when a person has to follow up. Do not use it to ask for a refund, or for what you can answer yourself.
    """
    shop: Shop = ctx.deps
    if shop.rate_limited:
        shop.rate_limited -= 1
        raise Retry(after=retry_after({"Retry-After": "0.3"}))
    shop.tickets.append(ticket := {"ticket": f"T-{len(shop.tickets) + 1}", "subject": subject, "priority": priority})
    return ticket


@fleet.tool(
    roles={"verified"},
    key="{order_id}",
    resource="order:{order_id}",
    limits=[payments],
    timeout=1,
    approval=lambda args: args.amount > APPROVAL_ABOVE,
    approvers={"finance"},
)
async def request_refund(
    ctx: Context,
    order_id: OrderId,
    amount: Annotated[Decimal, Field(gt=0, decimal_places=2)],
    reason: Literal["damaged", "wrong_item", "not_as_described"],
    evidence_ids: Annotated[list[str], Field(min_length=1, description="The customer's photos or messages.")],
) -> dict[str, str]:
    """Refund a delivered order, in whole or in part, once.

    Use it when the customer has asked for a refund and given evidence. Do not use it for an order that is
    still on its way, or to find out whether a refund was made.
    """
    shop: Shop = ctx.deps
    refund = {"refund": f"R-{len(shop.refunds) + 1}", "order_id": order_id, "amount": f"{amount:.2f}"}
    shop.refunds.append(refund | {"key": ctx.idempotency_key})
    ctx.request_id = f"pay_{len(shop.refunds):04}"
    if order_id in shop.silent_for:
        await asyncio.sleep(60)
    return refund


@fleet.tool(roles={"verified"}, key="{order_id}", resource="order:{order_id}")
async def book_return(ctx: Context, order_id: OrderId) -> dict[str, str]:
    """Have the carrier collect a delivered order. The carrier confirms later."""
    for done, step in enumerate(["Printing the label", "Asking the carrier"]):
        ctx.progress(done, 2, step)
        await asyncio.sleep(0.3)
    ctx.deps.callbacks[order_id] = ctx.completion_token
    raise Deferred(job=f"collect-{order_id}", within=3600, note="The carrier is booking it.")


@fleet.tool(roles={"verified"}, database=points)
def grant_points(ctx: Context, db: Session, amount: Annotated[int, Field(gt=0, le=500)]) -> dict[str, int]:
    """Give the customer loyalty points as an apology."""
    db.execute(text("CREATE TABLE IF NOT EXISTS points (customer text, amount integer)"))
    db.execute(text("INSERT INTO points VALUES (:id, :amount)"), {"id": ctx.actor.id, "amount": amount})
    if ctx.attempt == 1:
        raise Retry  # half-way, as when a connection is lost
    return {"balance": db.scalar(text("SELECT sum(amount) FROM points WHERE customer = :id"), {"id": ctx.actor.id})}


@get_order.authorize
@book_return.authorize
@request_refund.authorize
async def owns_order(ctx: Context, args: Any) -> bool:
    return bool(ctx.deps.orders.get(args.order_id, {}).get("customer") == ctx.actor.id)


@request_refund.check
async def refundable(ctx: Context, args: Any) -> None:
    order = ctx.deps.orders[args.order_id]
    if order["status"] != "delivered":
        raise ToolError("NOT_DELIVERED", f"Order {args.order_id} has not been delivered yet.", "ask_user")
    if args.amount > Decimal(order["total"]):
        raise ToolError("AMOUNT_TOO_HIGH", f"The order's total is {order['total']}.", "fix_arguments")


@request_refund.preview
async def describe_refund(ctx: Context, args: Any) -> str:
    order = ctx.deps.orders[args.order_id]
    return f"Pay back {args.amount:.2f} of {order['total']} for {order['item']} ({args.reason})."


@request_refund.read_back
async def find_refund(ctx: Context, args: Any) -> dict[str, str] | None:
    paid = next((refund for refund in ctx.deps.refunds if refund["key"] == ctx.idempotency_key), None)
    return paid and {name: value for name, value in paid.items() if name != "key"}
