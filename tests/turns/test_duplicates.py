"""Turns that are sent again, and calls that repeat an earlier action."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import Field

from tests.support.servers import wait_until
from tests.support.turns import BOSS, COLLEAGUE, STRANGER, USER, call, codes, one, run, statuses, submit
from toolfleet_contracts import Call, TurnConflict
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import Submit
from toolfleet_workers import Fleet, ToolError
from toolfleet_workers.admission import Admission

CONFLICT = "IDEMPOTENCY_CONFLICT"


class Shop:
    def __init__(self):
        self.paid = []
        self.open = threading.Event()
        self.open.set()
        self.error = None

    def pay(self, order_id: str, amount: Decimal = Decimal(1)):
        """Pay."""
        self.paid.append(order_id)
        self.open.wait(60)
        if self.error:
            raise self.error
        return len(self.paid)


@pytest.fixture
def shop(fleet):
    shop = Shop()
    fleet.tool(name="keyless")(shop.pay)
    fleet.tool(name="keyed", key="{order_id}")(shop.pay)
    yield shop
    shop.open.set()


def test_the_same_turn_again_gives_the_same_results_under_the_ids_just_sent(start, shop):
    client = start()
    first = run(client, Call("keyless", '{"order_id": "a", "amount": 1}', id="old"), turn=7)
    again = run(client, Call("keyless", {"amount": 1, "order_id": "a"}, id="new"), turn="7")
    assert [(t.replayed, t.results[0].call_id, t.results[0].output) for t in (first, again)] == [
        (False, "old", 1),
        (True, "new", 1),
    ]
    assert shop.paid == ["a"]


def test_ids_are_labels_that_may_be_missing_or_reused(start, shop):
    client = start()
    calls = [Call("keyless", {"order_id": str(n)}, id=id) for n, id in enumerate(["x", "x", "", None])]
    first, second = run(client, *calls), run(client, *calls)
    assert [result.output for result in first.results + second.results] == list(range(1, 9))
    ids = [result.call_id for result in first.results]
    assert ids[:2] == ["x", "x"]
    assert ids[2] != ids[3]
    assert all(len(made) == 9 and made.isalnum() for made in ids[2:])


def test_a_turn_sent_many_times_at_once_runs_once(start, shop):
    client = start()
    with ThreadPoolExecutor(24) as threads:
        turns = list(threads.map(lambda _: run(client, call("keyless", order_id="a"), turn=1), range(24)))
    assert ({turn.results[0].output for turn in turns}, shop.paid) == ({1}, ["a"])


@pytest.mark.parametrize(
    ("other", "options"),
    [
        ([call("keyless", order_id="b")], {}),
        ([call("keyed", order_id="a")], {}),
        ([call("keyless", order_id="a")] * 2, {}),
        ([call("keyless", order_id="a")], {"merge": "fail_fast"}),
    ],
)
def test_another_turn_under_the_same_name_is_a_conflict(start, shop, other, options):
    client = start()
    first = run(client, call("keyless", order_id="a"), turn=1)
    with pytest.raises(TurnConflict) as conflict:
        run(client, *other, turn=1, **options)
    assert conflict.value.results == first.results
    assert [(stored.name, stored.arguments) for stored in conflict.value.calls] == [("keyless", '{"order_id":"a"}')]
    assert shop.paid == ["a"]


def test_a_conflict_tells_another_actor_nothing_and_another_tenant_has_none(start, shop):
    client = start()
    run(client, call("keyed", order_id="a"), turn=1)
    with pytest.raises(TurnConflict) as conflict:
        run(client, call("keyed", order_id="a"), turn=1, actor=COLLEAGUE)
    assert conflict.value.calls == conflict.value.results == []
    assert one(client, call("keyed", order_id="a"), turn=1, actor=STRANGER).output == 2


def test_a_repeated_action_gets_the_first_result_however_it_is_spelled(start, shop):
    client = start()
    results = [
        one(client, call("keyed", order_id="a", amount=amount), conversation=str(amount))
        for amount in (10, 10.0, "10.00")
    ]
    assert [(result.output, result.duplicate) for result in results] == [(1, False), (1, True), (1, True)]
    assert "was not run again" in results[1].text()
    assert one(client, call("keyed", order_id="a", amount=11)).code == "IDEMPOTENCY_CONFLICT"
    assert shop.paid == ["a"]


@pytest.mark.parametrize("running", [False, True])
def test_a_key_that_another_actor_has_used_is_refused(start, shop, running):
    client = start()
    if running:
        shop.open.clear()
    first = submit(client, call("keyed", order_id="a"))
    if not running:
        first.result(30)
    result = one(client, call("keyed", order_id="a"), actor=COLLEAGUE)
    assert (result.status, result.code, result.duplicate, result.output) == ("rejected", CONFLICT, False, None)
    assert f"Someone else has already {'asked for' if running else 'done'} this" in result.text()
    shop.open.set()
    assert (statuses(first.result(30)), shop.paid) == (["succeeded"], ["a"])


@pytest.mark.parametrize("key", ["{actor.id}:{order_id}", lambda ctx, args: (ctx.actor.id, args.order_id)])
def test_a_key_may_name_the_actor(start, fleet, shop, key):
    fleet.tool(name="mine", key=key)(shop.pay)
    client = start()
    results = [one(client, call("mine", order_id="a"), actor=actor) for actor in (USER, COLLEAGUE, USER)]
    assert [(result.output, result.duplicate) for result in results] == [(1, False), (2, False), (1, True)]


def test_identical_calls_in_one_turn_run_once(start, shop):
    turn = run(
        start(),
        *[call("keyless", order_id="a")] * 2,
        *[call("keyed", order_id="b")] * 2,
        call("keyed", order_id="b", amount=2),
    )
    assert [result.duplicate for result in turn.results] == [False, True, False, True, False]
    assert (codes(turn)[-1], shop.paid) == ("IDEMPOTENCY_CONFLICT", ["a", "b"])


@pytest.mark.parametrize(
    ("tool", "between", "runs"),
    [
        ("keyless", call("keyless", order_id="b"), 2),
        ("keyless", call("look"), 1),
        ("keyless", call("keyless", wrong="b"), 1),
        ("on_order", call("on_order", order_id="b"), 1),
        ("on_order", call("on_order", order_id="a", amount=2), 2),
        ("on_order", call("keyless", order_id="b"), 2),
        ("keyed", call("keyless", order_id="b"), 1),
        ("repeatable", call("look"), 2),
    ],
)
def test_a_write_runs_again_only_after_another_that_may_touch_the_same_thing(start, fleet, shop, tool, between, runs):
    fleet.tool(name="on_order", resource="{order_id}")(shop.pay)
    fleet.tool(name="repeatable", repeatable=True)(shop.pay)
    fleet.add_tool(name="look", description="Look.", schema={}, handler=lambda ctx, args: 0, effect="read")
    same = call(tool, order_id="a")
    client = start()
    for dry_run in (True, False):
        first, _, last = run(client, same, between, same, dry_run=dry_run).results
        assert (first.duplicate, last.duplicate, last.status) == (False, runs == 1, first.status)
    assert shop.paid.count("a") == runs + (between.arguments.get("order_id") == "a")


def test_a_duplicate_keeps_its_dependencies(start, fleet, shop):
    def screen(ctx, args):
        raise ToolError("FRAUD", "No.")

    fleet.add_tool(name="screen", description="Screen.", schema={}, handler=screen, effect="read")
    client = start()
    one(client, call("keyed", order_id="a"))
    turn = run(
        client, call("screen"), call("keyed", order_id="a"), call("keyless", order_id="b"), after={1: [0], 2: [1]}
    )
    assert (codes(turn), shop.paid) == (["FRAUD", "DEPENDENCY_FAILED", "DEPENDENCY_FAILED"], ["a"])


def test_cancelling_a_duplicate_whose_original_awaits_approval_leaves_nothing_in_doubt(start, fleet, shop):
    fleet.tool(name="guarded", approval=True)(shop.pay)
    client = start()
    first, second = submit(client, call("guarded", order_id="a")), submit(client, call("guarded", order_id="a"))
    assert statuses(second.result(30)) == ["pending_approval"]
    second.cancel()
    (result,) = second.result(30, until="decided").results
    assert (result.status, "The earlier call is not affected" in result.text()) == ("cancelled", True)
    client.approve(first.refs[0], approver=BOSS)
    assert (statuses(first.result(30, until="decided")), shop.paid) == (["succeeded"], ["a"])


def test_a_duplicate_stops_saying_that_it_awaits_approval_once_its_original_runs(start, fleet, shop):
    fleet.tool(name="guarded", approval=True)(shop.pay)
    client = start()
    first, second = submit(client, call("guarded", order_id="a")), submit(client, call("guarded", order_id="a"))
    assert statuses(second.result(30)) == ["pending_approval"]
    shop.open.clear()
    client.approve(first.refs[0], approver=BOSS)
    wait_until(lambda: second.peek() is None)
    shop.open.set()
    assert statuses(second.result(30)) == ["succeeded"]


@pytest.mark.parametrize("tool", ["keyed", "keyless"])
def test_a_repeat_joins_a_call_that_still_runs(start, shop, tool):
    client = start()
    shop.open.clear()
    handles = [submit(client, call(tool, order_id="a")) for _ in range(3)]
    shop.open.set()
    assert [(r.output, r.duplicate) for h in handles for r in h.result(30).results] == [
        (1, False),
        (1, True),
        (1, True),
    ]
    one(client, call(tool, order_id="a"))
    assert len(shop.paid) == (1 if tool == "keyed" else 2)


@pytest.mark.parametrize("tool", ["keyed", "keyless"])
def test_a_repeat_of_an_unknown_call_is_unknown_and_does_not_run(start, shop, tool):
    client, shop.error = start(), ConnectionResetError()
    results = [one(client, call(tool, order_id="a")) for _ in range(2)]
    assert [(result.status, result.duplicate) for result in results] == [("unknown", False), ("unknown", True)]
    assert shop.paid == ["a"]


def test_a_key_is_free_once_its_call_has_certainly_changed_nothing(start, shop):
    client, shop.error = start(), ToolError("DECLINED", "No.")
    assert one(client, call("keyed", order_id="a")).status == "failed"
    shop.error = None
    assert one(client, call("keyed", order_id="a", amount=5)).output == 2


def test_a_key_is_free_after_its_time(start, fleet, shop):
    fleet.tool(name="brief", key="{order_id}", key_ttl=0.2)(shop.pay)
    client = start()
    one(client, call("brief", order_id="a"))
    wait_until(lambda: not one(client, call("brief", order_id="a")).duplicate)
    assert shop.paid == ["a", "a"]


@pytest.mark.parametrize("how", ["cancelled", "impatient"])
def test_a_duplicate_that_stops_waiting_is_unknown_and_then_follows_its_original(start, shop, how):
    client = start(duplicate_wait_seconds=0.2 if how == "impatient" else 120)
    shop.open.clear()
    first, second = submit(client, call("keyed", order_id="a")), submit(client, call("keyed", order_id="a"))
    if how == "cancelled":
        second.cancel()
    assert statuses(second.result(30)) == ["unknown"]
    shop.open.set()
    assert statuses(first.result(30)) == statuses(second.result(30, until="known")) == ["succeeded"]
    assert shop.paid == ["a"]


def test_a_repeat_of_a_call_that_awaits_approval_asks_nobody_twice(start, fleet, shop):
    fleet.tool(name="guarded", approval=True)(shop.pay)
    client = start()
    first, second = submit(client, call("guarded", order_id="a")), submit(client, call("guarded", order_id="a"))
    assert statuses(second.result(30)) == ["pending_approval"]
    assert [waiting.ref for waiting in client.approvals(BOSS)] == first.refs
    client.approve(first.refs[0], approver=BOSS)
    assert statuses(second.result(30, until="decided")) == ["succeeded"]
    assert client.call(second.refs[0], actor=USER).duplicate_of == first.refs[0]
    assert shop.paid == ["a"]


def test_the_fields_of_a_key_do_not_run_together(start, fleet):
    fleet.add_tool(name="pair", description="Pair.", schema={}, handler=lambda ctx, args: None, key="{a}{b}")
    assert codes(run(start(), call("pair", a="1", b="23"), call("pair", a="12", b="3"))) == [None, None]


def test_what_identifies_a_stored_turn_and_its_keys_never_changes():
    """Existing ledgers recognise turns and keys by these digests, so they must not change."""
    fleet = Fleet("shop")

    @fleet.tool(key="{order_id}", resource="order:{order_id}")
    def refund(order_id: str, amount: Decimal):
        """Refund."""

    @fleet.tool
    def note(text: str, weight: float):
        """Note."""

    calls = [
        ProposedCall(id="a", name="refund", arguments='{"order_id": "Å-1", "amount": 39.90}'),
        ProposedCall(id="b", name="note", arguments='{"weight": 1e-7, "text": "é"}', after=(0,)),
    ]
    request = Submit(id="1", actor=USER, conversation="c", turn="1", calls=calls)
    draft = Admission(fleet.registry, fleet.settings(), SimpleNamespace(deps=None), None).validate(request)
    assert [draft.identity, draft.fingerprint, draft.calls[0].policy["resource"]] == [
        "699cc1192ac3edcf7606d0157d9ae255",
        "eb2b9ddc4b95a9ed2891579aca307d3a",
        "e0e93327d0bbbf07cf15a8056c19834a",
    ]
    assert [(each.digest, each.key) for each in draft.calls] == [
        ("593537e6a431647c0c9d60c0612be102", "27ef9906861335ce6d681abf2b549c41"),
        ("54a2afe70c981c81ff25da88b7f41d57", "743df63392a8803456c3faadb38ded1c"),
    ]


@pytest.mark.parametrize("key", [None, "{order_id}"])
def test_a_generated_default_does_not_make_a_repeat_a_new_call_nor_change_between_attempts(start, fleet, key):
    seen = []

    @fleet.tool(key=key, effect="idempotent", retries=1)
    def pay(order_id: str, token: Annotated[UUID, Field(default_factory=uuid4)]):
        """Pay."""
        seen.append(token)
        raise ConnectionError

    client = start()
    turns = [run(client, *[call("pay", order_id="a")] * 2) for _ in range(2)]
    assert [(r.status, r.duplicate) for t in turns for r in t.results] == [("unknown", False), *[("unknown", True)] * 3]
    assert (len(seen), len(set(seen))) == (2, 1)


@pytest.mark.parametrize(
    ("sent", "ends", "last"), [("off on", "off", (CONFLICT, False)), ("on off on", "on", (None, False))]
)
def test_an_open_call_does_not_stand_for_one_that_follows_a_different_write(start, fleet, sent, ends, last):
    switched = []

    @fleet.tool(approval=lambda args: not switched)
    def switch(to: str):
        """Switch."""
        switched.append(to)

    client = start()
    first = submit(client, call("switch", to="on"))
    first.result(30)
    switched.append("off")
    second = submit(client, *(call("switch", to=to) for to in sent.split()))
    if sent == "off on":
        second.result(30)
    else:
        client.approve(first.refs[0], approver=BOSS)
    result = second.result(30, until="decided").results[-1]
    assert ((result.code, result.duplicate), switched[-1]) == (last, ends)
