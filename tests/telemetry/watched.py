"""A fleet whose tools put the secret that they are given wherever one could escape from."""

import asyncio
import logging
import os
import threading
import time
from pathlib import Path

from toolfleet_workers import Context, Fleet, Limit, Retry, ToolError

log = logging.getLogger("shop")


def init_sentry():
    """With the SDK's defaults, but for the seconds that it takes to look for every framework that is installed."""
    import sentry_sdk
    from sentry_sdk.integrations import celery, redis, sqlalchemy, tornado

    sentry_sdk.init(
        dsn=os.environ["OWN_DSN"],
        traces_sample_rate=1.0,
        release="the-application",
        auto_enabling_integrations=False,
        integrations=[
            celery.CeleryIntegration(),
            redis.RedisIntegration(),
            sqlalchemy.SqlalchemyIntegration(),
            tornado.TornadoIntegration(),
        ],
    )


if os.environ.get("OWN_INIT") == "import":
    init_sentry()


def lifespan():
    if os.environ.get("OWN_INIT") == "lifespan":
        init_sentry()
    if os.environ.get("BROKEN_START"):
        raise ConnectionError(os.environ["TOOLFLEET_DATABASE_URL"])
    yield


fleet = Fleet(os.environ.get("FLEET", "watched"), lifespan=lifespan)


def is_open(gate):
    return not gate or Path(os.environ["FOLDER"], gate).exists()


@fleet.tool(effect="read")
async def echo(secret: str, seconds: float = 0, until: str = ""):
    """Succeed."""
    log.warning("Echoing")
    await asyncio.sleep(seconds)
    while not is_open(until):
        await asyncio.sleep(0.01)
    return {"secret": secret}


@fleet.tool(effect="read")
def crash(secret: str):
    """Fail unexpectedly."""
    local = secret + "!"
    try:
        raise KeyError(local)
    except KeyError as error:
        raise ValueError(local) from error


@fleet.tool(effect="read", isolation="process")
def crash_apart(secret: str):
    """Fail unexpectedly, in a child."""
    raise ZeroDivisionError(secret)


@fleet.tool
async def charge(secret: str):
    """End unknown."""
    raise ExceptionGroup(secret, [OSError(secret)])


@fleet.tool(effect="read")
async def decline(secret: str):
    """Refuse in the ordinary way."""
    raise ToolError("NO_SUCH_ORDER", secret)


@fleet.tool(effect="read")
async def flaky(ctx: Context, secret: str):
    """Succeed at the second attempt, and leave a thread that fails."""
    if ctx.attempt == 1:
        raise Retry(after=0.01)
    thread = threading.Thread(target=int, args=[secret])
    thread.start()
    thread.join()


@fleet.tool(approval=True, key="{secret}")
async def refund(secret: str):
    """Wait for approval."""
    return secret


@fleet.tool(effect="read", limits=[Limit("single", concurrency=1)])
async def limited(until: str):
    """Run one at a time."""
    while not is_open(until):
        await asyncio.sleep(0.01)


@fleet.tool(effect="read", queue="reports", limits=[Limit("paced", rate="1000/s")])
async def report():
    """Run on another queue."""


@fleet.tool(timeout=0.1)
async def hang(until: str):
    """Block the loop past the timeout."""
    while not is_open(until):
        time.sleep(0.01)  # noqa: ASYNC251


@fleet.tool(timeout=120)
async def block(until: str):
    """Block the loop within the timeout."""
    Path(os.environ["FOLDER"], "blocking").touch()  # noqa: ASYNC240
    while not is_open(until):
        time.sleep(0.01)  # noqa: ASYNC251
