"""An application's own Celery app, beside the fleet's."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import environment
from tests.support.servers import wait_until
from tests.support.turns import call, one
from tests.telemetry.support import Flower

MODULE = "tests.guest.with_celery"
TOOLS = ["blocking", "on_the_loop", "in_a_thread"]

TESTING = f"""
import asyncio, json
from tests.guest.with_celery import fleet
from tests.support.turns import call, where

async def main():
    async with fleet.testing() as client:
        turns = [await client.run([call(tool)], **where()) for tool in {TOOLS}]
        print(json.dumps([turn.results[0].output or turn.results[0].message for turn in turns]))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def variables(redis_server, tmp_path_factory):
    """Run an application's own Celery worker, and yield the environment variables that configure it."""
    url, folder = redis_server.url.removesuffix("0"), tmp_path_factory.mktemp("celery")
    variables = {"CELERY_BROKER_URL": f"{url}1", "CELERY_RESULT_BACKEND": f"{url}2"}
    command = [sys.executable, "-m", "celery", "-A", MODULE, "worker", "-P", "solo", "--without-mingle"]
    with subprocess.Popen(command, env=environment(FOLDER=folder, **variables), cwd=folder) as worker:
        try:
            heard = folder / f"signals-{worker.pid}"
            wait_until(lambda: heard.exists() and "worker_ready" in heard.read_text(), 60)
            yield variables
        finally:
            worker.kill()


def test_tools_reach_the_applications_tasks_in_a_test(variables, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", TESTING], env=environment(FOLDER=tmp_path, **variables), capture_output=True, text=True
    )
    assert json.loads(done.stdout) == [[3, 8]] * 3, done.stderr


def test_a_worker_and_flower_leave_the_applications_celery_as_it_was(deploy, broker_url, variables):
    fleet = deploy(f"{MODULE}:fleet", broker_url, **variables)
    worker, client = fleet.worker(), fleet.client()
    assert [one(client, call(tool)).output for tool in TOOLS] == [[3, 8]] * 3, worker.output()
    with Flower(fleet, login="operator:let-me-in") as flower:
        wait_until(lambda: json.loads(flower.get("/api/workers?refresh=1")))  # the worker has answered commands
    untouched = {"environment": True, "lock": True, "socket timeout": None, "pool limit": 3}
    assert one(client, call("process")).output == untouched
    assert worker.terminate() == 0
    assert list(fleet.folder.glob("signals-*")) == []


def test_no_celery_variable_redirects_a_worker_or_flower(deploy):
    names = ["BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND", "CONFIG_MODULE", "LOADER"]
    elsewhere = {f"CELERY_{name}": "memory://" if "BROKER" in name else "nonsense" for name in names}
    fleet = deploy("tests.apps.counter:fleet", TOOLFLEET_TASK_EVENTS="true", **elsewhere)
    fleet.worker("--name=w")
    with Flower(fleet, login="operator:let-me-in") as flower:
        wait_until(flower.workers)
        result = one(fleet.client(), call("read", name="a"))
        wait_until(lambda: flower.tasks().get(result.ref, {}).get("state") == "SUCCESS")
        (seen,) = wait_until(lambda: json.loads(flower.get("/api/workers?refresh=1"))).values()
        assert seen["conf"]["broker_url"].endswith(fleet.broker_url.removeprefix("redis://"))
        assert "memory://" not in flower.get("/broker") + flower.get(f"/worker/{fleet.name}@w")
