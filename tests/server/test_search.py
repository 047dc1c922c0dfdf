"""The one search, through the API and the console, on a ledger that is encrypted."""

import json
import re
import threading

import pytest
from sqlalchemy import Engine, delete, event

from tests.server.site import ACTOR, Site, call
from tests.support.processes import toolfleet
from toolfleet_producers.encryption import new_key
from toolfleet_workers import Fleet
from toolfleet_workers.ledger import schema
from toolfleet_workers.service import searching

KEY = new_key()


@pytest.fixture(scope="module")
def shared_site(ledger_url):
    with Site(Fleet("searched"), ledger_url, encryption_keys=KEY) as site:
        yield site


@pytest.fixture(scope="module")
def refs(shared_site):
    """From the oldest to the newest."""
    site, ann = shared_site, ACTOR | {"id": "Ann"}
    made = {
        "order": site.ref(call("echo", order="A-100"), conversation="Äldre-1", actor=ann),
        "secret": site.ref(call("refund", amount="39.90", pin="hunter2", memo="pin is hunter2")),
        "bulk": site.ref(call("mail_all", count=30), conversation="mailing"),
        "mention": site.ref(call("echo", about="äldre-1", by="ann")),
    }
    for number in range(12):
        site.post(call("echo", filler=f"f{number}"), call("echo", filler="second"))
    return made


def page(client, **query):
    response = client.get("/v1/calls", params=query)
    assert response.status_code == 200, response.text
    return response.json()


def pages(client, **query):
    found = [page(client, **query)]
    while after := found[-1]["next"]:
        found.append(page(client, **query, after=after))
    return found


def found(client, **query):
    return [each["ref"] for one in pages(client, **query) for each in one["calls"]]


def test_one_text_finds_ids_and_values_but_no_secret(site, refs):
    both = [refs["mention"], refs["order"]]
    expected = {" a-100 ": [refs["order"]], "äLDRE-1": both, "ANN": both, "39.9": [refs["secret"]]}
    expected |= {refs["order"].upper(): [refs["order"]], refs["order"][:32]: [refs["order"]]}
    expected |= {text: [] for text in ("hunter2", "****", "%", "\0", "order")}
    assert {text: found(site.viewer, q=text) for text in expected} == expected


def test_the_period_includes_its_start_and_not_its_end(site, refs):
    at = site.viewer.get(f"/v1/calls/{refs['bulk']}").json()["created_at"]
    assert found(site.viewer, q="ann", since=at) == [refs["mention"]]
    assert found(site.viewer, q="ann", until=at) == [refs["order"]]
    assert site.viewer.get("/v1/calls", params={"since": at, "until": at}).status_code == 422


def test_items_stay_under_their_bulk_call(site, refs):
    def items(**query):
        (parent,) = page(site.viewer, **query)["calls"]
        assert parent["ref"] == refs["bulk"]
        return [item["index"] for item in parent.get("matching_items", ())]

    assert items(q="17") == [17]
    assert items(q="Mailing") == []
    assert items(q="mailing", state="failed") == [3, 13, 23]
    assert len(found(site.viewer, tool="mail")) == 30  # without `q`, as calls of their own
    console = site.console(site.viewer.secret)
    assert 'class="item"' not in console.get("/calls").text and ">mail<" not in console.get("/calls").text
    assert console.get("/calls?state=failed").text.count('class="item"') == 3


@pytest.mark.parametrize("query", [{}, {"q": "second"}, {"q": "ann"}, {"q": "c"}, {"tool": "refund"}], ids=str)
def test_small_pages_and_budgets_lose_and_repeat_nothing(site, refs, monkeypatch, query):
    whole = found(site.viewer, limit=200, **query)
    for name in ("READ", "READ_BESIDE_IDS", "FILTERED"):
        monkeypatch.setattr(searching, name, 7)
    assert whole and sorted(found(site.viewer, limit=5, **query)) == sorted(set(whole))


def test_a_scan_says_how_far_it_looked_while_an_id_is_found_however_old(site, refs, monkeypatch):
    monkeypatch.setattr(searching, "READ", 10)
    monkeypatch.setattr(searching, "READ_BESIDE_IDS", 2)
    first, *_, last = pages(site.viewer, q="a-100")
    assert first["calls"] == [] and first["looked_back_to"] and last["looked_back_to"] is None
    assert [each["ref"] for each in page(site.viewer, q="ann")["calls"]] == [refs["order"]]
    text = site.console(site.viewer.secret).get("/calls?q=a-100").text
    assert "Look further back" in text and "No call matches" not in text


def test_other_tenants_use_none_of_the_budget_and_show_nowhere(site, refs, monkeypatch):
    small, submitter = site.api(site.issue("s", "view", ["small"])), site.api(site.issue("o2", "submit", ["small"]))
    body = {"actor": ACTOR | {"tenant": "small"}, "conversation": "c", "turn": "t", "calls": [call("echo", a="needle")]}
    own = submitter.post("/v1/turns", json=body).json()["refs"]
    site.post(*(call("echo", a="needle", n=number) for number in range(20)))
    monkeypatch.setattr(searching, "READ", 3)
    monkeypatch.setattr(searching, "FILTERED", 3)
    for query in ({}, {"q": "needle"}, {"q": "u-1"}):
        only = page(small, **query)
        assert ([each["ref"] for each in only["calls"]], only["next"]) == (own, None)
    assert found(small, q=refs["order"]) == found(small, tenant="acme") == []
    many = site.api(site.issue("m", "view", ["small", *map(str, range(60))]))
    assert found(many) == own


def test_a_search_goes_on_when_the_call_at_its_cursor_is_deleted(site, refs):
    gone = site.ref(call("echo", order="A-100"))
    after = page(site.viewer, q="a-100", limit=1)["next"]
    with site.database.transaction() as tx:
        tx.run(delete(schema.turns).where(schema.turns.c.identity == gone[:32]))
    assert [each["ref"] for each in page(site.viewer, q="a-100", after=after)["calls"]] == [refs["order"]]


@pytest.mark.parametrize(
    ("query", "field"),
    [("since=yesterday", "since"), ("since=2026-02-02&until=2026-02-01", "until"), ("state=odd", "state"),
     ("tool=%00", "tool"), ("until=9999-12-31", "until"), ("q=" + "x" * 257, "q")],
)  # fmt: skip
def test_a_bad_filter_gets_a_sentence_beside_its_field(site, query, field):
    response = site.console(site.viewer.secret).get(f"/calls?{query}")
    assert response.status_code == 422
    assert re.findall(r'id="field-(\w+)-note" role="alert">[A-Z][^<]+\.<', response.text) == [field]


@pytest.mark.parametrize("ledger_url", ["sqlite"], indirect=True)
def test_no_search_or_overview_reads_a_whole_table(site, refs):
    """PostgreSQL would rightly scan tables as small as these. SQLite plans the same for any size."""
    plans = []

    def explain(connection, cursor, statement, parameters, *_):
        if statement.startswith("SELECT") and "AnyIO" in threading.current_thread().name:
            plans.extend(row[3] for row in cursor.connection.execute(f"EXPLAIN QUERY PLAN {statement}", parameters))

    consoles = [site.console(site.issue("planner", "view", tenants)) for tenants in (None, ["acme"])]
    event.listen(Engine, "after_cursor_execute", explain)
    try:
        for console in consoles:
            for path in ("/calls?q=ann", "/calls?state=unknown", "/calls?actor=Ann&since=2026-01-01", "/overview"):
                assert console.get(path).status_code == 200
    finally:
        event.remove(Engine, "after_cursor_execute", explain)
    assert [plan for plan in plans if re.match(r"(SCAN|SEARCH) toolfleet_(turns|calls)(?! USING)", plan)] == []
    for index in (
        "turns_of_conversation",
        "turns_of_actor",
        "turns_of_tenant",
        "turns_to_purge",
        "calls_by_request_id",
    ):
        assert any(re.match(rf"SEARCH \w+ USING .*INDEX toolfleet_{index} ", plan) for plan in plans), index


def test_the_command_searches_too(site, refs, ledger_url):
    def run(*arguments):
        return toolfleet(
            "calls",
            "--fleet",
            site.fleet.name,
            *arguments,
            TOOLFLEET_DATABASE_URL=ledger_url,
            TOOLFLEET_ENCRYPTION_KEYS=KEY,
        )

    (parent,) = map(json.loads, run("-q", "23", "--json").stdout.splitlines())
    assert (parent["ref"], parent["matching_items"][0]["index"]) == (refs["bulk"], 23)
    assert [line.split()[0] for line in run("-q", "ANN").stdout.splitlines()] == [refs["mention"], refs["order"]]
