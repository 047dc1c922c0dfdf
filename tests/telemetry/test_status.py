"""Metrics, `status` and `doctor`."""

import contextlib
import json
import re

import psycopg
from sqlalchemy import event

from tests.support.servers import free_port, wait_until
from tests.support.turns import call, one, run, submit
from tests.telemetry.support import APP, scrape
from toolfleet_workers.ledger import migrations, status
from toolfleet_workers.ledger.database import Database


def test_metrics_and_status_say_what_happened_and_what_waits(deploy, database_url):
    fleet = deploy(APP, database_url=database_url, TOOLFLEET_LEASE_SECONDS=3)
    assert fleet.cli("migrate").returncode == 0
    worker, client = fleet.worker("--queue=default", "--http-port=0", "--name=[red]w"), fleet.client()
    for tool in ("echo", "crash", "flaky", "charge", "refund", "refund", "made_up", "made_up_too"):
        one(client, call(tool, secret="s"))
    submit(client, call("report"), call("report"), *[call("limited", until="go")] * 4)

    def report():
        return json.loads(fleet.cli("status", "--json").stdout)

    found = wait_until(lambda: (found := report())["queues"]["default"]["ready"] == 0 and found)
    assert found["queues"]["default"] == {"ready": 0, "age": 0, "held": 4, "later": 0, "running": 1, "workers": 1}
    assert (found["limits"]["single"]["slots"], found["limits"]["single"]["held"]) == (1, 3)
    shown = fleet.cli("status").stdout
    for words in ("[red]w", "1/100", "unknown outcome: charge", "approval: refund", "no worker: reports"):
        assert words in shown

    samples = scrape(worker)
    expected = {
        ("calls_total", "succeeded", "echo"): 1,
        ("calls_total", "failed", "crash"): 1,
        ("calls_total", "unknown", "charge"): 1,
        ("calls_total", "rejected", "(unregistered)"): 2,
        ("retries_total", "flaky"): 1,
        ("duplicates_total", "refund"): 1,
        ("alarms_total", "unknown"): 1,
        ("exceptions_total", "handler", "crash"): 1,
        ("call_wait_seconds_count", "flaky"): 1,
        ("call_run_seconds_count", "flaky"): 2,
        ("backlog_calls", "reports"): 2,
        ("backlog_calls", "default"): 0,
        ("held_calls", "default"): 4,
        ("running_calls", "default"): 1,
        ("workers", "reports"): 0,
        ("pending_approvals", "refund"): 1,
        ("unknown_calls", "charge"): 1,
        ("worker_slots_used",): 1,
    }
    assert {key: samples.get((f"toolfleet_{key[0]}", *key[1:])) for key in expected} == expected
    assert samples["toolfleet_backlog_age_seconds", "reports"] > 0
    assert samples["toolfleet_throttled_total", "single"] > 0
    assert "made_up" not in str(samples)


def test_reading_the_status_never_scans_history(fleet, postgresql_server):
    fleet.tool(name="ask", description="Ask.", approval=True)(lambda: None)
    url = postgresql_server.new_database()
    with contextlib.closing(Database(url)) as database, psycopg.connect(url, autocommit=True) as connection:
        migrations.migrate(database)
        with fleet.testing(database_url=url) as client:
            run(client, call("ask"), call("made_up"))
        for table, changes in (
            ("turns", "'id', n, 'identity', n"),
            ("calls", "'turn_id', n, 'position', 0, 'state', 'succeeded'"),
        ):
            connection.execute(
                f"INSERT INTO toolfleet_{table} SELECT copy.*"
                f" FROM (SELECT t AS one FROM toolfleet_{table} AS t LIMIT 1) AS first,"
                f" generate_series(100, 20000) AS n, jsonb_populate_record(one, jsonb_build_object({changes})) AS copy"
            )
        connection.execute("ANALYZE")
        statements = []
        with database.direct() as tx:
            event.listen(tx.connection, "before_cursor_execute", lambda *sent: statements.append(sent[2:4]))
            assert status.read(tx, fleet.name).approvals["ask"].calls == 1
        plans = str([connection.execute(f"EXPLAIN {text}", values).fetchall() for text, values in statements])
    for index in ("calls_claimed", "calls_(due|placed|by_priority)", "calls_for_people", "turns_pkey"):
        assert re.search(f"toolfleet_{index}", plans)
    assert "Seq Scan on toolfleet_calls" not in plans
    assert "Seq Scan on toolfleet_turns" not in plans


def diagnose(fleet, **variables):
    done = fleet.cli("doctor", "--json", **variables)
    return done.returncode, {finding["check"]: finding for finding in map(json.loads, done.stdout.splitlines())}


def test_doctor_passes_a_sound_fleet(deploy, broker_url):
    fleet = deploy(APP, broker_url)
    code, findings = diagnose(fleet)
    assert (code, findings["workers"]["verdict"]) == (0, "warn")
    fleet.worker()
    code, findings = diagnose(fleet)
    assert (code, [finding["verdict"] for finding in findings.values()]) == (0, ["ok"] * 6)


def test_doctor_says_how_to_mend_each_fault(deploy, postgresql_server, redis_server):
    nowhere = f"user:planted@127.0.0.1:{free_port()}"
    fleet = deploy(APP, f"amqp://{nowhere}", f"postgresql://{nowhere}/x", TOOLFLEET_REDIS_URL=f"redis://{nowhere}")
    code, findings = diagnose(fleet)
    assert (code, "planted" in str(findings)) == (6, False)
    for check, variable in (("broker", "BROKER"), ("redis", "REDIS"), ("ledger", "DATABASE")):
        assert findings[check]["mend"].startswith("Start the server")
        assert f"TOOLFLEET_{variable}_URL" in findings[check]["mend"]
    _, findings = diagnose(
        fleet,
        TOOLFLEET_BROKER_URL=redis_server.url.replace("//", "//nobody:wrong@"),
        TOOLFLEET_REDIS_URL="nonsense",
        TOOLFLEET_DATABASE_URL=postgresql_server.new_database(),
    )
    assert "the user and the password" in findings["broker"]["mend"]
    assert "Set TOOLFLEET_REDIS_URL" in findings["redis"]["mend"]
    assert "toolfleet migrate" in findings["schema"]["mend"]
