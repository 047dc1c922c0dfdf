"""How long a stopping worker waits, and what is said when its supervisor would not wait as long."""

import json
import threading
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from tests.support.servers import wait_until
from tests.support.turns import USER, call, submit
from toolfleet_workers import Batch, BatchItem, Context, Limit
from toolfleet_workers.draining import Drain, longest_attempt, needs
from toolfleet_workers.execution import batches, isolation
from toolfleet_workers.settings import Settings

APP = """
import os
from toolfleet_workers import Fleet

fleet = Fleet(os.environ["FLEET"])
fleet.tool(name="quick", description="Pay.")(lambda: None)
fleet.tool(name="export", description="Export.", queue="reports", timeout=900)(lambda: None)
"""


class Item(BaseModel):
    n: int


def nothing():
    """Do nothing."""


def with_hooks(tool, *names):
    for name in names:
        getattr(tool, name)(lambda ctx, args: True)
    return tool


def waited(tool, claimed_at=0, **settings):
    """Seconds from the signal until a worker gives up on a handler that never exits."""
    drain = Drain(Settings(**settings), ["default"], began_at=0)
    claim = SimpleNamespace(tool=tool, made_at=claimed_at, calls=[None])
    return next(now for now in range(10_000) if drain.is_over([claim], now))


def test_the_wait_follows_the_calls_that_run_unless_it_is_set(fleet):
    tool = with_hooks(fleet.tool(timeout=600)(nothing), "check", "read_back")
    assert waited(tool) == pytest.approx(600 + 2 * 10 + 15, abs=1)
    assert waited(tool, claimed_at=-500) == pytest.approx(135, abs=1)
    assert waited(tool, claimed_at=-5000) == 45
    assert waited(tool, kill_after_seconds={"default": 130}) == 100
    assert [waited(tool, grace_seconds=seconds) for seconds in (0, 5, 2000)] == [0, 5, 2000]


def test_an_attempt_includes_its_hooks_and_waits(fleet):
    def batch(ctx: Context, items: list[BatchItem[Item]]):
        """Do many."""

    def pages():
        """List."""
        yield []

    plain, settings = fleet.tool(nothing), Settings()
    for tool, seconds in (
        (plain, 30),
        (with_hooks(fleet.tool(name="approved", approval=True)(nothing), "authorize", "check", "read_back"), 60),
        (with_hooks(fleet.bulk(plain)(pages), "preview"), 310),
        (with_hooks(fleet.tool(batch=Batch(batches.HOOKS_AT_ONCE + 1))(batch), "check"), 50),
        (fleet.tool(name="apart", isolation="process")(nothing), 30 + isolation.START_SECONDS),
        (fleet.tool(name="paced", limits=[Limit("slow", rate="1/s")])(nothing), 36),
    ):
        assert longest_attempt(tool, settings) == seconds, tool
    assert [(need.tool, need.seconds) for need in needs(fleet.tools.values(), settings)] == [("pages", 355)]


def test_an_embedded_worker_waits_for_a_call_and_its_read_back(fleet, tmp_path, monkeypatch):
    entered, asked, is_over = threading.Event(), [], Drain.is_over

    def five_minutes_on(drain, claims, now):
        asked.append(now)
        return is_over(drain, claims, now + 300)

    monkeypatch.setattr(Drain, "is_over", five_minutes_on)

    def keep_the_worker_waiting():
        count = len(asked)
        wait_until(lambda: len(asked) > count + 10)

    @fleet.tool(timeout=600)
    def pay():
        """Pay."""
        entered.set()
        keep_the_worker_waiting()

    @pay.read_back
    def find(ctx, args):
        keep_the_worker_waiting()
        return "receipt"

    with fleet.embedded(tmp_path / "ledger.db") as client:
        handle = submit(client, call("pay"))
        assert entered.wait(30)
    with fleet.embedded(tmp_path / "ledger.db") as client:
        (result,) = client.attach(actor=USER, conversation=handle.conversation, turn=handle.turn).result(30).results
    assert (result.status, result.attempts) == ("succeeded", 1)


def test_doctor_the_migration_and_the_worker_tell_of_a_supervisor_that_waits_too_little(deploy, tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    fleet = deploy("shop:fleet")

    def diagnose(**variables):
        done = fleet.cli("doctor", "--json", **variables)
        (finding,) = [each for each in map(json.loads, done.stdout.splitlines()) if each["check"] == "stopping"]
        return done.returncode, finding["verdict"], finding["found"]

    assert diagnose() == (0, "ok", "A worker may need up to 75 s on default, 945 s on reports.")
    enough, short = (json.dumps({"default": 75, "reports": seconds}) for seconds in (945, 944))
    assert diagnose(TOOLFLEET_KILL_AFTER_SECONDS=enough)[:2] == (0, "ok")
    assert diagnose(TOOLFLEET_KILL_AFTER_SECONDS=short)[:2] == (6, "fail")
    assert diagnose(TOOLFLEET_KILL_AFTER_SECONDS=75, TOOLFLEET_GRACE_SECONDS=45)[:2] == (0, "warn")
    assert fleet.cli("migrate", TOOLFLEET_KILL_AFTER_SECONDS=enough).returncode == 0
    refused = fleet.cli("migrate", TOOLFLEET_KILL_AFTER_SECONDS=short)
    assert refused.returncode == 2 and "queues.reports.graceSeconds to 915" in refused.stderr
    for queue in ("default", "reports"):
        told = "may need 945 s for export" in fleet.worker("-Q", queue, TOOLFLEET_KILL_AFTER_SECONDS=short).output()
        assert told == (queue == "reports")
