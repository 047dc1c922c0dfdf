"""Priorities, tenants' weights and weighted rates. The order of entries is counted, and no time."""

from collections import Counter

import pytest
from pydantic import BaseModel

from tests.support.servers import wait_until
from tests.support.turns import STRANGER, USER, call, one, submit
from toolfleet_workers import Batch, BatchItem, Context, Deferred, Limit
from toolfleet_workers.scheduling import priorities


def register(fleet, bank, *limits):
    for name in ("export", "chat"):
        fleet.tool(name=name, effect="read", limits=limits)(bank.pay)


def backlog(client, bank, count=30, first=100, **options):
    bank.open = False
    handle = submit(client, *[call("export", n=first + n) for n in range(count)], **options)
    wait_until(lambda: bank.entered)
    return handle


@pytest.mark.parametrize("tool", ["export", "chat"])
@pytest.mark.parametrize("per", [None, (), "actor", "{how}"], ids=repr)
def test_higher_goes_first_within_a_tenant(start, fleet, bank, per, tool):
    register(fleet, bank, *([] if per is None else [Limit("api", concurrency=1, per=per)]))
    client = start(concurrency=1 if per is None else 100)
    handles = [backlog(client, bank)]
    handles += [submit(client, call(tool, n=n), priority=n) for n in (1, 3, 2)]
    bank.open = True
    assert all(handle.result(60).outcome == "complete" for handle in handles)
    assert bank.entered[:4] == [100, 3, 2, 1]


@pytest.mark.parametrize("per", [(), "tenant"], ids=repr)
def test_it_goes_ahead_of_those_that_wait_for_a_rate(start, fleet, bank, per):
    register(fleet, bank, Limit("api", rate="5/s", per=per))
    client = start()
    background = submit(client, *[call("export", n=n) for n in range(501)], priority=-1)
    assert one(client, call("chat", n=-1), timeout=20).ok and one(client, call("export", n=-2), timeout=20).ok
    background.cancel()


def test_it_takes_no_other_tenants_share_and_starves_nobody(start, fleet, bank, monkeypatch):
    register(fleet, bank, Limit("api", concurrency=1))
    client = start()
    handles = [backlog(client, bank, 3, first=300), backlog(client, bank, 40, priority=5)]
    handles.append(backlog(client, bank, 10, first=200, actor=STRANGER))
    monkeypatch.setattr(priorities, "LONGEST_PASSING", 0)
    bank.open = True
    assert all(handle.result(60).outcome == "complete" for handle in handles)
    assert Counter(n // 100 for n in bank.entered[:24]) == {1: 11, 2: 10, 3: 3}


def test_a_tenant_gets_turns_by_its_weight(start, fleet, bank):
    register(fleet, bank, Limit("api", concurrency=1))
    client = start(tenant_weights={USER.tenant: 3})
    handles = [backlog(client, bank, 40), backlog(client, bank, 40, first=200, actor=STRANGER)]
    bank.open = True
    assert all(handle.result(60).outcome == "complete" for handle in handles)
    assert 8 <= sum(n >= 200 for n in bank.entered[:40]) <= 12


def test_a_bulk_calls_items_come_after_its_turns_other_work(start, fleet, bank):
    @fleet.bulk(fleet.tool(bank.pay))
    def pay_all():
        """Pay all."""
        yield [{}]

    client = start()
    (item,) = client.items(one(client, call("pay_all")).ref, actor=USER)
    assert item.call.priority == -1


@pytest.mark.parametrize("store", ["ledger", "redis"])
def test_a_call_uses_as_much_of_a_rate_as_it_costs(start, fleet, bank, store, request):
    register(fleet, bank, Limit("tokens", rate="3600/h", burst=100, cost=lambda args: args.amount))
    client = start(**{"redis_url": request.getfixturevalue("redis_server").url} if store == "redis" else {})
    for n, amount in enumerate([30, 30, 3000]):
        assert one(client, call("chat", n=n, amount=amount)).ok
    assert one(client, call("chat", n=3, amount=1), deadline=0.3).code == "DEADLINE_PASSED"
    assert one(client, call("chat", amount=-1)).code == "INVALID_ARGUMENTS"


@pytest.mark.parametrize("tool", ["export", "chat"])
@pytest.mark.parametrize("limited", [True, False])
def test_urgent_calls_use_up_their_tenants_turns(start, fleet, bank, tool, limited):
    register(fleet, bank, *[Limit("api", concurrency=1)] * limited)
    client = start(concurrency=100 if limited else 1)
    handles = [backlog(client, bank, 3, first=300), backlog(client, bank, 5, first=200, actor=STRANGER)]
    handles.append(submit(client, *[call(tool, n=n) for n in range(40)], priority=5))
    bank.open = True
    assert all(handle.result(60).outcome == "complete" for handle in handles)
    assert bank.entered.index(204) <= 21 and bank.entered.index(301) > 40


@pytest.mark.parametrize("per", [(), "actor"], ids=repr)
def test_a_tenants_other_work_does_not_hide_that_a_call_starves(start, fleet, bank, monkeypatch, per):
    monkeypatch.setattr(priorities, "LONGEST_PASSING", 0.15)
    register(fleet, bank, Limit("api", rate="5/s", per=per))
    fleet.tool(name="free", effect="read")(bank.pay)
    client = start()
    urgent = submit(client, *[call("chat", n=n) for n in range(100, 200)], priority=1)
    submit(client, call("export", n=-1))
    while -1 not in bank.entered and max(bank.entered, default=0) < 110:
        one(client, call("free"))
    urgent.cancel()
    assert -1 in bank.entered


def test_a_batch_makes_room_for_a_call_that_starves(start, fleet, bank, monkeypatch):
    class Row(BaseModel):
        n: int

    @fleet.tool(effect="read", batch=Batch(2), limits=[Limit("api", concurrency=1)])
    async def export(ctx: Context, items: list[BatchItem[Row]]):
        """Export."""
        for item in items:
            item.succeed(await bank.pay(ctx, item.args.n))

    monkeypatch.setattr(priorities, "LONGEST_PASSING", 0)
    client = start()
    handles = [backlog(client, bank, 3, first=300), backlog(client, bank, 20, priority=5)]
    bank.open = True
    assert all(handle.result(60).outcome == "complete" for handle in handles)
    assert bank.entered.index(302) < 8


def test_a_poll_does_not_cost_what_its_call_did(start, fleet):
    @fleet.tool(limits=[Limit("tokens", rate="3600/h", burst=100, cost=lambda args: 60)])
    def export():
        """Export."""
        raise Deferred(job="j", poll_after=0.01)

    @export.poll
    def poll(ctx, args, job):
        polls.append(job)
        if len(polls) < 3:
            raise Deferred(poll_after=0.01)
        return "Done."

    polls = []
    assert submit(start(), call("export")).result(15, until="decided").results[0].ok
