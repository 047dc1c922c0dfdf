"""A limit together with a resource, a lock or many duplicates. What is free must never stay unused."""

import asyncio

import psycopg
import pytest

from tests.support.servers import wait_until
from tests.support.turns import BOSS, COLLEAGUE, STRANGER, USER, call, one, statuses, submit
from toolfleet_workers import Limit
from toolfleet_workers.scheduling import transaction
from toolfleet_workers.scheduling.limits import waiting


class Shop:
    def __init__(self):
        self.entered, self.open = [], False

    async def act(self, n: int, order: str = "", wait: bool = False):
        """Act."""
        self.entered.append(n)
        while wait and not self.open:
            await asyncio.sleep(0.01)


@pytest.fixture
def shop(monkeypatch):
    """The timers that cover a missed wake-up are too far off to hide one."""
    monkeypatch.setattr(waiting, "_LINE_RECHECK", 600)
    monkeypatch.setattr(waiting, "_BACKLOG_RECHECK", 600)
    shop = Shop()
    yield shop
    shop.open = True


@pytest.mark.parametrize("per", [(), "tenant"])
def test_calls_that_wait_for_a_resource_leave_a_free_slot_to_others(start, fleet, shop, per):
    fleet.tool(resource="{order}", limits=[Limit("api", concurrency=2, per=per)])(shop.act)
    client = start()
    holder = submit(client, call("act", n=0, order="hot", wait=True))
    wait_until(lambda: shop.entered)
    behind = [submit(client, call("act", n=n, order="hot")) for n in range(1, 30)]
    assert one(client, call("act", n=99, order="cold"), timeout=20).ok
    shop.open = True
    assert all(handle.result(30).results[0].ok for handle in [holder, *behind])


def test_a_slot_that_a_rate_leaves_unused_goes_to_the_next_call(start, fleet, shop):
    fleet.tool(limits=[Limit("api", concurrency=1), Limit("each", rate="1/h", per="actor")])(shop.act)
    client = start()
    submit(client, call("act", n=0, wait=True))
    wait_until(lambda: shop.entered)
    submit(client, call("act", n=1))
    other = submit(client, call("act", n=2), actor=STRANGER)
    shop.open = True
    assert statuses(other.result(20)) == ["succeeded"]


def test_one_actors_rate_does_not_keep_a_free_resource_from_another(start, fleet, shop):
    fleet.tool(resource="{order}", limits=[Limit("each", rate="1/h", per="actor")])(shop.act)
    client = start()
    submit(client, call("act", n=0, order="a", wait=True))
    wait_until(lambda: shop.entered)
    for n in range(1, 20):
        submit(client, call("act", n=n, order="a"))
    other = submit(client, call("act", n=99, order="a"), actor=COLLEAGUE)
    shop.open = True
    assert (statuses(other.result(20)), shop.entered) == (["succeeded"], [0, 99])


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("limit", [Limit("host", rate="1/s", per="{order}"), Limit("all", concurrency=2)])
def test_a_turn_that_is_locked_from_outside_keeps_no_limit_from_others(start, fleet, shop, database_url, limit):
    fleet.tool(effect="read", limits=[limit])(shop.act)
    client = start()
    locked = submit(client, *[call("act", n=n, wait=True) for n in range(6)])
    wait_until(lambda: shop.entered)
    with psycopg.connect(database_url) as outside:
        outside.execute("SELECT 1 FROM toolfleet_turns WHERE fleet = %s FOR UPDATE", [fleet.name])
        shop.open = True
        assert one(client, call("act", n=99), actor=STRANGER, timeout=20).ok
    assert statuses(locked.result(30)) == ["succeeded"] * 6


def test_duplicates_end_with_their_original_however_many_wait(start, fleet, shop, monkeypatch):
    monkeypatch.setattr(transaction, "_DUPLICATES_WOKEN", 3)
    fleet.tool(key="{n}", approval=True)(shop.act)
    client = start()
    first = submit(client, call("act", n=1))
    first.result(30)
    repeats = [submit(client, call("act", n=1)) for _ in range(20)]
    assert all(statuses(repeat.result(30)) == ["pending_approval"] for repeat in repeats)
    client.approve(first.refs[0], approver=BOSS)
    wait_until(lambda: all(client.call(each.refs[0], actor=USER).state == "succeeded" for each in repeats))
    assert shop.entered == [1]
