"""Two teams' parts of one fleet."""

import os

from pydantic import SecretStr

from tests.apps.counter import enter
from toolfleet_workers import Context, Fleet

billing, shipping = Fleet(os.environ["FLEET"]), Fleet(os.environ["FLEET"])


@billing.tool(queue="billing", key="{order}", resource="{order}")
def charge(order: str, pin: SecretStr | None = None):
    """Charge."""
    return enter("charge", order)


@charge.authorize
def may_charge(ctx: Context, args):
    enter("authorize", args.order)
    return args.order != "forbidden"


@billing.on_settled
def heard_by_billing(call):
    enter("billing heard", call.tool)


if not os.environ.get("DROPPED"):

    @billing.tool(queue="billing", approval=True)
    def refund(order: str):
        """Refund."""
        return enter("refund", order)


@shipping.tool(queue="shipping", resource="{order}")
def ship(order: str):
    """Ship."""
    return enter("ship", order)


@shipping.on_settled
def heard_by_shipping(call):
    enter("shipping heard", call.tool)
