"""A turn whose calls belong to several teams. It arrives at a worker that has only some of their code."""

import contextlib
from dataclasses import replace

import pytest
from pydantic import SecretStr

from tests.support.servers import wait_until
from tests.support.turns import BOSS, USER, call, codes, one, run, statuses, submit
from toolfleet_contracts import Call, NotAllowed
from toolfleet_workers import Context, Fleet, ToolError
from toolfleet_workers.ledger import releases
from toolfleet_workers.lifecycle import deploys
from toolfleet_workers.scheduling import poller, publishing


class Teams:
    """The client talks to the shop's worker, which lacks the bank's tools."""

    def __init__(self, name, database_url, stack):
        self.shop, self.bank, self.done, self.refs = Fleet(name), Fleet(name), [], []
        self._database_url, self._stack = database_url, stack

        @self.shop.tool(key="{order}", resource="{order}")
        def reserve(order: str):
            """Reserve."""
            self.done.append(("reserve", order))

        @self.bank.tool(key="{order}", resource="{order}", queue="bank")
        def pay(ctx: Context, order: str, cents: int = 1, pin: SecretStr | None = None):
            """Pay."""
            if order == "declined":
                raise ToolError("DECLINED", "No.")
            self.done.append(("pay", order))
            return {"cents": cents, "locale": ctx.metadata.get("locale")}

        @pay.authorize
        def may_pay(ctx, args):
            self.refs.append(ctx.ref)
            return args.order != "forbidden"

        reserve.undo(lambda ctx, args, output: self.done.append(("release", args.order)))
        pay.undo(lambda ctx, args, output: self.done.append(("return", args.order)))
        self.bank.tool(name="refund", approval=True, approvers={"finance"})(pay.handler)
        self.bank.tool(name="audit", roles={"finance"})(pay.handler)
        self.shop.tool(name="hold", approval=True)(reserve.handler)

    def start(self, fleet):
        self.embedded = fleet.testing(database_url=self._database_url)
        return self._stack.enter_context(self.embedded)

    def with_bank_at_zero(self):
        with self.bank.testing(database_url=self._database_url):
            pass
        return self.start(self.shop)


@pytest.fixture
def teams(fleet, database_url, monkeypatch):
    """Its embedded workers publish their releases as `toolfleet worker` does, and look for work often."""
    published = publishing.Published
    monkeypatch.setattr(publishing, "Published", lambda *given: replace(published(*given), lasting=True))
    monkeypatch.setattr(poller, "POLL_EVERY", 0.02)
    with contextlib.ExitStack() as stack:
        yield Teams(fleet.name, database_url, stack)


@pytest.fixture
def client(teams):
    teams.start(teams.bank)
    return Polling(teams.start(teams.shop))


class Polling:
    """Embedded workers have no broker between them, so one cannot answer the other's client."""

    def __init__(self, client):
        self.client = client

    def run(self, calls, **options):
        handle = self.client.submit(calls, **options)
        wait_until(handle.peek)
        return handle.peek()

    def __getattr__(self, name):
        return getattr(self.client, name)


def test_the_tools_are_the_union_that_the_actor_may_use(client):
    assert [tool["function"]["name"] for tool in client.tools(USER)] == ["hold", "pay", "refund", "reserve"]
    hidden, misspelled = run(client, call("audit", order="a"), call("refunds", order="a")).results
    assert (hidden.code, "refund" in misspelled.message) == ("TOOL_NOT_AVAILABLE", True)


def test_a_mixed_turn_keeps_its_order_and_its_hooks(client, teams):
    calls = call("pay", order="a", cents="5"), call("reserve", order="a"), call("pay", order="b")
    turn = run(client, *calls, metadata={"locale": "nb"})
    assert turn.results[0].output == {"cents": 5, "locale": "nb"}
    assert [each for each in teams.done if each[1] == "a"] == [("pay", "a"), ("reserve", "a")]
    assert set(teams.refs) == {turn.results[0].ref, turn.results[2].ref}
    assert [result.attempts for result in turn.results] == [1, 1, 1]


@pytest.mark.parametrize("bad", [{"order": "forbidden"}, {"order": "a", "cents": "many"}])
def test_another_teams_refusal_stops_the_turn_before_anything_runs(client, teams, bad):
    turn = run(client, call("reserve", order="a"), call("pay", **bad), merge="all_or_nothing")
    assert (statuses(turn), teams.done) == (["cancelled", "rejected"], [])
    assert one(client, call("reserve", order="a")).ok and teams.done == [("reserve", "a")]


def test_another_teams_failure_undoes_the_turn(client, teams):
    run(client, call("reserve", order="declined"), call("pay", order="declined"), merge="all_or_nothing")
    assert teams.done == [("reserve", "declined"), ("release", "declined")]


def test_duplicates_are_found_whichever_worker_records_them(client, teams):
    first = run(client, call("reserve", order="a"), call("pay", order="a"), call("pay", order="a"))
    again = run(client, call("pay", order="a"), call("reserve", order="a"), call("pay", order="a", cents=2))
    assert [result.duplicate for result in first.results + again.results] == [False, False, True, True, True, False]
    assert (statuses(again)[2], teams.done) == ("rejected", [("reserve", "a"), ("pay", "a")])


def test_a_turn_is_the_same_turn_at_either_team(teams):
    calls = [Call("pay", {"order": "a", "cents": "5", "pin": "9731"}, id="1"), Call("reserve", {"order": "a"}, id="2")]
    bank, shop = Polling(teams.start(teams.bank)), Polling(teams.start(teams.shop))
    assert [statuses(run(each, *calls, turn="t")) for each in (shop, bank, shop)] == [["succeeded"] * 2] * 3
    assert len(teams.done) == 2


def test_both_teams_calls_get_their_approvals(client, teams):
    turn = run(client, call("hold", order="a"), call("refund", order="b"))
    assert (statuses(turn), teams.done) == (["pending_approval"] * 2, [])
    with pytest.raises(NotAllowed, match="finance"):
        client.approve(turn.results[1].ref, approver=BOSS.model_copy(update={"roles": frozenset({"approver"})}))
    for result in turn.results:
        client.approve(result.ref, approver=BOSS)
    wait_until(lambda: len(teams.done) == 2)


def test_calls_wait_for_a_team_without_workers_and_show_no_secret(teams, monkeypatch):
    monkeypatch.setattr(deploys, "REFUSE_AFTER", 0)
    client = teams.with_bank_at_zero()
    waits, cancelled = (submit(client, call("pay", order=order, pin="9731")) for order in "ab")
    assert (
        codes(run(client, call("pay", order="c"), call("reserve", order="c"), deadline=0.3)) == ["DEADLINE_PASSED"] * 2
    )
    cancelled.cancel()
    assert not any("9731" in client.call(each.refs[0], actor=USER).arguments_json for each in (waits, cancelled))
    teams.start(teams.bank)
    wait_until(waits.peek)
    assert teams.done == [("pay", "a")]


def test_retiring_a_tool_refuses_its_calls_and_the_rest_of_their_turn_is_admitted_as_usual(teams, monkeypatch):
    monkeypatch.setattr(deploys, "REFUSE_AFTER", 0)
    client = teams.with_bank_at_zero()
    assert one(client, call("reserve", order="a")).ok
    handle = submit(client, call("pay", order="x"), call("reserve", order="a"), call("hold", order="b"))
    with teams.embedded.worker.database.transaction() as tx:
        releases.retire(tx, teams.shop.name, ["pay"])
    wait_until(lambda: "pay" not in [tool["function"]["name"] for tool in client.tools(USER)])
    turn = handle.result(30)
    assert (statuses(turn), turn.results[1].duplicate) == (["rejected", "succeeded", "pending_approval"], True)
    assert teams.done == [("reserve", "a")]


def test_built_in_tools_do_not_make_two_teams_one(teams):
    heard = []
    for fleet in (teams.bank, teams.shop):
        fleet.add_result_reader()
    teams.bank.on_settled(lambda call: heard.append("bank"))
    teams.shop.on_settled(lambda call: heard.append("shop"))
    client = teams.with_bank_at_zero()
    assert "pay" in [tool["function"]["name"] for tool in client.tools(USER)]
    assert one(client, call("reserve", order="a")).ok
    teams.start(teams.bank)
    wait_until(lambda: sorted(heard) == ["bank", "shop"])
