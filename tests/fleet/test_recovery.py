"""Workers that die, stall, block and shut down."""

import signal

import redis

from tests.apps.counter import entries
from tests.support.servers import wait_until
from tests.support.turns import BOSS, USER, call, codes, one, run, statuses, submit

APP = "tests.apps.counter:fleet"


def entered(fleet, count):
    return wait_until(lambda: len(found := entries(fleet.folder)) >= count and found)


def test_a_dead_workers_calls_are_dealt_with_as_their_effects_say(deploy):
    fleet = deploy(APP, TOOLFLEET_LEASE_SECONDS=1)
    victim, client = fleet.worker(), fleet.client()
    handles = [submit(client, call(tool, name=tool, until="go")) for tool in ("read", "upsert", "write")]
    entered(fleet, 3)
    fleet.worker()
    wait_until(lambda: handles[2].refs[0] in fleet.cli("calls", "-q", "req-write").stdout)
    victim.kill()
    (fleet.folder / "go").touch()
    assert [statuses(handle.result(30)) for handle in handles] == [["succeeded"], ["succeeded"], ["unknown"]]
    assert handles[2].result(30).results[0].request_id == "req-write"
    again = [(entry["tool"], entry["name"]) for entry in entries(fleet.folder)[3:]]
    assert sorted(again) == [("read", "read"), ("upsert", handles[1].refs[0])]
    assert one(client, call("write", name="write"), conversation="other").ok  # the resource is free again


def test_a_paused_worker_that_comes_back_settles_its_unknown_call_and_works_on(deploy):
    fleet = deploy(APP, TOOLFLEET_LEASE_SECONDS=1)
    paused, client = fleet.worker(), fleet.client()
    handle = submit(client, call("write", name="a", until="go"))
    entered(fleet, 1)
    other = fleet.worker()
    paused.signal(signal.SIGSTOP)
    assert statuses(handle.result(30)) == ["unknown"]
    (fleet.folder / "go").touch()
    paused.signal(signal.SIGCONT)
    assert handle.result(30, until="known").results[0].output["pid"] == paused.pid
    assert other.terminate() == 0
    assert one(client, call("write", name="b")).output["pid"] == paused.pid
    assert len(entries(fleet.folder)) == 2


def test_a_slow_call_that_blocks_the_loop_is_not_taken_over(deploy):
    fleet = deploy(APP, TOOLFLEET_LEASE_SECONDS=1)
    fleet.start(2)
    result = one(fleet.client(), call("block_loop", seconds=3.5))
    assert (result.status, len(entries(fleet.folder))) == ("succeeded", 1)
    assert "unknown" not in fleet.cli("show", result.ref).stdout


def test_a_call_that_keeps_killing_its_worker_is_given_up_and_its_neighbours_are_not(deploy):
    fleet = deploy(APP, TOOLFLEET_LEASE_SECONDS=1)
    client, worker = fleet.client(), fleet.worker()
    handle = submit(client, call("poison"), *(call("read", name=str(n), until="go") for n in range(5)))
    for deaths in range(1, 5):
        worker.process.wait(60)
        if deaths == 2:  # the reads have lost two workers too, so they no longer run beside the poison call
            (fleet.folder / "go").touch()
        worker = fleet.worker(wait=False)
    assert codes(handle.result(60)) == ["WORKER_LOST"] + [None] * 5
    assert worker.alive


def test_sigterm_finishes_what_runs_and_starts_nothing_more(deploy, broker_url):
    fleet = deploy(APP, broker_url, TOOLFLEET_LEASE_SECONDS=1)
    leaving, client = fleet.worker(), fleet.client()
    handle = submit(client, call("write", name="a", until="go"), call("write", name="a"))
    entered(fleet, 1)
    leaving.signal(signal.SIGTERM)
    staying = fleet.worker()
    assert run(client, call("block_loop", seconds=2)).outcome == "complete"  # the loop is blocked for two lease periods
    (fleet.folder / "go").touch()
    assert leaving.process.wait(30) == 0
    assert [result.output["pid"] for result in handle.result(30).results] == [leaving.pid, staying.pid]


def test_after_the_grace_period_a_worker_leaves_and_its_calls_do_not_wait_for_its_lease(deploy):
    fleet = deploy(APP, TOOLFLEET_GRACE_SECONDS=0.2, TOOLFLEET_LEASE_SECONDS=3600)
    leaving, client = fleet.worker(), fleet.client()
    handle = submit(client, call("write", name="a", until="never"))
    entered(fleet, 1)
    assert leaving.terminate() == 0
    fleet.worker()
    assert statuses(handle.result(30)) == ["unknown"]


def test_a_cancel_reaches_a_read_on_another_worker(deploy):
    fleet = deploy(APP)
    fleet.worker()
    client = fleet.client()
    handle = submit(client, call("read", name="a", until="never"))
    entered(fleet, 1)
    fleet.start(2, "--queue", "reports")
    fleet.client().attach(actor=USER, conversation=handle.conversation, turn=handle.turn).cancel()
    assert (codes(handle.result(30)), entered(fleet, 2)[1]["tool"]) == (["CANCELLED"], "interrupted")


def test_an_approval_and_a_reply_queue_outlive_every_worker_and_the_brokers_memory(deploy, redis_server):
    fleet = deploy(APP, TOOLFLEET_LEASE_SECONDS=1)
    worker, client = fleet.worker(), fleet.client()
    handle = submit(client, call("approved", name="a"), reply_queue="agents")
    client.approve(handle.refs[0], approver=BOSS)
    handle.result(30, until="decided")
    with redis.Redis.from_url(redis_server.url) as server:
        queue = f"toolfleet.{fleet.name}.results.agents"
        wait_until(lambda: server.exists(queue))
        worker.kill()
        server.delete(queue)
    fleet.worker()
    results = fleet.client().results("agents")
    settled = next(results)
    results.close()
    assert (settled.ref, settled.result.status) == (handle.refs[0], "succeeded")
