from tests.apps.counter import entries
from tests.support.servers import wait_until
from tests.support.turns import call, one, statuses, submit


def test_a_kill_lets_no_call_past_a_budget_and_leaves_no_breaker_open(deploy, tmp_path):
    def entered(tool):
        return [each["name"] for each in entries(tmp_path) if each["tool"] == tool]

    site = deploy("tests.control.app:fleet", TOOLFLEET_HOOK_TIMEOUT_SECONDS=3, TOOLFLEET_LEASE_SECONDS=3)
    doomed, client = site.worker(), site.client()
    assert one(client, call("send", name="lost")).status == "unknown"
    probe = submit(client, call("send", name="probe", until="never"))
    refunds = submit(client, *[call("refund", name=str(n)) for n in range(6)])
    wait_until(lambda: len(entered("check")) == 6 and "probe" in entered("send"))
    doomed.kill()
    (tmp_path / "checked").touch()
    site.worker()
    assert one(client, call("send", name="next")).ok and statuses(probe.result(60)) == ["unknown"]
    assert (statuses(refunds.result(60)).count("succeeded"), len(entered("refund"))) == (3, 3)
