from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tests.support.turns import BOSS, COLLEAGUE, USER, call, codes, one, run, statuses, submit
from toolfleet_contracts import NotAllowed
from toolfleet_workers import Batch, BatchItem, Budget, Context, Toolset


def cap(limit=100, **options):
    return Budget("refunds", limit=limit, **{"cost": lambda args: args.amount} | options)


def test_racing_calls_on_two_workers_spend_exactly_the_cap(start, fleet, bank):
    fleet.tool(limits=[cap(window="day", per="actor")])(bank.pay)
    clients = start(), start()
    handles = [submit(clients[n % 2], call("pay", n=n)) for n in range(48)]
    results = [handle.result(60).results[0] for handle in handles]
    refused = [result for result in results if not result.ok]
    assert (len(bank.entered), {(r.status, r.code) for r in refused}) == (10, {("rejected", "BUDGET_EXCEEDED")})
    assert "has 0 left, and this call costs 10. It renews at" in refused[0].message
    assert one(clients[0], call("pay"), actor=COLLEAGUE).ok


def test_only_what_may_have_happened_stays_spent(start, fleet, bank, operator):
    fleet.tool(limits=[cap()], key="{n}")(bank.pay).undo(lambda ctx, args, output: None)
    client = start()

    def spent():
        return Decimal(operator.limits()["budgets"]["refunds"]["spent"])

    assert (statuses(run(client, *[call("pay", n=1, amount=0.1)] * 2)), spent()) == (["succeeded"] * 2, Decimal("0.1"))
    one(client, call("pay", n=2, amount=0.2))
    one(client, call("pay", n=3, how="declined"))
    one(client, call("pay", n=4), dry_run=True)
    run(client, call("pay", n=5), call("pay", n=6, how="declined"), merge="all_or_nothing")
    assert spent() == Decimal("0.3")
    lost = one(client, call("pay", n=7, how="lost"))
    assert spent() == Decimal("10.3")
    client.resolve(lost.ref, approver=BOSS, succeeded=False, note="Not there.")
    assert spent() == Decimal("0.3")
    assert one(client, call("pay", n=8, amount=100), dry_run=True).code == "BUDGET_EXCEEDED"
    assert (one(client, call("pay", n=9, amount=-5)).code, spent()) == ("INVALID_ARGUMENTS", Decimal("0.3"))


def test_a_call_that_one_budget_refuses_spends_from_none(start, fleet, bank):
    fleet.tool(limits=[Budget("calls", limit=2, per="conversation"), cap(15)])(bank.pay)
    client = start()
    turn = run(client, *[call("pay", n=n, amount=amount) for n, amount in enumerate([10, 10, 1, 1])])
    assert codes(turn) == [None, "BUDGET_EXCEEDED", None, "BUDGET_EXCEEDED"]
    assert "calls has 0 left" in turn.results[3].message and "does not renew" in turn.results[3].message
    assert one(client, call("pay", amount=1), conversation="other").ok


def test_a_budget_renews(fleet, bank):
    fleet.tool(limits=[cap(10, window="hour")])(bank.pay)
    with fleet.testing() as client:
        client.advance(3601 - datetime.now(UTC).timestamp() % 3600)
        assert codes(run(client, call("pay", n=1), call("pay", n=2))) == [None, "BUDGET_EXCEEDED"]
        client.advance(3600)
        assert one(client, call("pay", n=2)).ok


@pytest.mark.parametrize(
    ("window", "zone", "now", "renews"),
    [
        ("day", "Europe/Oslo", "2026-03-29T12:00Z", "2026-03-29T22:00Z"),
        ("day", "Europe/Oslo", "2026-10-24T22:30Z", "2026-10-25T23:00Z"),
        ("hour", "Europe/Oslo", "2026-10-25T01:30Z", "2026-10-25T02:00Z"),
        ("hour", "Asia/Kolkata", "2026-01-01T00:10Z", "2026-01-01T00:30Z"),
        ("month", "America/New_York", "2027-01-01T03:00Z", "2027-01-01T05:00Z"),
    ],
)
def test_windows_follow_the_calendar(window, zone, now, renews):
    at = cap(window=window, timezone=zone).renews_at(datetime.fromisoformat(now).timestamp())
    assert at == datetime.fromisoformat(renews).timestamp()


def test_an_approver_can_let_a_call_exceed_a_budget_that_says_so(start, fleet, bank):
    fleet.tool(limits=[cap(15, when_exceeded="approval")], approval=lambda args: args.n == 1)(bank.pay)
    client = start()
    assert one(client, call("pay")).ok
    handle = submit(client, call("pay", n=1))
    client.approve(handle.result(30).results[0].ref, approver=BOSS)
    assert statuses(handle.result(30)) == ["pending_approval"]  # the first approval was not about the budget
    with pytest.raises(NotAllowed, match="asked for approval again"):  # nor is a second copy of it
        client.approve(handle.refs[0], approver=BOSS)
    (asked,) = client.approvals(BOSS)
    assert (asked.waiting.reason, asked.waiting.name, "has 5 left" in asked.preview) == ("budget", "refunds", True)
    client.approve(asked.ref, approver=BOSS)
    assert (statuses(handle.result(30, until="decided")), bank.entered) == (["succeeded"], [0, 1])
    assert "has 0 left" in client.call(one(client, call("pay", n=2)).ref, actor=USER).preview


def test_batches_and_bulk_items_spend_one_by_one(start, fleet):
    class Payment(BaseModel):
        n: int
        amount: int

    fleet.include(billing := Toolset("billing", limits=[cap()]))

    @billing.tool(batch=Batch(20))
    def pay(ctx: Context, items: list[BatchItem[Payment]]):
        """Pay."""
        for item in items:
            item.succeed()

    @billing.bulk(pay)
    def pay_all():
        """Pay all."""
        yield [{"n": n, "amount": 10} for n in range(30)]

    summary = one(start(), call("pay_all")).output
    assert (summary["succeeded"], summary["failed"]) == (10, 20)


def test_mistakes_are_found_at_registration(fleet, bank):
    for wrong in [{"limit": -1}, {"window": "week"}, {"timezone": "Mars"}, {"per": "user"}, {"cost": lambda: 1}]:
        with pytest.raises(ValueError, match="refunds"):
            cap(**wrong)
    fleet.tool(limits=[cap()])(bank.pay)
    with pytest.raises(ValueError, match="different limit"):
        fleet.tool(name="other", limits=[cap(5)])(bank.pay)


def test_use_is_summed_over_a_budgets_counts(start, fleet, bank, operator):
    fleet.tool(limits=[cap(per="conversation"), Budget("refunds-all", limit=9)])(bank.pay)
    client = start()
    for amount in (100, 0.1, 9.2):
        assert one(client, call("pay", amount=amount), conversation=str(amount)).ok
    found = operator.limits()["budgets"]
    use = [Decimal(found["refunds"][name]) for name in ("counts", "spent", "most_spent", "used_up", "limit")]
    assert (use, found["refunds-all"]["spent"]) == ([3, Decimal("109.3"), 100, 1, 100], "3")
