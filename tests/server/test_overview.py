import html
import re

import pytest

from tests.server.site import ACTOR, Site, call, submission
from tests.support.servers import wait_until
from toolfleet_contracts import Actor
from toolfleet_workers import Breaker, Budget, Fleet, Limit
from toolfleet_workers.ledger import activity, open_calls
from toolfleet_workers.lifecycle import throughput
from toolfleet_workers.service import overview
from toolfleet_workers.service.caller import Caller


@pytest.fixture(scope="module")
def site(ledger_url):
    """acme has calls of every kind. The tenant "rival" has used a budget up, and has a call that awaits approval."""
    fleet = Fleet("overview")
    flaky = Limit("flaky", concurrency=5, per="tenant", breaker=Breaker(failures=1, reset=600))

    @fleet.tool(effect="read", retries=0, limits=[flaky])
    def lookup(n: int):
        """Fail."""
        raise ConnectionError

    @fleet.tool(effect="read", limits=[Limit("hourly", rate="1/h")])
    def rare(n: int):
        """Wait."""

    @fleet.tool(limits=[Budget("credit", limit=2, per="tenant")])
    def spend(n: int):
        """Spend."""

    with Site(fleet, ledger_url) as site:
        for number in range(20):
            site.post(call("echo", n=number))
        site.post(call("refund", amount=1, memo="private-memo"), conversation="private-conversation")
        site.post(call("wire", to="x"), call("made_up_by_a_model"))
        site.post(call("lookup", n=0))
        site.post(call("rare", n=0))
        for tool in ("lookup", "rare"):
            site.post(call(tool, n=1), call(tool, n=2), wait=0)
        theirs = [call("spend", n=1), call("spend", n=2), call("refund", amount=2)]
        body = submission(*theirs, actor=ACTOR | {"tenant": "rival"})
        site.api(site.issue("rival", "submit", ["rival"])).post("/v1/turns", json=body).raise_for_status()
        wait_until(lambda: {("breaker", "flaky", "lookup", 2), ("limit", "hourly", "rare", 2)} <= waiting(read(site)))
        yield site


def read(site, tenants=None):
    caller = Caller("someone", frozenset(), frozenset({"view"}), tenants)
    return overview.read(site.database, site.fleet.registry, caller, None, 120, 30)


def waiting(found):
    return {each[:4] for each in found.waiting}


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def test_it_counts_what_ended_and_why_the_rest_wait(site):
    found = read(site)
    ended = {tool: dict(series.whole.ended) for tool, series in found.activity.by_tool.items()}
    assert (ended["echo"], ended["wire"], ended[""]) == ({"succeeded": 20}, {"unknown": 1}, {"rejected": 1})
    assert waiting(found) == {
        ("approval", None, "refund", 2),
        ("unknown", None, "wire", 1),
        ("breaker", "flaky", "lookup", 2),
        ("limit", "hourly", "rare", 2),
    }
    assert [(each.name, each.held, each.open_breakers) for each in found.limits] == [("flaky", 2, 1), ("hourly", 2, 0)]
    assert [each[:5] for each in found.budgets] == [("credit", 1, 1, 2, 2)]
    assert (found.activity.scale, found.more_waiting, [worker.state for worker in found.workers]) == (1, False, ["up"])


def test_each_person_sees_only_their_tenants(site):
    acme, rival = read(site, ["acme"]), read(site, ["rival"])
    assert (acme.budgets, acme.workers, "spend" in acme.activity.by_tool) == ([], [], False)
    assert (waiting(rival), rival.activity.by_tool.keys()) == ({("approval", None, "refund", 1)}, {"spend", "refund"})
    assert [[each.open_breakers for each in found.limits] for found in (acme, rival)] == [[1, 0], [0, 0]]
    response = site.console(site.viewer.secret).get("/overview?tenant=rival")
    assert response.status_code == 422 and "not one of your tenants" in response.text and "credit" not in response.text


@pytest.mark.parametrize(("turns", "calls"), [(20, 1000), (1000, 15)])
def test_beyond_its_bounds_it_estimates_and_says_so(site, monkeypatch, turns, calls):
    whole = read(site).activity.read
    monkeypatch.setattr(activity, "TURNS", turns)
    monkeypatch.setattr(activity, "CALLS", calls)
    monkeypatch.setattr(open_calls, "MOST", 1)
    found = read(site)
    assert found.activity.read < whole and found.activity.read * found.activity.scale == pytest.approx(whole, rel=0.35)
    told = words(site.console(site.viewer.secret).get("/overview"))
    assert "estimates from a random sample" in told and "too long to count in full" in told


def test_a_call_that_still_waits_counts_with_its_wait_so_far_unless_it_waits_for_a_person():
    calls = [
        ("a", "requested", 0, None, None, False),
        ("a", "succeeded", 0, 50, 51, True),
        ("a", "failed", 0, 1, 9, False),
    ]
    every, _ = throughput.tallied(calls, 0, 10, 59)
    assert {step: (tally.total, tally.waits) for step, tally in every.steps.items()} == {0: (1, [1]), 5: (1, [59])}


@pytest.mark.parametrize("query", ["", "period=15m&tool=wire", "period=7d&tenant=acme", "period=24h&tool=mail"])
def test_someone_who_only_operates_sees_the_overview_and_no_call(site, query):
    console, ref = site.http(follow_redirects=True), site.viewer.get("/v1/approvals").json()["calls"][0]["ref"]
    assert console.post("/login", data={"token": site.issue("ops", "operate", None)}).url.path == "/overview"
    response = console.get(f"/overview?{query}")
    assert response.status_code == 200 and response.text.count('role="img"') == 3
    assert not re.search("private-|made_up|[0-9a-f]{32}-", response.text)
    for path in ("/calls", f"/calls/{ref}", f"/turns/{ref[:32]}", "/bulk", "/unknown"):
        assert console.get(path).status_code == 403


def test_an_operator_pauses_cancels_and_resumes_after_confirming(site):
    console = site.http(follow_redirects=True)
    page = console.post("/login", data={"token": site.issue("acme-ops", "operate")})
    csrf = re.search(r'name="csrf" value="(\w+)"', page.text)[1]

    def send(action, **form):
        form = {"csrf": csrf, "action": action, "tool": "mail", "tenant": "acme"} | form
        return words(console.post("/overview/switches", data=form))

    assert "Pause calls?" in send("pause") and read(site).switches == []
    assert "Paused: mail for acme" in send("pause", confirmed="true")
    assert read(site, ["rival"]).switches == []
    wait_until(lambda: site.worker.registry.controls.pausing("mail", Actor(**ACTOR)))
    (ref,) = site.post(call("mail", to=1), wait=0)["refs"]
    wait_until(lambda: ("pause", None, "mail", 1) in waiting(read(site)))
    assert "Cancel 1 waiting call?" in send("cancel") and site.state(ref) == "requested"
    assert "1 waiting call was cancelled" in send("cancel", confirmed="true") and site.state(ref) == "cancelled"
    assert "pause was lifted" in send("resume", confirmed="true")
    assert "lifted already" in send("resume", confirmed="true")
    assert "Disabled: mail for acme" in send("disable", confirmed="true")
    assert "were enabled" in send("enable", confirmed="true")
    for form, told in (({"tenant": ""}, "name one"), ({"tenant": "rival"}, "not one of"), ({"tool": "x"}, "no tool")):
        assert told in send("pause", confirmed="true", **form)
    approver = site.console(site.approver.secret)
    form = {"csrf": approver.csrf, "action": "pause", "tenant": "acme", "confirmed": "true"}
    assert approver.post("/overview/switches", data=form).status_code == 403
    assert "Stop calls" not in approver.get("/overview").text and read(site).switches == []
