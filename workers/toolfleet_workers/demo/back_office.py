"""More of the demo shop's tools, with which `demo --serve` has something to show on every page of the console."""

import asyncio
import random
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from toolfleet_workers import Context, Deferred, Limit, Retry, ToolError, Toolset

tools = Toolset("back-office")
mail = Limit("mail", rate="200/s")
printer = Limit("printer", rate="1/s")


@tools.tool(
    approval=True,
    approvers={"finance"},
    approvals_needed=lambda args: 2 if args.amount >= 5000 else 1,
    editable={"amount"},
    key="{invoice}",
    timeout=1,
)
async def pay_supplier(ctx: Context, supplier: str, invoice: str, amount: Decimal) -> dict[str, str]:
    """Pay a supplier's invoice."""
    ctx.request_id = f"bank_{invoice.lower()}"
    if supplier == "Hollow Oak Timber":
        await asyncio.sleep(60)  # the bank never answers
    return {"paid": f"{amount:.2f}"}


@pay_supplier.preview
async def describe_payment(ctx: Context, args: Any) -> str:
    return f"Pay {args.amount:,.2f} to {args.supplier} for invoice {args.invoice}."


@pay_supplier.check
async def is_in_good_standing(ctx: Context, args: Any) -> None:
    if args.supplier == "Blue Kiln Ceramics":
        raise ToolError("ACCOUNT_CLOSED", "The supplier's bank account has been closed.", "ask_user")


@tools.tool(approval=True, approvers={"finance"}, approval_ttl=0.2)
async def waive_fee(order_id: str) -> None:
    """Waive an order's delivery fee, if someone agrees at once."""


@tools.tool
async def send_parcel(ctx: Context, order_id: str) -> None:
    """Hand a parcel to the carrier, who reports later."""
    ctx.deps.callbacks[order_id], ctx.request_id = ctx.completion_token, f"ship_{order_id.lower()}"
    raise Deferred(job={"shipment": f"S-{order_id}"}, within=86400, note="The carrier has the parcel.")


@tools.tool(timeout=1)
async def reserve_stock(item: str, count: int) -> dict[str, int]:
    """Set stock aside for an order."""
    if item == "Grinder":
        raise ToolError("OUT_OF_STOCK", "There are no grinders left.", "ask_user")
    return {"reserved": count}


@reserve_stock.undo
async def release_stock(ctx: Context, args: Any, output: Any) -> None:
    if args.item == "Filters":
        await asyncio.sleep(60)  # the warehouse never answers


@tools.tool(effect="read", timeout=86400)
async def audit_accounts(ctx: Context, year: int) -> None:
    """Go through a year's accounts. It takes hours."""
    for _ in range(10 * 3600 * 4):
        if not ctx.deps.is_open:
            return
        await asyncio.sleep(0.1)


@tools.tool(effect="read")
async def check_stock(ctx: Context, item: str) -> dict[str, int]:
    """Say how many of an item the warehouse has."""
    await asyncio.sleep(random.uniform(0.02, 0.4))
    if item == "Grinder":
        raise ToolError("DISCONTINUED", "The shop no longer sells grinders.", "ask_user")
    if item == "Teapot" and ctx.attempt == 1:
        raise Retry(after=0.5)
    return {"in_stock": 3 * len(item)}


@tools.tool(effect="idempotent", limits=[mail])
async def email_customer(customer: str, subject: str) -> None:
    """Send a customer an email."""
    if customer.endswith("7"):
        raise ToolError("NO_ADDRESS", "There is no email address on file.", "do_not_retry")


@tools.bulk(email_customer)
def announce_recall(item: str, customers: int) -> Iterator[list[dict[str, str]]]:
    """Tell everyone who bought an item that it is recalled."""
    yield [{"customer": f"u-{100 + number}", "subject": f"Recall: {item}"} for number in range(customers)]


@tools.tool(effect="idempotent", limits=[printer])
async def print_statement(customer: str) -> None:
    """Print a customer's statement."""


@tools.bulk(print_statement)
def print_statements(customers: int) -> Iterator[list[dict[str, str]]]:
    """Print every customer's statement."""
    yield [{"customer": f"u-{100 + number}"} for number in range(customers)]
