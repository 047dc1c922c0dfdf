import os
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
import uvicorn
from mcp import types
from mcp.server import Server

from tests.support.servers import wait_until
from tests.support.turns import BOSS, USER, call, one, submit
from toolfleet_contracts import ConfigurationError


@pytest.fixture
def notes(tmp_path):
    return [sys.executable, Path(__file__).with_name("notes_server.py"), tmp_path / "entries"]


def entries(notes):
    return notes[-1].read_text().splitlines() if notes[-1].exists() else []


def gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def test_mounted_tools_get_the_fleets_checks_approval_dedupe_and_audit(fleet, notes):
    own = {"notes.add": {"key": "{title}", "approval": lambda args: args["title"] == "big"}, "die": {"roles": {"ops"}}}
    mounted = fleet.mount(notes, prefix="n_", tools=own)
    mounted["notes.add"].authorize(lambda ctx, args: args["title"] != "theirs")
    with fleet.testing() as client:
        assert {spec.name: spec.effect for spec in client.specs(USER)} == dict.fromkeys(
            ["n_notes_add", "n_pid", "n_fail", "n_picture"], "write"
        )
        first, again, wrong, theirs, big = (
            one(client, call("n_notes_add", title=t)) for t in ("a", "a", 1, "theirs", "big")
        )
        assert (first.output, again.duplicate) == ({"added": "a"}, True)
        assert [wrong.code, theirs.code, big.code] == ["INVALID_ARGUMENTS", "FORBIDDEN", "APPROVAL_PENDING"]
        assert entries(notes) == ["add a"]
        client.approve(big.ref, approver=BOSS)
        assert client.call(big.ref, actor=USER, until="decided").result.ok
        assert one(client, call("n_fail")).status == "unknown"
        assert entries(notes) == ["add a", "add big", "fail"]
        picture = one(client, call("n_picture"))
        assert [image.data for image in picture.images] == [b"png"] and "left out" in picture.output[2]
        pid = int(one(client, call("n_pid")).output)
    assert gone(pid)


def test_a_server_that_dies_is_started_again_and_only_a_write_in_flight_is_unknown(fleet, notes):
    fleet.mount(notes, trust_errors=True, tools={"pid": {"effect": "read"}})
    with fleet.testing() as client:
        failed = one(client, call("fail"))
        assert failed.status == "failed" and "The shelf is full." in failed.message
        assert one(client, call("die")).status == "unknown"
        pid = int(one(client, call("pid")).output)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: gone(pid), 30, "the server to end")
        assert one(client, call("notes_add", title="a")).ok
    assert entries(notes) == ["fail", "die", "add a"]


def paged_server(seen):
    async def list_tools(ctx, params):
        last = bool(params and params.cursor)
        tool = types.Tool(name="second" if last else "first", input_schema={"type": "object"})
        tool.description, tool.output_schema = "A tool." if last else None, {"type": "object", "required": ["absent"]}
        return types.ListToolsResult(tools=[tool], next_cursor=None if last else "more")

    async def call_tool(ctx, params):
        seen.append(ctx.meta["toolfleet/turn"])
        return types.CallToolResult(content=[types.TextContent(text="done")], is_error=params.name == "first")

    return Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)


async def test_every_page_is_mounted_and_output_that_breaks_its_schema_is_still_a_success(fleet):
    seen = []
    fleet.mount(paged_server(seen), tools={"first": {"description": "Mine.", "effect": "read"}})
    for _ in range(2):
        with fleet.testing() as client:
            failed, done = one(client, call("first")), one(client, call("second"))
            assert (failed.status, failed.message, done.output) == ("failed", "done", "done")
    assert len(set(seen)) == 4


def test_a_server_is_mounted_by_its_url_and_a_write_fails_cleanly_while_it_is_away(fleet):
    seen = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        web = uvicorn.Server(uvicorn.Config(paged_server(seen).streamable_http_app(), log_config=None, ws="none"))
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread.start()
        wait_until(lambda: web.started, 30, "the server to start")
        fleet.mount(url, only=["second"], retries=1)
        with fleet.testing() as client:
            assert one(client, call("second")).output == "done"
            web.should_exit = True
            thread.join()
            away = one(client, call("second"))
    assert (away.status, away.code, len(seen)) == ("failed", "RETRIES_EXHAUSTED", 1)


def test_mistakes_are_found_when_mounting(fleet, tmp_path):
    server = paged_server([])
    with pytest.raises(ValueError, match=r"no tool 'secnod'. It has: first, second"):
        fleet.mount(server, tools={"secnod": {"approval": True}})
    with pytest.raises(ValueError, match="timeout"):
        fleet.mount(server, timeout=0)
    with pytest.raises(ValueError, match="a command as a list"):
        fleet.mount("python server.py")
    with pytest.raises(ConfigurationError, match="Cannot list the MCP server's tools"):
        fleet.mount([tmp_path / "absent"])
    assert fleet.tools == {}


def test_a_real_worker_shares_one_server_between_calls_and_ends_it(deploy):
    deployment = deploy("tests.mcp.mounting_app:fleet")
    worker, client = deployment.worker(), deployment.client()
    handles = [submit(client, call("pid"), conversation=n) for n in range(10)]
    (pid,) = {int(handle.result(60).results[0].output) for handle in handles}
    assert worker.terminate() == 0
    wait_until(lambda: gone(pid), 30, "the server to end")


def test_a_write_is_not_in_doubt_while_its_server_is_still_starting(fleet, notes, tmp_path):
    gate = tmp_path / "may-start"
    gate.touch()
    slow = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done; exec "$@"', gate, *notes]
    fleet.mount(slow, tools={"notes.add": {"timeout": 0.2, "retries": 1}})
    gate.unlink()
    with fleet.testing() as client:
        result = one(client, call("notes_add", title="a"))
        assert (result.status, result.code, result.attempts) == ("failed", "RETRIES_EXHAUSTED", 2)
        gate.touch()
        assert one(client, call("pid")).ok
    assert entries(notes) == []
