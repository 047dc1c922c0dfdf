"""Confirmation, several approvers and edits."""

import asyncio

import pytest
from pydantic import SecretStr

from tests.support.processes import toolfleet
from tests.support.servers import wait_until
from tests.support.turns import BOSS, COLLEAGUE, USER, call, codes, one, statuses, submit
from toolfleet_contracts import Actor, Call, InvalidRequest, NotAllowed, NotFound
from toolfleet_producers.adapters.link import AdapterClient
from toolfleet_producers.adapters.response import Response
from toolfleet_producers.adapters.turn_series import Scope, TurnSeries
from toolfleet_workers import Budget, Fleet

SECOND, THIRD = (Actor(tenant="acme", id=name, roles={"approver"}) for name in ("second", "third"))


def ask(client, tool="pay", **arguments):
    handle = submit(client, call(tool, **arguments))
    assert statuses(handle.result(30)) == ["pending_approval"]
    return handle, handle.refs[0]


def decided(handle):
    return handle.result(30, until="decided").results[0]


def test_only_its_own_actor_confirms_a_call(start, fleet, bank):
    async def is_large(ctx, args):
        return args.amount > 50 and ctx.actor == USER

    fleet.tool(confirm=is_large)(bank.pay)
    client = start()
    assert one(client, call("pay")).ok
    (handle, ref), (other, other_ref) = ask(client, n=1, amount=60), ask(client, n=2, amount=60)
    assert (codes(handle.peek()), client.approvals(BOSS)) == (["CONFIRMATION_PENDING"], [])
    with pytest.raises(NotFound):
        client.confirm(ref, actor=COLLEAGUE)
    with pytest.raises(NotAllowed, match="not confirmed"):
        client.approve(ref, approver=BOSS)
    for _ in range(2):
        client.confirm(ref, actor=USER)
        client.decline(other_ref, actor=USER, reason="Too much.")
    assert (decided(handle).ok, "declined" in decided(other).message, bank.entered) == (True, True, [0, 1])


def test_approvers_are_asked_after_the_confirmation_and_each_counts_once(start, fleet, bank):
    fleet.tool(confirm=True, approval=True, approvals_needed=lambda args: 2)(bank.pay)
    told = []
    fleet.on_approval_requested(lambda view: told.append(view.waiting.reason))
    client = start()
    handle, ref = ask(client)
    client.confirm(ref, actor=USER)
    wait_until(lambda: told)
    for _ in range(2):
        view = client.approve(ref, approver=BOSS)
    assert (view.state, view.approved_by, view.approvals_needed, told) == (
        "pending_approval",
        ["boss"],
        2,
        ["approval"],
    )
    assert (client.approvals(BOSS), len(client.approvals(SECOND))) == ([], 1)
    client.approve(ref, approver=SECOND)
    assert decided(handle).ok


def test_one_denial_ends_it(start, fleet, bank):
    fleet.tool(approval=True, approvals_needed=2)(bank.pay)
    client = start()
    handle, ref = ask(client)
    client.approve(ref, approver=BOSS)
    client.deny(ref, approver=SECOND)
    with pytest.raises(NotAllowed):
        client.approve(ref, approver=THIRD)
    assert (decided(handle).code, bank.entered) == ("APPROVAL_DENIED", [])


def test_a_bulk_call_needs_all_that_its_child_does(start, fleet, bank):
    def pay_all():
        """Pay all."""
        yield [{"n": 1}, {"n": 2}]

    child = fleet.tool(confirm=True, approval=True, approvals_needed=2)(bank.pay)
    with pytest.raises(ValueError, match="at least its child's"):
        fleet.bulk(child, approvals_needed=1)(pay_all)
    fleet.bulk(child)(pay_all)
    client = start()
    handle, ref = ask(client, "pay_all")
    client.confirm(ref, actor=USER)
    assert client.approve(ref, approver=BOSS).state == "pending_approval"
    client.approve(ref, approver=SECOND)
    assert decided(handle).output["succeeded"] == 2


@pytest.mark.parametrize("now", [{"approval": True}, {"approval": lambda args: True}])
def test_a_confirmation_is_no_approval_after_a_deploy(fleet, bank, database_url, now):
    later = Fleet(fleet.name)
    fleet.tool(confirm=True)(bank.pay)
    later.tool(confirm=True, **now)(bank.pay)
    with fleet.testing(database_url=database_url) as client:
        _, ref = ask(client)
    with later.testing(database_url=database_url) as client:
        client.confirm(ref, actor=USER)
        wait_until(lambda: client.approvals(BOSS))
        assert bank.entered == []
        client.approve(ref, approver=BOSS)
        wait_until(lambda: bank.entered)


@pytest.fixture
def refunds(fleet):
    paid = []

    @fleet.tool(
        approval=True,
        approvals_needed=2,
        editable={"order", "amount"},
        key="{order}",
        limits=[Budget("refunds", limit=100, cost=lambda args: args.amount)],
    )
    def refund(order: str, amount: int, to: str = "card", pin: SecretStr | None = None):
        """Refund."""
        paid.append((order, amount, pin and pin.get_secret_value()))

    refund.authorize(lambda ctx, args: args.order != "theirs" and ctx.actor == USER)
    refund.preview(lambda ctx, args: f"Pay {args.amount}.")
    return paid


def test_an_edit_voids_earlier_approvals_and_the_model_is_told_what_ran(start, refunds):
    client = start()
    handle, ref = ask(client, "refund", order="a", amount=500, pin="9731")
    repeat, _ = ask(client, "refund", order="a", amount=500, pin="9731")
    seen = client.approve(ref, approver=BOSS)
    for _ in range(2):
        view = client.approve(ref, approver=SECOND, arguments=seen.arguments | {"order": "b", "amount": "40"})
    assert (view.approved_by, view.preview, view.earlier_arguments) == (["second"], "Pay 40.", [seen.arguments_json])
    with pytest.raises(NotAllowed, match="edited since"):
        client.approve(ref, approver=THIRD, version=seen.version)
    client.approve(ref, approver=BOSS, version=view.version)
    for result in map(decided, (handle, repeat)):
        assert result.ok and '"amount":40' in result.message and "9731" not in result.text()
    assert refunds == [("b", 40, "9731")]
    assert one(client, call("refund", order="b", amount=1)).code == "IDEMPOTENCY_CONFLICT"
    ask(client, "refund", order="a", amount=1)


def test_a_bad_edit_leaves_the_call_as_it_was(start, refunds):
    client = start()
    (handle, ref), _ = ask(client, "refund", order="a", amount=5), ask(client, "refund", order="taken", amount=5)
    for arguments, told in [
        ({"amount": "lots"}, "INVALID_ARGUMENTS"),
        ({"order": "theirs"}, "FORBIDDEN"),
        ({"order": "taken"}, "repeat another"),
        ({"to": "cash"}, "change 'to'"),
    ]:
        with pytest.raises(NotAllowed, match=told):
            client.approve(ref, approver=BOSS, arguments=arguments)
    with pytest.raises(InvalidRequest):
        client.approve(ref, approver=BOSS, arguments=[1])
    with pytest.raises(NotAllowed, match="roles"):
        client.approve(ref, approver=COLLEAGUE, arguments={"amount": 1})
    assert client.call(ref, actor=USER).approved_by == []
    client.approve(ref, approver=BOSS, arguments={"amount": 101})
    client.approve(ref, approver=SECOND)
    assert (decided(handle).code, refunds) == ("BUDGET_EXCEEDED", [])


def test_nobody_approves_an_edit_that_they_have_not_seen(start, fleet, refunds, database_url):
    client = start()
    handle, ref = ask(client, "refund", order="a", amount=5)
    client.approvals(BOSS)
    for _ in range(2):  # as when a reply is lost
        view = client.approve(ref, approver=SECOND, arguments={"order": "b", "amount": 40}, version=0)
    for unseen in [{}, {"arguments": {"amount": "40"}, "version": 0}, {"arguments": {"amount": 41}}]:
        with pytest.raises(NotAllowed, match="edited since"):
            client.approve(ref, approver=BOSS, **unseen)
    assert (view.to_dict()["version"], client.call(ref, actor=USER).approved_by) == (1, ["second"])
    if database_url.startswith("sqlite"):
        person = ("--as", "boss", "--role", "approver", "--version", "1")
        done = toolfleet(
            "approvals", "approve", ref, *person, "--fleet", fleet.name, TOOLFLEET_DATABASE_URL=database_url
        )
        assert done.returncode == 0, done.stderr
        assert decided(handle).ok


@pytest.mark.parametrize("pin", [{}, {"pin": "9731"}])
def test_a_paused_framework_that_resumes_after_an_edit_gets_the_edited_calls_result(start, refunds, pin):
    client = start()

    def resume():
        series = TurnSeries(USER, Scope("c", "message", "turn", is_message=True, secrets_are_fixed=True))
        response = Response({0: Call("refund", {"order": "a", "amount": 500} | pin, "id")}, {0})
        return asyncio.run(series.run(AdapterClient(client, "pause"), response))[0]

    ref = resume().ref
    client.approve(ref, approver=BOSS, arguments={"order": "b", "amount": 40})
    assert (resume().ref, resume().status) == (ref, "pending_approval")
    client.approve(ref, approver=SECOND, version=1)
    wait_until(lambda: refunds)
    result = resume()
    assert (result.ref, result.ok, '"amount":40' in result.message, client.approvals(BOSS)) == (ref, True, True, [])


def test_a_duplicate_says_whom_its_original_waits_for(start, fleet, bank):
    fleet.tool(confirm=True, approval=True, editable=True)(bank.pay)
    client = start()
    refs = [ask(client)[1] for _ in range(2)]

    def all_say(code):
        wait_until(lambda: {client.call(ref, actor=USER).result.code for ref in refs} == {code})

    client.confirm(refs[0], actor=USER)
    all_say("APPROVAL_PENDING")
    client.approve(refs[0], approver=BOSS, arguments={"amount": 1})
    all_say("CONFIRMATION_PENDING")


@pytest.mark.parametrize(
    ("now", "reason"), [({"approvals_needed": lambda args: 2}, "approval"), ({"confirm": bool}, "confirmation")]
)
def test_a_rule_that_a_deploy_adds_holds_for_calls_that_wait(fleet, bank, database_url, now, reason):
    later = Fleet(fleet.name)
    fleet.tool(approval=True)(bank.pay)
    later.tool(approval=True, **now)(bank.pay)
    with fleet.testing(database_url=database_url) as client:
        _, ref = ask(client)
    with later.testing(database_url=database_url) as client:
        client.approve(ref, approver=BOSS)
        wait_until(lambda: client.call(ref, actor=USER).result)
        view = client.call(ref, actor=USER)
        assert (bank.entered, view.waiting.reason) == ([], reason)
