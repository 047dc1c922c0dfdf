"""A real Flower process."""

import os
import shutil

import pytest
import redis
from celery import Celery
from kombu import Exchange, Producer

from tests.support.servers import wait_until
from tests.support.turns import BOSS, call, one, run, submit
from tests.telemetry.support import APP, Flower, fetch
from toolfleet_producers.broker import Broker
from toolfleet_workers.hosting.celery_internals import celery_app

LOGIN = "operator:let-me-in"


def control_of(fleet) -> Celery:
    return celery_app(Broker(fleet.name, fleet.broker_url))


def test_each_call_shows_under_its_tool_with_its_state_and_run_time(deploy, broker_url):
    fleet = deploy(APP, broker_url)
    worker, client = fleet.worker("--name", "w1"), fleet.client()
    with Flower(fleet, login=LOGIN) as flower:

        def shown(ref, state):
            wait_until(lambda: flower.tasks().get(ref, {}).get("state") == state, what=state)
            return flower.tasks()[ref]

        wait_until(lambda: one(client, call("report")) and flower.tasks(), what="Flower to ask for events")
        tools = ["crash", "decline", "flaky", "made_up", "charge"]
        calls = [call("echo", secret="s", seconds=0.3), *(call(tool, secret="s") for tool in tools)]
        refs = [result.ref for result in run(client, *calls).results]
        states = ["SUCCESS", "FAILURE", "FAILURE", "SUCCESS", "REJECTED", "UNKNOWN"]
        tasks = list(map(shown, refs, states))
        assert [task["name"] for task in tasks] == ["echo", "crash", "decline", "flaky", "(unregistered)", "charge"]
        assert tasks[0]["runtime"] >= 0.3
        assert [task["exception"] for task in tasks[1:4]] == ["TOOL_FAILED (ValueError)", "NO_SUCH_ORDER", None]
        assert tasks[3]["retries"] == 1

        approved, denied = (one(client, call("refund", secret=name)).ref for name in "ab")
        shown(approved, "PENDING_APPROVAL")
        client.approve(approved, approver=BOSS)
        client.deny(denied, approver=BOSS)
        shown(approved, "SUCCESS")
        shown(denied, "REJECTED")

        handle = submit(client, call("echo", secret="s", until="never"))
        shown(handle.refs[0], "STARTED")
        wait_until(lambda: [w["active"] for w in flower.workers()] == [1])
        assert handle.refs[0] in flower.get(f"/worker/{fleet.name}@w1")
        handle.cancel()
        shown(handle.refs[0], "REVOKED")
        assert "made_up" not in flower.get("/api/tasks") + flower.get("/metrics")
        # No worker holds a call before it starts it, and `flaky` started twice.
        assert "flower_worker_prefetched_tasks{" not in flower.get("/metrics")

        assert fetch(flower.url + "/tasks")[0] == 401
        assert fetch(f"{flower.url}/api/worker/shutdown/{fleet.name}@w1", LOGIN, "POST")[0] == 403
        assert worker.terminate() == 0
        wait_until(lambda: not any(w["status"] for w in flower.workers()))


def test_a_browser_finds_the_failing_call(deploy):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is missing: `apt-get install chromium`")
    from playwright.sync_api import expect, sync_playwright

    fleet = deploy(APP, TOOLFLEET_TASK_EVENTS="true")
    fleet.worker("--name", "w1")
    with Flower(fleet) as flower, sync_playwright() as playwright:
        assert flower.url.startswith("http://127.0.0.1:")
        wait_until(flower.workers)
        _, failed = run(fleet.client(), call("echo", secret="s"), call("crash", secret="s")).results
        wait_until(lambda: any(worker.get("task-failed") for worker in flower.workers()))
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(flower.url)
        expect(page.get_by_role("link", name=f"{fleet.name}@w1")).to_be_visible(timeout=30_000)
        page.goto(flower.url + "/tasks?state=FAILURE")
        page.locator(f'a[href$="{failed.ref}"]').first.click()
        expect(page.get_by_text("TOOL_FAILED (ValueError)")).to_be_visible(timeout=30_000)


@pytest.mark.parametrize(
    ("arguments", "variables", "told"),
    [
        (["--address", "0.0.0.0"], {}, "needs a login"),
        ([], {"FLOWER_ADDRESS": ""}, "needs a login"),
        (["--read-only=false"], {}, "needs a login"),
        (["--address", "0.0.0.0"], {"FLOWER_BASIC_AUTH": "admin:"}, "user:password"),
        (["--nonsense=1"], {}, "no option '--nonsense'"),
    ],
)
def test_an_unsafe_or_bad_option_is_refused(deploy, arguments, variables, told):
    refused = deploy(APP).cli("flower", *arguments, **variables)
    assert refused.returncode == 2
    assert told in refused.stderr


def test_calls_make_no_events_until_a_monitor_asks(deploy, redis_server):
    fleet = deploy(APP)
    fleet.worker()
    client, heard = fleet.client(), []
    with redis.Redis.from_url(redis_server.url) as server, server.pubsub() as events, control_of(fleet) as app:
        events.psubscribe(f"*toolfleet.{fleet.name}.events*")

        def hear(kind):
            while message := events.get_message(ignore_subscribe_messages=True):
                heard.append(message["channel"].decode().rpartition("/")[2])
            return kind in heard

        one(client, call("report"))
        hear("")
        heard[:] = [kind for kind in heard if not kind.startswith("worker")]
        wait_until(lambda: hear("worker.heartbeat"))
        assert "task.multi" not in heard
        assert app.control.broadcast("enable_events", reply=True, limit=1, timeout=20)
        one(client, call("report"))
        wait_until(lambda: hear("task.multi"))


def test_malformed_commands_neither_kill_a_worker_nor_reach_its_log(deploy, broker_url, redis_server):
    fleet = deploy(APP, broker_url)
    worker, broker = fleet.worker(), Broker(fleet.name, broker_url)
    bodies = [
        b"planted",
        b"\xff",
        b'["planted"]',
        b'{"method": ["planted"]}',
        b'{"method": "planted"}',
        b'{"method": "ping", "arguments": "planted"}',
        b'{"method": "enable_events", "arguments": {"planted": 1}}',
        b'{"method": "ping", "destination": 5}',
        b'{"method": {"__type__": "planted", "__value__": 1}}',
        b'{"method": "cancel_consumer", "arguments": {"queue": "%s"}}' % broker.intake().name.encode(),
        b'{"method": "ping", "reply_to": {"planted": 1}}',
        b'{"method": "ping", "reply_to": {"exchange": "planted", "routing_key": "planted"}}',
        b'{"method": "ping", "pattern": "(planted", "matcher": "pcre"}',
    ]
    with control_of(fleet) as app, broker.connect() as connection:

        def check_it_answers():
            """One ping, never repeated: the worker must not miss the command that follows a malformed one."""
            assert app.control.ping(limit=1, timeout=30), worker.output()

        exchange = Exchange(f"{broker.prefix}.pidbox", "fanout", durable=False)
        if broker.is_redis:
            with redis.Redis.from_url(broker_url) as server:
                topic = f"/0.{exchange.name}"
                wait_until(lambda: server.publish(topic, b"planted"), what="the worker to subscribe")
                for junk in (b'"planted"', b'{"planted": 1}', b"\xff", b'{"properties": "planted"}'):
                    assert server.publish(topic, junk) == 1
                    check_it_answers()
        producer = Producer(connection.channel(), exchange)
        for body in bodies:
            producer.publish(body, content_type="application/json", content_encoding="utf-8")
            check_it_answers()
        producer.publish(b"planted", content_type="application/x-python-serialize", content_encoding="binary")
        producer.publish({"method": "ping"}, headers={"clock": "planted"})
        check_it_answers()
        (refusal,) = app.control.broadcast("revoke", {"task_id": "x"}, reply=True, limit=1, timeout=20)
        assert "does not take" in str(refusal)
    assert one(fleet.client(), call("report")).ok
    assert worker.terminate() == 0
    assert "planted" not in worker.output()
