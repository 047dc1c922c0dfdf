import pytest

from tests.support.servers import wait_until
from tests.support.turns import BOSS, COLLEAGUE, STRANGER, USER, call, codes, one, run, statuses, submit
from toolfleet_contracts import Actor, NotAllowed, NotFound, ResultTimeout
from toolfleet_workers import Limit, ToolError


@pytest.fixture
def done(fleet):
    done = []

    @fleet.tool(
        approval=lambda args: args.amount > 100,
        approvers={"finance"},
        resource="{order}",
        limits=[Limit("one", concurrency=1)],
    )
    def refund(order: str, amount: int = 500):
        """Refund."""
        done.append(order)

    @fleet.tool(effect="read", resource="{order}")
    def look(order: str):
        """Look."""
        return order in done

    refund.preview(lambda ctx, args: f"Pay back {args.amount}")
    return done


def test_a_call_runs_only_after_approval_and_holds_up_only_what_is_behind_it(start, done):
    client = start()
    handle = submit(client, call("refund", order="a"), call("look", order="a"), call("refund", order="b", amount=5))
    waiting = handle.result(30)
    assert (statuses(waiting), waiting.outcome) == (["pending_approval", "pending_approval", "succeeded"], "pending")
    assert "Do not send it again" in waiting.results[0].text()
    assert one(client, call("refund", order="a", amount=1), actor=COLLEAGUE).ok  # it holds no resource or slot
    (asked,) = client.approvals(BOSS)
    assert (asked.ref, asked.actor, asked.arguments, asked.preview) == (
        handle.refs[0],
        USER,
        {"order": "a", "amount": 500},
        "Pay back 500",
    )
    with pytest.raises(ResultTimeout):
        handle.result(0.1, until="decided")
    assert client.approve(asked.ref, approver=BOSS).approver == "boss"
    client.approve(asked.ref, approver=BOSS)
    assert handle.result(30, until="decided").outcome == "complete"
    assert (done, client.approvals(BOSS)) == (["b", "a", "a"], [])


def test_a_denial_is_final_and_the_model_hears_why(start, done):
    client = start()
    handle = submit(client, call("refund", order="a"), call("look", order="a"))
    client.deny(handle.refs[0], approver=BOSS, reason="No receipt.")
    turn = handle.result(30, until="decided")
    assert (codes(turn), turn.results[1].output) == (["APPROVAL_DENIED", None], False)
    assert "No receipt." in turn.results[0].text()
    with pytest.raises(NotAllowed, match="it was denied by boss"):
        client.approve(handle.refs[0], approver=BOSS)
    assert done == []


@pytest.mark.parametrize(
    ("approver", "error"),
    [(Actor(tenant="acme", id=USER.id, roles={"finance"}), NotAllowed), (COLLEAGUE, NotAllowed), (STRANGER, NotFound)],
    ids=["its own actor", "without the role", "of another tenant"],
)
def test_not_everyone_may_decide(start, done, approver, error):
    client = start()
    handle = submit(client, call("refund", order="a"))
    assert client.approvals(approver) == []
    for decide in (client.approve, client.deny):
        with pytest.raises(error):
            decide(handle.refs[0], approver=approver)
    assert (statuses(handle.peek()), done) == (["pending_approval"], [])


def test_an_approval_covers_one_call_and_no_other_arguments(start, done):
    client = start()
    first, other = submit(client, call("refund", order="a")), submit(client, call("refund", order="a", amount=900))
    client.approve(first.refs[0], approver=BOSS)
    first.result(30, until="decided")
    assert (statuses(other.peek()), done) == (["pending_approval"], ["a"])


def test_the_inbox_comes_in_pages(start, done):
    client = start()
    refs = submit(client, *(call("refund", order=str(n)) for n in range(5))).refs
    assert [asked.ref for asked in client.approvals(BOSS, limit=3)] == refs[:3]
    assert [asked.ref for asked in client.approvals(BOSS, after=refs[2])] == refs[3:]


def test_an_approval_that_does_not_come_expires(start, fleet):
    fleet.add_tool(
        name="drop", description="Drop.", schema={}, handler=lambda ctx, args: 1, approval=True, approval_ttl=0.2
    )
    client = start()
    handle = submit(client, call("drop"))
    assert codes(handle.result(30, until="decided")) == ["APPROVAL_EXPIRED"]
    with pytest.raises(NotAllowed):
        client.approve(handle.refs[0], approver=BOSS)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"destructive": True}, "pending_approval"),
        ({"destructive": True, "approval": lambda args: False}, "pending_approval"),
        ({"approval": lambda args: None}, "pending_approval"),
        ({"approval": lambda args: 1 / 0}, "rejected"),
        ({"approval": lambda args: False}, "succeeded"),
    ],
)
def test_only_a_plain_no_waives_approval(start, fleet, options, status):
    fleet.add_tool(name="drop", description="Drop.", schema={}, handler=lambda ctx, args: 1, **options)
    assert one(start(), call("drop")).status == status


def test_authorize_runs_again_after_approval(start, fleet, done):
    allowed = [True]
    fleet.tools["refund"].authorize(lambda ctx, args: allowed[0])
    client = start()
    handle = submit(client, call("refund", order="a"))
    allowed[0] = False
    client.approve(handle.refs[0], approver=BOSS)
    assert (codes(handle.result(30, until="decided")), done) == (["FORBIDDEN"], [])


def test_the_deadline_pauses_while_only_approvals_are_awaited(start, fleet, done):
    fleet.add_tool(
        name="clock", description="Wait.", schema={}, handler=lambda ctx, args: 1, approval=True, approval_ttl=1.5
    )
    client = start()
    handle = submit(client, call("refund", order="a"), deadline=1)
    submit(client, call("clock")).result(30, until="decided")
    client.approve(handle.refs[0], approver=BOSS)
    assert statuses(handle.result(30, until="decided")) == ["succeeded"]


def test_listeners_hear_at_least_once_even_if_they_fail_at_first(start, fleet, done):
    asked, settled = [], []

    @fleet.on_approval_requested
    def ask(waiting):
        asked.append((waiting.ref, waiting.preview))
        if len(asked) == 1:
            raise ConnectionError

    @fleet.on_settled
    async def tell(ended):
        settled.append((ended.ref, ended.result.status))

    client = start(lease_seconds=1)
    handle = submit(client, call("refund", order="a"), call("look", order="a"))
    wait_until(lambda: len(asked) == 2)
    assert (asked, settled) == ([(handle.refs[0], "Pay back 500")] * 2, [])
    client.approve(handle.refs[0], approver=BOSS)
    wait_until(lambda: set(settled) == {(ref, "succeeded") for ref in handle.refs})


def test_a_dry_run_checks_and_previews_and_uses_up_nothing(start, fleet, done):
    @fleet.tool(key="{order}")
    def close(order: str):
        """Close."""
        done.append(f"closed {order}")

    @close.check
    def is_open(ctx, args):
        if args.order == "shut":
            raise ToolError("SHUT", "Already shut.")

    client = start()
    calls = [call("refund", order="a"), call("look", order="a"), call("close", order="a")]
    turn = run(client, *calls, turn=1, dry_run=True)
    assert (codes(turn), turn.outcome) == (["DRY_RUN", None, "DRY_RUN"], "complete")
    assert turn.results[0].output == "Pay back 500"
    assert "would wait for a person's approval" in turn.results[0].message
    assert codes(run(client, call("close", order="shut"), call("close"), dry_run=True)) == ["SHUT", "INVALID_ARGUMENTS"]
    assert (done, client.approvals(BOSS)) == ([], [])
    assert statuses(run(client, calls[2], turn=1)) == ["succeeded"]
    assert one(client, calls[2], dry_run=True).duplicate
    assert done == ["closed a"]
