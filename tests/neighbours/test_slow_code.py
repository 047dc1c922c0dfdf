"""Code that is slow or hung for some tenants holds up no other, and takes a bounded number of threads."""

import asyncio
import threading
from collections import Counter

import pytest

from tests.support.servers import wait_until
from tests.support.turns import STRANGER, USER, call, codes, one, run, submit, where
from toolfleet_contracts import Actor
from toolfleet_workers import Context
from toolfleet_workers.admission import Admission
from toolfleet_workers.hooks import stuck
from toolfleet_workers.hooks.room import Room
from toolfleet_workers.intake import admission_hooks
from toolfleet_workers.intake.in_flight import ROOM


def bad(number=0):
    return Actor(tenant=f"bad-{number}", id="u")


@pytest.fixture
def hang(gate):
    """Waits for the gate if the tenant is bad. `hang.entered` lists the tenants for which it has."""

    def hang(ctx, *_):
        if ctx.actor.tenant.startswith("bad"):
            hang.entered.append(ctx.actor.tenant)
            gate.wait()
        return True

    hang.entered = []
    return hang


def add(fleet, handler=lambda ctx, args: None, **options):
    return fleet.add_tool(name="act", description="Act.", schema={}, handler=handler, effect="read", **options)


@pytest.mark.parametrize("style", ["sync", "async", "to_thread"])
async def test_many_tenants_whose_authorize_is_slow_hold_up_no_other(start, fleet, gate, hang, style):
    opened = asyncio.Event()

    async def awaiting(ctx, args):
        if ctx.actor.tenant.startswith("bad"):
            hang.entered.append(ctx.actor.tenant)
            await opened.wait()
        return ctx.actor == USER

    def blocking(ctx, args):
        return hang(ctx) and ctx.actor == USER

    async def in_thread(ctx, args):
        return await asyncio.to_thread(blocking, ctx, args)

    add(fleet).authorize({"sync": blocking, "async": awaiting, "to_thread": in_thread}[style])
    client, tenants = start(concurrency=4, hook_timeout_seconds=120).aio, 70
    calls = [call("act", n=n) for n in range(ROOM // tenants + 2)]
    slow = [asyncio.create_task(client.run(calls, **where(actor=bad(n)))) for n in range(tenants)]
    await asyncio.to_thread(wait_until, lambda: len(set(hang.entered)) == tenants)
    assert (await client.run(calls, **where())).outcome == "complete"
    assert len(hang.entered) <= tenants + 2 * 4
    gate.set()
    start.worker.loop.call_soon(opened.set)
    assert {code for turn in await asyncio.gather(*slow) for code in codes(turn)} == {"FORBIDDEN"}


def test_slow_checks_lend_their_slots_and_no_more_handlers_run_than_there_are_slots(start, fleet, gate, hang):
    running, counts = set(), []

    async def act(ctx, args):
        running.add(ctx.idempotency_key)
        counts.append(len(running))
        await asyncio.sleep(0.1)
        running.remove(ctx.idempotency_key)

    add(fleet, act).check(hang)
    client = start(concurrency=10, hook_timeout_seconds=120)
    slow = [submit(client, call("act"), actor=bad(n)) for n in range(13)]
    wait_until(lambda: len(hang.entered) == 13)
    assert one(client, call("act")).ok
    gate.set()
    assert {handle.result(30).outcome for handle in slow} == {"complete"}
    assert len(counts) == 14 and max(counts) <= 10


async def test_a_turn_that_finds_no_room_to_wait_is_dropped_and_sent_again(start, fleet, gate, hang, monkeypatch):
    monkeypatch.setattr(admission_hooks, "PARKING_ROOM", 2)
    add(fleet).authorize(hang)
    client = start(hook_timeout_seconds=120).aio
    slow = [asyncio.create_task(client.run([call("act")], **where(actor=bad()))) for _ in range(5)]
    await asyncio.to_thread(wait_until, lambda: len(hang.entered) >= 5 and not start.worker.router.held_for())
    assert (await client.run([call("act")], **where())).outcome == "complete"
    gate.set()
    assert {turn.outcome for turn in await asyncio.gather(*slow)} == {"complete"}
    assert len(hang.entered) > 5


def test_a_hook_that_has_hung_gets_a_trial_after_a_pause(start, fleet, gate, hang, monkeypatch):
    monkeypatch.setattr(stuck, "FIRST_PAUSE", 0)
    add(fleet).authorize(lambda ctx, args: args.get("fine") or hang(ctx))
    client = start(concurrency=2, hook_timeout_seconds=0.3)
    for _ in range(stuck.IN_A_ROW // 2):
        assert set(codes(run(client, call("act", n=1), call("act", n=2), actor=bad()))) == {"CHECK_UNAVAILABLE"}
    assert one(client, call("act", fine=True), actor=bad()).ok


def test_one_tenants_hung_hooks_get_only_its_own_calls_refused(start, fleet, hang):
    add(fleet).authorize(hang)
    client = start(concurrency=2, hook_timeout_seconds=0.3)
    assert set(codes(run(client, *(call("act", n=n) for n in range(100)), actor=bad()))) == {"CHECK_UNAVAILABLE"}
    assert len(hang.entered) <= stuck.IN_A_ROW + 2
    assert one(client, call("act")).ok
    assert not start.worker.status().too_much_is_stuck


def test_hung_handlers_are_not_retried_into_more_threads_and_leave_their_slots(start, fleet, gate, hang):
    add(fleet, hang, timeout=0.3, retries=5)
    client, calls = start(concurrency=10), [call("act", n=n) for n in range(8)]
    for handle in [submit(client, *calls, actor=bad(n)) for n in range(3)]:
        assert {result.status for result in handle.result(30).results} == {"failed"}
    assert len(hang.entered) > 10 and max(Counter(hang.entered).values()) < 10 + stuck.IN_A_ROW
    assert one(client, call("act")).ok
    gate.set()
    wait_until(lambda: not start.worker.status().attempts)
    assert one(client, call("act"), actor=bad()).ok


def test_a_worker_asks_for_a_restart_once_code_is_stuck_beyond_any_trial(start, fleet, gate, hang, monkeypatch):
    monkeypatch.setattr(stuck, "IN_A_ROW", 1)  # so that six stuck threads are the most
    monkeypatch.setattr(stuck, "FIRST_PAUSE", 0)
    add(fleet, hang, timeout=0.1, retries=8)
    assert one(start(concurrency=1, backoff_seconds=0.001), call("act"), actor=bad()).status == "failed"
    assert (len(hang.entered), start.worker.status().too_much_is_stuck) == (6, True)
    gate.set()
    wait_until(lambda: not start.worker.status().too_much_is_stuck)


def test_a_hung_key_function_gets_its_calls_refused_and_intake_goes_on(start, fleet, hang):
    @fleet.tool(description="Act.", key=lambda ctx, args: hang(ctx) and args.n)
    def keyed(ctx: Context, n: int): ...

    add(fleet)
    client = start(hook_timeout_seconds=0.3)
    assert codes(run(client, call("keyed", n=1), call("act"), actor=bad())) == ["CHECK_UNAVAILABLE", None]
    assert one(client, call("keyed", n=1)).ok


def test_a_listener_that_hangs_for_one_tenant_still_hears_the_others(start, fleet, hang):
    add(fleet)
    heard = []
    fleet.on_settled(lambda view: hang(view) and heard.append(view.actor.tenant))
    client = start(hook_timeout_seconds=120)
    run(client, *(call("act", n=n) for n in range(120)), actor=bad())
    one(client, call("act"))
    wait_until(lambda: heard == ["acme"])
    assert len(hang.entered) <= 50


async def test_the_shared_room_goes_round_and_a_cancelled_waiter_takes_none():
    room, order = Room(each=3, shared=3), []

    async def enter(tenant):
        await room.enter(tenant)
        order.append(tenant)

    tasks = [asyncio.create_task(enter(tenant)) for tenant in "aaaabbbcc"]
    await asyncio.sleep(0)
    assert order == list("aaabc")
    tasks[3].cancel()
    for tenant in "aaab":
        room.leave(tenant, entered_at=-1e9)
        await asyncio.sleep(0)
    assert order == list("aaabcbc")
    await asyncio.sleep(0)
    for task in tasks:
        task.cancel()


def test_a_tenant_whose_arguments_were_costly_has_its_next_ones_judged_on_a_thread(start, fleet, monkeypatch):
    schema = {"properties": {"text": {"type": "string", "pattern": r"(?=.*\d)(?=.*[A-Z]).{8,}"}}}
    fleet.add_tool(name="match", description="Match.", schema=schema, handler=lambda ctx, args: 0, effect="read")
    threads, validate = [], Admission.validate

    def noting_the_thread(*args, **options):
        threads.append(threading.current_thread().name.startswith("toolfleet-hook"))
        return validate(*args, **options)

    monkeypatch.setattr(Admission, "validate", noting_the_thread)
    client = start()
    for _ in range(3):
        assert one(client, call("match", text="a" * 30_000)).code == "INVALID_ARGUMENTS"
    assert one(client, call("match", text="Password1"), actor=STRANGER).ok
    assert threads == [False, True, True, False]
