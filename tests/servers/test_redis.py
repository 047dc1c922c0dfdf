"""A real worker on Redis servers that fail over, fill up, or allow only some commands."""

import json
import secrets

import pytest

from tests.apps.counter import entries
from tests.chaos.proxy import Proxy
from tests.conftest import running
from tests.servers.rights import documented_rights, user_with
from tests.support.replicated import RedisWithSentinels
from tests.support.servers import Redis, free_port, make_certificate, wait_until
from tests.support.turns import USER, call, one, submit
from tests.telemetry.support import Flower, fetch, url_of
from toolfleet_contracts import FleetUnavailable

APP = "tests.apps.counter:fleet"
DEMOTED = "(Redis is a read-only replica"
FULL = "(Redis is full"


def times_logged(worker, action, cause):
    return sum(f"Cannot {action}" in line and cause in line for line in worker.output().splitlines())


def readiness(worker):
    return fetch(url_of(worker) + "/readyz")


def rated_call_runs(client):
    return one(client, call("paced", name="n")).ok


def test_clients_workers_and_rates_follow_a_name_to_the_new_primary(deploy, caplog):
    with running(Redis()) as old, running(Redis()) as new, Proxy(old.port) as broker, Proxy(old.port) as rates:
        fleet = deploy(APP, broker.url(old.url) + "?protocol=3", TOOLFLEET_REDIS_URL=rates.url(old.url) + "?protocol=2")
        worker, client = fleet.worker("--http-port=0"), fleet.client()
        assert rated_call_runs(client)
        old.follow(new)

        with pytest.raises(FleetUnavailable, match="read-only replica"):
            fleet.client(patience_seconds=1).tools(USER)
        wait_until(lambda: times_logged(worker, "send heartbeats", DEMOTED))
        assert readiness(worker) == (503, "the broker is away\nRedis is away\n")
        broker.redirect(new.port)
        handle = submit(client, call("paced", name="held"))
        assert one(client, call("read", name="unrated")).ok
        old.command("CONFIG", "RESETSTAT")
        wait_until(lambda: old.command("INFO", "errorstats").get("errorstat_READONLY", {}).get("count", 0) >= 2)
        assert "held" not in str(entries(fleet.folder))

        rates.redirect(new.port)
        assert handle.result(60).results[0].ok
        wait_until(lambda: readiness(worker)[0] == 200 and "Can reach the broker" in worker.output())
        assert [times_logged(worker, action, DEMOTED) for action in ("reach the broker", "count rates")] == [1, 1]
        assert DEMOTED in caplog.text


def test_clients_workers_rates_and_flower_follow_sentinels_over_tls(deploy, tmp_path):
    with running(RedisWithSentinels(1, make_certificate(tmp_path))) as redis:
        fleet = deploy(APP, f"sentinels://127.0.0.1:{free_port()};{redis.url}", TOOLFLEET_REDIS_URL="")
        worker, client = fleet.worker(wait=False), fleet.client()
        with Flower(fleet, "--url-prefix=watch", login="operator:let-me-in") as flower:
            assert rated_call_runs(client)
            redis.kill_primary()
            assert rated_call_runs(client)
            wait_until(lambda: rated_call_runs(client) and flower.tasks(), 60)
            queues = json.loads(flower.get("/api/queues/length"))["active_queues"]
            assert {"name": f"toolfleet.{fleet.name}.intake", "messages": 0} in queues
            wait_until(lambda: json.loads(flower.get("/api/workers?refresh=1")))
            shown = flower.get("/broker") + flower.get("/api/workers") + flower.log.read_text()
        assert "planted" not in shown + worker.output()
        assert worker.terminate() == 0


def test_a_full_redis_is_named_and_a_worker_can_start_and_empty_it(deploy):
    with running(Redis()) as redis:
        fleet = deploy(APP, redis.url, TOOLFLEET_REDIS_URL="")
        impatient = fleet.client(patience_seconds=1)
        with pytest.raises(FleetUnavailable, match="No worker answered"):
            one(impatient, call("read", name="queued"))
        redis.command("CONFIG", "SET", "maxmemory", 1)
        with pytest.raises(FleetUnavailable, match="Redis is full"):
            impatient.tools(USER)
        worker = fleet.worker()
        wait_until(lambda: entries(fleet.folder) and times_logged(worker, "publish to", FULL))
        assert redis.command("LLEN", f"toolfleet.{fleet.name}.intake") == 0
        redis.command("CONFIG", "SET", "maxmemory", 0)
        assert rated_call_runs(fleet.client())
        assert times_logged(worker, "publish to", FULL) == 1
        assert "Traceback" not in worker.output()


def test_a_fleet_runs_with_exactly_the_documented_rights(deploy):
    name = f"f{secrets.token_hex(4)}"
    with running(Redis()) as redis:
        fleet = deploy(APP, user_with(redis, documented_rights(name)), name=name, TOOLFLEET_REDIS_URL="")
        worker, client = fleet.worker("--http-port=0", wait=False), fleet.client()
        with Flower(fleet, login="operator:let-me-in") as flower:
            wait_until(lambda: rated_call_runs(client) and flower.tasks(), 60)
            wait_until(lambda: json.loads(flower.get("/api/workers?refresh=1")))
            assert f"toolfleet.{name}.intake" in flower.get("/broker")
        assert readiness(worker)[0] == 200
        assert fleet.cli("doctor").returncode == 0
        assert worker.terminate() == 0
        refused = {(entry["reason"], entry["object"]) for entry in redis.command("ACL LOG")}
        # Doctor's warning about eviction is optional, and so is redis-py's telling a new server its version.
        assert refused - {("command", "client|setinfo")} == {("command", "info")}
        assert "WARNING" not in worker.output()
