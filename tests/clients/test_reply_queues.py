"""Reply queues that are read over HTTP: what waiting costs, and results that an older worker has settled."""

import asyncio
import contextlib

from tests.support.servers import wait_until
from tests.support.turns import call, one, where
from toolfleet_workers.ledger import migrations, notices
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.notices import Reader
from toolfleet_workers.lifecycle.notices import KEPT_RESULT, RESULT, Owed, kept_queue


async def test_idle_readers_share_one_look_at_the_ledger(front, monkeypatch):
    takes, looks, take, look = [], [], notices.take_kept, notices.readers_with_due
    monkeypatch.setattr(notices, "take_kept", lambda *given: takes.append(given) or take(*given))
    monkeypatch.setattr(notices, "readers_with_due", lambda *given: looks.append(len(given[2])) or look(*given))
    client = front.client(front.issue("app", "submit")).aio
    readers = [asyncio.ensure_future(anext(client.results(f"idle-{n}"))) for n in range(20)]
    await asyncio.to_thread(wait_until, lambda: looks.count(20) >= 3)
    assert len(takes) == 20
    await client.run([call("echo", text="news")], **where(reply_queue="idle-7"))
    assert ((await readers[7]).result.output, len(takes)) == ("news", 21)
    for reader in readers:
        reader.cancel()


def test_a_reader_is_woken_only_for_due_results_of_its_tenants(fleet, database_url):
    woken = {Reader("a", None), Reader("a", ("acme",)), Reader("a", ("x", "other"))}
    idle = {Reader("a", ("x",)), Reader("b", None), Reader("b", ("acme",)), Reader("taken", None), Reader("a", ())}
    owed = [Owed(KEPT_RESULT, "r", *each) for each in (("a", "acme"), ("a", "other"), ("taken", "acme"))]
    with contextlib.closing(Database(database_url)) as database:
        migrations.migrate(database)
        with database.transaction() as tx:
            notices.add(tx, fleet.name, [*owed, Owed(RESULT, "r", "b")])
            notices.take_kept(tx, fleet.name, "taken", None, 1, 60)
        assert database.query(notices.readers_with_due, fleet.name, woken | idle) == woken


async def test_a_result_that_an_older_worker_owed_to_the_broker_reaches_its_reader(front):
    ref = one(front.direct, call("echo", text="old")).ref
    with front.backend.database.transaction() as tx:
        notices.add(tx, front.fleet, [Owed(RESULT, ref, kept_queue("deploying"))])
    async with contextlib.aclosing(front.client(front.issue("app", "submit")).aio.results("deploying")) as results:
        assert (await asyncio.wait_for(anext(results), 20)).ref == ref
