"""The billing team's tools. They use the same dependencies as the service's routes, and need no fleet."""

from typing import Annotated

from fastapi import Depends
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from examples.fastapi_service.database import Customer, Db, Invoice, engine
from toolfleet_workers import Context, ToolError, Toolset

billing = Toolset("billing", timeout=10)
payments = Toolset("payments", roles={"verified"})
billing.include(payments)


class Money:
    """Writes amounts as this customer reads them. The route passes the language, and the model cannot change it."""

    def __init__(self, ctx: Context) -> None:
        self._point = "," if ctx.metadata.get("language") in ("de", "fr", "nb") else "."

    def __call__(self, cents: int) -> str:
        return f"{cents // 100}{self._point}{cents % 100:02} EUR"


@billing.tool(effect="read")
def list_invoices(ctx: Context, db: Db, money: Annotated[Money, Depends()]) -> list[dict[str, object]]:
    """List the customer's invoices."""
    found = db.scalars(select(Invoice).filter_by(customer_id=ctx.actor.id).order_by(Invoice.number))
    return [{"number": each.number, "total": money(each.cents), "paid": each.paid} for each in found]


# With `database=`, the fleet opens the session and commits it, so the credit is spent once whatever crashes.
@payments.tool(database=engine, key="{number}")
def pay_with_credit(ctx: Context, number: str, db: Session, money: Annotated[Money, Depends()]) -> str:
    """Pay one of the customer's invoices from their credit."""
    unpaid = update(Invoice).filter_by(number=number, paid=False)
    if (cents := db.scalar(unpaid.values(paid=True).returning(Invoice.cents))) is None:
        raise ToolError("ALREADY_PAID", "This invoice is paid.")
    can_pay = update(Customer).where(Customer.id == ctx.actor.id, Customer.credit_cents >= cents)
    left = db.scalar(can_pay.values(credit_cents=Customer.credit_cents - cents).returning(Customer.credit_cents))
    if left is None:  # the invoice is rolled back too
        raise ToolError("NOT_ENOUGH_CREDIT", f"It takes {money(cents)}.", next_step="ask_user")
    return f"Paid. The credit is now {money(left)}."


@payments.authorize
def owns_invoice(ctx: Context, args, db: Db) -> bool:
    invoice = db.get(Invoice, args.number)
    return invoice is not None and invoice.customer_id == ctx.actor.id
