"""What happens to waiting calls when a deploy changes their tools."""

import contextlib
import logging
import uuid
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from tests.support.servers import wait_until
from tests.support.turns import BOSS, COLLEAGUE, USER, call, codes, statuses, submit
from toolfleet_contracts import Actor, NotAllowed
from toolfleet_workers import Fleet, Limit
from toolfleet_workers.lifecycle import deploys

APPROVER = Actor(tenant="acme", id="a-1", roles={"approver"})
FINANCE = Actor(tenant="acme", id="f-1", roles={"finance"})
#: This limit lets one call through, and holds the next until a deploy removes the limit.
HELD = [Limit("slow", rate="1/h")]


class Shop:
    def __init__(self, name, database_url):
        self.name, self.database_url, self.paid = name, database_url, []

    def fleet(self, default="credit", handler=None, **options):
        fleet = Fleet(self.name)

        def refund(order: str, to: str = default):
            self.paid.append((order, to))

        def refund_all():
            yield [{"order": "a"}, {"order": "b"}]

        tool = fleet.tool(name="refund", description="Refund.", **options)(handler or refund)
        tool.undo(lambda ctx, args, output: self.paid.remove((args.order, args.to)))
        fleet.bulk(tool, description="Refund all.")(refund_all)
        return fleet

    def deploy(self, fleet=None, **options):
        return (fleet or self.fleet(**options)).testing(database_url=self.database_url)

    def leave_waiting(self, *calls, merge="collect", approver=None, **options):
        """Sends a turn whose first call then waits for a limit."""
        with self.deploy(limits=HELD, **options) as client:
            for turn, sent in [("first", [call("refund", order="first")]), ("waiting", calls)]:
                handle = submit(client, *sent, turn=turn, merge=merge)
                if approver:
                    handle.result(30)
                    client.approve(handle.refs[0], approver=approver)
                wait_until(lambda: self.paid)
        self.paid.clear()


@pytest.fixture
def shop(fleet, database_url):
    return Shop(fleet.name, database_url)


def waiting(client):
    return client.attach(actor=USER, conversation="c", turn="waiting")


def ask(shop, a_call, **options):
    with shop.deploy(approval=True, **options) as client:
        submit(client, a_call, turn="waiting").result(30)
        (seen,) = client.approvals(BOSS)
    return seen


def approve(shop, seen, **options):
    with shop.deploy(approval=True, **options) as client:
        client.approve(seen.ref, approver=BOSS)
        return waiting(client).result(30, until="decided")


def test_by_default_only_an_approver_sees_and_decides(shop):
    seen = ask(shop, call("refund", order="a"))
    with shop.deploy(approval=True) as client:
        assert (seen.approver_roles, client.approvals(COLLEAGUE)) == (["approver"], [])
        for decide in (client.approve, client.deny):
            with pytest.raises(NotAllowed, match="approver"):
                decide(seen.ref, approver=COLLEAGUE)
    assert shop.paid == []


def test_the_handler_gets_the_default_that_the_approver_saw(shop):
    seen = ask(shop, call("refund", order="a"))
    assert seen.arguments == {"order": "a", "to": "credit"}
    assert (statuses(approve(shop, seen, default="card")), shop.paid) == (["succeeded"], [("a", "credit")])


def test_nested_and_made_defaults_are_frozen_and_stay_unset(shop):
    def handler_with(default):
        class Line(BaseModel):
            sku: str
            to: str = Field(default, alias="pay-to")
            token: uuid.UUID = Field(default_factory=uuid.uuid4)

        def refund(lines: list[Line]):
            shop.paid += [(line.model_dump(mode="json", by_alias=True), line.model_fields_set) for line in lines]

        return refund

    seen = ask(shop, call("refund", lines=[{"sku": "a"}]), handler=handler_with("credit"))
    approve(shop, seen, handler=handler_with("card"))
    assert seen.arguments["lines"][0]["pay-to"] == "credit"
    assert shop.paid == [(seen.arguments["lines"][0], {"sku"})]


def test_an_argument_that_the_approver_never_saw_refuses_the_call(shop):
    def refund(order: str, to: str = "credit", express: bool = True):
        shop.paid.append(order)

    turn = approve(shop, ask(shop, call("refund", order="a")), handler=refund)
    assert (codes(turn), shop.paid) == (["TOOL_CHANGED"], [])


def test_a_bulk_calls_approval_is_for_its_items_defaults(shop):
    seen = ask(shop, call("refund_all"))
    assert '{"order":"a","to":"credit"}' in seen.preview
    assert approve(shop, seen, default="card").outcome == "complete"
    assert sorted(shop.paid) == [("a", "credit"), ("b", "credit")]


@pytest.mark.parametrize(
    ("before", "after"), [(None, {"finance"}), ({"approver", "finance"}, {"finance"}), ({"finance"}, None)]
)
def test_the_stricter_approvers_hold(shop, before, after):
    seen = ask(shop, call("refund", order="a"), approvers=before)
    with shop.deploy(approval=True, approvers=after) as client:
        assert client.approvals(APPROVER) == []
        with pytest.raises(NotAllowed, match="finance"):
            client.approve(seen.ref, approver=APPROVER)
        client.approve(seen.ref, approver=FINANCE)
        assert statuses(waiting(client).result(30, until="decided")) == ["succeeded"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"approval": True}),
        ({"approval": lambda args: False}, {"approval": lambda args: args.order == "a"}),
        ({"approval": True, "approver": APPROVER}, {"approval": True, "approvers": {"finance"}}),
    ],
)
def test_a_waiting_call_gets_the_approval_that_its_tool_now_needs(shop, before, after):
    shop.leave_waiting(call("refund", order="a"), **before)
    with shop.deploy(**after) as client:
        assert (statuses(waiting(client).result(30)), shop.paid) == (["pending_approval"], [])
        (seen,) = client.approvals(BOSS)
        client.approve(seen.ref, approver=BOSS)
        assert statuses(waiting(client).result(30, until="decided")) == ["succeeded"]
    assert (seen.arguments, shop.paid) == ({"order": "a", "to": "credit"}, [("a", "credit")])


def test_an_all_or_nothing_turn_that_has_started_does_not_wait_for_a_new_approval(shop):
    shop.leave_waiting(call("refund", order="a"), call("refund", order="b"), merge="all_or_nothing")
    with shop.deploy(approval=lambda args: args.order == "b") as client:
        turn = waiting(client).result(30)
    assert (turn.outcome, codes(turn), turn.results[0].undone, shop.paid) == (
        "failed",
        [None, "TOOL_CHANGED"],
        True,
        [],
    )


def test_a_waiting_call_needs_the_roles_that_its_tool_now_names(shop):
    shop.leave_waiting(call("refund", order="a"))
    with shop.deploy(roles={"staff"}) as client:
        assert (codes(waiting(client).result(30)), shop.paid) == (["TOOL_NOT_AVAILABLE"], [])


def test_waiting_calls_follow_their_tool_to_its_new_queue(shop):
    shop.leave_waiting(call("refund", order="a"), call("refund", order="b"), queue="old")
    with shop.deploy(queue="new") as client:
        assert statuses(waiting(client).result(30)) == ["succeeded"] * 2


def test_calls_to_a_tool_that_has_gone_with_its_queue_are_refused(shop, monkeypatch):
    monkeypatch.setattr(deploys, "REFUSE_AFTER", 0)
    shop.leave_waiting(call("refund", order="a"), queue="old")
    with shop.deploy(Fleet(shop.name)) as client:
        assert codes(waiting(client).result(30)) == ["TOOL_NOT_AVAILABLE"]


@pytest.mark.parametrize(("other", "warned"), [({}, False), ({"default": "card"}, True), ({"roles": {"staff"}}, True)])
def test_workers_with_different_tools_say_so(shop, caplog, other, warned):
    with contextlib.ExitStack() as stack, caplog.at_level(logging.WARNING, "toolfleet"):
        stack.enter_context(shop.deploy())
        stack.enter_context(shop.deploy(**other))
    assert ("differ in refund" in caplog.text) == warned


def awkward(default):
    """Defaults that would not pass their own field's validation, or would be changed by it."""

    def refund(
        order: str,
        to: str = default,
        at: datetime = Field(default_factory=datetime.now),  # noqa: B008
        note: str = Field("", min_length=3),
        fee: Decimal = 0,
        cents: Annotated[int, AfterValidator(lambda value: value * 100)] = 5,
    ):
        return {"order": order, "to": to, "at": at, "note": note, "fee": fee, "cents": cents}

    return refund


@pytest.mark.parametrize("default", ["credit", "card"])
def test_awkward_defaults_reach_the_handler_as_they_were_shown(shop, default):
    seen = ask(shop, call("refund", order="a"), handler=awkward("credit"))
    assert approve(shop, seen, handler=awkward(default)).results[0].output == seen.arguments


def test_a_shown_default_that_the_tool_no_longer_takes_refuses_the_call(shop):
    def refund(order: str, to: Literal["card"] = "card"):
        shop.paid.append(order)

    assert (codes(approve(shop, ask(shop, call("refund", order="a")), handler=refund)), shop.paid) == (
        ["TOOL_CHANGED"],
        [],
    )
