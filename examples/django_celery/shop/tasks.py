"""The tasks that the project had before it had tools. They stay on its own Celery workers."""

from celery import shared_task
from django.core.mail import send_mail

from .models import Order


@shared_task
def mail_cancellation(order_id):
    order = Order.objects.select_related("customer").get(id=order_id)
    send_mail("Your order is cancelled", f"We will not send the {order.item}.", None, [order.customer.email])


@shared_task
def build_statement(customer_id):
    """It stands for work that takes minutes."""
    orders = Order.objects.filter(customer_id=customer_id).order_by("id")
    if not orders:
        raise LookupError("There are no orders.")
    return "\n".join(f"{order.id},{order.item},{order.status}" for order in orders)
