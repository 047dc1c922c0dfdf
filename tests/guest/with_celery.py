"""An application that has a Celery app of its own, configured by CELERY_* variables, and tools that use it."""

import asyncio
import os
import socket
from pathlib import Path

import billiard.pool
import kombu.pools
from celery import Celery, current_app, shared_task, signals

from toolfleet_workers import Fleet

app = Celery("application")
app.conf.broker_pool_limit = 3
fleet = Fleet(os.environ.get("FLEET", "application"))
ENVIRONMENT, LOCK = dict(os.environ), billiard.pool.Lock


def hear(signal, **_):
    with Path(os.environ["FOLDER"], f"signals-{os.getpid()}").open("a") as file:
        print(signal.name, file=file)


for name in signals.__all__:
    if name.startswith(("worker_", "celeryd_", "import_", "setup_", "after_setup", "heartbeat")):
        getattr(signals, name).connect(hear)


@app.task
def add(a, b):
    return a + b


@shared_task
def double(a):
    return 2 * a


def delegate():
    # Check this before sending a task, since any other app would look for a broker at Celery's default address.
    assert current_app.main == "application"
    return [add.delay(1, 2).get(timeout=30), double.delay(4).get(timeout=30)]


fleet.tool(name="blocking", description="Delegate.", effect="read")(delegate)


@fleet.tool(effect="read")
async def on_the_loop():
    """Delegate."""
    return delegate()


@fleet.tool(effect="read")
async def in_a_thread():
    """Delegate."""
    return await asyncio.to_thread(delegate)


@on_the_loop.check
def check(ctx, args):
    delegate()


@fleet.tool(effect="read")
def process():
    """Say what the process is like."""
    return {
        "environment": dict(os.environ) == ENVIRONMENT,
        "lock": billiard.pool.Lock is LOCK,
        "socket timeout": socket.getdefaulttimeout(),
        "pool limit": kombu.pools.get_limit(),
    }
