"""What a model may do in the shop."""

import functools

from celery import shared_task
from django.db import transaction

from toolfleet_producers import Client
from toolfleet_workers import Context, Deferred, Fleet, ToolError

from .models import Order
from .tasks import build_statement, mail_cancellation

fleet = Fleet("shop")


@functools.cache
def get_client() -> Client:
    """One serves all threads. It is made at first use, so that importing this module needs no broker."""
    return Client(fleet.name)


@fleet.tool(effect="read")
def list_orders(ctx: Context):
    """List the customer's orders."""
    return Order.objects.filter(customer_id=ctx.actor.id).order_by("id").values("id", "item", "status")


@fleet.tool(database="default", key="{order_id}")
def cancel_order(order_id: int) -> str:
    """Cancel an order that has not shipped."""
    if not Order.objects.filter(id=order_id, status="open").update(status="cancelled"):
        raise ToolError("NOT_OPEN", "This order has shipped, or is cancelled already.")
    # As in a view, the task is sent only once the change is committed, and a failure to send it undoes nothing.
    transaction.on_commit(lambda: mail_cancellation.delay(order_id), robust=True)
    return "Cancelled."


@cancel_order.authorize
def owns_order(ctx: Context, args) -> bool:
    return Order.objects.filter(id=args.order_id, customer_id=ctx.actor.id).exists()


@fleet.tool(effect="read")
def get_statement(ctx: Context) -> str:
    """Make a statement of all the customer's orders. It takes a while."""
    token = ctx.completion_token
    task = build_statement.apply_async([ctx.actor.id], link=complete_call.s(token), link_error=fail_call.si(token))
    raise Deferred(job=task.id, within=3600, note="The statement is being made.")


@shared_task
def complete_call(output, token):
    get_client().complete(token, output)


@shared_task
def fail_call(token):
    get_client().fail(token, "NO_STATEMENT", "The statement could not be made.")
