"""`Fleet(observers=)`."""

import asyncio
import contextlib
import threading

import pytest
from pydantic import BaseModel

from tests.support.ledger import resolve
from tests.support.servers import wait_until
from tests.support.turns import BOSS, USER, call, one, run, submit
from toolfleet_contracts.identity import split_ref
from toolfleet_workers import Batch, BatchItem, Context, Fleet, Observer, ToolError
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.observing import background
from toolfleet_workers.service import commands
from toolfleet_workers.service.caller import Caller


class Recorder(Observer):
    def __init__(self):
        self.events, self.alarms, self.turns, self.attempts, self.places = [], [], [], [], []

    def turn_admitted(self, event):
        self.turns.append(event)

    def call_changed(self, event):
        self.events.append(event)

    def needs_attention(self, event):
        self.alarms.append(event)

    def raised(self, error, place):
        self.places.append(place)

    @contextlib.contextmanager
    def attempting(self, attempt):
        yield
        assert not any(hasattr(each, "stored") for each in attempt.calls)
        self.attempts += [(attempt.tool_name, attempt.step, each.attempt, each.outcome) for each in attempt.calls]

    def kinds(self, ref):
        return [event.kind for event in self.events if event.ref == ref]


@pytest.fixture
def seen():
    return Recorder()


@pytest.fixture
def fleet(fleet, seen):
    return with_tools(Fleet(fleet.name, observers=[seen]))


def with_tools(fleet):
    @fleet.tool(description="Pay.", approval=lambda args: args.note == "large")
    def pay(note: str):
        if note == "crash":
            raise RuntimeError(note)
        if note.startswith("refuse"):
            raise ToolError(f"It was {note}", note)
        return note

    return fleet


def test_an_observer_sees_each_change_and_no_text_from_a_model_or_a_tool(fleet, seen):
    with fleet.testing() as client:
        paid = one(client, call("pay", note="private"))
        one(client, call("pay", note="refuse private"))
        one(client, call("private", note="private"))
        crashed = one(client, call("pay", note="crash"))
    assert seen.kinds(paid.ref) == ["requested", "running", "succeeded"]
    assert [(turn.calls, turn.rejected) for turn in seen.turns] == [(1, 0), (1, 0), (1, 1), (1, 0)]
    assert seen.attempts == [("pay", "run", 1, outcome) for outcome in ("succeeded", "failed", "raised")]
    assert [(alarm.kind, alarm.ref, alarm.error) for alarm in seen.alarms] == [("unknown", crashed.ref, "RuntimeError")]
    assert seen.places == [("handler", "pay", crashed.ref, "acme")]
    assert "private" not in repr(vars(seen))


def test_changes_made_outside_a_worker_reach_its_observers_once(fleet, seen, start, database_url):
    client = start()
    waiting, crashed = one(client, call("pay", note="large")), one(client, call("pay", note="crash"))
    with contextlib.closing(Database(database_url)) as database:
        for _ in range(2):  # the same denial again changes nothing
            denial = commands.decide(Caller.operator(BOSS.id, BOSS.roles), waiting.ref, False, "No.")
            commands.run_outside_worker(database, fleet.registry, fleet.settings(), denial)
    resolve(database_url, fleet, crashed.ref, happened=True)
    wait_until(lambda: "succeeded" in seen.kinds(crashed.ref))
    assert seen.kinds(waiting.ref) == ["requested", "pending_approval", "rejected"]
    denied = next(event for event in seen.events if event.kind == "rejected")
    assert (denied.code, denied.approver) == ("APPROVAL_DENIED", BOSS.id)


def test_a_cancel_outside_a_worker_that_leaves_a_call_unknown_is_an_alarm(fleet, seen, start, database_url):
    fleet.tool(name="put", description="Put.", effect="idempotent")(lambda: 1 / 0)
    (ref,) = submit(start(backoff_seconds=60), call("put")).refs
    wait_until(lambda: seen.kinds(ref) == ["requested", "running", "requested"])
    cancel = commands.cancel(Caller.of_actor(USER), split_ref(ref)[0], "it")
    with contextlib.closing(Database(database_url)) as database:
        commands.run_outside_worker(database, fleet.registry, fleet.settings(), cancel)
    wait_until(lambda: seen.alarms)
    assert [(alarm.kind, alarm.ref) for alarm in seen.alarms] == [("unknown", ref)]


def test_each_call_of_a_batch_has_an_outcome(fleet, seen):
    class Number(BaseModel):
        n: int

    @fleet.tool(description="Tag.", effect="read", batch=Batch(2, wait=30))
    def tag(ctx: Context, items: list[BatchItem[Number]]):
        for item in items:
            item.succeed("tagged")

    tag.check(lambda ctx, args: args.n == 1)
    with fleet.testing() as client:
        run(client, call("tag", n=1), call("tag", n=2))
    assert [outcome for *_, outcome in seen.attempts] == ["succeeded", "refused"]


def test_only_the_kinds_that_an_observer_names_reach_it(fleet):
    only = Recorder()
    only.event_kinds = {"success"}
    with pytest.raises(ValueError, match="no kind of event 'success'"):
        Fleet(fleet.name, observers=[only])
    only.event_kinds = {"succeeded"}
    with with_tools(Fleet(fleet.name, observers=[only])).testing() as client:
        result = one(client, call("pay", note="small"))
    assert only.kinds(result.ref) == ["succeeded"]


@pytest.mark.parametrize("error", [RuntimeError, SystemExit, asyncio.CancelledError])
def test_a_faulty_observer_harms_no_call_and_no_other_observer(fleet, seen, error):
    class Faulty(Observer):
        def __enter__(self):
            raise error

        def __exit__(self, *exc_info):
            raise error

        def attempting(self, attempt):
            return self

        def call_changed(self, event):
            raise error

    with with_tools(Fleet(fleet.name, observers=[Faulty(), seen])).testing() as client:
        result = one(client, call("pay", note="done"))
    assert (result.output, result.attempts) == ("done", 1)
    assert seen.kinds(result.ref) == ["requested", "running", "succeeded"]


def test_a_stuck_observer_holds_up_no_call_and_keeps_a_bounded_backlog(fleet, monkeypatch, caplog):
    monkeypatch.setattr(background, "BUFFER", 5)
    go = threading.Event()

    class Stuck(Recorder):
        def call_changed(self, event):
            go.wait()
            super().call_changed(event)

    with with_tools(Fleet(fleet.name, observers=[stuck := Stuck()])).testing() as client:
        assert all(one(client, call("pay", note=str(n))).ok for n in range(10))
        go.set()
    assert 0 < len(stuck.events) < 10
    assert "Stuck is 5 events behind" in caplog.text


class Asynchronous(Observer):
    async def call_changed(self, event):
        pass


class OneString(Observer):
    event_kinds = "failed"


@pytest.mark.parametrize("observer", [Recorder, print, Asynchronous(), OneString()])
def test_an_observer_that_could_never_be_called_is_refused(observer):
    with pytest.raises(TypeError):
        Fleet("f", observers=[observer])
