"""Erasing and exporting a person, a conversation and a tenant."""

import json
import threading

import pytest

from tests.privacy.shop import BOSS, add_tools, cli, opened, personal_data, stored, use_everything
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, run, submit
from toolfleet_contracts import Actor, NotFound, TurnForgotten
from toolfleet_producers.encryption import new_key
from toolfleet_workers.ledger import audit, controls, tokens
from toolfleet_workers.ledger.subjects import Subject
from toolfleet_workers.maintenance.cleaner import clean
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.operating import Operations


def erase(url, fleet, *subject, keys=None):
    with personal_data(url, fleet, keys) as data:
        return data.erase(Subject(*subject))


def exported(url, fleet, *subject, keys=None):
    with personal_data(url, fleet, keys) as data:
        return list(data.export(Subject(*subject)))


def let_workers_clean(url, fleet):
    with opened(url, fleet) as database:
        list(clean(database, fleet.name, 30, None))
        database.scrub()


@pytest.mark.parametrize(
    ("database_url", "keys"),
    [("sqlite", None), ("postgresql", None), pytest.param("postgresql", new_key(), id="encrypted")],
    indirect=["database_url"],
)
def test_nothing_of_a_person_is_left_and_nothing_of_theirs_runs_again(fleet, start, database_url, keys):
    seen, mark, url = add_tools(fleet), f"mark{fleet.name}", database_url
    person = Actor(tenant="acme", id=f'{mark}-Åse "x"', roles={"approver", f"{mark}-role"})
    namesake = Actor(tenant="other", id=person.id[1:])
    client = start(max_shown_bytes=512, encryption_keys=keys)
    theirs = use_everything(client, seen, person, f"{mark}-data", conversation=f"{mark}-chat")
    as_approver = Actor(tenant="acme", id=person.id, roles={"approver"})
    others = use_everything(client, seen, USER, "kept", approver=as_approver, words=f"{mark}-words")
    kept = one(client, call("look", text="kept"), actor=namesake)
    with opened(url, fleet, keys) as database:
        operations = Operations(database, fleet.registry, start.embedded.worker.settings, Caller.operating("ops"))
        for action in ("pause", "resume"):
            operations.switch(action, None, "acme", person.id, f"Asked by {mark}")
        with database.transaction() as tx:
            tokens.issue(tx, fleet.name, person.id, tokens.Purpose.VIEW, ["acme"], by=person.id)
            audit.dead_letter(tx, fleet.name, "malformed request", json.dumps(json.dumps({"id": person.id})))
    before = exported(url, fleet, "acme", person.id, keys=keys)
    assert {each["actor"]["id"] for each in before} == {person.id}
    assert before[0]["result"]["output"][0] == f"{mark}-data" * 100 and before[0]["arguments"]["pin"] != "123456"
    assert [event["what"] for event in before[0]["history"]] == ["requested", "running", "succeeded"]

    done = erase(url, fleet, "acme", person.id, keys=keys)
    assert (done.turns, done.decisions, done.open_turns, done.undelivered_turns) == (13, 5, 0, 0)
    assert mark not in stored(url)
    assert exported(url, fleet, "acme", person.id, keys=keys) == []
    with pytest.raises(NotFound):
        client.call(theirs.paid, actor=person)
    payment = call("pay", order=f"{mark}-data", amount="73.19")
    with pytest.raises(TurnForgotten):
        run(client, payment, actor=person, conversation=f"{mark}-chat", turn=f"paid-{person.id}")
    for options in ({"dry_run": True}, {}):
        again = one(client, payment, **options)
        assert (again.status, again.code, again.next_step) == ("rejected", "IDEMPOTENCY_CONFLICT", "do_not_retry")
    assert seen.paid == [f"{mark}-data", "kept"]

    denied = client.call(others.denied, actor=USER)
    assert (denied.approver, denied.state, denied.arguments) == ("[erased]", "rejected", {"text": "kept2"})
    assert client.progress(others.bulk, actor=USER).succeeded == 1
    assert client.call(kept.ref, actor=namesake).result.output == "kept"
    with opened(url, fleet, keys) as database:
        trail = [each for each in database.query(controls.history, fleet.name, 10) if each.action == "erase"]
    assert [(each.person, each.detail) for each in trail] == [("officer", {"of": "actor", "tenant": "acme"})]


def test_what_has_not_settled_is_named_and_erased_later(fleet, start, database_url):
    seen, mark, url, told = add_tools(fleet), f"mark{fleet.name}", database_url, threading.Event()
    person = Actor(tenant="acme", id=f"{mark}-id", roles={"approver"})

    @fleet.tool(description="Twice.", approval=True, approvals_needed=2)
    def twice():
        return "done"

    @fleet.on_settled
    def listener(view):
        if view.tool == "look":
            assert told.wait(10)

    client = start()
    waiting = [one(client, each, actor=person) for each in (call("ship", order=mark), call("write", text=f"{mark}?"))]
    listed = submit(client, call("write_all", text=mark), actor=person)
    half = submit(client, call("twice"))
    client.approve(half.result().results[0].ref, approver=person)
    one(client, call("look", text=mark), actor=person)
    listed.result()

    done = erase(url, fleet, "acme", person.id)
    assert (done.turns, done.decisions, done.open_turns, done.undelivered_turns) == (0, 0, 4, 1)
    assert [each["state"] for each in done.open_calls] == ["pending", "unknown", "pending_approval", "pending_approval"]
    # Their approval still counts once, and only once.
    assert client.approve(half.refs[0], approver=person).state == "pending_approval"
    told.set()
    client.complete(seen.tokens[0], mark)
    client.resolve(waiting[1].ref, approver=BOSS, succeeded=False, note=mark)
    for handle in (half, listed):
        client.approve(handle.refs[0], approver=BOSS)
    wait_until(lambda: let_workers_clean(url, fleet) or mark not in stored(url), 20, "the erasure")
    assert sorted(name[:8] for name in client.call(half.refs[0], actor=USER).approved_by) == ["[erased]", "boss"]


def test_a_conversation_or_a_tenant_goes_and_the_rest_stays(fleet, start, database_url):
    add_tools(fleet)
    client, url, tenant = start(), database_url, f"tenant{fleet.name}"
    for actor in (USER, Actor(tenant=tenant, id="u-1")):
        for conversation in ("a", "b"):
            one(client, call("look", text="x"), actor=actor, conversation=conversation)
    assert erase(url, fleet, "acme", None, "a").turns == 1
    assert erase(url, fleet, tenant).turns == 2
    assert [(each["actor"]["tenant"], each["conversation"]) for each in exported(url, fleet, None)] == [("acme", "b")]
    assert tenant not in stored(url)
    assert one(client, call("look", text="x")).output == "x"  # the read that it would have shared has gone


def test_a_duplicate_whose_original_is_erased_before_it_looks_does_not_run(fleet, start, database_url):
    seen, client = add_tools(fleet), start()
    one(client, call("pay", order="1"), conversation="a")
    handle = submit(client, call("ask", text="x"), call("pay", order="1"), after={1: [0]}, conversation="b")
    handle.result()
    erase(database_url, fleet, "acme", None, "a")
    client.approve(handle.refs[0], approver=BOSS)
    repeat = handle.result(until="decided").results[1]
    assert (repeat.status, repeat.next_step, seen.paid) == ("cancelled", "do_not_retry", ["1"])


def test_the_commands_erase_only_when_told_and_never_take_an_empty_name_for_all(fleet, tmp_path):
    add_tools(fleet)
    url = f"sqlite:///{tmp_path}/ledger.db"

    def command(*words):
        return cli(fleet.name, url, *words)

    with fleet.testing(database_url=url) as client:
        one(client, call("pay", order="Åse-1"))
        unknown = one(client, call("write", text="?"))
    assert command("erase", "--tenant", "acme", "--actor", "", "--yes").exit_code == 2
    asked = command("erase", "--tenant", "acme", "--actor", "u-1")
    assert asked.exit_code == 2 and "would erase 2 turns" in asked.stdout and "--yes" in asked.stderr
    lines = command("export", "--tenant", "acme", "--actor", "u-1").stdout.splitlines()
    assert [json.loads(line)["arguments"] for line in lines] == [{"order": "Åse-1"}, {"text": "?"}]
    done = command("erase", "--tenant", "acme", "--actor", "u-1", "--yes")
    assert done.exit_code == 0 and "Erased 1 turns" in done.stdout and unknown.ref in done.stdout
    assert "se-1" not in stored(url)
