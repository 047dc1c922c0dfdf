"""The pages say what really happened. They are read here without a browser, and so without their script."""

import csv
import html
import io
import re
import secrets
import time
from decimal import Decimal

import pytest

from tests.server.office import Office, read
from tests.server.site import ACTOR, Site, call
from tests.support.servers import wait_until
from toolfleet_contracts import Actor, State
from toolfleet_workers import Budget, Fleet
from toolfleet_workers.ledger import retention, turns
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.server.console import worklist_pages
from toolfleet_workers.service import explaining
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.tools.catalog import Listing


@pytest.fixture(scope="module")
def site(ledger_url):
    office = Office(fleet := Fleet(f"f{secrets.token_hex(4)}"))
    with Site(fleet, ledger_url) as site:
        site.office = office
        yield site
        office.may_end.set()


class Tenant:
    """A tenant of its own, whose lists are empty, with `boss` signed in."""

    def __init__(self, site):
        self.site, self.name = site, f"t{secrets.token_hex(4)}"
        self.actor = ACTOR | {"tenant": self.name}
        self.boss = self.person("boss")

    def person(self, name, purpose="approve"):
        return self.site.console(self.site.issue(name, purpose, [self.name], roles=["finance", "approver"]))

    def run(self, *calls, turn=None, conversation="c", **options):
        named = {"actor": Actor(**self.actor), "conversation": conversation, "turn": turn or secrets.token_hex(4)}
        made = [
            {"type": "tool_use", "id": f"c{n}", "name": each["name"], "input": each["arguments"]}
            for n, each in enumerate(calls)
        ]
        response = {"type": "message", "role": "assistant", "content": made, "stop_reason": "tool_use"}
        return self.site.client.run(response, **named, **options).results

    def ref(self, a_call, **options):
        return self.run(a_call, **options)[0].ref

    def send(self, path, person=None, **form):
        person = person or self.boss
        return person.post(path, data={"csrf": person.csrf, **form}, follow_redirects=True)

    def page(self, path):
        return read(self.boss.get(path))

    def sees(self, path, text):
        wait_until(lambda: text in self.page(path), what=f"{path} to say {text!r}")

    def record(self, ref):
        return self.site.database.query(turns.load_call, self.site.fleet.name, ref)[1]


@pytest.fixture
def tenant(site):
    return Tenant(site)


def test_an_approved_call_that_is_then_refused_says_both(tenant):
    ref = tenant.ref(call("pay", amount=5000))
    tenant.send(f"/calls/{ref}/approve", read="true")
    tenant.sees(f"/calls/{ref}", "Approved by boss. It was refused, and did not run (TOO_MUCH).")
    assert "note good" not in tenant.boss.get(f"/calls/{ref}").text
    late = tenant.send(f"/calls/{ref}/approve", tenant.person("deputy"), read="true")
    assert late.status_code == 409 and "it was approved by boss, and then it was refused (TOO_MUCH)" in read(late)


def test_an_approved_call_that_is_held_says_what_it_waits_for(tenant):
    first, second = (result.ref for result in tenant.run(call("pay", amount=1), call("pay", amount=2)))
    answer = tenant.send(f"/calls/{second}/approve", read="true")
    assert "Approved by boss. It waits for an earlier call of its turn." in read(answer) and first in answer.text


def test_an_approval_that_ran_out_is_expired(tenant):
    ref = tenant.ref(call("waive"))
    wait_until(lambda: tenant.record(ref).state == "rejected")
    assert "waive Expired" in tenant.page(f"/calls/{ref}") and "waive Expired" in tenant.page("/calls")
    assert "has run out" in read(tenant.send(f"/calls/{ref}/approve", read="true"))


def test_the_inbox_counts_filters_and_keeps_the_readers_place(tenant, monkeypatch):
    monkeypatch.setattr(worklist_pages, "CARDS", 2)
    refs = [tenant.ref(call("pay", amount=amount)) for amount in (11, 22)] + [tenant.ref(call("refund", amount=33))]
    assert "<title>(3) Approvals" in tenant.boss.get("/").text
    for query, wanted in [("text=+22+", [refs[1]]), ("tool=REFUND", [refs[2]]), ("tenant=acme", [])]:
        assert re.findall(r'data-keep="(.+?)"', tenant.boss.get(f"/?{query}").text) == wanted
    later = f"/?after={refs[1]}"
    answer = tenant.send(f"/calls/{refs[2]}/deny", reason="No.", back=later)
    assert answer.history[0].headers["location"] == f"{later}&keep={refs[2]}#call-{refs[2]}"
    assert "Denied by boss" in read(answer)
    for emptied in (later, f"/?after={'0' * 32}-0"):
        assert re.findall(r'data-keep="(.+?)"', tenant.boss.get(emptied).text) == refs[:2]
    assert tenant.send(f"/calls/{refs[0]}/deny", reason="No.", back="//a.example").url.path == f"/calls/{refs[0]}"


def test_several_calls_are_approved_only_as_they_were_shown(tenant):
    plain, edited = tenant.ref(call("pay", amount=1)), tenant.ref(call("pay", amount=900, needs=2))
    shown = re.findall(r'name="shown" value="(.+?)"', tenant.boss.get(f"/review?ref={plain}&ref={edited}").text)[:2]
    assert tenant.send("/review", decision="approve", shown=shown).status_code == 422
    editor = Actor(tenant=tenant.name, id="deputy", roles={"finance"})
    tenant.site.client.approve(edited, approver=editor, arguments={"amount": 800})
    answer = tenant.send("/review", decision="approve", shown=shown, read="true")
    assert answer.status_code == 409 and "edited since you saw it" in read(answer)
    assert (tenant.record(plain).approver, tenant.record(edited).approver) == ("boss", None)
    inbox = tenant.page("/")
    assert "Edited by deputy amount was 900, and is now 800" in inbox and "1 of 2 approvals" in inbox
    assert "by boss and deputy" in read(tenant.send("/review", decision="approve", shown=f"{edited}:1", read="true"))


def test_a_late_success_contradicts_a_person_until_someone_has_checked(tenant):
    tenant.site.office.may_end.clear()
    ref = tenant.ref(call("dawdle", to="x"))
    assert "Its handler was never seen to stop" in tenant.page("/unknown")
    form = {"outcome": "failed", "note": "Not on the statement."}
    assert [tenant.send(f"/calls/{ref}/resolve", **form).status_code for _ in range(2)] == [200, 200]
    tenant.site.office.may_end.set()
    tenant.sees("/unknown?show=contradicted", "a later report says that it took effect")
    assert "See the contradictions" in tenant.page("/")
    assert '"message":"This call was reported to have changed nothing. A later' in tenant.page(f"/calls/{ref}")
    tenant.send(f"/calls/{ref}/resolve", **form)  # the first form once more must not dismiss it
    assert tenant.record(ref).contradicted
    form = {"outcome": "succeeded", "note": "It is there now.", "output": '{"sent": 1.50}', "contradiction": "true"}
    for _ in range(2):
        answer = tenant.send(f"/calls/{ref}/resolve", **form)
    assert "Resolved by boss. It succeeded." in read(answer) and read(answer).count("· note It is there now.") == 1
    assert "No result is contradicted" in tenant.page("/unknown?show=contradicted")
    (again,) = tenant.run(call("dawdle", to="x"))
    assert (again.duplicate, again.output) == (True, {"sent": 1.5})


@pytest.mark.parametrize("stands", [True, False])
def test_a_contradicted_success_is_upheld_or_corrected_and_its_closed_turn_is_not_undone(tenant, stands):
    client, parcel = tenant.site.client, tenant.name
    reserved, shipped = tenant.run(call("reserve", item="a"), call("ship", parcel=parcel), merge="all_or_nothing")
    client.complete(tenant.site.office.tokens[parcel], "delivered")
    client.fail(tenant.site.office.tokens[parcel], "LOST", "It is lost.")
    api = tenant.site.api(tenant.site.issue("boss", "approve", [tenant.name], roles=["approver"]))
    assert api.post(f"/v1/calls/{shipped.ref}/resolve", json={"succeeded": stands}).status_code == 409
    found = api.post(f"/v1/calls/{shipped.ref}/resolve", json={"succeeded": stands, "contradiction": True}).json()
    assert (found["state"], found["result"]["output"]) == (("succeeded", "delivered") if stands else ("failed", None))
    assert not found["result"]["contradicted"] and tenant.record(reserved.ref).undo is None
    assert tenant.run(call("ship", parcel=parcel))[0].duplicate is stands


def test_an_undone_write_is_shown_as_undone_and_an_undo_in_doubt_is_resolved(tenant):
    undone, doubtful = (
        tenant.run(call("reserve", item=item), call("reserve", item="none"), merge="all_or_nothing")[0].ref
        for item in ("a", "lost")
    )
    assert "reserve Undone" in tenant.page(f"/calls/{undone}") and "Succeeded" not in tenant.page("/calls")
    assert f"Key of its undo {doubtful}-undo" in tenant.page("/unknown?show=undos")
    answer = tenant.send(f"/calls/{doubtful}/resolve", outcome="failed", note="Gone.", back="/unknown?show=undos")
    assert "reserve Undone" in read(answer) and "No undo is in doubt" in read(answer)


def test_unknown_and_pending_calls_show_what_to_look_for_upstream(tenant):
    pending = tenant.ref(call("ship", parcel="p"))
    assert f'Idempotency key {pending} Upstream request req-p Job "job-p"' in tenant.page("/pending")
    ref = tenant.run(call("post", to="a"), call("post", to="b"))[0].ref
    assert tenant.page("/unknown").count(f"Idempotency key {tenant.site.office.keys[-1]}") == 2
    tenant.send(f"/calls/{ref}/resolve", outcome="succeeded", note="Seen.", output="00123")
    assert tenant.record(ref).output == '"00123"'


def test_a_bad_field_has_a_sentence_beside_it_and_keeps_what_was_typed(tenant):
    ref = tenant.ref(call("wire", to="x"))
    answer = tenant.send(f"/calls/{ref}/resolve", outcome="succeeded", note="On page 2.", output="{id: 1}")
    assert answer.status_code == 422 and "(optional) This starts like JSON but is not valid." in read(answer)
    assert 'value="On page 2."' in answer.text and tenant.record(ref).state == "unknown"
    assert "Tool Leave out tabs, line breaks" in tenant.page("/?tool=%00")
    assert "Conversation Use at most 256 characters." in tenant.page(f"/conversations?conversation={'c' * 300}")
    assert 'The "ref" in this address or form is not valid' in tenant.page("/calls/nonsense")


def test_a_conversation_has_what_the_model_was_told_and_what_changed(tenant):
    first = tenant.run(call("echo", a=1), turn="z")
    first += tenant.run(call("refund", amount=1, pin="s3cret"), call("ship", parcel="q"), turn="a")
    tenant.send(f"/calls/{first[1].ref}/approve", read="true")
    wait_until(lambda: tenant.record(first[2].ref).state == "pending")
    last = tenant.site.client.complete(tenant.site.office.tokens["q"], "arrived").result
    page = tenant.page(path := f"/conversations?tenant={tenant.name}&conversation=c")
    places = [page.index(f"The model was told {result.text()}") for result in first]
    assert places == sorted(places) and page.index(f"to {last.text()}") > places[-1]
    assert "s3cret" not in page and tenant.record(first[0].ref).earlier_results is None
    assert "There is no such conversation" in Tenant(tenant.site).page(path)
    with tenant.site.database.transaction() as tx:
        retention.purge(tx, tenant.site.fleet.name, -1)
    assert tenant.record(first[1].ref).earlier_results is None and "The model was told" not in tenant.page(path)


def test_what_the_model_was_told_stays_while_an_approved_call_runs(tenant):
    told = tenant.run(call("echo", a=1), call("pay", amount=1), call("slow"))
    tenant.send(f"/calls/{told[1].ref}/approve", read="true")
    tenant.sees(f"/calls/{told[2].ref}", "It is running.")
    page = tenant.page("/conversations?conversation=c")
    assert all(f"The model was told {result.text()}" in page for result in told) and page.count("Changed later") == 1


def test_the_timeline_names_each_wait_and_attempt(tenant):
    ref = tenant.run(call("knock"), call("knock"))[1].ref
    steps = "Waiting for the limit door .* Attempt 1: it asked to be retried .* Attempt 2: succeeded"
    assert re.search(steps, tenant.page(f"/calls/{ref}"))
    assert "Waiting to be tried again" in tenant.page(f"/turns/{ref[:32]}")


def test_a_bulk_calls_items_are_filtered_downloaded_and_retried_once(tenant):
    ref = tenant.ref(call("mail_all", count=30))
    assert 'badge warning">27 succeeded, 3 failed<' in tenant.boss.get("/bulk").text
    assert tenant.page(f"/calls/{ref}?code=NO_ADDRESS").count('NO_ADDRESS {"to"') == 3
    text = tenant.boss.get(f"/calls/{ref}/items.csv?status=failed").content.decode("utf-8-sig")
    rows = [(row["item"], row["code"], row["arguments"]) for row in csv.DictReader(io.StringIO(text))]
    assert rows == [(str(to + 1), "NO_ADDRESS", f'{{"to":{to}}}') for to in (3, 13, 23)]
    assert Tenant(tenant.site).boss.get(f"/calls/{ref}/items.csv").status_code == 404
    assert tenant.send(f"/calls/{ref}/retry", tenant.person("auditor", "view"), sure="true").status_code == 403
    assert tenant.send(f"/calls/{ref}/retry").status_code == 422
    for _ in range(2):
        answer = tenant.send(f"/calls/{ref}/retry", sure="true")
    assert read(answer).count("Retry of failed items asked for · by boss") == 1
    tenant.sees("/bulk", "3 failed 3 in all")
    assert tenant.page("/bulk").count("mail_all") == 2


def test_a_token_to_operate_reads_no_call(tenant, monkeypatch):
    ref = tenant.ref(call("mail_all", count=1))
    monkeypatch.setattr(Caller, "of_token", lambda token: Caller.operating(token.holder))
    paths = ["/unknown", "/pending", "/bulk", "/review", "/conversations", f"/turns/{ref[:32]}"]
    for path in [*paths, f"/calls/{ref}", f"/calls/{ref}/items.csv"]:
        assert tenant.boss.get(path).status_code == 403, path
    assert tenant.boss.get("/").headers["location"] == "/overview"


def test_a_conversations_id_keeps_its_outer_spaces(tenant):
    tenant.run(call("echo", a=1), conversation=" c ")
    assert "The model was told" in tenant.page("/conversations?conversation=+c+")
    assert "There is no such conversation" in tenant.page("/conversations?conversation=c")


def test_a_users_own_answer_is_not_shown_as_an_approvers(tenant):
    yes, no, actor = *(tenant.ref(call("close_account", name=name)) for name in "ab"), Actor(**tenant.actor)
    tenant.site.client.confirm(yes, actor=actor)
    tenant.site.client.decline(no, actor=actor)
    tenant.sees(f"/calls/{yes}", "Confirmed by its own user. It succeeded.")
    assert "Declined by its own user. It did not run." in tenant.page(f"/calls/{no}")


@pytest.mark.parametrize(("due_for", "reason"), [(-1, "worker"), (60, "limit")])
def test_a_rate_is_not_blamed_before_a_worker_has_looked(tenant, due_for, reason):
    site = tenant.site
    turn, record = site.database.query(turns.load_call, site.fleet.name, tenant.ref(call("tip")))
    record.state = State.APPROVED
    turn.plan(record, Step.RUN, time.time() - due_for)
    (view,) = site.database.query(explaining.views, site.fleet.registry, [(turn, record)])
    assert view.waiting.reason == reason


def test_an_item_has_one_number_on_every_page(tenant):
    ref = tenant.ref(call("mail_all", count=5))
    assert "4 Failed NO_ADDRESS" in tenant.page(f"/calls/{ref}")
    assert "item 4 Failed" in tenant.page("/calls?code=NO_ADDRESS")


def test_deciding_several_calls_after_the_session_ended_says_that_nothing_was_decided(site):
    assert "so nothing was decided" in site.http().post("/review", data={"read": "true"}, follow_redirects=True).text


def test_a_list_of_approvals_starts_again_if_its_cursor_leads_nowhere(tenant):
    mine, theirs = tenant.ref(call("pay", amount=1)), Tenant(tenant.site).ref(call("pay", amount=1))
    api = tenant.site.api(tenant.site.issue("auditor", "view", [tenant.name]))
    for after in (f"{'0' * 32}-0", theirs):
        assert [each["ref"] for each in api.get("/v1/approvals", params={"after": after}).json()["calls"]] == [mine]


def test_an_approver_edits_only_what_the_tool_allows_and_the_rest_stays_exact(tenant):
    ref = tenant.ref(call("remit", amount=90, to='<a">', memo="two\r\nlines", pin="s3cret"))
    path = f"/calls/{ref}/edit"
    assert path in tenant.boss.get("/").text
    shown = tenant.boss.get(path).text
    fields = re.findall(r'<label for="field-(argument-\w+)">(\w+)<.*?value="(.*?)"', shown, re.S)
    assert sorted(label for _, label, _ in fields) == ["amount", "memo", "to"] and "s3cret" not in shown
    form = {name: "40.10" if label == "amount" else html.unescape(text) for name, label, text in fields}
    assert tenant.send(path, **form).status_code == 422
    assert tenant.send(path, tenant.person("auditor", "view"), read="true", **form).status_code == 403
    for _ in range(2):
        assert "amount was 90, and is now 40.1" in read(tenant.send(path, read="true", **form))
    tenant.sees(f"/calls/{ref}", "It succeeded.")
    assert tenant.site.office.remitted == [(Decimal("40.10"), '<a">', "two\r\nlines", "s3cret")]


def test_an_edit_that_is_bad_refused_or_out_of_date_changes_nothing(tenant):
    ref = tenant.ref(call("pay", amount=900, needs=2))

    def edit(text, name=b"amount"):
        return tenant.send(f"/calls/{ref}/edit", read="true", version=0, **{f"argument-{name.hex()}": text})

    assert "amount Write a number like" in read(edit('1,"needs":1'))
    assert "You cannot make this edit" in read(edit("1", b"gone"))
    answer = edit("8.5")
    assert "The edited call is refused" in read(answer) and 'value="8.5"' in answer.text
    editor = Actor(tenant=tenant.name, id="deputy", roles={"finance"})
    tenant.site.client.approve(ref, approver=editor, arguments={"amount": 800})
    answer = edit("850")
    assert "edited since you saw it" in read(answer) and 'value="800"' in answer.text
    assert list(tenant.record(ref).policy["approvals"]) == ["deputy"]


def test_a_server_without_the_code_knows_who_approves_and_edits_a_call_over_its_budget(fleet):
    budget = Budget("credit", limit=1, when_exceeded="approval")

    @fleet.tool(limits=[budget], approvers={"finance"}, editable={"amount"})
    def spend(amount: int) -> None:
        """Spend."""

    options = Listing.of(fleet.registry.tools["spend"]).options
    assert (options.approvers, options.editable) == ({"finance"}, {"amount"})
