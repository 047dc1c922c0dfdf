import asyncio
import json
import subprocess
import sys

import mcp
import pytest

from tests.adapters.approving import approve_next
from tests.apps.counter import entries
from tests.mcp.hosts import ask, ended, start, task_host
from tests.support.processes import COMMAND, environment, toolfleet
from tests.support.servers import wait_until
from tests.support.turns import BOSS, USER, call, where
from toolfleet_contracts import Image
from toolfleet_workers import Fleet
from toolfleet_workers.mcp.serving import server_for

APP = '''
import os
from toolfleet_workers import Context, Fleet

print("noise at import")
fleet = Fleet("served")

@fleet.tool(roles={"verified"})
def pay(ctx: Context, amount: int):
    """Pay."""
    print("noise from a tool")
    os.write(1, b"noise from a library")
    with open("paid", "a") as file:
        file.write(f"{amount},")
    return {"by": ctx.actor.id}

@fleet.tool(approval=True)
def wipe():
    """Wipe."""
'''


@pytest.fixture
def effects():
    return []


@pytest.fixture
async def client(fleet, effects):
    @fleet.tool(effect="read")
    def photo():
        """Take a photo."""
        return Image.from_bytes(b"png")

    @fleet.tool(approval=lambda args: args.amount > 100)
    def pay(amount: int):
        """Pay."""
        effects.append(amount)
        if amount == 13:
            raise ConnectionError
        return {"paid": amount}

    @fleet.tool(roles={"admin"})
    def wipe():
        """Wipe."""

    async with fleet.testing() as client:
        yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_host_sees_the_actors_tools_and_true_results(client, effects, mode):
    async with mcp.Client(server_for(client, USER), mode=mode) as host:
        tools = (await host.list_tools()).tools
        assert [(tool.name, tool.annotations.read_only_hint) for tool in tools] == [("photo", True), ("pay", False)]
        results = [await host.call_tool("pay", {"amount": amount}) for amount in (5, "five", 500, 13, 13)]
        assert [(r.is_error, r.structured_content.get("status")) for r in results[:4]] == [
            (False, None),
            (True, "rejected"),
            (False, "pending_approval"),
            (True, "unknown"),
        ]
        assert results[4].meta["toolfleet/status"] == "unknown"
        assert (await host.call_tool("photo")).content[1].data == "cG5n"
        with pytest.raises(mcp.MCPError, match="no tool named 'wipe'"):
            await host.call_tool("wipe", {})
    assert effects == [5, 13]


async def test_a_named_call_is_not_repeated_and_its_name_fits_no_other(client, effects):
    async with mcp.Client(server_for(client, USER)) as host:
        for meta in ({"toolfleet/turn": "k"}, {"toolfleet/turn": "k"}, None):
            await host.call_tool("pay", {"amount": 5}, meta=meta)
        with pytest.raises(mcp.MCPError):
            await host.call_tool("pay", {"amount": 6}, meta={"toolfleet/turn": "k"})
    assert effects == [5, 5]


async def test_a_call_can_wait_for_approval_for_a_while(client):
    async with mcp.Client(server_for(client, USER, approval_wait=60)) as host:
        result, _ = await asyncio.gather(host.call_tool("pay", {"amount": 500}), approve_next(client))
        assert result.structured_content == {"paid": 500}
    async with mcp.Client(server_for(client, USER, approval_wait=0.05)) as host:
        assert (await host.call_tool("pay", {"amount": 600})).structured_content["status"] == "pending_approval"


async def test_a_call_that_the_host_cancels_does_not_start_later(client):
    async with mcp.Client(server_for(client, USER, approval_wait=60)) as host:
        asking = asyncio.create_task(host.call_tool("pay", {"amount": 500}))
        while not (waiting := await client.approvals(BOSS)):
            await asyncio.sleep(0.01)
        asking.cancel()
        assert (await client.call(waiting[0].ref, actor=USER, until="decided", timeout=30)).state == "cancelled"


async def test_a_fleet_that_mounts_a_fleet_without_tasks_takes_no_pending_call_for_a_success(client, effects):
    outer = Fleet("outer")
    without_tasks = lambda: mcp.Client(server_for(client, USER), mode="legacy")  # noqa: E731
    await asyncio.to_thread(outer.mount, without_tasks, trust_errors=True)
    async with outer.testing() as front:
        turns = [await front.run([call("pay", amount=amount)], **where()) for amount in (5, 500, 13)]
    assert ([turn.results[0].status for turn in turns], effects) == (["succeeded", "unknown", "unknown"], [5, 13])


async def test_the_command_serves_over_stdio_and_remembers_across_restarts(tmp_path):
    (tmp_path / "served.py").write_text(APP)
    arguments = ["mcp", "--app", "served:fleet", "--tenant", "acme", "--actor", "u-7", "--role", "verified"]
    server = mcp.StdioServerParameters(
        command=COMMAND[0], args=[*COMMAND[1:], *arguments], cwd=tmp_path, env=environment()
    )
    faults = []

    async def hear(message):
        faults.append(message)

    for _ in range(2):
        async with mcp.Client(server, message_handler=hear) as host:
            result = await host.call_tool("pay", {"amount": 5}, meta={"toolfleet/turn": "k"})
            assert result.structured_content == {"by": "u-7"}
    assert ((tmp_path / "paid").read_text(), faults) == ("5,", [])


async def test_a_task_outlives_the_command(tmp_path):
    (tmp_path / "served.py").write_text(APP)
    arguments = [*COMMAND[1:], "mcp", "--app", "served:fleet", "--tenant", "acme", "--actor", "u-7"]
    server = mcp.StdioServerParameters(command=COMMAND[0], args=arguments, cwd=tmp_path, env=environment())
    async with task_host(server) as host:
        task = await start(host, "wipe")
    async with task_host(server) as host:
        waiting = await ask(host, "get", task["taskId"])
        assert (waiting["status"], waiting["ttlMs"], task["ttlMs"]) == ("working", None, None)
        await ask(host, "cancel", task["taskId"])
        assert (await ended(host, task["taskId"]))["status"] == "cancelled"


def test_a_signal_ends_the_command_once_the_running_write_has_ended(tmp_path):
    app = ["--app", "tests.apps.counter:fleet"]
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "write", "arguments": {"name": "a", "until": "gate"}}},
    ]
    command, pipe = [*COMMAND, "mcp", *app, "--tenant", "t", "--actor", "u"], subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, env=environment(FOLDER=tmp_path), stdin=pipe, stdout=pipe) as server:
        server.stdin.write(b"".join(json.dumps({"jsonrpc": "2.0"} | each).encode() + b"\n" for each in messages))
        server.stdin.flush()
        wait_until(lambda: entries(tmp_path), 60, "the write to start")
        server.terminate()
        (tmp_path / "gate").touch()
        assert server.wait(60) == 130
    assert json.loads(toolfleet("calls", *app, "--json", cwd=tmp_path).stdout)["state"] == "succeeded"


def test_the_command_says_what_is_missing():
    done = toolfleet("mcp", "--app", "x:fleet", "--tenant", "", "--actor", "u")
    assert done.returncode == 2 and "needs --tenant and --actor" in done.stderr
    code = "import sys; sys.modules['mcp'] = None; from toolfleet_workers.cli import main; main()"
    command = [sys.executable, "-c", code, "mcp", "--app", "x:fleet", "--tenant", "t", "--actor", "u"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2 and 'pip install ".[mcp]"' in done.stderr
