"""The ledger under encryption keys: what it shows, and how it is taken in and rotated."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import delete, select, text, update

from tests.privacy.shop import BOSS, add_tools, opened, personal_data, stored, use_everything
from tests.support.ledger import dump
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, run, submit
from toolfleet_contracts import ConfigurationError, TurnConflict
from toolfleet_contracts.text import digest
from toolfleet_producers.encryption import Keyring, new_key
from toolfleet_workers import ToolError
from toolfleet_workers.ledger import encryption, rotation, steps, turns
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.schema import calls, secrets
from toolfleet_workers.ledger.schema import turns as turn_rows
from toolfleet_workers.ledger.subjects import Subject
from toolfleet_workers.tools.masking import MASK

A, B = new_key(), new_key()


@pytest.fixture(autouse=True)
def quick_agreement(monkeypatch):
    monkeypatch.setattr(encryption, "FRESH_SECONDS", 0.05)


@pytest.fixture
def under(fleet, database_url):
    return lambda keys, **more: fleet.testing(
        database_url=database_url, encryption_keys=keys, max_shown_bytes=512, **more
    )


def rotate(url, fleet, keys):
    with contextlib.closing(Database(url)) as database:
        return sum(rotation.rotate(database, fleet.name, Keyring(keys)))


def exported(url, fleet, keys):
    with personal_data(url, fleet, keys) as data:
        return list(data.export(Subject("acme")))


def guessable(fleet, order):
    """The name of an order's resource, as someone who guesses the order could compute it."""
    return digest(fleet.name, "acme", order)


def own_rows(fleet):
    return calls.c.turn_id.in_(select(turn_rows.c.id).where(turn_rows.c.fleet == fleet.name))


def test_no_payload_and_no_plain_digest_is_stored(fleet, database_url, under):
    seen, mark = add_tools(fleet), f"mark-{fleet.name}"
    with under(A) as client:
        use_everything(client, seen, USER, mark)
        assert one(client, call("write_all", text=mark)).status == "pending_approval"  # its list is still stored
        assert one(client, call("ship", order=f"{mark}-2")).status == "pending"
        assert one(client, call("write", text=f"{mark}!", pin="123456")).status == "failed"  # which is counted
        found = stored(database_url)
    assert mark not in found and guessable(fleet, mark) not in found
    assert digest(fleet.name, "acme", "c", USER.id, "write", f'{{"text":"{mark}!","pin":"{MASK}"}}') not in found
    with opened(database_url, fleet, A) as database, database.direct() as tx:
        rows = tx.run(select(calls.c.digest, calls.c.key, calls.c.policy).where(own_rows(fleet))).all()
    assert all(each.startswith("k") for *digests, _ in rows for each in digests if each)
    assert "73.19" not in str(rows) and "spent" in str(rows)


def test_a_plain_ledger_is_taken_in_with_its_keys_budgets_holds_and_waiting_calls(fleet, database_url, under):
    seen, mark = add_tools(fleet), f"mark-{fleet.name}"
    with under(None) as client:
        use_everything(client, seen, USER, mark)
        asked = one(client, call("ask", text=mark))
        listed = one(client, call("write_all", text=f"{mark}-2"))
        assert one(client, call("ship", order=f"{mark}-3")).status == "pending"
        behind = submit(client, call("pay", order=f"{mark}-3"))
        wait_until(lambda: client.call(behind.refs[0], actor=USER).waiting.reason == "resource", 10, "the wait")
    before = exported(database_url, fleet, None)
    assert guessable(fleet, mark) in dump(database_url)

    def still_deduped(client):
        assert one(client, call("pay", order=mark, amount="73.19")).duplicate
        assert run(client, call("pay", order=mark, amount="73.19"), turn="paid-u-1").replayed
        assert one(client, call("tip", order=mark, amount=30)).code == "BUDGET_EXCEEDED"
        with pytest.raises(TurnConflict):
            run(client, call("pay", order="other"), turn="paid-u-1")

    with under(A) as client:
        assert exported(database_url, fleet, A) == before
        still_deduped(client)
        assert one(client, call("ask", text=mark)).duplicate
        assert rotate(database_url, fleet, A) > 10
        found = stored(database_url)
        assert mark not in found and guessable(fleet, mark) not in found
        still_deduped(client)
        assert seen.paid == [mark]  # the shipment still holds its order
        client.complete(seen.tokens[-1], "Shipped")
        wait_until(lambda: len(seen.paid) == 2, 10, "the payment")
        for waiting in (asked, listed):
            client.approve(waiting.ref, approver=BOSS)
            wait_until(lambda ref=waiting.ref: client.call(ref, actor=USER).state == "succeeded", 10, "its end")


def test_a_key_is_replaced_while_workers_run_and_is_needed_until_rotation_ends(fleet, database_url, under):
    seen = add_tools(fleet)

    def state():
        with contextlib.closing(Database(database_url)) as database:
            return database.query(encryption.read, fleet.name)

    with contextlib.ExitStack() as old:
        first = old.enter_context(under(A))
        refs = use_everything(first, seen, USER, "before")
        with under(f"{B},{A}", lease_seconds=1) as second:
            paid = one(second, call("pay", order="between"))
            assert first.call(paid.ref, actor=USER).result.output == "Paid between"
            with pytest.raises(ConfigurationError, match="First deploy"):
                rotate(database_url, fleet, f"{B},{A}")
            old.close()
            wait_until(lambda: state().writing == Keyring(B).first, 10, "the new key")
            with pytest.raises(ConfigurationError, match=f"encrypted with the key {Keyring(A).first}"), under(B):
                pass
            before = exported(database_url, fleet, f"{A} {B}")
            with contextlib.closing(Database(database_url)) as database:  # interrupted
                next(rotation.rotate(database, fleet.name, Keyring(f"{B},{A}")))
            assert not state().is_uniform
            rotate(database_url, fleet, f"{B},{A}")
    assert exported(database_url, fleet, B) == before
    with under(B) as client:
        assert one(client, call("pay", order="between")).duplicate
        assert client.call(refs.long, actor=USER).result.output[0] == "before" * 100


def test_a_missing_or_wrong_key_starts_nothing_and_loses_nothing(fleet, under):
    add_tools(fleet)
    with under(A) as client:
        waiting = one(client, call("ask", text="kept"))
    for keys, told in ((None, "is not set"), (B, "has only"), ("tfk_short", "Entry 1")):
        with pytest.raises(ConfigurationError, match=told) as raised, under(keys):
            pass
        assert "tfk_" not in str(raised.value)
    with under(A) as client:
        assert client.call(waiting.ref, actor=USER).arguments == {"text": "kept"}


def test_a_payload_that_is_moved_altered_or_plain_is_refused(fleet, database_url, under):
    add_tools(fleet)
    with under(A) as client:
        first, second = run(client, call("pay", order="1"), call("pay", order="2")).results
    with opened(database_url, fleet, A) as database, database.direct() as tx:
        own, output = tx.run(
            select(calls.c.arguments, calls.c.output).where(own_rows(fleet), calls.c.position == 0)
        ).one()
        other = tx.run(select(calls.c.arguments).where(own_rows(fleet), calls.c.position == 1)).scalar()
        for forged in (other, output, own[:30] + own[31:], own[:10], '{"order":"3"}'):
            tx.run(update(calls).where(own_rows(fleet), calls.c.position == 0).values(arguments=forged))
            with pytest.raises(ConfigurationError, match=f"arguments of {first.ref}"):
                turns.load_call(tx, fleet.name, first.ref)
    with (
        contextlib.closing(Database(database_url)) as keyless,
        pytest.raises(ConfigurationError, match="does not list"),
    ):
        keyless.query(turns.load_call, fleet.name, second.ref)


def test_rotation_takes_large_results_a_few_at_a_time(fleet, database_url, under, monkeypatch):
    monkeypatch.setattr(steps, "PART_BYTES", 100)
    add_tools(fleet)
    with under(None) as client:
        for word in "ab":
            run(client, call("write", text=word), call("write", text=word * 2), call("ask", text=word))
    before = exported(database_url, fleet, None)
    with contextlib.closing(Database(database_url)) as database:
        assert list(rotation.rotate(database, fleet.name, Keyring(A))) == [1, 1]
    assert exported(database_url, fleet, A) == before


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_rotation_waits_for_a_writer_and_not_for_a_vacuum(fleet, database_url, under):
    add_tools(fleet)
    with under(None) as client:
        one(client, call("pay", order="1"))
    with ThreadPoolExecutor() as pool, opened(database_url, fleet) as database, database.transaction() as vacuum:
        vacuum.run(text("LOCK TABLE toolfleet_turns IN SHARE UPDATE EXCLUSIVE MODE"))
        with database.transaction() as writer:
            writer.run(text("LOCK TABLE toolfleet_turns IN ROW EXCLUSIVE MODE"))
            rotating = pool.submit(rotate, database_url, fleet, A)
            with pytest.raises(TimeoutError):
                rotating.result(0.6)
        assert rotating.result(10) == 1


def test_a_process_never_goes_back_to_writing_in_clear(fleet, database_url, under):
    with under(A):
        pass
    with opened(database_url, fleet, A) as database:
        database.query(lambda tx: tx.run(delete(secrets).where(secrets.c.name == f"encryption:{fleet.name}")))
        with pytest.raises(ConfigurationError, match="no longer says"):
            wait_until(lambda: database.query(lambda _: None), 5, "the refusal")


def test_text_that_looks_like_ciphertext_stays_readable(fleet, under):
    @fleet.tool(description="Fail.")
    def fail():
        raise ToolError("NO", "\x01deadbeef:text")

    with under(None) as client:
        ref = one(client, call("fail")).ref
    with under(A) as client:
        assert client.call(ref, actor=USER).result.message.endswith("deadbeef:text")
