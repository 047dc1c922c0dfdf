import asyncio
import contextlib
import sqlite3

import psycopg
import pytest
from sqlalchemy import event, text

from tests.chaos.proxy import Proxy
from tests.support.turns import call, where
from toolfleet_contracts import FleetError
from toolfleet_workers.ledger import migrations
from toolfleet_workers.ledger.database import Database, LedgerUnavailable


def refuse(url, event, column):
    """Make the database itself refuse any call whose column mentions poison."""
    database = Database(url)
    migrations.migrate(database)
    with database.direct() as tx:
        condition = f"WHEN NEW.{column} LIKE '%poison%'"
        tx.run(
            text(f"CREATE TRIGGER t BEFORE {event} ON toolfleet_calls {condition} BEGIN SELECT RAISE(ABORT, 'no'); END")
        )
    database.close()
    return url


async def send_together(fleet, url, names):
    entered = []
    fleet.add_tool(
        name="act",
        description="Act.",
        schema={},
        handler=lambda ctx, args: entered.append(args) or args,
        resource="{n}",
    )
    async with fleet.testing(database_url=url) as client:
        sent = (client.run([call("act", n=name)], **where()) for name in names)
        return await asyncio.gather(*sent, return_exceptions=True), entered


async def test_turns_that_are_ready_together_share_transactions(fleet, database_url):
    turns, _ = await send_together(fleet, database_url, range(300))
    database = Database(database_url)
    with database.direct() as tx:
        moments = tx.run(
            text("SELECT count(DISTINCT created_at) FROM toolfleet_turns WHERE fleet = :f"), f=fleet.name
        ).scalar()
    database.close()
    assert {turn.outcome for turn in turns} == {"complete"}
    assert moments < 150


async def test_a_turn_that_cannot_be_stored_harms_none_that_share_its_transaction(fleet, tmp_path):
    url = refuse(f"sqlite:///{tmp_path}/ledger.db", "INSERT", "arguments")
    turns, entered = await send_together(fleet, url, [*range(20), "poison", *range(20, 40)])
    assert isinstance(turns.pop(20), FleetError)
    assert ({turn.outcome for turn in turns}, len(entered)) == ({"complete"}, 40)


async def test_a_write_whose_output_cannot_be_stored_is_still_recorded_as_done(fleet, tmp_path):
    url = refuse(f"sqlite:///{tmp_path}/ledger.db", "UPDATE", "output")
    turns, entered = await send_together(fleet, url, [1, "poison", 2])
    assert [turn.results[0].output for turn in turns] == [{"n": 1}, "[the output could not be stored]", {"n": 2}]
    assert len(entered) == 3


@pytest.mark.parametrize("closed", ["while in use", "before use"])
def test_closing_leaves_no_connection_open_even_if_a_thread_was_still_at_work(database_url, closed):
    database = Database(database_url)
    if closed == "before use":
        database.close()
    with database.direct() as tx:
        driver = tx.driver
        if closed == "while in use":
            database.close()
        driver.execute("SELECT 1")
    with pytest.raises((psycopg.OperationalError, sqlite3.ProgrammingError), match="closed"):
        driver.execute("SELECT 1")


def test_a_server_that_goes_silent_as_the_first_connection_is_set_up_is_given_up_on(postgresql_server, postgresql_url):
    with (
        Proxy(postgresql_server.port) as proxy,
        contextlib.closing(Database(proxy.url(postgresql_url), patience=1)) as database,
    ):
        event.listen(database._writer, "connect", lambda *_: proxy.go_silent(), insert=True, once=True)
        with pytest.raises(LedgerUnavailable), database.transaction():
            pass
        with database.transaction() as tx:
            assert tx.now > 0
