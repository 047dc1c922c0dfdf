"""What meets a turn that has been deleted since it was last seen."""

import random

import pytest
from sqlalchemy import insert, update

from tests.privacy.shop import BOSS, add_tools, opened, personal_data, stored
from tests.support.servers import wait_until
from tests.support.turns import COLLEAGUE, STRANGER, USER, call, one, submit
from toolfleet_contracts import NotFound, TurnForgotten
from toolfleet_workers.execution.bulk_pages import BulkPages
from toolfleet_workers.ledger import audit, controls, subjects, turns
from toolfleet_workers.ledger.schema import outputs
from toolfleet_workers.ledger.subjects import Subject
from toolfleet_workers.maintenance.cleaner import clean
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.operating import Operations


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


def erase(url, fleet, actor=USER):
    with personal_data(url, fleet) as data:
        return data.erase(Subject(actor.tenant, actor.id))


def add_mail(fleet):
    sent = []

    @fleet.tool(description="Mail.")
    def mail(to: str):
        sent.append(to)

    @fleet.bulk(mail, description="Mail all.")
    def mail_all():
        yield [{"to": "ann"}]

    return sent


def test_a_worker_that_was_paused_cannot_admit_an_erased_page_again(fleet, start, database_url, monkeypatch):
    sent, changes, commit = add_mail(fleet), [], BulkPages._commit
    monkeypatch.setattr(BulkPages, "_commit", lambda self, change: changes.append(change) or commit(self, change))
    client = start()
    one(client, call("mail_all"), turn="t")
    erase(database_url, fleet)
    late = type(changes[0])((), lambda _: None, lambda transaction: transaction.created, changes[0].draft)
    start.embedded.worker.scheduler.submit(late)
    assert (late.outcome.result(10), sent) == (set(), ["ann"])

    with pytest.raises(TurnForgotten):
        client.attach(actor=USER, conversation="c", turn="t")
    with pytest.raises(NotFound) as raised:
        client.attach(actor=STRANGER, conversation="c", turn="t")
    assert raised.type is NotFound


def test_a_retry_whose_bulk_call_is_deleted_does_not_succeed_with_no_items(fleet, url):
    add_tools(fleet)
    with (embedded := fleet.testing(database_url=url)) as client, opened(url, fleet) as database:
        first = submit(client, call("write_all", text="x"))
        client.approve(first.result().results[0].ref, approver=BOSS)
        first.result(until="decided")
        operations = Operations(database, fleet.registry, embedded.worker.settings, Caller.operating("ops"))
        operations.switch("pause", None, None, None)
        wait_until(lambda: embedded.worker.registry.controls.in_force, 10, "the pause")
        retry = client.retry_failed(first.refs[0], actor=USER)
        assert not any(count for chore, count in clean(database, fleet.name, 0, 0) if chore == "erased")
        operations.switch("resume", None, None, None)
        (result,) = retry.result().results
    assert result.status == "failed" and "no longer kept" in result.message


def test_a_turn_that_gets_a_deleted_ones_id_is_not_taken_for_it(fleet, url):
    add_tools(fleet)
    with fleet.testing(database_url=url) as client, opened(url, fleet) as database:
        turn, _ = database.query(turns.load_call, fleet.name, one(client, call("look", text="x")).ref)
        heads = database.query(subjects.own_turns, fleet.name, Subject("acme"), (0, 10))
        erase(url, fleet)
        other, _ = database.query(turns.load_call, fleet.name, one(client, call("look", text="x"), actor=STRANGER).ref)
        assert other.id == turn.id
        assert (database.query(subjects.lock, heads), database.query(audit.history, turn)) == ([], [])


def test_no_copy_is_left_of_rows_that_sqlite_had_moved_nor_of_a_name_in_a_reason(fleet, url):
    add_tools(fleet)
    chance, people = random.Random(1), [USER.model_copy(update={"id": "MARK"}), COLLEAGUE]
    with fleet.testing(database_url=url) as client:
        for person in people:
            one(client, call("look", text="x"), actor=person)
    with opened(url, fleet) as database, database.transaction() as tx:
        rows = [{"turn_id": 1 + n % 2, "position": n, "body": "", "cut": False} for n in range(1000)]
        tx.run(insert(outputs).values(rows))
        for n in chance.sample(range(1000), 1000):  # rows that grow are moved between pages
            its_own = outputs.c.turn_id == 1 + n % 2, outputs.c.position == n
            tx.run(update(outputs).where(*its_own).values(body=people[n % 2].id * chance.randint(1, 100)))
        controls.record(tx, fleet.name, "ops", "pause", {"tenant": "acme", "reason": "MARK floods us"})
    assert erase(url, fleet, people[0]).turns == 1
    assert "MARK" not in stored(url) and COLLEAGUE.id in stored(url)
