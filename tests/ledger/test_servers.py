"""PostgreSQL as people run it: behind PgBouncer, with standbys, with few rights, and restarted."""

import asyncio
import contextlib
import secrets
import time

import psycopg
import pytest
from sqlalchemy import text

from tests.conftest import running
from tests.support.pgbouncer import PgBouncer
from tests.support.servers import free_port, wait_until
from tests.support.turns import call, where
from toolfleet_contracts import ConfigurationError
from toolfleet_workers.ledger import migrations
from toolfleet_workers.ledger.database import Database, LedgerUnavailable


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


async def test_two_workers_behind_pgbouncer_give_every_call_its_own_result(fleet, postgresql_server, caplog):
    entered = []

    @fleet.tool(key="{n}", resource="{r}", description="Pay.")
    async def pay(n: int, r: int):
        entered.append(n)
        return n

    with running(PgBouncer(postgresql_server)) as pooler:
        url = pooler.url(postgresql_server.new_database())
        with contextlib.closing(Database(url)) as database:
            migrations.migrate(database)
        async with fleet.testing(database_url=url) as first, fleet.testing(database_url=url) as second:

            async def send(client, numbers):
                return [(await client.run([call("pay", n=n, r=n % 7)], **where())).results[0].output for n in numbers]

            shares = [range(start, 120, 6) for start in range(6)]
            outputs = await asyncio.gather(*map(send, [first, second] * 3, shares))
    assert outputs == [list(share) for share in shares]
    assert (sorted(entered), caplog.messages) == (list(range(120)), [])


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://postgres@127.0.0.1:{dead},127.0.0.1:{live}/postgres",
        "postgresql://postgres:secret@127.0.0.1:{dead},127.0.0.1:{live}/postgres?sslmode=disable",
        "postgresql://postgres@/postgres?host=127.0.0.1,127.0.0.1&port={dead},{live}",
        "postgresql://postgres@/postgres?host=127.0.0.1:{dead}&host=127.0.0.1:{live}",
    ],
)
def test_a_url_may_name_several_hosts(postgresql_server, form):
    dead, live = free_port(), postgresql_server.port
    with contextlib.closing(Database(form.format(dead=dead, live=live))) as database, database.transaction() as tx:
        assert tx.run(text("SELECT inet_server_port()")).scalar() == live
    assert database.url.query["target_session_attrs"] == "read-write"
    assert database.location == f"postgresql://127.0.0.1:{dead},127.0.0.1:{live}/postgres"


def test_a_connection_that_the_server_has_closed_is_replaced_before_use(postgresql_url):
    with contextlib.closing(Database(postgresql_url)) as database:
        for use in (database.direct, database.transaction):
            with use() as tx:
                backend = tx.run(text("SELECT pg_backend_pid()")).scalar()
            sql(postgresql_url, f"SELECT pg_terminate_backend({backend}, 10000)")
            time.sleep(0.05)
            with use() as tx:
                assert tx.run(text("SELECT pg_backend_pid()")).scalar() != backend


@pytest.mark.parametrize("use", ["direct", "transaction"])
def test_a_wait_for_a_lock_ends_on_the_server_too(postgresql_server, use):
    url = postgresql_server.new_database()
    sql(url, "CREATE TABLE t ()")
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    with contextlib.closing(Database(url, patience=0.5)) as database, psycopg.connect(url) as outside:
        outside.execute("LOCK TABLE t")
        with pytest.raises(LedgerUnavailable), getattr(database, use)() as tx:
            tx.run(text("SELECT * FROM t"))
        wait_until(lambda: not sql(url, waiting), 10)


def test_a_user_without_rights_is_told_which(postgresql_server):
    url, user = postgresql_server.new_database(), f"u{secrets.token_hex(4)}"
    sql(url, f"CREATE USER {user}; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with contextlib.closing(Database(url.replace("postgres@", f"{user}@"))) as database:
        with pytest.raises(ConfigurationError, match=f"CREATE ON SCHEMA public TO {user}"):
            migrations.migrate(database)
        with contextlib.closing(Database(url)) as owner:
            migrations.migrate(owner)
        with pytest.raises(LedgerUnavailable, match="permission denied for table toolfleet_schema"):
            migrations.require_current(database)
