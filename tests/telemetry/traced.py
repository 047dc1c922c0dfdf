"""A fleet whose application sets a tracer provider: on import, or in its lifespan if PROVIDER_IN says so."""

import os
import signal

from opentelemetry import context, trace

from tests.telemetry.otlp import provider_for
from toolfleet_workers import Context, Deferred, Fleet

tracer = trace.get_tracer("application")


def set_provider(place):
    if os.environ.get("PROVIDER_IN", "import") == place:
        trace.set_tracer_provider(provider_for(os.environ["COLLECTOR"]))


def lifespan():
    set_provider("lifespan")
    yield


set_provider("import")
fleet = Fleet(os.environ["FLEET"], lifespan=lifespan)


def work(name):
    assert not context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY)
    with tracer.start_as_current_span(f"inside {name}"):
        return True


@fleet.tool(effect="read")
async def on_the_loop():
    """Work."""
    return work("on_the_loop")


@fleet.tool(effect="read")
def in_a_thread():
    """Work."""
    return work("in_a_thread")


@on_the_loop.authorize
async def allowed(ctx, args):
    return work("authorize")


@in_a_thread.authorize
def also_allowed(ctx, args):
    return work("authorize")


@fleet.tool(effect="read", isolation="process", env=["COLLECTOR", "FLEET"])
async def apart():
    """Work."""
    return work("apart")


@fleet.tool(approval=True)
def ship(ctx: Context):
    """Start work that ends later."""
    raise Deferred(job=ctx.completion_token)


@ship.poll
def shipped(ctx, args, job):
    return "Shipped." if os.environ.get("SHIPPED") else None


@fleet.tool
def die():
    """Kill the worker."""
    os.kill(os.getpid(), signal.SIGKILL)
