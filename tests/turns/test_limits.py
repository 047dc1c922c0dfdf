"""Limits and fairness within one worker. `tests/fleet/test_limits.py` spreads them over several."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from tests.support.servers import wait_until
from tests.support.turns import COLLEAGUE, STRANGER, USER, call, one, run, statuses, submit
from toolfleet_workers import Batch, BatchItem, Context, Limit, Retry, retry_after
from toolfleet_workers.scheduling.limits.ledger_rates import LedgerRates
from toolfleet_workers.worker import Worker


class Upstream:
    def __init__(self):
        self.starts, self.running, self.most, self.open = [], Counter(), Counter(), True

    async def act(self, ctx: Context, account: str = "", wait: bool = False, too_many: float = 0, pages: int = 1):
        """Act."""
        self.starts.append(time.monotonic())
        for _ in range(pages - 1):
            await ctx.acquire()
            self.starts.append(time.monotonic())
        if too_many and ctx.attempt == 1:
            raise Retry(after=too_many)
        for name in ("all", account):
            self.running[name] += 1
            self.most[name] = max(self.most[name], self.running[name])
        await asyncio.sleep(0.01)
        while wait and not self.open:
            await asyncio.sleep(0.01)
        self.running.subtract(["all", account])


@pytest.fixture
def upstream():
    upstream = Upstream()
    yield upstream
    upstream.open = True


@pytest.fixture(params=["aiolimiter", "ledger", "redis"])
def rates(request, monkeypatch):
    """The setting that chooses where rates are counted."""
    if request.param == "ledger":  # as under `fleet.embedded()`
        monkeypatch.setattr(Worker, "_rate_store", lambda worker: LedgerRates(worker.database))
    return {"redis_url": request.getfixturevalue("redis_server").url} if request.param == "redis" else {}


def limited(fleet, upstream, *limits, name="act", **options):
    fleet.tool(name=name, effect="read", limits=limits, **options)(upstream.act)


def test_tools_share_a_concurrency_and_limits_stack(start, fleet, upstream):
    shared, each = Limit("shared", concurrency=3), Limit("each", concurrency=1, per="{account}")
    limited(fleet, upstream, shared, each, retries=0)
    limited(fleet, upstream, shared, each, name="other", retries=0)
    turn = run(start(), *(call(tool, account=account) for tool in ("act", "other") * 2 for account in "abcde"))
    assert {(result.status, result.attempts) for result in turn.results} == {("succeeded", 1)}
    assert upstream.most == {"all": 3, **dict.fromkeys("abcde", 1)}


def test_a_rate_has_no_burst_and_charges_every_page(start, fleet, upstream, rates):
    limited(fleet, upstream, Limit("api", rate="40/s"), retries=0)
    turn = run(start(**rates), *[call("act")] * 15, call("act", pages=6))
    assert (turn.outcome, len(upstream.starts)) == ("complete", 21)
    assert max(upstream.starts) - min(upstream.starts) > 20 / 40 - 0.07


def test_a_declared_burst_goes_at_once_and_no_more_does(start, fleet, upstream, rates):
    limited(fleet, upstream, Limit("api", rate="1/h", burst=3))
    turn = run(start(**rates), *[call("act")] * 5, deadline=1)
    assert statuses(turn) == ["succeeded"] * 3 + ["cancelled"] * 2


@pytest.mark.parametrize(
    ("per", "passes"),
    [
        ((), []),
        ("tenant", ["tenant"]),
        ("actor", ["tenant", "actor"]),
        ("{account}", ["account"]),
        (("tenant", "{account}"), ["tenant", "account"]),
    ],
)
def test_a_limit_that_is_used_up_holds_only_those_it_counts_together(start, fleet, upstream, rates, per, passes):
    limited(fleet, upstream, Limit("api", rate="1/h", per=per))
    limited(fleet, upstream, name="free")
    client = start(**rates)
    assert one(client, call("act", account="a")).ok
    submit(client, *[call("act", account="a")] * 20)
    others = {"same": (USER, "a"), "tenant": (STRANGER, "a"), "actor": (COLLEAGUE, "a"), "account": (USER, "b")}
    handles = {
        name: submit(client, call("act", account=account), actor=actor, deadline=0.7)
        for name, (actor, account) in others.items()
    }
    assert [name for name, handle in handles.items() if handle.result(30).results[0].ok] == passes
    assert one(client, call("free")).ok


def test_a_429_pauses_the_narrowest_limit_for_every_call_under_it(start, fleet, upstream, rates):
    limited(fleet, upstream, Limit("everyone", rate="100/s"), Limit("each", concurrency=5, per="tenant"))
    client = start(**rates)
    refused = submit(client, call("act", too_many=3600))
    wait_until(lambda: upstream.starts and client.call(refused.refs[0], actor=USER).state == "requested")
    assert one(client, call("act"), actor=COLLEAGUE, deadline=0.5).code == "DEADLINE_PASSED"
    assert one(client, call("act"), actor=STRANGER).ok


def test_work_resumes_after_a_pause(start, fleet, upstream, rates):
    limited(fleet, upstream, Limit("api", rate="100/s"))
    assert one(start(**rates), call("act", too_many=0.3)).attempts == 2
    assert upstream.starts[1] - upstream.starts[0] >= 0.3


def test_one_tenants_backlog_of_slow_calls_leaves_room_for_another_and_stays_in_the_ledger(start, fleet, upstream):
    limited(fleet, upstream)
    client, upstream.open = start(concurrency=10), False
    backlog = [submit(client, *[call("act", wait=True)] * 100) for _ in range(3)]
    assert one(client, call("act"), actor=STRANGER).ok
    assert len(start.embedded.worker.lanes.claims) <= 10
    upstream.open = True
    assert {handle.result(60).outcome for handle in backlog} == {"complete"}
    assert upstream.most["all"] <= 10


def test_a_check_that_outlasts_a_grant_neither_starves_its_call_nor_wastes_the_rate(start, fleet, upstream, rates):
    limited(fleet, upstream, Limit("api", rate="1/h", burst=2))
    fleet.tools["act"].check(lambda ctx, args: time.sleep(0.3))
    assert statuses(run(start(**rates), *[call("act")] * 3, deadline=1)) == ["succeeded"] * 2 + ["cancelled"]


def test_a_cancelled_backlog_delays_nobody(start, fleet, upstream, rates):
    limited(fleet, upstream, Limit("api", rate="5/s", per="actor"))
    client = start(**rates)
    backlog = submit(client, *[call("act")] * 900)
    backlog.cancel()
    backlog.result(30)
    assert statuses(run(client, *[call("act")] * 3, deadline=20)) == ["succeeded"] * 3


def test_calls_behind_a_cancelled_backlog_take_its_places(start, fleet, upstream):
    limited(fleet, upstream, Limit("api", rate="5/s", per="actor"))
    client = start()
    backlog, behind = submit(client, *[call("act")] * 900), submit(client, *[call("act")] * 2, deadline=30)
    backlog.cancel()
    assert statuses(behind.result(40)) == ["succeeded"] * 2


def test_embedded_workers_on_one_ledger_share_a_rate(fleet, upstream, tmp_path):
    limited(fleet, upstream, Limit("api", rate="1/h", burst=3))
    with fleet.embedded(tmp_path / "ledger.db") as first, fleet.embedded(tmp_path / "ledger.db") as second:
        handles = [submit(client, *[call("act")] * 3, deadline=1) for client in (first, second)]
        assert Counter(status for each in handles for status in statuses(each.result(30)))["succeeded"] == 3


class Item(BaseModel):
    n: int


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"rate": "20/s"}])
@pytest.mark.parametrize("per", ["tenant", "actor"])
def test_a_limit_does_not_keep_batches_from_filling(start, fleet, per, limit):
    sizes = []

    @fleet.tool(batch=Batch(50, 0.1), resource="{n}", limits=[Limit("api", per=per, **limit)])
    async def tag(ctx: Context, items: list[BatchItem[Item]]):
        """Tag."""
        sizes.append(len(items))
        for item in items:
            item.succeed()

    assert run(start(), *[call("tag", n=n) for n in range(300)]).outcome == "complete"
    assert sizes == [50] * 6


@pytest.mark.parametrize("unit", [1, 1e3, 1e6])
def test_a_wait_that_is_given_as_an_epoch_time_ends_then(unit):
    moment = int((time.time() + 30) * unit)
    assert 20 < retry_after(str(moment)) <= 30
    assert 20 < Retry(after=moment).after <= 30
    assert retry_after(str(int((time.time() - 30) * unit))) == 0


def test_a_long_pause_is_logged(start, fleet, upstream, caplog):
    limited(fleet, upstream, Limit("api", concurrency=5))
    submit(start(), call("act", too_many=3600))
    wait_until(lambda: "asked for a wait of 3600 s" in caplog.text)
    assert "pauses these limits on every worker: api" in caplog.text


def test_one_tenants_slow_hooks_leave_room_for_anothers(start, fleet, upstream):
    limited(fleet, upstream)
    asked, upstream.open = [], False

    @fleet.tools["act"].authorize
    async def slow_for_some(ctx, args):
        asked.append(1)
        while args.wait and not upstream.open:
            await asyncio.sleep(0.01)
        return True

    client = start(concurrency=10, hook_timeout_seconds=120)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(run, client, *[call("act", wait=True)] * 100)
        wait_until(lambda: len(asked) >= 10)
        assert one(client, call("act"), actor=STRANGER, timeout=20).ok
        upstream.open = True
    assert slow.result().outcome == "complete"
