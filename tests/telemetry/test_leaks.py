"""Secrets in arguments, results, exceptions, locals and URLs reach no monitor and no log."""

import json
import secrets

import redis

from tests.support.processes import toolfleet
from tests.support.servers import wait_until
from tests.support.turns import call, one, submit
from tests.telemetry.support import APP, Flower, fetch, sightings, url_of

SECRET, PASSWORD = "planted-4111111111111111", "password-0f1e2d3c4b5a"
TOOLS = ["echo", "crash", "crash_apart", "charge", "decline", "flaky", "refund"]


def with_password(url):
    return url.replace("postgres@", f"postgres:{PASSWORD}@")


def test_no_secret_reaches_flower_sentry_the_metrics_or_the_logs(deploy, sentry, redis_server, postgresql_url):
    user = secrets.token_hex(4)
    with redis.Redis.from_url(redis_server.url) as server:
        server.execute_command("ACL", "SETUSER", user, "on", f">{PASSWORD}", "~*", "&*", "+@all")
    url = redis_server.url.replace("//", f"//{user}:{PASSWORD}@")
    variables = {"OWN_INIT": "import", "OWN_DSN": sentry.dsn, "TOOLFLEET_REDIS_URL": url}
    fleet = deploy(APP, url, with_password(postgresql_url), TOOLFLEET_TASK_EVENTS="true", **variables)
    worker = fleet.worker("--name=w", "--http-port=0", "--log-level=debug", TOOLFLEET_LOG_FORMAT="json")
    client = fleet.client()
    with Flower(fleet, login="operator:let-me-in") as flower:
        wait_until(flower.workers)
        calls = [*(call(tool, secret=SECRET) for tool in TOOLS), call(SECRET), call("echo", **{SECRET: SECRET})]
        results = [one(client, each) for each in calls]
        assert results[0].output == {"secret": SECRET}
        running = submit(client, call("echo", secret=SECRET, until="go"))
        with redis.Redis.from_url(url) as server:
            server.lpush(f"toolfleet.{fleet.name}.intake", SECRET)
        wait_until(lambda: flower.tasks().get(running.refs[0], {}).get("state") == "STARTED")
        pages = ["/", f"/worker/{fleet.name}@w", "/broker", "/api/workers?refresh=1", "/api/tasks", "/metrics"]
        seen = {page: flower.get(page) for page in [*pages, *(f"/task/{result.ref}" for result in results)]}
    seen["metrics"] = fetch(url_of(worker) + "/metrics")[1]
    seen |= {command: fleet.cli(command).stdout for command in ("status", "doctor")}
    with redis.Redis.from_url(redis_server.url) as server:
        server.client_kill_filter(user=user)
    (fleet.folder / "go").touch()
    assert running.result(60).results[0].ok
    assert worker.terminate() == 0
    seen |= {"sentry": sentry.text(), "log": worker.output(), "flower's log": flower.log.read_text()}

    for place, text in seen.items():
        assert text, place
        assert not sightings(SECRET, text) + sightings(PASSWORD, text), place

    assert not [span["name"] for span in sentry.spans() if span["name"].startswith(("flower.", "SELECT", "LPUSH"))]

    lines = list(map(json.loads, worker.output().splitlines()))
    for words, result in (("Echoing", results[0]), ("raised", results[1]), ("needs attention", results[3])):
        ids = {"call": result.ref, "trace_id": result.trace_id, "tool": result.tool, "tenant": "acme"}
        assert any(words in line["message"] and line.items() >= ids.items() for line in lines), words
    assert any("The thread raised" in line["message"] for line in lines)


def test_a_failed_start_does_not_show_a_password(deploy, postgresql_url):
    fleet = deploy(APP, database_url=with_password(postgresql_url))
    crashed = fleet.cli("worker", BROKEN_START=1)
    assert (crashed.returncode, "ConnectionError" in crashed.stderr) == (1, True)
    misspelt = toolfleet("worker", **fleet.variables | {"TOOLFLEET_BROKER_URL": f"redis://:{PASSWORD}/x@127.0.0.1"})
    assert (misspelt.returncode, "not a valid URL" in misspelt.stderr) == (2, True)
    assert PASSWORD not in crashed.stderr + misspelt.stderr
