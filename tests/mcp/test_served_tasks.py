"""What a host learns of a call before it has ended: its progress, and its task."""

import asyncio
import threading
from datetime import datetime
from types import SimpleNamespace

import mcp
import pytest

from tests.adapters.approving import approve_next
from tests.mcp.hosts import TASKS, ask, ended, start, task_host
from tests.support.turns import BOSS, COLLEAGUE, STRANGER, USER, call, where
from toolfleet_contracts import FleetUnavailable
from toolfleet_producers import AsyncHandle
from toolfleet_workers import Context, Deferred, Fleet
from toolfleet_workers.mcp.serving import server_for

#: The SDK sends no token of its own to a server in the same process.
TOKEN = {"progress_token": "p"}


@pytest.fixture
def shop():
    return SimpleNamespace(paid=[], tokens=[], heard=threading.Event())


@pytest.fixture
async def client(fleet, shop):
    @fleet.tool(approval=True)
    def pay(ctx: Context, amount: int):
        """Pay."""
        shop.paid.append(amount)
        ctx.progress(1, 1, "Paid")
        if amount == 13:
            raise ConnectionError
        return {"paid": amount, "fee": None}

    @fleet.tool()
    def ship(ctx: Context, stoppable: bool = False):
        """Ship."""
        shop.tokens.append(ctx.completion_token)
        raise Deferred(note="The carrier is booking it.")

    ship.cancel(lambda ctx, args, job: args.stoppable)

    @fleet.tool()
    async def count(ctx: Context):
        """Count."""
        ctx.progress(2, 5, "Two")
        await asyncio.to_thread(shop.heard.wait, 60)
        for done in (2, 1, 5):
            ctx.progress(done, 5)
            await asyncio.sleep(0.3)  # so that each value is stored
        return "counted"

    @fleet.tool(effect="read")
    def look():
        """Look."""
        return "seen"

    async with fleet.testing(max_shown_bytes=1000) as client:
        yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_progress_arrives_while_the_call_runs_and_only_increases(client, shop, mode):
    seen = []

    async def hear(*progress):
        seen.append(progress)
        shop.heard.set()

    async with mcp.Client(server_for(client, USER), mode=mode) as host:
        result = await host.call_tool("count", progress_callback=hear, meta=TOKEN)
    assert (result.content[0].text, seen) == ("counted", [(2, 5, "Two"), (5, 5, None)])


async def test_progress_goes_on_after_an_approval_and_a_wait_for_one_still_ends(client):
    seen = []

    async def hear(*progress):
        seen.append(progress)

    async with mcp.Client(server_for(client, USER, approval_wait=60)) as host:
        asking = host.call_tool("pay", {"amount": 5}, progress_callback=hear, meta=TOKEN)
        result, _ = await asyncio.gather(asking, approve_next(client))
    assert (result.structured_content["paid"], seen) == (5, [(1, 1, "Paid")])
    async with mcp.Client(server_for(client, USER, approval_wait=0.05)) as host:
        result = await host.call_tool("pay", {"amount": 6}, progress_callback=hear, meta=TOKEN)
    assert result.structured_content["status"] == "pending_approval"


async def test_a_call_without_a_progress_token_asks_for_no_events(client, monkeypatch):
    monkeypatch.delattr(AsyncHandle, "events")
    async with task_host(server_for(client, USER)) as host:
        assert (await host.call_tool("look")).content[0].text == "seen"


async def test_another_server_tells_how_an_approval_ended(client, shop):
    async with task_host(server_for(client, USER)) as host:
        assert host.server_capabilities.extensions == {TASKS: {}}
        tasks = [await start(host, "pay", amount=amount) for amount in (5, 6, 13)]
    assert "approval" in tasks[0]["statusMessage"] and tasks[0]["ttlMs"] is None and tasks[0]["pollIntervalMs"] > 0
    approved, denied, lost = (task["taskId"] for task in tasks)
    async with task_host(server_for(client, USER)) as host:
        waiting = await ask(host, "get", approved)
        assert (waiting["status"], waiting["resultType"], waiting["ttlMs"]) == ("working", "complete", None)
        assert waiting["createdAt"] == tasks[0]["createdAt"] and "result" not in waiting
        assert datetime.fromisoformat(waiting["lastUpdatedAt"]) >= datetime.fromisoformat(waiting["createdAt"])
        assert (await ask(host, "update", approved, inputResponses={"yes": {}}))["resultType"] == "complete"
        assert shop.paid == []
        await client.deny(denied, approver=BOSS, reason="Too much.")
        for ref in (approved, lost):
            await client.approve(ref, approver=BOSS)
        done, refused, unknown = [await ended(host, ref) for ref in (approved, denied, lost)]
    assert {done["status"], refused["status"], unknown["status"]} == {"completed"}
    assert (done["result"]["isError"], done["result"]["structuredContent"]) == (False, {"paid": 5, "fee": None})
    assert refused["result"]["isError"] and "Too much." in refused["statusMessage"]
    assert unknown["result"]["isError"] and unknown["result"]["structuredContent"]["status"] == "unknown"


async def test_only_a_cancel_that_stops_the_call_makes_its_task_cancelled(client, shop):
    async with task_host(server_for(client, USER)) as host:
        tasks = [await start(host, "ship"), await start(host, "ship", stoppable=True)]
        going, stopped, unapproved = (task["taskId"] for task in [*tasks, await start(host, "pay", amount=5)])
        for ref in (going, stopped, unapproved):
            assert (await ask(host, "cancel", ref)).keys() <= {"resultType", "_meta"}
        assert [(await ended(host, ref))["status"] for ref in (stopped, unapproved)] == ["cancelled"] * 2
        await client.call(going, actor=USER, until="ready")
        task = await ask(host, "get", going)
        assert (task["status"], task["statusMessage"]) == ("working", "The carrier is booking it.")
        await client.complete(shop.tokens[0], "x" * 5000)
        await ask(host, "cancel", going)
        result = (await ended(host, going))["result"]
    assert result["structuredContent"]["status"] == "succeeded" and len(result["content"][0]["text"]) < 2000


async def test_a_task_exists_only_for_its_actor_and_its_conversation(client):
    async with task_host(server_for(client, USER)) as host:
        ref = (await start(host, "pay", amount=5))["taskId"]
    (elsewhere,) = (await client.submit([call("pay", amount=6)], **where())).refs
    cases = [(COLLEAGUE, ref), (STRANGER, ref), (USER, elsewhere), (USER, "nonsense"), (USER, "x" * 999), (USER, "")]
    for actor, task_id in cases:
        async with task_host(server_for(client, actor)) as host:
            for verb in ("get", "cancel", "update"):
                with pytest.raises(mcp.MCPError, match="no such task") as raised:
                    await ask(host, verb, task_id)
                assert raised.value.code == -32602
    assert len(await client.approvals(BOSS)) == 2


async def test_a_fleet_that_does_not_answer_has_not_forgotten_the_task(client, monkeypatch):
    async def unavailable(*args, **kwargs):
        raise FleetUnavailable("redis://inside")

    async with task_host(server_for(client, USER)) as host:
        ref = (await start(host, "ship"))["taskId"]
        monkeypatch.setattr(client, "call", unavailable)
        with pytest.raises(mcp.MCPError, match="Ask again") as raised:
            await ask(host, "get", ref)
        assert raised.value.code == -32603
        assert (await host.call_tool("pay", {"amount": 5})).structured_content["status"] == "pending_approval"


@pytest.mark.parametrize("options", [{}, {"mode": "legacy", "extensions": [mcp.client.extension.advertise(TASKS)]}])
async def test_a_host_that_cannot_take_tasks_gets_none(client, options):
    async with mcp.Client(server_for(client, USER), **options) as host:
        result = await host.call_tool("ship")
        assert result.structured_content["status"] == "pending"
        with pytest.raises(mcp.MCPError) as raised:
            await ask(host, "get", result.meta["toolfleet/ref"])
    assert raised.value.code == -32021


async def test_a_fleet_that_mounts_a_fleet_gets_its_progress_and_its_cancels_and_its_doubts(client, shop):
    outer = Fleet("outer")
    await asyncio.to_thread(outer.mount, server_for(client, USER), trust_errors=True)
    async with outer.testing() as front:
        counting = await front.submit([call("count")], **where())
        async for event in counting.events(timeout=60):
            if event.progress and event.progress.message == "Two":
                shop.heard.set()
        assert shop.heard.is_set()

        shipping = await front.submit([call("ship", stoppable=True)], **where())
        assert (await shipping.result(60)).results[0].message.endswith("progress. The carrier is booking it.")
        await shipping.cancel()
        (result,) = (await shipping.result(60, until="decided")).results
        assert result.status in ("cancelled", "failed")  # failed, if the inner hook ended after the last look
        assert (await client.call((await front.call(result.ref, actor=USER)).job, actor=USER)).state == "cancelled"

        paying = await front.submit([call("pay", amount=13)], **where())
        await approve_next(client)
        assert (await paying.result(60, until="decided")).results[0].status == "unknown"
