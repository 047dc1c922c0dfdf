"""Async tools that keep up may run more calls at once than the worker has slots."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from tests.support.servers import wait_until
from tests.support.turns import STRANGER, call, one, run, submit
from toolfleet_workers import ToolError
from toolfleet_workers.scheduling import load
from toolfleet_workers.scheduling.extra_slots import ExtraSlots
from toolfleet_workers.settings import Settings


@pytest.fixture
def gate(fleet):
    """Its tools wait for it if they are told to. Their long timeouts make what they earn last."""
    gate = SimpleNamespace(open=threading.Event(), inside=[])

    @fleet.tool(description="Wait.", effect="read", timeout=3000)
    async def waits(held: bool = False, fails: bool = False, note: str = ""):
        gate.inside += [held] * held
        while held and not gate.open.is_set():
            await asyncio.sleep(0.05)
        if fails:
            raise ToolError("NO", "No.")

    @fleet.tool(description="Block.", effect="read", timeout=3000)
    def blocks(held: bool = False, fails: bool = False, note: str = ""):
        gate.inside += [held] * held
        assert not held or gate.open.wait(60)

    fleet.tool(name="other", description="Other.", effect="read")(lambda: "ran")
    return gate


@pytest.mark.parametrize(
    ("tool", "history", "note", "at_once"),
    [
        ("waits", [], "", 9),
        ("waits", [{}], "", 19),
        ("waits", [{}] * 20, "", 39),
        ("waits", [{"fails": True}] * 20, "", 9),
        ("waits", [{}] * 20, "x" * 1000, 14),
        ("blocks", [{}] * 20, "", 9),
    ],
    ids=["new", "one success", "many", "failures", "large arguments", "sync"],
)
def test_extra_slots_are_earned_and_bounded(fleet, gate, monkeypatch, tool, history, note, at_once):
    monkeypatch.setattr(load, "MOST_BYTES", 5000)
    with fleet.testing(concurrency=10, extra_concurrency=30) as client:
        if history:
            run(client, *(call(tool, **arguments) for arguments in history))
        handle = submit(client, *[call(tool, held=True, note=note)] * 60)
        try:
            wait_until(lambda: len(gate.inside) >= at_once)
            assert one(client, call("other"), actor=STRANGER).output == "ran"  # the reserved slot is still free
            assert len(gate.inside) == at_once
        finally:
            gate.open.set()
        assert all(result.ok for result in handle.result().results)


def test_a_tool_earns_what_it_finishes_in_a_tenth_of_its_timeout_and_loses_it_when_it_stalls(fleet, gate):
    extra = ExtraSlots(fleet.registry, 2000)
    for second in range(1, 1001):
        extra.succeeded("waits", second - 1, 10, second)
    assert 270 <= extra.earned(1000)["waits"][0] <= 300
    assert extra.earned(1200)["waits"][0] <= 110
    assert extra.earned(1301) == {}


def test_a_concurrency_that_is_given_is_the_whole_bound(monkeypatch):
    assert (Settings().extra_slots, Settings(concurrency=100).extra_slots) == (2000, 0)
    monkeypatch.setenv("TOOLFLEET_CONCURRENCY", "5")
    assert Settings().extra_slots == 0
