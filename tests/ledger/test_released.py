"""A ledger written by the first release can be upgraded and used, with nothing lost."""

import contextlib
import json
from pathlib import Path

import pytest
from alembic import command
from sqlalchemy import MetaData, insert, text

from tests.ledger.released import ANN, BOB, FOR_EVER, PIN, TURNS, make_fleet
from tests.privacy.shop import personal_data
from tests.support.ledger import dump, resolve
from tests.support.processes import toolfleet
from tests.support.servers import wait_until
from tests.support.turns import BOSS, call, codes, statuses
from toolfleet_contracts import Call, NotAllowed, TurnConflict
from toolfleet_contracts.text import digest
from toolfleet_producers.encryption import Keyring, new_key
from toolfleet_workers.ledger import encryption, migrations, rotation
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.subjects import Subject

ROWS = json.loads(Path(__file__).with_name("released_0002.json").read_text())


def restore(url, rows=ROWS):
    with contextlib.closing(Database(url)) as database, database.transaction() as tx:
        command.upgrade(migrations.alembic_config(tx), "0002")
        (tables := MetaData()).reflect(tx.connection)
        for name, row in rows:
            table = tables.tables[name]
            read = {"JSON": json.loads, "BOOLEAN": bool}
            values = {c: read.get(str(table.c[c].type), lambda v: v)(v) for c, v in row.items() if v is not None}
            tx.run(insert(table).values(values))
        if not database.is_sqlite:
            tx.run(text("SELECT setval('toolfleet_turns_id_seq', 1000)"))
    return url


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":  # an embedded ledger upgrades itself
        return restore(f"sqlite:///{tmp_path}/ledger.db")
    url = restore(request.getfixturevalue("postgresql_server").new_database())
    assert toolfleet("migrate", TOOLFLEET_DATABASE_URL=url).returncode == 0
    return url


@pytest.fixture
def done():
    return []


@pytest.fixture
def client(url, done):
    with make_fleet(done).testing(database_url=url, retention_days=FOR_EVER / 86400) as client:
        yield client


def send(client, name, calls=None, **options):
    actor, sent = TURNS.get(name, (ANN, None))
    return client.submit(calls or sent, actor=actor, conversation="c", turn=name).result(30, **options)


def test_every_turn_is_replayed_and_only_what_was_waiting_runs(client, done):
    found = {name: statuses(send(client, name)) for name in TURNS if "actor" not in name}
    assert found == {
        **{name: ["succeeded"] for name in found},
        **{name: ["unknown"] for name in ("unknown", "repeat", "unknown items")},
        "secret": ["succeeded"] * 2,
        "refused secret": ["rejected"],
        "approval": ["pending_approval"] * 2,
    }
    for name, other in [("purged", call("pay", card="q")), ("purged secret", Call("unlock", {"pin": "1"}, "id-2"))]:
        with pytest.raises(TurnConflict):
            send(client, name, [other])
    assert send(client, "new", [call("pay", card="a")]).results[0].duplicate
    assert codes(send(client, "newer", [call("withdraw", card="a", pin=PIN)])) == ["IDEMPOTENCY_CONFLICT"]
    assert done == [2]


def test_it_can_be_encrypted_and_then_erased(url, done, monkeypatch):
    monkeypatch.setattr(encryption, "FRESH_SECONDS", 0.05)
    fleet, key = make_fleet(done), new_key()
    with fleet.testing(database_url=url, retention_days=FOR_EVER / 86400, encryption_keys=key) as client:
        with contextlib.closing(Database(url)) as database:
            assert sum(rotation.rotate(database, "bank", Keyring(key))) > len(TURNS)
        assert [word for word in (r"card\":\"", "silent", "declined") if word in dump(url)] == []
        test_every_turn_is_replayed_and_only_what_was_waiting_runs(client, done)
        test_failed_items_can_still_be_retried(client, done)
        test_a_waiting_call_needs_the_default_approver(client, done)
        with personal_data(url, fleet, key) as data:
            assert data.erase(Subject("acme", ANN.id)).open_turns == 3
        assert codes(send(client, "later", [call("pay", card="a")])) == ["IDEMPOTENCY_CONFLICT"]


def test_a_waiting_call_needs_the_default_approver(client, done):
    (waiting,) = client.approvals(BOSS)
    assert client.approvals(BOB) == []
    with pytest.raises(NotAllowed):
        client.approve(waiting.ref, approver=BOB)
    client.approve(waiting.ref, approver=BOSS)
    assert (statuses(send(client, "approval", until="decided")), done.count("credit")) == (["succeeded"] * 2, 1)


def test_unknown_calls_can_be_resolved_and_their_duplicates_and_bulk_calls_follow(client, url):
    items = client.items(send(client, "unknown items").results[0].ref, actor=ANN)
    for ref in [send(client, "unknown").results[0].ref, *(item.call.ref for item in items)]:
        resolve(url, make_fleet([]), ref, True)
    known = [
        statuses(send(client, name, until="known")) for name in ("repeat", "another actor's repeat", "unknown items")
    ]
    assert known == [["succeeded"], ["rejected"], ["succeeded"]]


def test_failed_items_can_still_be_retried(client, done):
    retried = client.retry_failed(send(client, "failed items").results[0].ref, actor=ANN).result(30)
    assert (retried.outcome, done.count("declined"), done.count("b")) == ("complete", 1, 0)


def test_nothing_is_left_from_which_an_erased_secret_could_be_guessed(client, url):
    secret_calls = [
        row for table, row in ROWS if table == "toolfleet_calls" and row["tool"].startswith(("unlock", "with"))
    ]
    fingerprints = [row["fingerprint"] for _, row in ROWS if "secret" in row.get("turn", "")]
    keyless = [row["key"] for row in secret_calls if row["key"] and row["tool"] != "withdraw"]
    telling = [
        f'"{PIN}',
        digest("bank", "acme", PIN),
        *fingerprints,
        *keyless,
        *(row["digest"] for row in secret_calls),
    ]
    before, after = json.dumps(ROWS), dump(url)
    assert [each for each in telling if each not in before or each in after] == []


def test_what_older_workers_write_during_an_upgrade_is_changed_once_they_have_gone(postgresql_server):
    worker = {
        "id": "bank|old",
        "fleet": "bank",
        "name": "old",
        "queues": "[]",
        "tools": "[]",
        "held_lanes": "[]",
        "draining": 0,
    }
    worker |= {"concurrency": 1, "started_at": 0, "expires_at": 4 * FOR_EVER}
    url = restore(postgresql_server.new_database(), [*ROWS, ("toolfleet_workers", worker)])
    assert toolfleet("migrate", TOOLFLEET_DATABASE_URL=url).returncode == 0
    with contextlib.closing(Database(url)) as database:
        assert (migrations.finish(database), "pay_all|join|" in dump(url)) == (True, False)
        with database.direct() as tx:
            tx.run(text("DELETE FROM toolfleet_workers"))
    with make_fleet([]).testing(database_url=url, retention_days=FOR_EVER / 86400):
        wait_until(lambda: "pay_all|join|" in dump(url))
    assert digest("bank", "acme", PIN) not in dump(url)


def test_the_command_line_upgrades_an_embedded_ledger(tmp_path):
    restore(f"sqlite:///{tmp_path}/ledger.db")
    (tmp_path / "bank.py").write_text("from toolfleet_workers import Fleet\nfleet = Fleet('bank')")
    assert "refund" in toolfleet("approvals", "list", "--app", "bank", "--ledger", "ledger.db", cwd=tmp_path).stdout
