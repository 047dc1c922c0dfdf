"""A handler that blocks the tool loop is named, and the time that it takes is not charged to others."""

import asyncio
import threading
import time
import traceback

from tests.support.servers import wait_until
from tests.support.turns import call, one, submit
from toolfleet_workers.observer import LoopBlocked


def test_the_blocker_is_named_while_it_blocks_and_nothing_else_times_out(start, fleet, gate, caplog):
    waiting, blocked = [], threading.Event()

    async def until_unblocked(*_):
        waiting.append(1)
        while not gate.is_set():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        return True

    async def hold_the_loop():
        blocked.set()
        gate.wait()

    async def blocks(ctx, args):
        await asyncio.create_task(hold_the_loop())

    def add(name, handler, timeout=1):
        return fleet.add_tool(name=name, description="Act.", schema={}, handler=handler, timeout=timeout)

    add("blocks", blocks, timeout=60)
    add("awaits", until_unblocked)
    add("returns_a_coroutine", lambda ctx, args: until_unblocked())
    add("checked", lambda ctx, args: None).check(until_unblocked)
    add("plain", lambda ctx, args: None).authorize(lambda ctx, args: True)
    client = start(hook_timeout_seconds=1)
    others = [submit(client, call(tool)) for tool in ("awaits", "returns_a_coroutine", "checked")]
    wait_until(lambda: len(waiting) == 3)
    blocker = submit(client, call("blocks"))
    assert blocked.wait(30)
    assert one(client, call("plain")).ok
    ((error, place),) = wait_until(lambda: start.errors)
    assert (type(error), place.part, place.tool, place.ref) == (LoopBlocked, "handler", "blocks", blocker.refs[0])
    assert "hold_the_loop" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert "The handler of blocks blocks the event loop" in caplog.text and "gate.wait()" in caplog.text
    time.sleep(0.9)  # until the others' timeouts have passed
    gate.set()
    assert [handle.result(30).results[0].status for handle in [*others, blocker]] == ["succeeded"] * 4


def test_a_handler_is_charged_for_its_own_blocking(start, fleet):
    naps = []

    @fleet.tool(description="Act.", effect="read", timeout=0.5, retries=0)
    async def blocks():
        while True:
            naps.append(time.sleep(0.25))  # noqa: ASYNC251
            await asyncio.sleep(0)

    assert one(start(), call("blocks")).code == "TIMEOUT"
    assert len(naps) <= 4
