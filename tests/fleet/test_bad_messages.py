"""No message kills a worker or stalls its queue."""

import base64
import contextlib
import json
import zlib

import redis
from kombu import Connection

from tests.support.servers import wait_until
from tests.support.turns import call, one
from toolfleet_workers.ledger import audit
from toolfleet_workers.ledger.database import Database

APP = "tests.apps.counter:fleet"
SECRET = "s3cret-in-a-bad-message"
TASK = {"task": "toolfleet.requests", "id": "1"}
SUBMIT = {"kind": "submit", "id": "1", "actor": {"tenant": "t", "id": "u"}, "conversation": "c", "turn": "1"}


def carrying(*payloads, **header):
    return json.dumps([payloads, {"version": 1} | header, {}])


BODIES = [
    (b'[["{}"], {"version": "1000000000000000000000000000000"}, {}]', TASK),  # it could not be forwarded
    (SECRET, TASK),
    (b"\xff\xfe\x00", TASK),
    ("", TASK),
    ("7", TASK),
    ("[1, 2]", TASK),
    ("[" * 100_000, TASK),
    (json.dumps([[{"__type__": "zzz", "__value__": SECRET}], {}, {}]), TASK),
    (carrying(), TASK),
    (carrying(SECRET), TASK | {"timelimit": 5}),
    (carrying(SECRET), {"task": "other.task", "id": "1"}),
    (carrying(SECRET), {"task": ["x"]}),
    (carrying(SECRET), {}),
    (carrying(SECRET), TASK | {"compression": "application/x-gzip"}),
    (zlib.compress(b" " * 50_000_000), TASK | {"compression": "application/x-gzip"}),
    (carrying(SECRET, reply_to="no spaces\x00"), TASK),
    (carrying(SECRET, version=99), TASK),
    (carrying(json.dumps({"kind": "of the future", "id": "1"})), TASK),
    (carrying(json.dumps(SUBMIT | {"calls": SECRET})), TASK),
    (carrying(json.dumps(SUBMIT | {"calls": [{"id": "\ud800", "name": "read", "arguments": ""}]})), TASK),
]


def envelope(**changes):
    properties = {"delivery_tag": "t", "delivery_info": {"exchange": "", "routing_key": "q"}, "body_encoding": "base64"}
    whole = {"body": base64.b64encode(b"7").decode(), "headers": TASK, "content-type": "application/json"}
    return json.dumps(whole | {"properties": properties | changes.pop("properties", {})} | changes)


#: Values that can be put in a Redis list, but that Kombu would never write.
NOT_MESSAGES = [
    SECRET,
    b"\xff\x00",
    "7",
    "{}",
    "[" * 100_000,
    json.dumps({"body": SECRET}),
    json.dumps({"__type__": "zzz", "__value__": 1}),
    json.dumps({"__type__": "decimal", "__value__": "x"}),
    json.dumps({"__type__": "uuid", "__value__": {}}),
    envelope(body=7),
    envelope(body="!"),
    envelope(headers=7),
    envelope(properties={"delivery_info": None}),
    envelope(properties={"body_encoding": "rot13"}),
    envelope(properties={"delivery_tag": "\ud800"}),
    envelope(**{"content-encoding": 7}),
]


def assert_survived(fleet, worker, count):
    assert one(fleet.client(), call("read", name="after")).output["pid"] == worker.pid
    with contextlib.closing(Database(fleet.database_url)) as database, database.direct() as tx:
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: sum(audit.count_dead_letters(tx, fleet.name).values()) >= count, 15)
        assert sum(audit.count_dead_letters(tx, fleet.name).values()) == count
    assert worker.terminate() == 0
    assert SECRET not in worker.output()
    assert "onnection" not in worker.output()


def test_bad_bodies_and_headers_are_dead_lettered_and_counted(deploy, broker_url):
    fleet = deploy(APP, broker_url)
    worker, queue = fleet.worker(), f"toolfleet.{fleet.name}.intake"
    with Connection(broker_url) as connection:
        producer = connection.Producer()
        for body, headers in BODIES * 5:  # more than a worker prefetches
            producer.publish(
                body, queue, headers=dict(headers), content_type="application/json", content_encoding="utf-8"
            )
        assert_survived(fleet, worker, len(BODIES) * 5)
        assert connection.default_channel.basic_get(queue) is None


def test_what_is_not_even_a_message_is_dead_lettered_and_counted(deploy, redis_server):
    fleet = deploy(APP)
    worker, queue = fleet.worker(), f"toolfleet.{fleet.name}.intake"
    with redis.Redis.from_url(redis_server.url) as server:
        server.lpush(queue, *NOT_MESSAGES * 5)
        assert_survived(fleet, worker, len(NOT_MESSAGES) * 5)
        assert not server.exists(queue)


def test_a_bad_request_does_not_harm_those_that_share_its_message(deploy):
    fleet = deploy(APP)
    fleet.worker()
    read = {"id": "a", "name": "write", "arguments": '{"name": "shared"}'}
    requests = [SUBMIT | {"calls": [read | {"after": [0]}]}, {"kind": "watch"}, SUBMIT | {"turn": "2", "calls": [read]}]
    with Connection(fleet.broker_url) as connection:
        body = carrying(*map(json.dumps, requests))
        connection.Producer().publish(
            body, f"toolfleet.{fleet.name}.intake", headers=TASK, content_type="application/json"
        )
    wait_until((fleet.folder / "entries.jsonl").exists)
    assert len(fleet.cli("calls", "--json").stdout.splitlines()) == 1
