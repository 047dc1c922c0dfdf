"""Real worker processes on real brokers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from kombu import Connection, Queue

from tests.apps.counter import entries
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, run, statuses, submit
from toolfleet_contracts import FleetUnavailable

APP = "tests.apps.counter:fleet"


def test_a_turn_runs_once_however_often_it_is_sent(deploy, broker_url):
    fleet = deploy(APP, broker_url)
    worker, client = fleet.worker(), fleet.client()
    calls = [call("read", name="a"), call("write", name="b"), call("nothing")]
    first, again = run(client, *calls, turn=1), run(fleet.client(), *calls, turn=1)
    assert statuses(first) == ["succeeded", "succeeded", "rejected"]
    assert (first.replayed, again.replayed) == (False, True)
    assert again.results == first.results
    assert sorted(entry["name"] for entry in entries(fleet.folder)) == ["a", "b"]
    assert "write" in [tool["function"]["name"] for tool in client.tools(USER)]
    assert worker.terminate() == 0
    assert "WARNING" not in worker.output()


def test_workers_share_one_wide_turn(deploy, broker_url):
    fleet = deploy(APP, broker_url)
    workers = fleet.start(2, "--concurrency", "3")
    handle = submit(fleet.client(), *(call("read", name=str(n), until="go") for n in range(6)))
    wait_until(lambda: len(entries(fleet.folder)) == 6)
    (fleet.folder / "go").touch()
    assert {result.output["pid"] for result in handle.result(30).results} == {worker.pid for worker in workers}


def test_a_tool_runs_only_on_workers_that_serve_its_queue(deploy, broker_url):
    fleet = deploy(APP, broker_url)
    general, client = fleet.worker("--queue", "default"), fleet.client()
    handle = submit(client, call("report", name="r"), call("read", name="a"))
    wait_until(lambda: entries(fleet.folder))
    assert handle.peek() is None
    reports = fleet.worker("--queue", "reports")
    assert [result.output["pid"] for result in handle.result(30).results] == [reports.pid, general.pid]


def test_one_client_serves_many_threads(deploy, broker_url):
    fleet = deploy(APP, broker_url)
    fleet.start(2)
    client, names = fleet.client(), [str(n) for n in range(200)]
    with ThreadPoolExecutor(20) as threads:
        results = list(threads.map(lambda name: one(client, call("write", name=name)), names))
    assert [result.output["name"] for result in results] == names
    assert len(entries(fleet.folder)) == 200


def test_a_turn_sent_before_any_worker_runs_when_one_starts(deploy, broker_url):
    fleet = deploy(APP, broker_url)
    with pytest.raises(FleetUnavailable, match="No worker answered"):
        run(fleet.client(patience_seconds=1.5), call("write", name="a"), turn=1)
    fleet.worker()
    assert statuses(run(fleet.client(), call("write", name="a"), turn=1)) == ["succeeded"]
    assert len(entries(fleet.folder)) == 1


def test_fleets_of_different_names_do_not_see_each_others_calls(deploy, broker_url):
    fleets = [deploy(APP, broker_url) for _ in range(2)]
    workers = [fleet.worker() for fleet in fleets]
    for fleet, worker in zip(fleets, workers, strict=True):
        turn = run(fleet.client(), call("write", name="a"), turn=1)
        assert (turn.replayed, turn.results[0].output["pid"]) == (False, worker.pid)


def test_an_old_worker_leaves_a_new_tool_to_the_worker_that_has_it(deploy, broker_url):
    fleet = deploy(APP, broker_url, TOOLFLEET_LEASE_SECONDS=3)
    fleet.start(2)
    new, client = fleet.worker(NEW_VERSION=1), fleet.client()
    assert {one(client, call("novelty")).output["pid"] for _ in range(8)} == {new.pid}
    assert new.terminate() == 0
    wait_until(lambda: all("novelty" not in str(client.tools(USER)) for _ in range(20)))
    assert one(client, call("novelty")).code == "TOOL_NOT_AVAILABLE"


def test_rabbitmq_queues_are_quorum_queues(deploy, rabbitmq_server):
    fleet = deploy(APP, rabbitmq_server.url)
    fleet.worker()
    for name in ("intake", "calls.default"):
        with Connection(rabbitmq_server.url) as connection, pytest.raises(Exception, match="'quorum'"):
            Queue(f"toolfleet.{fleet.name}.{name}").declare(channel=connection.channel())


def test_celery_settings_in_the_environment_are_not_this_workers(deploy):
    fleet = deploy(APP, CELERY_BROKER_URL="memory://", CELERY_RESULT_BACKEND="nonsense://")
    fleet.worker()
    assert one(fleet.client(), call("read", name="a")).ok


def test_what_tools_leave_in_reference_cycles_is_freed_however_few_objects_it_is(deploy):
    fleet = deploy("tests.apps.littering:fleet")
    fleet.worker()
    client = fleet.client()
    assert one(client, call("download")).output == 1
    wait_until(lambda: one(client, call("uncollected")).output == 0, what="the cycle to be collected")
