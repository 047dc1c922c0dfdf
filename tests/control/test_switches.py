import pytest

from tests.support import records
from tests.support.servers import wait_until
from tests.support.turns import BOSS, COLLEAGUE, STRANGER, USER, call, codes, one, statuses, submit
from toolfleet_contracts import InvalidRequest, NotFound
from toolfleet_workers import Limit, Retry, fault_points
from toolfleet_workers.ledger import audit, status, turns
from toolfleet_workers.lifecycle import calling_off
from toolfleet_workers.scheduling import control_watch
from toolfleet_workers.service import commands, operating
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries


def waiting(client, handle, position=0):
    found = client.call(handle.refs[position], actor=USER).waiting
    return found and (found.reason, found.name)


def trail(start, handle, position=0):
    with start.embedded.worker.database.direct() as tx:
        turn, _ = turns.load_call(tx, start.embedded.worker.registry.name, handle.refs[position])
        entries = audit.history(tx, turn)
    return [
        each.detail["reason"] for each in entries if each.what in ("waiting", "waited") and each.position == position
    ]


@pytest.mark.parametrize(
    ("scope", "free"),
    [
        ((None, None, None), []),
        (("pay", None, None), ["look"]),
        ((None, "acme", None), ["stranger"]),
        (("pay", "acme", USER.id), ["look", "colleague", "stranger"]),
    ],
)
def test_a_pause_holds_what_it_names_until_it_is_lifted(start, fleet, bank, operator, scope, free):
    fleet.tool(bank.pay)
    fleet.tool(name="look", effect="read")(bank.pay)
    client = start()
    operator.switch("pause", *scope, "Incident.")
    handles = {
        "own": submit(client, call("pay")),
        "look": submit(client, call("look")),
        "colleague": submit(client, call("pay"), actor=COLLEAGUE),
        "stranger": submit(client, call("pay"), actor=STRANGER),
    }
    assert all(handles[name].result(30).results[0].ok for name in free)
    assert (len(bank.entered), waiting(client, handles["own"])) == (len(free), ("pause", scope[0]))
    load = start.embedded.worker.database.query(status.read, fleet.name).queue("default")
    assert (load.ready, load.held) == (0, 4 - len(free))
    operator.switch("resume", *scope)
    assert all(handle.result(30).results[0].ok for handle in handles.values())
    assert trail(start, handles["own"])[0] == "pause"
    assert [(each["action"], each["by"], each.get("reason")) for each in operator.history(5)] == [
        ("resume", "ops", None),
        ("pause", "ops", "Incident."),
    ]


def test_a_pause_catches_calls_that_already_wait_and_a_resume_frees_them_all(start, fleet, bank, operator, monkeypatch):
    monkeypatch.setattr(control_watch, "_AT_ONCE", 3)
    monkeypatch.setattr(operating, "_WOKEN_AT_ONCE", 3)
    fleet.tool(effect="read", limits=[Limit("api", concurrency=1)])(bank.pay)
    client, bank.open = start(), False
    handle = submit(client, *[call("pay", n=n) for n in range(20)])
    wait_until(lambda: bank.entered)
    operator.switch("pause", None, "acme", None)
    operator.switch("pause", "pay", None, None)
    bank.open = True
    wait_until(lambda: trail(start, handle, 19))
    operator.switch("resume", None, "acme", None)
    wait_until(lambda: len(trail(start, handle, 19)) > 1)
    assert bank.entered == [0]
    operator.switch("resume", "pay", None, None)
    assert handle.result(30).outcome == "complete"


def test_a_disabled_tool_is_hidden_and_refused_also_for_calls_that_wait(start, fleet, bank, operator):
    fleet.tool(limits=[Limit("api", concurrency=1)])(bank.pay)
    client, bank.open = start(), False
    running, behind = (submit(client, call("pay", n=n)) for n in range(2))
    wait_until(lambda: bank.entered)
    operator.switch("disable", "pay", "acme", None)
    bank.open = True
    assert (codes(running.result(30)), codes(behind.result(30))) == ([None], ["TOOL_NOT_AVAILABLE"])
    assert (client.tools(USER), len(client.tools(STRANGER))) == ([], 1)
    assert "'pay'" not in one(client, call("pai")).message and one(client, call("pay")).code == "TOOL_NOT_AVAILABLE"
    operator.switch("enable", "pay", "acme", None)
    assert one(client, call("pay", n=1)).ok


def test_a_mistake_stops_nothing_and_says_so(start, fleet, bank, operator):
    fleet.tool(limits=[Limit("api", concurrency=1)])(bank.pay)
    start()
    for error, use, arguments in [
        (NotFound, operator.switch, ("pause", "pai", None, None)),
        (NotFound, operator.switch, ("resume", "pay", None, None)),
        (InvalidRequest, operator.switch, ("pause", None, None, "u-1")),
        (NotFound, operator.lift, ("apj",)),
        (InvalidRequest, operator.change_limit, ("api", "5/s", None)),
        (InvalidRequest, operator.change_limit, ("api", "fast", None)),
    ]:
        with pytest.raises(error):
            use(*arguments)
    assert operator.history(5) == []


@pytest.mark.parametrize("per", [(), "actor"], ids=repr)
def test_a_changed_limit_holds_for_calls_that_wait(start, fleet, bank, operator, per):
    fleet.tool(effect="read", limits=[Limit("api", rate="1/h", concurrency=1, per=per)])(bank.pay)
    client, bank.open = start(), False
    handle = submit(client, *[call("pay", n=n) for n in range(6)])
    wait_until(lambda: bank.entered)
    assert waiting(client, handle, 5) == ("limit", "api")
    operator.change_limit("api", "100/s", None)
    operator.change_limit("api", None, 3)
    wait_until(lambda: len(bank.entered) == 3)
    assert [operator.limits()["limits"]["api"][name] for name in ("rate", "concurrency", "slots")] == ["100/s", 3, 3]
    bank.open = True
    assert (handle.result(30).outcome, trail(start, handle, 5)[0]) == ("complete", "limit")
    operator.change_limit("api", None, None)
    assert one(client, call("pay"), deadline=0.3).code == "DEADLINE_PASSED"


def test_an_upstreams_pause_can_be_lifted(start, fleet, operator):
    @fleet.tool(effect="read", limits=[Limit("api", concurrency=5)])
    def look(too_many: bool = False):
        """Look."""
        if too_many:
            raise Retry(after=3600)

    client = start()
    retried = submit(client, call("look", too_many=True))
    wait_until(lambda: waiting(client, retried) == ("retry", None))
    behind = submit(client, call("look"))
    assert waiting(client, behind) == ("backoff", "api")
    operator.lift("api")
    assert statuses(behind.result(30)) == ["succeeded"]


def test_waiting_calls_are_cancelled_by_a_filter(start, fleet, bank, operator):
    fleet.tool(bank.pay)
    fleet.tool(name="guarded", approval=True, resource="{n}")(bank.pay)
    client, bank.open = start(), False
    ordered, asking = submit(client, *[call("pay", n=n) for n in range(3)]), submit(client, call("guarded"))
    other = submit(client, call("pay", n=5), call("pay", n=6), actor=STRANGER)
    wait_until(lambda: len(bank.entered) == 2)
    assert waiting(client, ordered, 2) == ("earlier_call", ordered.refs[0])
    assert operator.cancel_waiting(None, None, None, None, True) == 4
    assert operator.cancel_waiting("pay", "acme", None, None, False) == 2
    bank.open = True
    assert statuses(ordered.result(30)) == ["succeeded", "cancelled", "cancelled"]
    assert (statuses(asking.result(30)), other.result(30).outcome) == (["pending_approval"], "complete")


@pytest.mark.parametrize(("switch", "paid"), [("pause", 5), ("disable", 1)])
def test_a_bulk_tools_switch_holds_for_its_items(start, fleet, bank, operator, switch, paid):
    @fleet.bulk(fleet.tool(limits=[Limit("api", concurrency=1)])(bank.pay))
    def pay_all():
        """Pay all."""
        yield [{"n": n} for n in range(5)]

    client, bank.open = start(), False
    handle = submit(client, call("pay_all"))
    wait_until(lambda: bank.entered)
    operator.switch(switch, "pay_all", None, None)
    bank.open = True
    assert one(client, call("pay", n=9)).ok and bank.entered == [0, 9]
    if switch == "pause":
        operator.switch("resume", "pay_all", None, None)
    assert handle.result(30).results[0].output["succeeded"] == paid


def test_a_pause_holds_the_undo_of_a_tool_that_is_also_disabled(start, fleet, bank, operator):
    fleet.tool(bank.pay).undo(lambda ctx, args, output: None)
    client, bank.open = start(), False
    handle = submit(client, call("pay", n=1), call("pay", n=2), merge="all_or_nothing")
    wait_until(lambda: bank.entered)
    for switch in ("pause", "disable"):
        operator.switch(switch, "pay", None, None)
    bank.open = True
    wait_until(lambda: "pause" in trail(start, handle), 5)
    operator.switch("resume", "pay", None, None)
    assert handle.result(30).results[0].undo == "done"


def test_a_server_that_has_seen_a_pause_holds_nothing_once_it_is_lifted(start, fleet, bank, operator):
    fleet.tool(approval=lambda args: args.n == 1)(bank.pay)
    client = start()
    worker, approver = start.embedded.worker, Caller.of_actor(BOSS)
    operator.switch("pause", "pay", None, None)
    held, asking = (submit(client, call("pay", n=n)) for n in range(2))
    queries = Queries(worker.database, fleet.registry, Caller.operator())
    assert queries.view(*queries.call(held.refs[0])).waiting.reason == "pause"
    operator.switch("resume", "pay", None, None)
    held.result(30)
    decision = commands.decide(approver, asking.refs[0], True, "")
    commands.run_outside_worker(worker.database, fleet.registry, worker.settings, decision)
    assert statuses(asking.result(10, until="decided")) == ["succeeded"]


def test_a_call_whose_work_upstream_is_done_is_not_cancelled_while_it_owes_its_transaction():
    turn = records.admitted(owing := records.record(receipt=True), records.record())
    owing.output = '"Done."'
    assert (calling_off.call_off(turn, None, "ops", records.NOW), owing.state) == (1, "requested")


def test_a_backlog_is_paused_in_few_transactions_and_cancelled_in_small_ones(start, fleet, bank, operator, monkeypatch):
    def count(point, transaction):
        if point is fault_points.FaultPoint.AFTER_COMMIT and any(each.changed for each in transaction.turns.values()):
            commits.append(point)

    def note_size(database, registry, settings, change):
        sizes.append(len(change.identities))
        return commands.run_outside_worker(database, registry, settings, change)

    fleet.tool(effect="read", limits=[Limit("api", concurrency=1)])(bank.pay)
    client, bank.open, commits, sizes = start(), False, [], []
    handles = [submit(client, *[call("pay", n=n) for n in range(150)]) for _ in range(2)]
    wait_until(lambda: bank.entered)
    operator.switch("pause", "pay", None, None)
    monkeypatch.setattr(fault_points, "injected", [count])
    bank.open = True
    wait_until(lambda: "pause" in trail(start, handles[1], 149))
    assert len(commits) < 20
    monkeypatch.setattr(operating, "run_outside_worker", note_size)
    assert (operator.cancel_waiting("pay", None, None, None, False), sizes) == (299, [1, 1])


def test_a_call_that_a_resume_has_missed_is_found_later(start, fleet, bank, operator, monkeypatch):
    fleet.tool(bank.pay)
    client = start()
    operator.switch("pause", "pay", None, None)
    handle = submit(client, call("pay"))
    with monkeypatch.context() as patch:
        patch.setattr(control_watch.parked, "unpause", lambda *_: 0)
        operator.switch("resume", "pay", None, None)
        one(client, call("pay", n=1))
    monkeypatch.setattr(control_watch, "_LOOK_AGAIN", 0)
    assert statuses(handle.result(10)) == ["succeeded"]
