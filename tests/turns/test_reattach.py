"""Finding a turn again, and hearing of results without waiting for them."""

import asyncio
import contextlib

import pytest

from tests.support.turns import BOSS, COLLEAGUE, STRANGER, USER, call, one, run, statuses, submit, where
from toolfleet_contracts import Call, FleetError, NotFound


@pytest.fixture
def entered(fleet):
    entered = []
    fleet.add_tool(name="act", description="Act.", schema={}, handler=lambda ctx, args: entered.append(1) or args)
    fleet.add_tool(name="ask", description="Ask.", schema={}, handler=lambda ctx, args: "asked", approval=True)
    return entered


def test_a_turn_is_found_again_after_a_restart(fleet, database_url, entered):
    with fleet.testing(database_url=database_url) as client:
        first = run(client, Call("act", {"n": 1}, id="a"), Call("ask", id="b"), turn="m-1")
    with fleet.testing(database_url=database_url) as client:
        handle = client.attach(actor=USER, conversation="c", turn="m-1")
        assert handle.result(30).results == first.results
        client.approve(handle.refs[1], approver=BOSS)
        assert client.call(handle.refs[1], actor=USER, until="decided", timeout=30).result.output == "asked"
        assert [message["tool_call_id"] for message in handle.result(30).messages("openai-chat")] == ["a", "b"]
    assert entered == [1]


@pytest.mark.parametrize("other", [COLLEAGUE, STRANGER])
def test_nobody_else_can_see_a_turn_or_its_calls(start, entered, other):
    client = start()
    ref = one(client, call("act"), turn=1).ref
    with pytest.raises(NotFound):
        client.attach(actor=other, conversation="c", turn=1)
    with pytest.raises(NotFound):
        client.call(ref, actor=other)


@pytest.mark.parametrize("ref", ["nonsense", "0" * 32 + "-0", "' OR 1=1 --"])
def test_a_ref_that_names_nothing_is_not_found(start, ref):
    client = start()
    with pytest.raises(NotFound):
        client.call(ref, actor=USER)
    with pytest.raises(NotFound):
        client.approve(ref, approver=BOSS)


def test_a_reply_queue_gets_each_result_until_it_has_been_dealt_with(start, entered):
    client = start(lease_seconds=1)
    handle = submit(client, call("act"), call("ask"), reply_queue="agents")
    with contextlib.closing(client.results("agents")) as results:
        dropped = next(results)  # the orchestrator dies before it asks for the next
    seen = set()
    with contextlib.closing(client.results("agents")) as results:
        for settled in results:
            seen.add((settled.ref, settled.result.status.value))
            if settled.result.status == "pending_approval":
                client.approve(settled.ref, approver=BOSS)
            if len(seen) == 3:
                break
    assert seen == {(handle.refs[0], "succeeded"), (handle.refs[1], "pending_approval"), (handle.refs[1], "succeeded")}
    assert (dropped.conversation, dropped.turn) == (handle.conversation, handle.turn)


async def test_the_async_client_has_the_same_calls(fleet, entered):
    async with fleet.testing() as client:
        assert len(await client.tools(USER, format="anthropic")) == 2
        turns = await asyncio.gather(*(client.run([call("act", n=n)], **where()) for n in range(50)))
        assert [turn.results[0].output for turn in turns] == [{"n": n} for n in range(50)]
        handle = await client.submit([call("ask")], **where())
        await handle.cancel()
        assert statuses(await handle.result(30)) == ["cancelled"]
    with pytest.raises(FleetError, match="closed"):
        await client.tools(USER)


def test_testing_ignores_the_environment_and_embedded_keeps_its_ledger(fleet, entered, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        with fleet.embedded() as client:
            run(client, call("act"), turn=1)
    assert (tmp_path / ".toolfleet" / f"{fleet.name}.db").stat().st_mode & 0o077 == 0
    monkeypatch.setenv("TOOLFLEET_DATABASE_URL", f"sqlite:///{tmp_path}/.toolfleet/{fleet.name}.db")
    monkeypatch.setenv("TOOLFLEET_LEASE_SECONDS", "nonsense")
    with fleet.testing() as client:
        assert not run(client, call("act"), turn=1).replayed
    assert entered == [1, 1]
