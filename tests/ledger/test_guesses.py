"""A transaction that guesses what it would have read takes one round trip, and writes nothing if a guess is wrong."""

import contextlib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import text

from tests.support.records import new_turn, record
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, submit
from toolfleet_contracts.text import random_hex
from toolfleet_workers.ledger import holds, keys, migrations, parked, postgresql, turns
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.errors import LedgerBlocked
from toolfleet_workers.ledger.guesses import WrongGuess
from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.ledger.postgresql import PostgresqlTx
from toolfleet_workers.lifecycle.steps import Step

TABLES = ("turns", "calls", "events", "keys", "holds")


@pytest.fixture
def database_url(postgresql_server):
    url = postgresql_server.new_database()
    with contextlib.closing(Database(url)) as database:
        migrations.migrate(database)
    return url


@pytest.fixture
def database(database_url):
    with contextlib.closing(Database(database_url)) as database:
        yield database


@contextlib.contextmanager
def guessing(database, error=0.0):
    with database.transaction() as tx:
        now = tx.now
    with database.transaction(guess_now=now + error) as tx:
        assert tx.guesses
        yield tx


def fresh(**fields):
    turn = new_turn(record(), record())
    turn.identity = random_hex(16)
    for name, value in fields.items():
        setattr(turn, name, value)
    return turn


def admit(tx, *new, key=None, resource=None):
    turns.create(tx, new)
    keys.take(tx, {key or random_hex(8): new[0].identity})
    holds.take(tx, [Hold(resource or random_hex(8), 0, "token")], "worker")
    turns.save(tx, new, [], [])


def everything(url):
    with psycopg.connect(url) as connection:
        return [sorted(connection.execute(f"SELECT t::text FROM toolfleet_{name} t")) for name in TABLES]


def test_new_turns_get_their_own_ids_calls_and_last_state(database):
    new = [fresh() for _ in range(12)]
    for turn in new:
        turn.calls[0].call_id = turn.identity
    with guessing(database) as tx:
        turns.create(tx, new[:6])
        turns.create(tx, new[6:])
        new[3].stop = "CANCELLED"
        turns.save(tx, new, [], [new[3]])
    loaded = database.query(turns.load, "fleet", [turn.identity for turn in new])
    assert {(t.id, t.identity, t.calls[0].call_id, t.stop) for t in loaded} == {
        (t.id, t.identity, t.identity, t.stop) for t in new
    }


@pytest.mark.parametrize("then_asks", [False, True])
@pytest.mark.parametrize(
    "wrong", ["turn", "key", "resource", "revision", "waiter", "clock ahead", "clock behind", None]
)
def test_a_wrong_guess_writes_nothing(database, database_url, wrong, then_asks):
    stored = fresh()
    stored.plan(stored.calls[0], Step.RUN, 2e9, waits_for="awaited")
    with database.transaction() as tx:
        admit(tx, stored, key="taken", resource="held")
    before = everything(database_url)
    new = fresh(identity=stored.identity) if wrong == "turn" else fresh()
    with (
        pytest.raises(WrongGuess) if wrong else contextlib.nullcontext(),
        guessing(database, {"clock ahead": 5, "clock behind": -5}.get(wrong, 0)) as tx,
    ):
        turns.lock(tx, "fleet", [stored.identity], [turns.Locked(stored.identity, 1 + (wrong == "revision"), 1)])
        admit(tx, new, key="taken" if wrong == "key" else None, resource="held" if wrong == "resource" else None)
        holds.release(tx, [Hold("held", 0, "token")])
        parked.lines(tx, ["awaited" if wrong == "waiter" else "other"], unlikely=True)
        if then_asks:
            holds.taken(tx, ["any"])
    assert (everything(database_url) == before) is bool(wrong)


def test_a_process_that_was_paused_before_it_sent_anything_writes_nothing(database_url):
    database = Database(database_url, stall=0.5)
    with contextlib.closing(database), pytest.raises(WrongGuess), guessing(database) as tx:
        admit(tx, fresh())
        time.sleep(0.6)
    assert not any(everything(database_url))


def test_of_two_that_guess_one_key_free_only_one_gets_it_and_waiting_holds_up_no_thread(database, database_url):
    def second():
        with contextlib.closing(Database(database_url)) as other, guessing(other) as tx:
            admit(tx, fresh(), key="one")

    with ThreadPoolExecutor() as threads, psycopg.connect(database_url, autocommit=True) as watcher:
        with guessing(database) as tx:
            admit(tx, fresh(), key="one")
            tx.flush()
            loser = threads.submit(second)
            wait_until(lambda: watcher.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        with pytest.raises(WrongGuess):
            loser.result()
    assert list(map(len, everything(database_url))) == [1, 2, 1, 1, 1]


def test_a_write_on_an_idle_worker_takes_two_round_trips(start, fleet, monkeypatch):
    @fleet.tool(key="{name}", resource="{name}")
    async def act(name: str):
        """Act."""

    trips, exchange = Counter(), PostgresqlTx._exchange

    def counted(tx, commands):
        if any(command.text.startswith(b"BEGIN") for command in commands) or tx in trips:
            trips[tx] += threading.current_thread().name == "toolfleet-scheduler"
        return exchange(tx, commands)

    client = start()
    monkeypatch.setattr(PostgresqlTx, "_exchange", counted)
    each = []
    for number in range(20):
        trips.clear()
        assert one(client, call("act", name=str(number))).ok
        each.append(trips.total())
    assert min(each) == 2 and each.count(2) >= 10


def test_a_result_is_not_written_over_what_another_worker_did_meanwhile(start, fleet):
    go = threading.Event()

    @fleet.tool
    def act(name: str):
        """Act."""
        go.wait(30)

    here = start()
    handle = submit(here, call("act", name="runs"), call("act", name="waits"))
    start().attach(actor=USER, conversation=handle.conversation, turn=handle.turn).cancel()
    go.set()
    assert [result.status for result in handle.result(30).results] == ["succeeded", "cancelled"]


def test_a_locked_table_holds_up_a_first_guess_no_longer_than_its_lock_wait(database, database_url):
    with database.transaction() as tx:
        now = tx.now
    with psycopg.connect(database_url) as other:
        other.execute("LOCK TABLE toolfleet_keys")
        with pytest.raises(LedgerBlocked), database.transaction(patience=10, lock_wait=0.05, guess_now=now) as tx:
            admit(tx, fresh())


def test_a_connection_keeps_a_bounded_number_of_prepared_statements(database, monkeypatch):
    monkeypatch.setattr(postgresql, "_MOST_PREPARED", 3)
    for _ in range(3):
        with database.transaction() as tx:
            admit(tx, fresh())
            assert tx.run(text("SELECT count(*) FROM pg_prepared_statements")).scalar() <= 4
