"""A fleet for real worker processes. Each handler entry leaves a line in a file."""

import asyncio
import json
import os
import time
from pathlib import Path

from toolfleet_workers import Context, Fleet, Limit, Retry

fleet = Fleet(os.environ.get("FLEET", "counter"))


def entries(folder):
    path = Path(folder, "entries.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def enter(tool, name):
    with open(Path(os.environ["FOLDER"], "entries.jsonl"), "a") as file:
        file.write(json.dumps({"tool": tool, "name": name, "pid": os.getpid(), "at": time.time()}) + "\n")
    return {"name": name, "pid": os.getpid()}


async def gate(name):
    """Wait until the test creates this file."""
    while name and not os.path.exists(Path(os.environ["FOLDER"], name)):  # noqa: ASYNC240
        await asyncio.sleep(0.01)


@fleet.tool(effect="read")
async def read(name: str, until: str = ""):
    """Read."""
    entered = enter("read", name)
    try:
        await gate(until)
    except asyncio.CancelledError:
        enter("interrupted", name)
        raise
    return entered


@fleet.tool(resource="{name}")
async def write(ctx: Context, name: str, until: str = ""):
    """Write."""
    ctx.request_id = "req-write"
    entered = enter("write", name)
    await gate(until)
    return entered


@fleet.tool(effect="idempotent", resource="{name}")
async def upsert(ctx: Context, name: str, until: str = ""):
    """Write, repeatably."""
    entered = enter("upsert", ctx.idempotency_key)
    await gate(until)
    return entered


@fleet.tool(approval=True)
def approved(name: str):
    """Write, after approval."""
    return enter("approved", name)


@fleet.tool
async def guarded(name: str):
    """Write, once the test lets `authorize` answer."""
    return enter("guarded", name)


@guarded.authorize
async def when_authorized(ctx: Context, args):
    enter("authorize", args.name)
    await gate("authorized")
    return True


@fleet.tool(queue="reports", effect="read")
def report(name: str):
    """Read, on another queue."""
    return enter("report", name)


@fleet.tool
async def block_loop(seconds: float):
    """Hold the event loop."""
    entered = enter("block_loop", "")
    time.sleep(seconds)  # noqa: ASYNC251
    return entered


@fleet.tool(effect="read")
async def poison():
    """Kill the worker."""
    enter("poison", "")
    await asyncio.sleep(0.1)
    os._exit(1)


@fleet.tool(effect="read", limits=[Limit("slots", concurrency=3)])
async def slotted(name: str):
    """Read, three at a time."""
    enter("in", name)
    await asyncio.sleep(0.03)
    return enter("out", name)


shared = Limit("shared", concurrency=2, per=os.environ.get("SHARED_PER", ()))


@fleet.tool(effect="read", limits=[shared], queue="reports")
async def export(name: str):
    """Read slowly, under a limit that another queue shares."""
    entered = enter("export", name)
    await asyncio.sleep(0.05)
    return entered


@fleet.tool(effect="read", limits=[shared])
async def look_up(name: str):
    """Read, under a limit that another queue shares."""
    return enter("look_up", name)


@fleet.tool(effect="read", limits=[Limit("paced", rate="50/s")])
async def paced(ctx: Context, name: str, too_many: float = 0):
    """Read, at a rate."""
    entered = enter("paced", name)
    if too_many and ctx.attempt == 1:
        raise Retry(after=too_many)
    return entered


if os.environ.get("NEW_VERSION"):

    @fleet.tool(effect="read")
    def novelty():
        """Only in the new version."""
        return enter("novelty", "")
