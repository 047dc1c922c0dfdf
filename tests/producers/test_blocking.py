"""A blocking call waits on the caller's own thread."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.proxy import Proxy
from tests.support.processes import environment
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, run, submit, where
from toolfleet_contracts import FleetError, ResultTimeout
from toolfleet_producers.blocking import run_blocking


@pytest.fixture
def client(fleet):
    fleet.add_tool(name="echo", description="Echo.", schema={}, handler=lambda ctx, args: args, effect="read")
    fleet.add_tool(name="held", description="Wait for approval.", schema={}, handler=print, approval=True)
    with fleet.testing() as client:
        yield client


def test_it_starts_no_event_loop_and_ctrl_c_leaves_the_client_usable(deploy):
    fleet = deploy("tests.apps.counter:fleet")
    fleet.worker()
    script = """
import os, signal, threading
from tests.support.servers import wait_until
from tests.support.turns import call, one, submit
from toolfleet_producers import Client

client = Client(os.environ["FLEET"])
handle = submit(client, call("read", name="slow", until="gate"))
pending = client.aio._channel()._pending.by_id
threading.Thread(target=lambda: wait_until(lambda: pending) and os.kill(os.getpid(), signal.SIGINT)).start()
try:
    handle.result()
except KeyboardInterrupt:
    print("interrupted")
wait_until(lambda: not pending, what="the interrupted request to be dropped")
open("gate", "w").close()
print(handle.result(60).outcome, one(client, call("read", name="next")).status)
print(*sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("toolfleet")))
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=environment(**fleet.variables),
        cwd=fleet.folder,
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == [
        "interrupted",
        "complete succeeded",
        "toolfleet-listener toolfleet-publisher toolfleet-resender",
    ], done.stderr


def test_many_threads_each_get_their_own_results(client):
    with ThreadPoolExecutor(16) as pool:
        outputs = list(pool.map(lambda n: one(client, call("echo", n=n), conversation=n).output, range(200)))
    assert outputs == [{"n": n} for n in range(200)]


async def test_it_works_inside_a_running_loop_and_the_same_client_can_then_be_awaited(client):
    handle = submit(client, call("held"))
    waiting = asyncio.create_task(handle.aio.result(until="decided"))
    assert (await client.aio.run([call("echo")], **where())).outcome == "complete"
    handle.cancel()
    assert (await waiting).results[0].status == "cancelled"


@pytest.mark.parametrize("timeout", [-1, 0, 0.05])
def test_a_timeout_ends_the_wait_and_not_the_turn(client, timeout):
    handle = submit(client, call("held"))
    with pytest.raises(ResultTimeout):
        handle.result(timeout, until="decided")
    assert handle.result(float("inf")).results[0].status == "pending_approval"


def test_a_timeout_holds_while_the_broker_is_silent(deploy, redis_server):
    fleet = deploy("tests.apps.counter:fleet")
    fleet.worker()
    with Proxy(redis_server.port) as proxy:
        client = fleet.client(broker_url=proxy.url(redis_server.url))
        assert client.tools(USER)
        proxy.go_silent()
        with pytest.raises(ResultTimeout):
            run(client, call("read", name="a"), timeout=0.05)


def test_closing_the_client_wakes_a_waiting_thread(client):
    handle = submit(client, call("held"))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(handle.result, 60, until="decided")
        wait_until(lambda: client.aio._channel()._pending.by_id)
        client.close()
        with pytest.raises(FleetError, match="was closed"):
            waiting.result()


def test_a_coroutine_that_needs_a_loop_is_refused():
    with pytest.raises(RuntimeError, match="needs an event loop"):
        run_blocking(asyncio.sleep(0))
