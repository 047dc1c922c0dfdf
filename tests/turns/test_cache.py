"""Identical reads share a result."""

import asyncio
import time

import pytest
from pydantic import BaseModel, SecretStr

from tests.support.servers import wait_until
from tests.support.turns import COLLEAGUE, USER, call, one, run, statuses, submit
from toolfleet_workers import Batch, BatchItem, Context, Limit, ToolError


class Shop:
    def __init__(self, fleet):
        self.fleet, self.stock, self.reads, self.open, self.banned = fleet, {}, [], True, False
        fleet.tool(resource="{sku}")(self.put)
        fleet.tool(name="put_anywhere")(self.put)

    def cached(self, **options):
        tool = self.fleet.tool(**{"effect": "read", "cache": 60, "resource": "{sku}"} | options)(self.get)
        tool.authorize(lambda ctx, args: not self.banned)

    async def get(self, sku: str, size: int = 0):
        """Get."""
        found = self.stock.get(sku, 0)
        self.reads.append(sku)
        while not self.open:
            await asyncio.sleep(0.01)
        if sku == "broken":
            raise ToolError("BROKEN", "No.")
        return list(range(size)) if size else found

    async def put(self, sku: str, count: int):
        """Put."""
        self.stock[sku] = count


@pytest.fixture
def shop(fleet):
    shop = Shop(fleet)
    yield shop
    shop.open = True


def seen(result):
    return result.output, result.cached


def test_only_identical_calls_of_one_actor_share_and_authorize_still_runs(start, shop):
    shop.cached()
    client, get = start(), call("get", sku="a")
    first, second = one(client, get), one(client, call("get", size=0, sku="a"), conversation="other")
    assert (seen(first), seen(second), "identical call" in second.text()) == ((0, False), (0, True), True)
    others = [{"actor": COLLEAGUE}, {"actor": USER.model_copy(update={"roles": frozenset()})}, {"metadata": {"a": 1}}]
    assert not any(one(client, get, **options).cached for options in others)
    assert not one(client, call("get", sku="b")).cached
    shop.banned = True
    assert one(client, get).code == "FORBIDDEN"


def test_a_result_expires(start, shop):
    shop.cached(cache=0.05)
    client = start()
    one(client, call("get", sku="a"))
    time.sleep(0.06)
    assert not one(client, call("get", sku="a")).cached


def test_calls_in_flight_share_one_attempt_and_need_no_place_under_a_limit(start, shop):
    shop.cached(limits=[Limit("slow", rate="1/h")])
    client, shop.open = start(), False
    handles = [submit(client, *[call("get", sku="a")] * 30) for _ in range(8)]
    submit(client, call("get", sku="blocked"))
    shop.open = True
    results = [result for handle in handles for result in handle.result(30).results]
    assert (sum(result.cached for result in results), shop.reads) == (239, ["a"])


def test_a_write_ends_the_results_that_it_may_have_outdated(start, shop):
    shop.cached()
    shop.cached(name="get_anywhere", resource=None)
    client, reads = start(), [call("get", sku="a"), call("get", sku="b"), call("get_anywhere", sku="a")]

    def cached_after(write, actor):
        run(client, *reads)
        assert one(client, write, actor=actor).ok
        return [result.cached for result in run(client, *reads).results]

    assert cached_after(call("put", sku="a", count=1), COLLEAGUE) == [False, True, True]
    assert cached_after(call("put", sku="a", count=2), USER) == [False, True, False]
    assert cached_after(call("put_anywhere", sku="a", count=3), USER) == [False, False, False]


def test_a_read_behind_a_write_in_its_turn_sees_that_write(start, shop):
    shop.cached()
    client, get = start(), call("get", sku="a")
    one(client, get)
    turn = run(client, get, call("put", sku="a", count=5), get, get)
    assert list(map(seen, turn.results)) == [(0, True), (None, False), (5, False), (5, True)]


def test_a_result_that_a_write_has_overtaken_is_not_shared(start, shop):
    shop.cached()
    client, shop.open = start(), False
    slow = submit(client, call("get", sku="a"))
    wait_until(lambda: shop.reads)
    one(client, call("put", sku="a", count=5), actor=COLLEAGUE)
    later = submit(client, call("get", sku="a"))
    shop.open = True
    assert [seen(handle.result(30).results[0]) for handle in (slow, later)] == [(0, False), (5, False)]
    assert seen(one(client, call("get", sku="a"))) == (5, True)


def test_neither_a_cancellation_nor_a_failure_is_shared(start, shop):
    shop.cached()
    client, shop.open = start(), False
    leader, follower, leaving = (submit(client, call("get", sku="a")) for _ in range(3))
    failing = submit(client, *[call("get", sku="broken")] * 3)
    for handle in (leaving, leader):
        handle.cancel()
        assert statuses(handle.result(30)) == ["cancelled"]
    shop.open = True
    assert seen(follower.result(30).results[0]) == (0, False)
    assert (statuses(failing.result(30)), shop.reads.count("broken")) == (["failed"] * 3, 3)


def test_a_shared_result_has_its_whole_output(start, shop):
    shop.cached()
    client = start(max_shown_bytes=256)
    first, second = (one(client, call("get", sku="a", size=500)) for _ in range(2))
    assert (second.cached, second.truncated, second.message) == (True, True, first.message)
    assert client.call(second.ref, actor=USER).result.output == list(range(500))


def test_a_batch_gets_each_distinct_call_once(start, fleet):
    class Sku(BaseModel):
        sku: str

    asked = []

    @fleet.tool(effect="read", cache=60, batch=Batch(10))
    def prices(ctx: Context, items: list[BatchItem[Sku]]):
        """Price."""
        for item in items:
            asked.append(item.args.sku)
            item.succeed(item.args.sku)

    turn = run(start(), *[call("prices", sku=sku) for sku in "abab"])
    assert ([result.output for result in turn.results], asked) == (list("abab"), ["a", "b"])


def test_a_cache_is_refused_where_it_would_be_unsafe(fleet, shop):
    def balance(pin: SecretStr):
        """Read."""

    with pytest.raises(ValueError, match="only a read"):
        shop.cached(effect="write")
    with pytest.raises(ValueError, match="secret"):
        fleet.tool(effect="read", cache=60)(balance)


def test_what_a_handler_tells_a_dry_run_is_not_shared(start, fleet):
    @fleet.tool(effect="read", cache=60)
    def quote(ctx: Context):
        """Quote."""
        return "sample" if ctx.dry_run else "real"

    client = start()
    outputs = [one(client, call("quote"), dry_run=dry).output for dry in (True, False, True)]
    assert outputs == ["sample", "real", "sample"]
