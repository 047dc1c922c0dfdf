"""Django's ORM on a real PostgreSQL. Django is set up once for a process, so it runs only in children."""

import subprocess
import sys

import psycopg
import pytest
from sqlalchemy import make_url

from tests.support.processes import environment
from tests.support.servers import wait_until
from tests.support.turns import call, one, run, submit

APP = "tests.guest.djangoshop.tools:fleet"
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'shop'"

EMBEDDED = """
import sys
from tests.support.turns import call, one
from toolfleet_workers import Fleet

fleet = Fleet("embedded")

@fleet.tool(effect="read", description="Count.")
def count(orm: bool):
    if orm:
        from tests.guest.djangoshop.models import Order
        return Order.objects.count()

with fleet.embedded(f"{len(sys.argv)}.db") as client:
    print(one(client, call("count", orm=len(sys.argv) > 1)).output, "django.conf" in sys.modules)
"""


@pytest.fixture
def shop(postgresql_server, tmp_path):
    """A connection to the shop's database. The settings ask for connections that are kept for ever."""
    url = make_url(postgresql_server.new_database())
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": url.database,
        "USER": url.username,
        "HOST": url.host,
        "PORT": url.port,
        "CONN_MAX_AGE": None,
        "OPTIONS": {"application_name": "shop"},
    }
    settings = f"INSTALLED_APPS = ['tests.guest.djangoshop']\nDATABASES = {{'default': {database}}}\n"
    (tmp_path / "shop_settings.py").write_text(settings)
    with psycopg.connect(str(url), autocommit=True) as connection:
        connection.execute("CREATE TABLE orders AS SELECT generate_series(1, 5) AS id")
        yield connection


@pytest.fixture
def client(deploy, shop):
    fleet = deploy(APP, DJANGO_SETTINGS_MODULE="shop_settings")
    worker = fleet.worker()
    yield fleet.client()
    print(worker.output())


def test_the_orm_works_everywhere_keeps_no_connection_and_survives_their_loss(client, shop, tmp_path):
    calls = [call(tool) for tool in ("blocking", "awaiting", "in_threads", "isolated", "isolated_awaiting")]
    for _ in range(2):
        results = [one(client, each) for each in [*calls, call("hooked", order=2)]]
        assert [result.output for result in results] == [5] * 6
        # Many threads are idle after this, so that a generator's pages would be spread over them.
        assert run(client, *[call("first_try", statement="SELECT pg_sleep(0.1)::text")] * 8).outcome == "complete"
        for tool in ("every_order", "every_order_awaiting"):
            assert one(client, call(tool)).output["succeeded"] == 5
        wait_until(lambda: all((tmp_path / f"heard-{result.ref}").exists() for result in results))  # noqa: B023
        wait_until(lambda: not shop.execute(f"SELECT pid {OTHERS}").fetchall(), what="every connection to close")
        shop.execute(f"SELECT pg_terminate_backend(pid) {OTHERS}")


def test_a_slow_async_query_holds_up_no_other_call(client, shop):
    shop.execute("SELECT pg_advisory_lock(1)")
    held = submit(client, call("locking"))
    wait_until(lambda: shop.execute(f"SELECT pid {OTHERS} AND wait_event = 'advisory'").fetchall())
    assert one(client, call("awaiting")).output == 5
    shop.execute("SELECT pg_advisory_unlock(1)")
    assert held.result(30).results[0].ok


def test_a_read_is_retried_if_its_connection_is_lost_and_not_if_its_sql_is_wrong(client):
    for tool in ("first_try", "first_try_isolated"):
        lost = one(client, call(tool, statement="SELECT pg_terminate_backend(pg_backend_pid())"))
        assert (lost.status, lost.attempts) == ("succeeded", 2)
        for statement in ("SELEC", "SELECT * FROM nowhere", "SET statement_timeout = 1; SELECT pg_sleep(9)"):
            wrong = one(client, call(tool, statement=statement))
            assert (wrong.status, wrong.attempts) == ("failed", 1), statement


def test_an_embedded_worker_sets_django_up_only_if_its_settings_are_named(shop, tmp_path):
    def printed(*arguments, **variables):
        command = [sys.executable, "-c", EMBEDDED, *arguments]
        return subprocess.check_output(command, env=environment(**variables), cwd=tmp_path, text=True)

    assert printed("orm", DJANGO_SETTINGS_MODULE="shop_settings") == "5 True\n"
    assert printed() == "None False\n"


def test_a_transactional_tool_changes_djangos_database_exactly_once(deploy, shop):
    fleet = deploy(APP, DJANGO_SETTINGS_MODULE="shop_settings", TOOLFLEET_LEASE_SECONDS=2)
    fleet.start(2)
    client = fleet.client()
    endings = enumerate(["", "commit", "fail after the commit", "die"], 10)
    results = [one(client, call("add_order", id=id, then=then)) for id, then in endings]
    assert [result.output or result.status for result in results] == ["Added 10.", "failed", "Added 12.", "Added 13."]
    assert shop.execute("SELECT id FROM orders WHERE id >= 10 ORDER BY id").fetchall() == [(10,), (12,), (13,)]


@pytest.mark.parametrize("default", ["", "shop_settings"])
def test_a_command_says_when_djangos_settings_are_named_too_late(tmp_path, default):
    (tmp_path / "shop_settings.py").write_text("")
    setting = f"import os\nos.environ['DJANGO_SETTINGS_MODULE'] = {default!r}\n"
    (tmp_path / "late.py").write_text(f"{setting}import tests.guest.djangoshop.models\n")
    command = [sys.executable, "-m", "toolfleet_workers", "status", "--app", "late:fleet"]
    ended = subprocess.run(command, env=environment(), cwd=tmp_path, text=True, capture_output=True)
    assert f"export DJANGO_SETTINGS_MODULE={default}" in ended.stderr and "Traceback" not in ended.stderr
