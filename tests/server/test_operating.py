"""Switches, limits, confirmations and edits, over HTTP and from the command line."""

import json

import pytest

from tests.server.site import Site, call
from tests.support.processes import toolfleet
from tests.support.servers import wait_until
from toolfleet_workers import Budget, Limit

ACTOR = {"tenant": "acme", "id": "u-1"}


@pytest.fixture
def site(fleet, tmp_path):
    @fleet.tool(
        limits=[Limit("api", rate="50/s"), Budget("calls", limit=5)],
        confirm=lambda args: args.amount > 5,
        approval=lambda args: args.amount > 5,
        editable=True,
    )
    def pay(amount: int):
        """Pay."""
        return amount

    with Site(fleet, f"sqlite:///{tmp_path}/ledger.db") as site:
        yield site


def test_a_token_to_operate_steers_its_tenants_and_reads_no_call(site):
    everyone, acme = (site.api(site.issue("ops", "operate", tenants)) for tenants in (None, ["acme"]))
    for refused in (
        site.submitter.post("/v1/operate/switches/pause", json={"tenant": "acme"}),
        acme.post("/v1/operate/switches/pause", json={}),
        acme.post("/v1/operate/cancel", json={"tenant": "other"}),
        acme.post("/v1/operate/limits/api", json={"rate": "1/s"}),
        everyone.get(f"/v1/calls/{site.ref(call('pay', amount=1))}"),
    ):
        assert refused.status_code == 403
    assert acme.post("/v1/operate/switches/pause", json={"tool": "pai", "tenant": "acme"}).status_code == 404
    answer = acme.post("/v1/operate/switches/pause", json={"tool": "pay", "tenant": "acme"}).json()
    assert answer == {"switches": [{"kind": "pause", "tool": "pay", "tenant": "acme", "actor": None}]}
    report = everyone.post("/v1/operate/limits/api", json={"rate": "1/h", "reason": "Slow."}).json()
    assert (report["limits"]["api"]["rate"], report["budgets"]["calls"]["spent"]) == ("1/h", "1")
    site.post(call("pay", amount=9), priority=3)
    assert acme.post("/v1/operate/cancel", json={"tenant": "acme"}).json() == {"calls": 1}
    history = everyone.get("/v1/operate/history").json()["operations"]
    assert [(each["action"], each["by"]) for each in history] == [
        ("cancel", "ops"),
        ("change_limit", "ops"),
        ("pause", "ops"),
    ]


def test_a_call_is_confirmed_and_then_approved_with_an_edit(site):
    approver = site.api(site.issue("boss", "approve", roles=["approver"]))
    ref = site.ref(call("pay", amount=9), actor=ACTOR)
    path, yes = f"/v1/calls/{ref}", {"actor": ACTOR, "confirmed": True}
    assert site.viewer.get(path).json()["waiting"]["reason"] == "confirmation"
    assert approver.post(f"{path}/confirm", json=yes).status_code == 403
    assert site.submitter.post(f"{path}/confirm", json=yes).json()["waiting"]["reason"] == "approval"
    assert site.submitter.post(f"{path}/approve", json={"arguments": {"amount": 1}}).status_code == 403
    assert approver.post(f"{path}/approve", json={"arguments": {"amount": "x"}}).status_code == 409
    for unreadable in ("7.00000000000000000001", r'"\ud800"'):
        content, headers = f'{{"arguments": {{"amount": {unreadable}}}}}', {"content-type": "application/json"}
        assert approver.post(f"{path}/approve", content=content, headers=headers).status_code == 422
    edited = approver.post(f"{path}/approve", json={"arguments": {"amount": 7}}).json()
    assert (edited["earlier_arguments"], edited["waiting"]["reason"]) == (['{"amount":9}'], "confirmation")
    site.submitter.post(f"{path}/confirm", json=yes | {"version": 1})
    site.wait_for(ref, "succeeded")
    assert site.viewer.get(path).json()["result"]["output"] == 7


def test_the_commands_need_only_the_fleets_name(site, fleet, tmp_path):
    def cli(*arguments):
        return toolfleet(*arguments, "--fleet", fleet.name, "--ledger", tmp_path / "ledger.db")

    assert cli("pause", "pay", "--tenant", "").returncode == 2
    assert "pause" in cli("pause", "pay", "--as", "ann").stdout
    wait_until(lambda: site.worker.registry.controls.in_force)
    (ref,) = site.post(call("pay", amount=1), wait=0)["refs"]
    assert "pause, pay" in cli("show", ref).stdout
    assert "1 calls wait" in cli("cancel", "--tool", "pay").stdout
    assert "api (changed)" in cli("limits", "api", "--rate", "5/s").stdout
    assert "Nothing is paused" in cli("resume", "pay").stdout
    site.wait_for(ref, "succeeded")
    assert json.loads(cli("limits", "--json").stdout)["history"][-1]["by"] == "ann"
