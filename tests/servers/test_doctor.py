"""`doctor` fails the servers on which a fleet could not run, and names the cause."""

import contextlib
import os
import re
import secrets

import psycopg
import pytest
from kombu import Connection

from tests.conftest import running
from tests.servers.rights import documented_rights, user_with
from tests.support.replicated import RedisWithSentinels
from tests.support.servers import Redis, free_port
from toolfleet_contracts.messages import REQUESTS_TASK
from toolfleet_producers.broker import Broker, Publisher
from toolfleet_workers import Limit
from toolfleet_workers.cli import doctor
from toolfleet_workers.ledger import migrations
from toolfleet_workers.ledger.database import Database


@pytest.fixture
def fleet(fleet):
    fleet.tool(name="paced", description="Go slowly.", limits=[Limit("api", rate="5/s")])(lambda: None)
    return fleet


@pytest.fixture
def redis():
    with running(Redis()) as server:
        yield server


def faults(findings):
    found = {each.check: f"{each.found} {each.mend}" for each in findings if each.verdict == "fail"}
    assert "planted" not in str(found)
    return found


def faults_of_redis(fleet, url):
    settings = fleet.settings(broker_url=url)
    return faults([*doctor.check_broker(fleet, settings), *doctor.check_rates(fleet, settings)])


def test_it_fails_a_user_who_lacks_any_one_of_the_documented_rights(fleet, redis):
    rights = documented_rights(fleet.name)
    assert faults_of_redis(fleet, user_with(redis, rights)) == {}
    for right in rights:
        found = faults_of_redis(fleet, user_with(redis, [other for other in rights if other != right]))
        assert "(the Redis user " in str(found), (right, found)
        if right in ("+brpop", "+script|load"):
            assert f"may not run {right[1:]}" in found["broker"]


def test_a_server_that_only_counts_rates_needs_fewer_rights(fleet, redis):
    url = user_with(redis, f"~toolfleet.*.{fleet.name}:* +evalsha +script|load +time +get +set".split())
    assert faults(doctor.check_rates(fleet, fleet.settings(redis_url=url))) == {}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("REPLICAOF 127.0.0.1 {unused}", "read-only replica"),
        ("CONFIG SET min-replicas-to-write 1", "cut off from its replicas"),
        ("CONFIG SET maxmemory 1", "Redis is full"),
        ("CONFIG SET requirepass other", "the login was refused"),
    ],
)
def test_it_fails_a_redis_that_takes_no_writes(fleet, redis, command, cause):
    redis.command(*command.format(unused=free_port()).split())
    found = faults_of_redis(fleet, redis.url)
    assert cause in found["broker"]
    assert cause in found["redis"]


def test_it_says_what_is_wrong_with_the_sentinels(fleet):
    with running(RedisWithSentinels(1)) as redis:
        redis.sentinels[0].command("ACL", "SETUSER", "fleet", "on", ">planted-user", "+sentinel|masters")
        as_user = redis.url.replace("planted-sentinel", "planted-user&sentinel_username=fleet")
        assert faults_of_redis(fleet, as_user) == {}
        for wrong, told in (("shop", "master_name"), ("-sentinel", "sentinel_password"), ("-node", "the password")):
            found = faults_of_redis(fleet, redis.url.replace(wrong, "x"))
            assert told in found["broker"]
            assert told in found["redis"]


def test_it_neither_takes_nor_adds_a_message(fleet, broker_url):
    broker = Broker(fleet.name, broker_url)
    with contextlib.closing(Publisher(broker)) as publisher:
        publisher.send(broker.intake(), REQUESTS_TASK, ["waiting"])
    for _ in range(2):
        (finding,) = doctor.check_broker(fleet, fleet.settings(broker_url=broker_url))
        assert finding.found.endswith("waiting for a worker: 1.")


def test_ci_has_rabbitmq_4(rabbitmq_server):
    with Connection(rabbitmq_server.url) as connection:
        version = connection.connection.server_properties["version"]
    if not version.startswith("4."):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"RabbitMQ is {version}: run .ci/rabbitmq-4")


def faults_of_ledger(fleet, url):
    return faults(doctor.check_ledger(fleet, fleet.settings(database_url=url)))


def test_it_fails_a_ledger_that_is_read_only_or_that_its_user_may_not_change(fleet, postgresql_url):
    user = f"u{secrets.token_hex(4)}"
    url = postgresql_url.replace("//postgres@", f"//{user}@")
    with psycopg.connect(postgresql_url, autocommit=True) as admin:
        admin.execute(f"CREATE USER {user}")
        everything = (
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {user};"
            f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {user}"
        )
        for lacking in (
            "INSERT ON toolfleet_events",
            "UPDATE ON toolfleet_calls",
            "DELETE ON toolfleet_holds",
            "USAGE ON SEQUENCE toolfleet_turns_id_seq",
        ):
            admin.execute(f"{everything}; REVOKE {lacking} FROM {user}")
            assert re.search(f"no writes.*denied for .* {lacking.split()[-1]}", faults_of_ledger(fleet, url)["ledger"])
        admin.execute(everything)
        assert faults_of_ledger(fleet, url) == {}
        assert not admin.execute("SELECT FROM toolfleet_workers WHERE fleet = %s", [fleet.name]).fetchall()
        admin.execute(f"ALTER USER {user} SET default_transaction_read_only = on")
        assert "read-only" in faults_of_ledger(fleet, url)["ledger"]


def test_it_writes_to_a_sqlite_ledger_too(fleet, tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"
    with contextlib.closing(Database(url)) as database:
        migrations.migrate(database)
    assert next(doctor.check_ledger(fleet, fleet.settings(database_url=url))).found.endswith("takes writes.")


def test_it_fails_workers_that_cannot_be_reached_through_this_broker(fleet, redis, postgresql_url, monkeypatch):
    monkeypatch.setattr(doctor, "_PATIENCE", 2)
    with fleet.testing(database_url=postgresql_url):
        found = faults(doctor.examine(fleet, fleet.settings(broker_url=redis.url, database_url=postgresql_url)))
    assert list(found) == ["workers"]
    assert "none answers through the broker" in found["workers"]
