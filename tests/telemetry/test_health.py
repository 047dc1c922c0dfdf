import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.conftest import running
from tests.support import servers
from tests.support.servers import wait_until
from tests.support.turns import call, one, submit
from tests.telemetry.support import APP, fetch, scrape, url_of
from toolfleet_workers.observing.status import RunningAttempt, WorkerState, WorkerStatus
from toolfleet_workers.telemetry.health import Health

IMPATIENT = {"TOOLFLEET_STUCK_SECONDS": 0.2, "TOOLFLEET_HOOK_TIMEOUT_SECONDS": 0.2, "TOOLFLEET_HTTP_PORT": 0}
OK = (200, "ok\n")


def probe(worker, name):
    return fetch(f"{url_of(worker)}/{name}")


def test_a_server_that_is_away_fails_readiness_and_not_liveness(deploy):
    with running(servers.Redis()) as broker, running(servers.Redis()) as rates, running(servers.PostgreSQL()) as ledger:
        fleet = deploy(APP, broker.url, ledger.url(), TOOLFLEET_REDIS_URL=rates.url)
        assert fleet.cli("migrate").returncode == 0
        worker = fleet.worker(**IMPATIENT | {"TOOLFLEET_STUCK_SECONDS": 5})

        def readiness_becomes(expected):
            def reached():
                assert probe(worker, "livez") == OK
                return probe(worker, "readyz") == expected

            wait_until(reached, what=expected)

        for server, name in ((broker, "the broker"), (ledger, "the ledger"), (rates, "Redis")):
            readiness_becomes(OK)
            server.stop()
            readiness_becomes((503, f"{name} is away\n"))
            assert scrape(worker)["toolfleet_worker_ready",] == 0
            server.start()
        readiness_becomes(OK)
        assert one(fleet.client(), call("report")).ok
        broker.stop()
        readiness_becomes((503, "the broker is away\n"))
        assert worker.terminate() == 0


def test_a_blocked_loop_fails_liveness_only_past_the_handlers_timeout(deploy):
    fleet = deploy(APP)
    worker, client = fleet.worker(**IMPATIENT), fleet.client()
    handle = submit(client, call("block", until="first"))
    wait_until((fleet.folder / "blocking").exists)
    for _ in range(10):
        assert probe(worker, "livez") == OK
        time.sleep(0.1)
    (fleet.folder / "first").touch()
    handle.result(30)
    submit(client, call("hang", until="second"))
    wait_until(lambda: probe(worker, "livez") == (503, "the tool loop is blocked\n"))
    (fleet.folder / "second").touch()
    wait_until(lambda: probe(worker, "livez") == OK)


def test_a_draining_worker_is_alive_and_not_ready(deploy):
    fleet = deploy(APP)
    worker = fleet.worker(**IMPATIENT)
    threads = ThreadPoolExecutor(1)
    result = threads.submit(one, fleet.client(), call("echo", secret="s", until="go"))
    threads.shutdown(wait=False)
    wait_until(lambda: "Echoing" in worker.output())
    worker.process.terminate()
    wait_until(lambda: "is finishing" in worker.output())
    assert (probe(worker, "readyz"), probe(worker, "livez")) == ((503, "draining\n"), OK)
    taken = fleet.cli("worker", "--http-port", url_of(worker).rpartition(":")[2])
    assert (taken.returncode, "Cannot listen on 127.0.0.1" in taken.stderr) == (2, True)
    (fleet.folder / "go").touch()
    assert result.result(30).ok
    assert worker.process.wait(30) == 0


def test_a_silent_consumer_is_stuck_only_while_the_broker_answers(fleet, monkeypatch):
    now, broker_failed_at = 1000.0, 0.0
    monkeypatch.setattr("toolfleet_workers.telemetry.health.time", SimpleNamespace(monotonic=lambda: now))
    status = WorkerStatus(WorkerState.RUNNING, slots=10)
    health = Health(fleet.registry, fleet.settings(), lambda: status, lambda: broker_failed_at)
    health.set_consuming(True)
    assert health.why_not_alive() == []
    now += 3600
    assert health.why_not_alive() == ["the consumer is stuck"]
    broker_failed_at = now
    assert health.why_not_alive() == []


@pytest.mark.parametrize(
    ("stalled", "fault"),
    [
        ({"message_held_for": 3600}, "a message is stuck in intake"),
        (
            {"attempts": [RunningAttempt("t", [], 3600, 30, True)] * 2},
            "attempts long past their timeouts hold the slots",
        ),
    ],
)
def test_held_work_fails_liveness_only_once_the_ledger_has_long_been_back(fleet, monkeypatch, stalled, fault):
    now = 5000.0
    monkeypatch.setattr("toolfleet_workers.telemetry.health.time", SimpleNamespace(monotonic=lambda: now))
    status = WorkerStatus(WorkerState.RUNNING, slots=2, **stalled)
    health = Health(fleet.registry, fleet.settings(), lambda: status, lambda: 0)
    assert health.why_not_alive() == []
    status = status._replace(has_ledger=True)
    assert health.why_not_alive() == []
    now += 600
    assert health.why_not_alive() == [fault]


def test_stuck_handlers_fail_liveness_only_when_there_are_too_many(fleet):
    overdue = [RunningAttempt("t", [], 3600, 30, False, overdue=True)] * 2
    status = WorkerStatus(WorkerState.RUNNING, slots=2, attempts=overdue, has_ledger=True)
    health = Health(fleet.registry, fleet.settings(), lambda: status, lambda: 0)
    assert health.why_not_alive() == []
    status = status._replace(too_much_is_stuck=True)
    assert health.why_not_alive() == ["too many handlers or hooks are stuck past their timeouts"]
