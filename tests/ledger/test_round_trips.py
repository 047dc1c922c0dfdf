"""A database is across a network, so what counts is how many statements a transaction sends, and what they read."""

import asyncio
import contextlib
from collections import Counter

import psycopg
import pytest

from tests.support.servers import wait_until
from tests.support.turns import call, submit, where
from toolfleet_contracts import Actor
from toolfleet_workers import Limit
from toolfleet_workers.ledger import migrations
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.postgresql import PostgresqlTx
from toolfleet_workers.ledger.tx import Tx

#: No transaction sends more statements than this, whatever is in it.
MOST_STATEMENTS = 20


@pytest.fixture
def database_url(postgresql_url):
    return postgresql_url


@pytest.fixture
def statements(monkeypatch):
    """Counts the round trips on each borrowed connection."""
    counts = Counter()

    def counting(method):
        def counted(tx, *args, **options):
            counts[tx] += 1
            return method(tx, *args, **options)

        return counted

    monkeypatch.setattr(PostgresqlTx, "_exchange", counting(PostgresqlTx._exchange))
    monkeypatch.setattr(Tx, "run", counting(Tx.run))
    return counts


def add(fleet, name, **options):
    async def handler(ctx, args):
        return args

    return fleet.add_tool(name=name, description="Act.", schema={}, handler=handler, **options)


def tenant(number):
    return Actor(tenant=f"t{number}", id="u")


@pytest.mark.parametrize("per", [(), "tenant", "actor"])
async def test_many_tenants_under_limits_share_their_statements(fleet, database_url, redis_server, statements, per):
    add(fleet, "act", key="{n}", resource="{n}", limits=[Limit("api", rate="2000/s", concurrency=50, per=per)])
    async with fleet.testing(database_url=database_url, redis_url=redis_server.url) as client:
        calls = [call("act", n=n) for n in range(2)]
        turns = await asyncio.gather(*(client.run(calls, **where(actor=tenant(n))) for n in range(600)))
    assert {turn.outcome for turn in turns} == {"complete"}
    assert max(statements.values()) <= MOST_STATEMENTS
    assert statements.total() < 1200


def test_waiting_duplicates_share_their_statements_and_then_rest(start, fleet, database_url, statements):
    add(fleet, "act", key="{n}", resource="{n}", approval=True)
    client, calls = start(), [call("act", n=n) for n in range(300)]
    first, again = submit(client, *calls), submit(client, *calls)
    assert {result.status for result in again.result(60).results} == {"pending_approval"}
    with psycopg.connect(database_url) as connection:
        soon = "SELECT count(*) FROM toolfleet_calls WHERE lane LIKE %s AND due_at < extract(epoch FROM now()) + 300"
        assert connection.execute(soon, [f"{fleet.name}|%"]).fetchone() == (0,)
    first.cancel()
    assert {result.status for result in again.result(60, until="decided").results} == {"cancelled"}
    assert max(statements.values()) <= MOST_STATEMENTS


async def test_a_hot_resource_takes_one_short_transaction_for_each_call(fleet, database_url, statements):
    add(fleet, "act", resource="hot")
    async with fleet.testing(database_url=database_url) as client:
        turns = await asyncio.gather(*(client.run([call("act", n=n)], **where()) for n in range(200)))
    assert {turn.outcome for turn in turns} == {"complete"}
    assert statements.total() < 200 * 10


def rows_read(url):
    with psycopg.connect(url) as connection:
        wait_until(
            lambda: (
                not connection.execute(
                    "SELECT pg_stat_clear_snapshot(), count(*) FROM pg_stat_activity"
                    " WHERE datname = current_database() AND application_name = 'toolfleet'"
                ).fetchone()[1]
            )
        )  # a server process reports its counts when it ends
        tables = "SELECT sum(seq_tup_read) FROM pg_stat_user_tables"
        return connection.execute(f"SELECT ({tables}) + sum(idx_tup_read) FROM pg_stat_user_indexes").fetchone()[0]


@pytest.mark.parametrize("per", [(), "tenant"])
async def test_tenants_that_wait_for_a_rate_cost_the_others_no_reading(fleet, postgresql_server, redis_server, per):
    add(fleet, "slow", effect="read", limits=[Limit("api", rate="1/h", per=per)])
    add(fleet, "free", effect="read")
    settings = {"database_url": (url := postgresql_server.new_database()), "redis_url": redis_server.url}
    with contextlib.closing(Database(url)) as database:
        migrations.migrate(database)

    async def read_for_healthy_calls():
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("VACUUM")  # or the first reader would step over the rows' old versions
        before = rows_read(url)
        async with fleet.testing(**settings) as client:
            for _ in range(20):
                assert (await client.run([call("free")], **where())).outcome == "complete"
        return rows_read(url) - before

    alone = await read_for_healthy_calls()
    async with fleet.testing(**settings) as client:
        waiting = [call("slow", n=n) for n in range(2)]
        await asyncio.gather(*(client.submit(waiting, **where(actor=tenant(n))) for n in range(2000)))
        with psycopg.connect(url, autocommit=True) as connection:
            # Under its own rate a tenant's second call is parked. Under a shared one it stays due, in its lane.
            due = "SELECT 1 FROM toolfleet_calls WHERE state = 'requested' AND parked_in IS NULL LIMIT 1"
            await asyncio.to_thread(wait_until, lambda: not per or not connection.execute(due).fetchone())
    assert await read_for_healthy_calls() < 2 * alone + 1000
