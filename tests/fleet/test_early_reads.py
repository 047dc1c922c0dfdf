"""Reads that nothing orders or limits start before their turn is recorded, and end as any others do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.apps.counter import entries
from tests.support.servers import wait_until
from tests.support.turns import COLLEAGUE, USER, call, codes, one, run, statuses, submit
from toolfleet_contracts import TurnConflict
from toolfleet_producers.rpc_channel import RpcChannel

APP = "tests.apps.early:fleet"
NAMED = {"actor": USER, "conversation": "c", "turn": "named"}


def connected(fleet, **settings):
    """What a client sends before it has connected counts as sent again, and so never starts early."""
    client = fleet.client(**settings)
    client.specs(USER)
    return client


def test_only_a_first_turn_of_free_reads_starts_early_and_its_record_is_whole(deploy, broker_url):
    fleet = deploy(APP, broker_url, RECORD_AFTER=60)
    fleet.worker()
    client, look = connected(fleet), call("look", name="a")
    early = run(client, look, call("look", name="b"), **NAMED)
    assert early.results[0].output == {"name": "a", "recorded": False}
    again = run(client, look, call("look", name="b"), **NAMED)
    assert again.replayed and again.results == early.results and len(entries(fleet.folder)) == 2
    with pytest.raises(TurnConflict):
        run(client, call("look", name="other"), **NAMED)
    assert len(entries(fleet.folder)) == 2
    events = [event for event in client.attach(**NAMED).events() if event.position == 0]
    assert [event.state for event in events if event.kind == "state"] == ["requested", "running", "succeeded"]

    others = [
        submit(client, look).result(30),
        run(client, look, deadline=30),
        run(client, look, call("write", name="w")),
        run(client, call("limited", name="a")),
        run(client, call("only_once", name="a")),
    ]
    assert all(turn.results[0].output["recorded"] for turn in others)


def test_reads_that_find_no_slot_wait_in_the_ledger(deploy):
    fleet = deploy(APP, RECORD_AFTER=60, TOOLFLEET_CONCURRENCY=2)
    fleet.worker()
    turn = run(connected(fleet), *(call("look", name=str(n)) for n in range(5)))
    assert [result.output for result in turn.results] == [{"name": str(n), "recorded": True} for n in range(5)]


def test_a_slow_read_is_recorded_while_it_runs_and_can_be_cancelled(deploy):
    fleet = deploy(APP)
    fleet.worker()
    client = connected(fleet)
    with ThreadPoolExecutor() as threads:
        turn = threads.submit(run, client, call("look", name="a", until="never"), **NAMED)
        wait_until(lambda: "running" in fleet.cli("calls").stdout)
        client.attach(**NAMED).cancel()
        assert statuses(turn.result()) == ["cancelled"]
    assert len(entries(fleet.folder)) == 1


def test_a_read_never_answers_another_turn_that_took_its_name_meanwhile(deploy, rabbitmq_server, monkeypatch):
    monkeypatch.setattr(RpcChannel, "_worth_resending", lambda *_: False)  # a copy would have the turn recorded
    here = deploy(APP, RECORD_AFTER=60)
    there = deploy(APP, rabbitmq_server.url, name=here.name)  # the same fleet, so that the test picks the worker
    here.worker()
    there.worker()
    with ThreadPoolExecutor() as threads:
        reads = [call("look", name=name, until="first") for name in ("private", "too")]
        loser = threads.submit(run, connected(here), *reads, **NAMED)
        wait_until(lambda: len(entries(here.folder)) == 2)
        winner = submit(there.client(), call("look", name="own", until="second"), **NAMED | {"actor": COLLEAGUE})
        (here.folder / "first").touch()
        with pytest.raises(TurnConflict):
            loser.result()
    (here.folder / "second").touch()
    assert [result.output["name"] for result in winner.result(30).results] == ["own"]


def test_a_read_that_kills_its_worker_at_once_is_still_given_up(deploy, broker_url):
    fleet = deploy(APP, broker_url, TOOLFLEET_LEASE_SECONDS=1)
    worker, client = fleet.worker(), connected(fleet, patience_seconds=120)
    with ThreadPoolExecutor() as threads:
        turn = threads.submit(run, client, call("poison"), timeout=120)
        for _ in range(5):
            worker.process.wait(60)
            worker = fleet.worker(wait=False)
        assert codes(turn.result()) == ["WORKER_LOST"]
    assert worker.alive and len(entries(fleet.folder)) == 5


def test_a_completion_that_comes_at_once_is_not_lost(deploy):
    fleet = deploy(APP, RECORD_AFTER=0.5)
    fleet.start(2)
    assert one(connected(fleet), call("called_back")).output == "from the webhook"


def test_a_retry_gets_its_own_arguments_after_recording_has_failed_once(deploy):
    fleet = deploy(APP, RECORD_AFTER=60)
    fleet.worker()
    assert one(connected(fleet), call("consume", items=["a", "b"])).output == ["b", "a"]


def test_a_completion_token_is_given_only_once_the_ledger_has_the_call(deploy):
    fleet = deploy(APP, RECORD_AFTER=60)
    fleet.worker()
    client = connected(fleet)
    assert one(client, call("hand_out")).ok and one(client, call("hand_out")).ok
    recorded = [entry["name"] for entry in entries(fleet.folder) if entry["tool"] != "token"]
    assert recorded == [False, True, True, True]


def test_a_read_gets_no_token_for_a_write_that_took_its_name_meanwhile(deploy, rabbitmq_server, monkeypatch):
    monkeypatch.setattr(RpcChannel, "_worth_resending", lambda *_: False)
    here = deploy(APP, RECORD_AFTER=60)
    there = deploy(APP, rabbitmq_server.url, name=here.name)
    here.worker()
    there.worker()
    with ThreadPoolExecutor() as threads:
        loser = threads.submit(run, connected(here), call("hand_out", until="first"), **NAMED)
        wait_until(lambda: entries(here.folder))
        submit(there.client(), call("write", name="own", until="never"), **NAMED | {"actor": COLLEAGUE})
        (here.folder / "first").touch()
        with pytest.raises(TurnConflict):
            loser.result()
    tokens = wait_until(lambda: [entry["name"] for entry in entries(here.folder) if entry["tool"] == "token"])
    assert tokens == [None]
