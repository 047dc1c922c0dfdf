"""Time that a test can move on. No test here sleeps, and none waits for a result after moving the clock."""

import threading
from datetime import timedelta

import pytest
from pydantic import BaseModel

from tests.support.turns import USER, call, one, submit, where
from toolfleet_contracts import ConfigurationError
from toolfleet_workers import Batch, BatchItem, Context, Deferred, Limit, Retry
from toolfleet_workers.ledger import leases

HOUR = 3600


class Tag(BaseModel):
    n: int


@pytest.fixture
def database_url():
    return None


def states(client, *handles):
    return [client.call(ref, actor=USER).state for handle in handles for ref in handle.refs]


def add(fleet, act=lambda ctx: None, **options):
    """Registers the tool `work`, and returns the list of its entries."""
    entered = []

    def work(ctx: Context, n: int = 0):
        """Work."""
        entered.append(n)
        return act(ctx)

    fleet.tool(**options)(work)
    return entered


def throw(error):
    raise error


def test_an_approval_expires_and_listeners_have_heard(start, fleet):
    add(fleet, approval=True, approval_ttl=24 * HOUR)
    heard = []
    fleet.on_settled(lambda view: heard.append(view.result.code))
    client = start()
    handle = submit(client, call("work"))
    client.advance(timedelta(hours=23))
    assert (states(client, handle), heard) == (["pending_approval"], [])
    client.advance(HOUR)
    assert (states(client, handle), heard) == (["rejected"], ["APPROVAL_EXPIRED"])


def test_each_back_off_on_the_way_passes_and_a_deadline_comes_in_its_place(start, fleet):
    entered = add(fleet, lambda ctx: throw(Retry(after=100 if ctx.conversation == "late" else None)), resource="{n}")
    client = start(backoff_seconds=30)
    retried = submit(client, call("work", n=1))
    late = submit(client, call("work", n=2), conversation="late", deadline=250)
    client.advance(HOUR)
    assert (states(client, retried, late), entered.count(1), entered.count(2)) == (["failed", "cancelled"], 6, 3)


@pytest.mark.parametrize("per", [(), "tenant"])
def test_a_rate_lets_calls_through_at_its_pace(start, fleet, per):
    entered = add(fleet, effect="read", limits=[Limit("slow", rate="1/h", per=per)])
    client = start()
    submit(client, *(call("work", n=n) for n in range(6)))
    counts = []
    for hours in (0.5, 1, 3, 1):
        client.advance(hours * HOUR)
        counts.append(len(entered))
    assert counts == [1, 2, 5, 6]


def test_a_pause_ends(start, fleet):
    entered = add(fleet, lambda ctx: len(entered) > 1 or throw(Retry(after=HOUR)), limits=[Limit("api", concurrency=5)])
    client = start()
    first = submit(client, call("work", n=1))
    client.advance(60)
    second = submit(client, call("work", n=2))
    client.advance(HOUR - 120)
    assert entered == [1]
    client.advance(120)
    assert states(client, first, second) == ["succeeded"] * 2


def test_polls_come_and_within_runs_out(start, fleet):
    add(fleet, lambda ctx: throw(Deferred(within=24 * HOUR, poll_after=HOUR)))
    polls = []
    fleet.tools["work"].poll(lambda ctx, args, job: polls.append(1) or throw(Deferred(poll_after=HOUR)))
    client = start()
    handle = submit(client, call("work"))
    client.advance(3.5 * HOUR)
    assert (len(polls), states(client, handle)) == (3, ["pending"])
    client.advance(21 * HOUR)
    assert states(client, handle) == ["unknown"]


def test_a_batch_stops_filling(start, fleet):
    @fleet.tool(batch=Batch(size=10, wait=30))
    def tag(ctx: Context, items: list[BatchItem[Tag]]):
        """Tag."""
        for item in items:
            item.succeed("Tagged.")

    client = start()
    handle = submit(client, call("tag", n=1))
    client.advance(40)
    assert states(client, handle) == ["succeeded"]


async def test_a_key_is_free_after_its_window_and_payloads_go_after_retention(fleet):
    entered = add(fleet, key="{n}")
    async with fleet.testing() as client:
        turns = []
        for hours in (23, 2, 31 * 24):
            turns.append(await client.run([call("work")], **where()))
            await client.advance(hours * HOUR)
        assert ([turn.results[0].duplicate for turn in turns], len(entered)) == ([False, True, False], 2)
        assert (await client.call(turns[0].results[0].ref, actor=USER)).arguments_json is None


def test_a_running_handler_keeps_its_time_and_the_worker_its_lease(start, fleet):
    go_on = threading.Event()
    entered = add(fleet, lambda ctx: go_on.wait(20) and ctx.time_left)
    client = start(lease_seconds=1.5)
    worker = start.embedded.worker
    handle, lease = submit(client, call("work")), worker.lease.id
    client.advance(365 * 24 * HOUR)
    with worker.database.transaction() as tx:
        assert leases.reap(tx, fleet.name) == 0
    assert states(client, handle) == ["running"]
    go_on.set()
    (result,) = handle.result(10).results
    assert (result.status, entered, worker.lease.id) == ("succeeded", [0], lease) and result.output > 10


def test_time_moves_only_forwards_and_only_on_a_tests_own_ledger(fleet, tmp_path):
    add(fleet)
    with fleet.embedded(tmp_path / "real.db") as client:
        assert not hasattr(client, "advance") and not hasattr(client.aio, "advance")
    with (
        fleet.testing(database_url=f"sqlite:///{tmp_path}/real.db") as client,
        pytest.raises(ConfigurationError, match="own ledger"),
    ):
        client.advance(1)
    with fleet.testing() as client, fleet.testing() as other:
        for bad in (-1, float("nan"), float("inf")):
            with pytest.raises(ValueError, match="only forwards"):
                client.advance(bad)
        client.advance(HOUR)
        moved, real = (each.call(one(each, call("work")).ref, actor=USER).created_at for each in (client, other))
        assert timedelta(minutes=59) < moved - real < timedelta(minutes=61)
    with pytest.raises(ConfigurationError, match="only inside"):
        client.advance(1)
