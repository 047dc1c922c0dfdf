import pytest
from pydantic import BaseModel

from tests.support.servers import wait_until
from tests.support.turns import STRANGER, USER, call, codes, one, run, statuses, submit
from toolfleet_workers import Batch, BatchItem, Breaker, Context, Limit


def trip(client, count=2):
    assert [one(client, call("pay", n=-n, how="lost")).status for n in range(1, count + 1)] == ["unknown"] * count


def reason(client, handle):
    waiting = client.call(handle.refs[0], actor=USER).waiting
    return waiting and (waiting.reason, waiting.name)


@pytest.mark.parametrize("per", [(), "tenant"])
def test_calls_wait_on_every_worker_and_a_read_probes(start, fleet, bank, per):
    api = Limit("api", breaker=Breaker(failures=2, reset=1), per=per)
    fleet.tool(limits=[api], retries=0)(bank.pay)
    fleet.tool(name="look", effect="read", limits=[api])(bank.pay)
    first, second = start(), start()
    trip(first)
    bank.open = False
    writes = [submit(second, call("pay", n=n)) for n in range(3)]
    assert reason(second, writes[0]) == ("breaker", "api")
    submit(first, call("look", n=9))
    wait_until(lambda: len(bank.entered) > 2)
    assert bank.entered[2:] == [9]
    bank.open = True
    assert [(r.status, r.attempts) for each in writes for r in each.result(30).results] == [("succeeded", 1)] * 3


def test_only_doubts_in_a_row_count_and_only_within_their_scope(start, fleet, bank):
    fleet.tool(limits=[Limit("api", per="tenant", breaker=Breaker(2, 600, when_open="fail"))])(bank.pay)
    client = start()
    for n, how in enumerate(["declined"] * 3 + ["lost", "ok", "lost", "ok"]):
        assert one(client, call("pay", n=n, how=how)).code != "BREAKER_OPEN"
    trip(client)
    turn = run(client, call("pay", n=20), call("pay", n=21), merge="fail_fast")
    assert (statuses(turn), codes(turn)[0], 20 in bank.entered) == (["failed", "cancelled"], "BREAKER_OPEN", False)
    assert one(client, call("pay"), actor=STRANGER).ok


def test_a_failed_probe_keeps_it_open(fleet, bank):
    fleet.tool(limits=[Limit("api", breaker=Breaker(2, 60))])(bank.pay)
    with fleet.testing() as client:
        trip(client)
        bank.down, handles = True, [submit(client, call("pay", n=n)) for n in range(4)]
        client.advance(61)
        assert bank.entered[2:] == [0]
        bank.down = False
        client.advance(61)
        assert [statuses(each.result(30))[0] for each in handles] == ["unknown", *["succeeded"] * 3]


@pytest.mark.parametrize("per", [(), "tenant"])
def test_an_operator_closes_it(start, fleet, bank, operator, per):
    fleet.tool(limits=[Limit("api", breaker=Breaker(2, 600), per=per)])(bank.pay)
    client = start()
    trip(client)
    handle = submit(client, call("pay"))
    assert operator.limits()["limits"]["api"]["breakers_open"] == 1
    operator.lift("api")
    assert statuses(handle.result(30)) == ["succeeded"]


class Payment(BaseModel):
    n: int


@pytest.mark.parametrize("batched", [False, True])
def test_a_retry_that_must_wait_does_not_keep_others_from_failing_at_once(start, fleet, bank, operator, batched):
    async def pay_many(ctx: Context, items: list[BatchItem[Payment]]):
        """Pay."""
        for item in items:
            item.succeed(await bank.pay(ctx))

    api = Limit("api", breaker=Breaker(1, 600, when_open="fail"))
    options = {"batch": Batch(1)} if batched else {}
    fleet.tool(name="pay", effect="idempotent", limits=[api], **options)(pay_many if batched else bank.pay)
    client, bank.down = start(backoff_seconds=0.01), True
    retried = submit(client, call("pay", n=1))
    wait_until(lambda: reason(client, retried) == ("breaker", "api"))
    assert one(client, call("pay", n=2), timeout=5).code == "BREAKER_OPEN"
    bank.down = False
    operator.lift("api")
    assert statuses(retried.result(30)) == ["succeeded"]


def test_a_batch_probes_although_a_check_refuses_one_of_its_calls(fleet):
    @fleet.tool(batch=Batch(2, wait=0), limits=[Limit("api", breaker=Breaker(1, 60))])
    def pay(ctx: Context, items: list[BatchItem[Payment]]):
        """Pay."""
        entered.append([item.args.n for item in items])
        raise ConnectionError

    entered = []
    pay.check(lambda ctx, args: args.n % 2 == 0)
    with fleet.testing() as client:
        one(client, call("pay", n=0))
        for n in range(1, 7):
            submit(client, call("pay", n=n))
        client.advance(61)
        assert len(entered) == 2
