"""`toolfleet worker --processes`."""

import contextlib
import os
import signal

import httpx

from tests.apps.counter import entries
from tests.support.servers import free_port, wait_until
from tests.support.turns import call, one, submit

APP = "tests.apps.counter:fleet"


def test_processes_share_the_work_and_one_port_and_a_dead_one_is_replaced(deploy):
    fleet, url = deploy(APP, TOOLFLEET_LEASE_SECONDS=2), f"http://127.0.0.1:{(port := free_port())}"
    worker, client = fleet.worker("--processes", "2", "-c", "1", "--http-port", str(port)), fleet.client()
    wait_until(lambda: "processes are ready" in worker.output(), 60)
    submit(client, *(call("read", name=name, until="go") for name in "ab"))
    wait_until(lambda: len(entries(fleet.folder)) == 2)
    first, second = (entry["pid"] for entry in entries(fleet.folder))
    assert len({first, second, worker.pid}) == 3
    used = [
        line for line in httpx.get(f"{url}/metrics").text.splitlines() if line.startswith("toolfleet_worker_slots_u")
    ]
    assert [line.partition("process=")[2] for line in used] == ['"0"} 1.0', '"1"} 1.0']

    os.kill(first, signal.SIGKILL)
    wait_until(lambda: httpx.get(f"{url}/readyz").status_code == 503)
    assert httpx.get(f"{url}/livez").status_code == 200
    wait_until(lambda: len(entries(fleet.folder)) == 3, 60)
    worker.signal(signal.SIGTERM)
    wait_until(lambda: httpx.get(f"{url}/readyz").text == "draining\n")
    (fleet.folder / "go").touch()
    assert worker.process.wait(30) == 0
    assert fleet.cli("calls").stdout.count("succeeded") == 2


def test_a_process_that_has_frozen_is_killed_and_replaced(deploy):
    fleet = deploy("tests.apps.impatient:fleet", TOOLFLEET_LEASE_SECONDS=0.5)
    worker, client = fleet.worker("--processes", "2", "-c", "1"), fleet.client()
    wait_until(lambda: "processes are ready" in worker.output(), 60)
    frozen = one(client, call("read", name="a")).output["pid"]
    os.kill(frozen, signal.SIGSTOP)
    try:
        wait_until(lambda: "ended with status -9, and is replaced" in worker.output(), 60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(frozen, signal.SIGCONT)
    assert worker.output().count("is stuck: it does not answer") == 1
    wait_until(lambda: worker.output().count("is ready") == 3, 60)
    assert one(client, call("read", name="b")).ok and worker.terminate() == 0


def test_processes_drain_when_their_supervisor_is_killed(deploy):
    worker = deploy(APP).worker("--processes", "2")
    wait_until(lambda: "processes are ready" in worker.output(), 60)
    worker.kill()
    wait_until(lambda: worker.output().count("is finishing what runs") == 2)


def test_a_worker_that_cannot_start_ends_the_command_with_its_status(deploy):
    done = deploy(APP).cli("worker", "--processes", "2", "--queue", "nonesuch")
    assert done.returncode == 2 and "No tool names the queue" in done.stderr
