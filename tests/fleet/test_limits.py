"""Limits hold across workers."""

from itertools import accumulate

import pytest

from tests.apps.counter import entries
from tests.conftest import running
from tests.support.servers import Redis, wait_until
from tests.support.turns import USER, call, one, submit

APP = "tests.apps.counter:fleet"


def test_workers_share_a_concurrency_and_a_rate(deploy):
    fleet = deploy(APP)
    fleet.start(3)
    client = fleet.client()
    handles = [submit(client, call("slotted", name=str(n)), *[call("paced", name=str(n))] * 2) for n in range(40)]
    assert {handle.result(60).outcome for handle in handles} == {"complete"}
    log = entries(fleet.folder)
    assert max(accumulate({"in": 1, "out": -1, "paced": 0}[entry["tool"]] for entry in log)) <= 3
    starts = [entry["at"] for entry in log if entry["tool"] == "paced"]
    assert len(starts) == 80
    assert max(starts) - min(starts) > 79 / 50 - 0.1


@pytest.mark.parametrize("scope", [{}, {"SHARED_PER": "tenant"}], ids=["fleet", "tenant"])
def test_queues_take_turns_under_a_limit_that_they_share(deploy, scope):
    fleet = deploy(APP, **scope)
    for worker in [fleet.worker("--queue", queue, wait=False) for queue in ("reports", "default")]:
        worker.wait_ready()
    client = fleet.client()
    submit(client, *[call("export", name=str(n)) for n in range(1000)])
    wait_until(lambda: entries(fleet.folder))
    assert all(one(client, call("look_up", name=str(n))).ok for n in range(3))
    assert len(entries(fleet.folder)) < 500


def test_one_429_pauses_every_worker(deploy):
    fleet = deploy(APP)
    fleet.start(2)
    client = fleet.client()
    refused = submit(client, call("paced", name="a", too_many=3600))
    wait_until(lambda: entries(fleet.folder) and client.call(refused.refs[0], actor=USER).state == "requested")
    handles = [submit(client, call("paced", name=str(n)), deadline=1) for n in range(6)]
    assert {handle.result(30).results[0].code for handle in handles} == {"DEADLINE_PASSED"}


def test_while_redis_is_away_only_rate_limited_calls_wait_and_spend_nothing(deploy):
    with running(Redis()) as counter:
        fleet = deploy(APP, TOOLFLEET_REDIS_URL=counter.url)
        fleet.worker()
        client = fleet.client()
        counter.stop()
        handle = submit(client, call("paced", name="a"))
        assert one(client, call("slotted", name="b")).ok
        assert handle.peek() is None
        counter.start()
        assert [(result.status, result.attempts) for result in handle.result(30).results] == [("succeeded", 1)]


def test_a_fleet_with_rates_and_no_redis_does_not_start(deploy):
    refused = deploy(APP, "amqp://127.0.0.1:1//", TOOLFLEET_REDIS_URL="").cli("worker")
    assert (refused.returncode, "set TOOLFLEET_REDIS_URL" in refused.stderr) == (2, True)
