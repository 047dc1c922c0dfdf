"""Teams that deploy apart, on real workers. `tests/turns/test_teams.py` has the rules of a mixed turn."""

import json

from tests.apps.counter import entries
from tests.support.servers import wait_until
from tests.support.turns import BOSS, USER, call, run, statuses, submit

BILLING, SHIPPING = "tests.apps.teams:billing", "tests.apps.teams:shipping"


def names(client):
    return [tool["function"]["name"] for tool in client.tools(USER)]


def test_teams_share_a_fleet_scale_to_zero_and_retire_tools(deploy):
    fleet = deploy(SHIPPING)
    workers = [fleet.worker(wait=False), fleet.worker(wait=False, TOOLFLEET_APP=BILLING)]
    shipping, billing = (worker.wait_ready() for worker in workers)
    client = fleet.client()
    assert [names(client) for _ in range(4)] == [["charge", "refund", "ship"]] * 4

    def by_name(*arguments):
        return fleet.cli(*arguments, "--fleet", fleet.name, TOOLFLEET_APP="absent:fleet")

    for order in "abcd":
        turn = run(client, call("charge", order=order), call("ship", order=order), merge="fail_fast")
        assert [result.output["pid"] for result in turn.results] == [billing.pid, shipping.pid]
    wait_until(lambda: sum("heard" in entry["tool"] for entry in entries(fleet.folder)) >= 16)
    done = [(entry["tool"], entry["name"], entry["pid"]) for entry in entries(fleet.folder)]
    assert [tool for tool, name, _ in done if name == "a"] == ["authorize", "charge", "ship"]
    assert {pid for tool, _, pid in done if tool == "authorize"} == {billing.pid}
    assert len({(tool, name) for tool, name, _ in done if "heard" in tool}) == 4

    asking = submit(client, call("refund", order="a"))
    assert statuses(asking.result(30)) == ["pending_approval"]
    refused = by_name("retire", "refund")
    assert refused.returncode == 1 and "still has the tool" in refused.stderr
    assert billing.terminate() == 0
    assert by_name("approvals", "approve", asking.refs[0], "--as", BOSS.id, "--role", "approver").returncode == 0
    waiting = submit(client, call("charge", order="e"))
    assert (names(client), waiting.peek()) == (["charge", "refund", "ship"], None)
    status = json.loads(by_name("status", "--json").stdout)
    assert (status["queues"]["billing"]["ready"], status["tools_without_workers"]) == (2, ["charge", "refund"])

    billing = fleet.worker(TOOLFLEET_APP=BILLING, DROPPED="yes")
    assert (statuses(waiting.result(30)), names(client)) == (["succeeded"], ["charge", "ship"])
    assert billing.terminate() == 0
    assert by_name("retire", "charge").returncode == 0
    assert names(client) == ["ship"]
