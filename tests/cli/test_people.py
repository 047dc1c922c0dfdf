"""The commands for approvers and operators."""

import json

import pytest

from tests.apps.counter import entries
from tests.support.processes import toolfleet
from tests.support.servers import wait_until
from tests.support.turns import STRANGER, call, one, run, statuses, submit

APP = "tests.apps.counter:fleet"
TRICKY = "[red]x[/red]\x1b[2J\u202e"


def records(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_call_is_approved_from_the_terminal_and_its_trail_replayed(deploy):
    fleet = deploy(APP)
    fleet.worker()
    client = fleet.client()
    good, bad = submit(client, call("approved", name=TRICKY)), submit(client, call("approved", name="b"))
    listed = fleet.cli("approvals", "list").stdout
    assert good.refs[0] in listed
    assert r"[red]x[/red]\u001b[2J\u202e" in listed
    own = fleet.cli("approvals", "approve", good.refs[0], "--as", "u-1")
    assert (own.returncode, "their own call" in own.stderr) == (1, True)
    assert "roles: approver" in fleet.cli("approvals", "approve", good.refs[0], "--as", "boss").stderr
    boss = ("--as", "boss", "--role", "approver")
    assert "is approved" in fleet.cli("approvals", "approve", good.refs[0], *boss).stdout
    assert "is rejected" in fleet.cli("approvals", "deny", bad.refs[0], *boss, "--reason", "No.").stdout
    assert [statuses(handle.result(30, until="decided")) for handle in (good, bad)] == [["succeeded"], ["rejected"]]
    (shown,) = records(fleet.cli("show", good.refs[0], "--json"))
    assert [event["what"] for event in shown["history"]] == [
        "requested",
        "pending_approval",
        "approved",
        "running",
        "succeeded",
    ]
    assert (shown["approver"], shown["actor"]["id"], shown["arguments"]) == ("boss", "u-1", {"name": TRICKY})
    page = fleet.cli("show", good.refs[0]).stdout
    assert "by=boss" in page
    assert "\x1b" not in page
    assert "\u202e" not in page


def test_a_person_resolves_an_unknown_call_and_those_who_wait_hear(deploy):
    fleet = deploy(APP, TOOLFLEET_GRACE_SECONDS=0)
    leaving, client = fleet.worker(), fleet.client()
    handles = [submit(client, call("write", name=name, until="go")) for name in "ab"]
    wait_until(lambda: len(entries(fleet.folder)) == 2)
    leaving.terminate()
    fleet.worker()
    repeat = submit(client, call("write", name="a", until="go"))
    assert statuses(repeat.result(30)) == ["unknown"]
    (done, undone), (again,) = (handle.refs[0] for handle in handles), repeat.refs
    assert {found["ref"] for found in records(fleet.cli("calls", "--state", "unknown", "--json"))} == {
        done,
        undone,
        again,
    }
    assert fleet.cli("resolve", done, "--as", "ops").returncode == 2
    assert done in fleet.cli("resolve", again, "--as", "ops", "--failed").stderr
    assert fleet.cli("resolve", done, "--as", "ops", "--succeeded", "--output", '{"id": 7}').returncode == 0
    assert fleet.cli("resolve", undone, "--as", "ops", "--failed", "--note", "Not in the bank's log.").returncode == 0
    assert fleet.cli("resolve", done, "--as", "ops", "--failed").returncode == 1
    assert repeat.result(30, until="known").results[0].output == {"id": 7}
    (fleet.folder / "go").touch()
    assert one(client, call("write", name="b", until="go")).ok
    assert [entry["name"] for entry in entries(fleet.folder)[2:]] == ["b"]


def test_calls_are_filtered_and_purging_keeps_identities_and_open_turns(deploy, database_url):
    fleet = deploy(APP, database_url=database_url)
    fleet.cli("migrate")
    fleet.worker()
    client = fleet.client()
    old = run(client, call("write", name="private"), call("nothing"), turn="old")
    waiting = run(client, call("approved", name="kept"), actor=STRANGER)

    def tools(*options):
        return [found["tool"] for found in records(fleet.cli("calls", "--json", *options))]

    assert tools() == ["approved", "nothing", "write"]
    assert (
        tools("--tenant", "acme", "--code", "TOOL_NOT_AVAILABLE")
        == tools("--turn", "old", "--limit", "1")
        == ["nothing"]
    )
    assert "of 0 turns" in fleet.cli("purge").stdout
    assert "of 1 turns" in fleet.cli("purge", "--days", "0").stdout
    (shown,) = records(fleet.cli("show", old.results[0].ref, "--json"))
    assert "private" not in json.dumps(shown)
    assert len(shown["history"]) == 3
    again = run(client, call("write", name="private"), call("nothing"), turn="old")
    assert (statuses(again), again.replayed, len(entries(fleet.folder))) == (statuses(old), True, 1)
    assert "no longer kept" in again.results[0].text()
    assert records(fleet.cli("show", waiting.results[0].ref, "--json"))[0]["arguments"] == {"name": "kept"}


def test_workers_purge_by_themselves(start, fleet):
    fleet.add_tool(name="act", description="Act.", schema={}, handler=lambda ctx, args: "private")
    client = start(retention_days=0.2 / 86400)
    assert one(client, call("act"), turn=1).output == "private"
    wait_until(lambda: one(client, call("act"), turn=1).output is None)


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "told"),
    [
        (["tools", "--app", "nowhere:fleet"], {}, 2, "no module 'nowhere'"),
        (["tools", "--app", "tests.apps.counter:entries"], {}, 2, "no Fleet named 'entries'"),
        (["calls", "--app", APP, "--ledger", __file__], {}, 2, "not a SQLite database"),
        (["worker", "--app", APP], {}, 2, "needs Redis or RabbitMQ"),
        (["worker", "--app", APP], {"TOOLFLEET_BROKER_URL": "redis://127.0.0.1:1"}, 2, "needs a ledger"),
        (["worker", "--app", APP], {"TOOLFLEET_LEASE_SECONDS": "soon"}, 2, "TOOLFLEET_LEASE_SECONDS"),
        (["migrate"], {"TOOLFLEET_DATABASE_URL": "mysql://u:hunter2@127.0.0.1/db"}, 2, "needs a ledger"),
        (["migrate"], {"TOOLFLEET_DATABASE_URL": "postgres://u:a@hunter2@127.0.0.1:1/db"}, 2, "Percent-encode"),
        (["migrate"], {"TOOLFLEET_DATABASE_URL": "postgres://u:hunter2@127.0.0.1:1/db"}, 6, "Cannot use the ledger"),
    ],
)
def test_a_mistake_gets_one_clear_line(tmp_path, arguments, variables, status, told):
    done = toolfleet(*arguments, cwd=tmp_path, **variables)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert told in done.stderr
    assert "hunter2" not in done.stderr


def test_tools_are_listed_for_a_role():
    shop = ["tools", "--app", "toolfleet_workers.demo.shop"]
    assert "request_refund" in toolfleet(*shop).stdout
    declared = json.loads(toolfleet(*shop, "--role", "guest", "--format", "anthropic").stdout)
    assert [tool["name"] for tool in declared] == ["get_order", "create_ticket"]
