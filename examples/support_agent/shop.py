"""The support agent's tools. `Shop` stands for the systems behind them, and counts what really happened."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field

from toolfleet_workers import Context, Fleet, Retry, ToolError

_FIELDS = ("id", "customer", "item", "total", "status", "note")
_ORDERS = [
    ("A-100", "u-17", "Kettle", "39.90", "delivered", ""),
    ("A-101", "u-17", "Espresso machine", "420.00", "delivered", ""),
    ("A-102", "u-17", "Teapot", "24.00", "delivered", ""),
    ("A-103", "u-17", "Mugs", "18.00", "shipped", ""),
    ("B-200", "u-99", "Toaster", "55.00", "delivered", ""),
]


@dataclass
class Shop:
    orders: dict[str, dict[str, str]] = field(
        default_factory=lambda: {row[0]: dict(zip(_FIELDS, row, strict=True)) for row in _ORDERS}
    )
    refunds: list[dict[str, str]] = field(default_factory=list)
    tickets: list[str] = field(default_factory=list)
    #: Faults to simulate: the payment provider pays and then never answers, or the help desk answers with 429s.
    payments_hang: bool = False
    too_many_requests: int = 0


fleet = Fleet("support", lifespan=lambda: contextlib.nullcontext(Shop()))

OrderId = Annotated[str, Field(pattern=r"^[A-Z]-[0-9]{3}$", description="As on the receipt: a letter, '-', 3 digits.")]


@fleet.tool(effect="read", resource="order:{order_id}")
async def get_order(ctx: Context, order_id: OrderId) -> dict[str, str]:
    """Look up one order by its id: the item, the total and the delivery status.

    Not for refunds (use get_refund_status), nor when you have no id (use search_orders).
    """
    return {name: value for name, value in ctx.deps.orders[order_id].items() if value and name != "customer"}


@fleet.tool(effect="read")
async def search_orders(ctx: Context, item: str) -> dict[str, Any]:
    """Find the ids of the customer's orders by the name of an item. Use it only when you have no order id."""
    own = (order for order in ctx.deps.orders.values() if order["customer"] == ctx.actor.id)
    return {"orders": [{"id": o["id"], "item": o["item"]} for o in own if item.lower() in o["item"].lower()]}


@fleet.tool(effect="read", resource="order:{order_id}")
async def get_refund_status(ctx: Context, order_id: OrderId) -> dict[str, Any]:
    """Tell whether an order has been refunded, and by how much. It does not start a refund."""
    return {"refunds": [refund for refund in ctx.deps.refunds if refund["order_id"] == order_id]}


@fleet.tool(retries=2)
async def create_ticket(ctx: Context, subject: Annotated[str, Field(max_length=120)]) -> dict[str, str]:
    """Ask a person in the support team to follow up. Not for refunds, nor for what you can answer yourself."""
    shop: Shop = ctx.deps
    if shop.too_many_requests:
        shop.too_many_requests -= 1
        raise Retry(after=0.05)
    shop.tickets.append(subject)
    return {"ticket": f"T-{len(shop.tickets)}"}


@fleet.tool(
    roles={"verified"},
    key="{order_id}",
    resource="order:{order_id}",
    timeout=1,
    approval=lambda args: args.amount > 100,
    approvers={"finance"},
)
async def request_refund(
    ctx: Context,
    order_id: OrderId,
    amount: Annotated[Decimal, Field(gt=0, decimal_places=2)],
    reason: Literal["damaged", "wrong_item", "not_as_described"],
) -> dict[str, str]:
    """Refund a delivered order, once. Use it when the customer asks for a refund and has said why.

    Not to find out whether a refund was made (use get_refund_status).
    """
    shop: Shop = ctx.deps
    shop.refunds.append(refund := {"order_id": order_id, "amount": f"{amount:.2f}"})
    if shop.payments_hang:
        await asyncio.Event().wait()
    return refund


@fleet.tool(roles={"admin"}, destructive=True)
async def delete_order(ctx: Context, order_id: OrderId) -> None:
    """Erase an order for good. Only for a legal request to erase data."""
    del ctx.deps.orders[order_id]


@get_order.authorize
@get_refund_status.authorize
@request_refund.authorize
async def owns_order(ctx: Context, args: Any) -> bool:
    return bool(ctx.deps.orders.get(args.order_id, {}).get("customer") == ctx.actor.id)


@request_refund.check
async def refundable(ctx: Context, args: Any) -> None:
    order = ctx.deps.orders[args.order_id]
    if order["status"] != "delivered":
        raise ToolError("NOT_DELIVERED", "The order has not been delivered yet.", "ask_user")
    if args.amount > Decimal(order["total"]):
        raise ToolError("AMOUNT_TOO_HIGH", f"The order's total is {order['total']}.", "fix_arguments")
