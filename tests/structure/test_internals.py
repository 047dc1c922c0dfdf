"""The private parts of Celery and SQLAlchemy that the worker relies on. An upgrade that drops one fails here."""

import pytest
from celery import Celery, _state
from celery.app.amqp import AMQP
from celery.loaders.base import BaseLoader
from celery.worker import control, state
from celery.worker.consumer import Consumer
from sqlalchemy import ColumnElement, column

from toolfleet_workers.hosting.celery_internals import CELERY_COMMANDS


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (Celery, ["_connection", "finalize", "pool", "backend_cls"]),
        (AMQP, ["producer_pool"]),
        (BaseLoader, ["read_configuration", "import_default_modules"]),
        (Consumer, ["create_task_handler", "ensure_connected", "on_decode_error", "call_soon", "Blueprint"]),
        (Consumer, ["on_connection_error_before_connected", "on_connection_error_after_connected"]),
        (state, ["should_stop", "maybe_shutdown"]),
        (_state._tls, ["current_app"]),
        (ColumnElement, ["_is_implicitly_boolean", "self_group"]),
        (column("c"), ["_traverse_internals", "_from_objects"]),
    ],
)
def test_what_is_overridden_or_read_still_exists(owner, names):
    assert [name for name in names if not hasattr(owner, name)] == []


def test_celery_still_has_the_steps_that_are_replaced_and_the_commands_that_are_kept():
    steps = {step.rpartition(":")[2] for step in Consumer.Blueprint.default_steps}
    assert {"Control", "DelayedDelivery", "Tasks"} <= steps
    assert set(CELERY_COMMANDS) <= control.Panel.data.keys()
