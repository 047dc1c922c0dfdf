"""A turn that is locked, cannot be claimed or cannot be stored harms no other."""

import time

import psycopg
import pytest

from tests.support.servers import wait_until
from tests.support.turns import STRANGER, USER, call, one, run, statuses, submit
from toolfleet_workers.fault_points import FaultPoint, injected
from toolfleet_workers.ledger.sqlite import SqliteTx
from toolfleet_workers.lifecycle import settling
from toolfleet_workers.scheduling import lanes, large_writes
from toolfleet_workers.scheduling.operations import Settle


@pytest.fixture
def entered(fleet, gate):
    """Registers the write `act` and the read `get`, and returns the `n` of each call that has entered one."""
    entered = []

    def handler(ctx, args):
        entered.append(args["n"])
        if args.get("wait"):
            gate.wait()
        return "x" * args.get("size", 1)

    fleet.add_tool(name="act", description="Act.", schema={}, handler=handler, resource="{n}")
    fleet.add_tool(name="get", description="Get.", schema={}, handler=handler, effect="read")
    return entered


def waiting_for_locks(url):
    with psycopg.connect(url) as connection:
        waiting = "wait_event_type = 'Lock' AND datname = current_database()"
        return connection.execute(f"SELECT count(*) FROM pg_stat_activity WHERE {waiting}").fetchone()[0]


@pytest.mark.parametrize(
    "rows",
    [
        "toolfleet_turns WHERE fleet = %s",
        "toolfleet_calls WHERE turn_id IN (SELECT id FROM toolfleet_turns WHERE fleet = %s)",
        "toolfleet_holds WHERE worker IN (SELECT id FROM toolfleet_workers WHERE fleet = %s)",
    ],
    ids=["turn", "call", "hold"],
)
def test_a_row_that_is_locked_from_outside_delays_only_its_turn(start, fleet, entered, gate, postgresql_url, rows):
    client = start(database_url=postgresql_url)
    locked = submit(client, call("act", n="locked", wait=True), call("act", n="locked", second=True))
    wait_until(lambda: entered)
    with psycopg.connect(postgresql_url) as outside:
        assert outside.execute(f"SELECT 1 FROM {rows} FOR UPDATE", [fleet.name]).fetchall()
        gate.set()
        wait_until(lambda: any(attempt.ended for attempt in start.worker.status().attempts))
        for n in range(10):
            assert one(client, call("act", n=n), actor=STRANGER, timeout=10).ok
        assert waiting_for_locks(postgresql_url) <= 1
        assert client.call(locked.refs[0], actor=USER).state == "running"
    assert statuses(locked.result(30)) == ["succeeded"] * 2
    assert entered.count("locked") == 2
    assert not start.errors


def test_a_call_whose_claim_raises_is_given_up_and_the_rest_run(start, entered, monkeypatch):
    def fails_for_one(turn, call, *rest, start=settling.start):
        if "poison" in call.arguments:
            raise RuntimeError
        return start(turn, call, *rest)

    monkeypatch.setattr(settling, "start", fails_for_one)
    client = start()
    names = [*range(10), "poison", *range(10, 20)]
    handles = {name: submit(client, call("act", n=name)) for name in names}
    failed = {name: result for name in names if not (result := handles[name].result(60).results[0]).ok}
    assert {name: (result.status, result.attempts) for name, result in failed.items()} == {"poison": ("rejected", 0)}
    assert sorted(entered) == list(range(20))
    assert {type(error) for error, _ in start.errors} == {RuntimeError}


def test_a_worker_is_stalled_only_while_it_gets_nowhere_with_work_that_is_due(start, entered, monkeypatch):
    client = start()
    assert one(client, call("get", n=0)).ok
    time.sleep(1.5)
    wait_until(lambda: start.worker.status().scheduler_stalled_for < 1)
    with monkeypatch.context() as broken:
        broken.setattr("toolfleet_workers.scheduling.claimer.Claimer.claim", lambda *_: [])
        handle = submit(client, call("get", n=1))
        wait_until(lambda: start.worker.status().scheduler_stalled_for > 2)
    assert handle.result(30).outcome == "complete"
    wait_until(lambda: start.worker.status().scheduler_stalled_for < 1)


def test_an_output_that_does_not_fit_on_the_disk_fails_alone(start, entered, monkeypatch):
    def begin_with_little_room(tx, *how, begin=SqliteTx.begin):
        tx.driver.execute("PRAGMA max_page_count = 500")
        begin(tx, *how)

    client = start()
    monkeypatch.setattr(SqliteTx, "begin", begin_with_little_room)
    large = submit(client, call("act", n="large", size=5_000_000))
    assert all(one(client, call("act", n=n), actor=STRANGER).output == "x" for n in range(10))
    (result,) = large.result(30).results
    assert (result.status, result.truncated, entered.count("large")) == ("succeeded", True, 1)


def test_few_calls_with_large_outputs_are_in_flight_at_once(start, fleet, monkeypatch):
    in_flight = []

    @fleet.tool(effect="read", retries=0)
    async def export(n: int):
        """Export."""
        in_flight.append(sum(claim.has_output for claim in list(start.worker.lanes.claims.values())))
        return "x" * 100_000

    monkeypatch.setattr(lanes, "OUTPUT_BYTES_A_LANE", 400_010)
    turn = run(start(), *[call("export", n=n) for n in range(60)])
    assert {(result.status, result.attempts) for result in turn.results} == {("succeeded", 1)}
    assert (len(in_flight), max(in_flight)) == (60, 3)


def test_large_outputs_beyond_the_bound_wait_on_disk_and_are_stored_whole(start, entered, gate, monkeypatch):
    spilled, size = [], 300_000

    def hold_the_first(point, transaction):
        if point is FaultPoint.BEFORE_COMMIT and any(turn.whole_outputs for turn in transaction.turns.values()):
            wait_until(lambda: len(spilled) >= 7)

    monkeypatch.setattr(large_writes, "MAX_BYTES_IN_MEMORY", 3.5 * size)
    monkeypatch.setattr(
        Settle, "spill", lambda settle, spill=Settle.spill: spilled.append(spill(settle)) or spilled[-1]
    )
    client = start()
    injected.append(hold_the_first)
    try:
        turn = run(client, *[call("get", n=n, size=size) for n in range(10)])
    finally:
        injected.remove(hold_the_first)
    assert spilled == [True] * 7
    assert [client.call(result.ref, actor=USER).result.output for result in turn.results] == ["x" * size] * 10
