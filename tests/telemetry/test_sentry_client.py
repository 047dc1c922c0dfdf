"""An application's Sentry client is left as it was, sees the application's own traffic, and none of toolfleet's."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import environment
from tests.support.servers import wait_until
from tests.support.turns import call, one
from tests.telemetry.support import Flower, fetch, sightings, url_of

SECRET = "planted-4111111111111111"

APP = """
import os, redis, sentry_sdk
from sentry_sdk.integrations.redis import RedisIntegration
from sentry_sdk.integrations.sqlalchemy import SqlalchemyIntegration
from toolfleet_workers import Fleet, Limit

def note(crumb, hint):
    with open("crumbs", "a") as file:
        print(crumb["message"].replace("\\n", " "), file=file)
    return crumb

def init():
    global client, before
    sentry_sdk.init(
        dsn=os.environ["OWN_DSN"], traces_sample_rate=1.0, before_breadcrumb=note, auto_enabling_integrations=False,
        integrations=[RedisIntegration(), SqlalchemyIntegration()],
    )
    client = sentry_sdk.get_client()
    before = dict(vars(client))

def untouched():
    return sentry_sdk.get_global_scope().client is client and vars(client) == before

def own_traffic(key):
    with redis.Redis.from_url(os.environ["TOOLFLEET_REDIS_URL"]) as server:
        server.get(key)

if not os.environ.get("LATE"):
    init()
fleet = Fleet(os.environ["FLEET"])

@fleet.tool(effect="read", description="Look.", limits=[Limit("paced", rate="1000/s")])
def look(secret: str):
    own_traffic("handler")
    return untouched()

@look.authorize
def authorize(ctx, args):
    own_traffic("hook")
    return True

@fleet.on_settled
async def hear(call):
    own_traffic("listener")
"""

ORCHESTRATOR = """
import os, sys, sentry_sdk, shop
from tests.support.turns import call, one
from toolfleet_producers import Client

with Client(os.environ["FLEET"]) if sys.argv[1] == "client" else getattr(shop.fleet, sys.argv[1])() as client:
    if os.environ.get("LATE"):
        one(client, call("nothing"))
        shop.init()
    with sentry_sdk.start_span(name="agent"):
        assert one(client, call("look", secret=os.environ["SECRET"])).output is True
        shop.own_traffic("orchestrator")
assert shop.untouched() and sentry_sdk.get_client() is shop.client
sentry_sdk.capture_event({"message": "done", "threads": {"values": []}})
"""

OWN = {f"GET '{key}'" for key in ("handler", "hook", "listener")}


@pytest.fixture
def shop(deploy, sentry, tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    (tmp_path / "crumbs").touch()
    return deploy("shop:fleet", OWN_DSN=sentry.dsn)


def crumbs(shop):
    return set((shop.folder / "crumbs").read_text().splitlines())


def python(shop, *arguments, **variables):
    variables = environment(SECRET=SECRET, **shop.variables | variables)
    done = subprocess.run([sys.executable, "-c", *arguments], env=variables, cwd=shop.folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("late", ["", "set up after the client"])
@pytest.mark.parametrize("way", ["client", "embedded", "testing"])
def test_in_an_orchestrator(shop, sentry, way, late):
    worker = shop.worker() if way == "client" else None
    python(shop, ORCHESTRATOR, way, LATE=late)
    assert not worker or worker.terminate() == 0
    assert crumbs(shop) == OWN | {"GET 'orchestrator'"}
    assert {span["name"] for span in sentry.spans()} <= crumbs(shop) | {"agent", "admit turn", "execute_tool look"}
    assert [event["message"] for event in sentry.events()] == ["done"]
    assert not sightings(SECRET, sentry.text())


def test_in_a_worker_flower_and_commands(shop):
    worker = shop.worker("--http-port=0", TOOLFLEET_TASK_EVENTS="true")
    with Flower(shop, login="operator:let-me-in") as flower:
        wait_until(lambda: json.loads(flower.get("/api/workers?refresh=1")))
        assert one(shop.client(), call("look", secret=SECRET)).output is True
        flower.get("/broker")
    assert [fetch(url_of(worker) + path)[0] for path in ("/readyz", "/metrics")] == [200, 200]
    assert worker.terminate() == 0
    command = "import shop; from toolfleet_workers.cli.commands import app; app(['doctor'], standalone_mode=False)"
    python(shop, f"{command}; assert shop.untouched()")
    assert crumbs(shop) == OWN
