"""Following a turn as it happens."""

import threading

import pytest

from tests.support.turns import BOSS, COLLEAGUE, USER, call, submit, where
from toolfleet_contracts import InvalidRequest, NotFound, ResultTimeout
from toolfleet_producers import event_stream
from toolfleet_workers import Context, Deferred


def told(events):
    return [
        (event.position, event.progress.done if event.progress else event.kind if event.result else event.state)
        for event in events
    ]


@pytest.fixture
def steps(fleet):
    """The tool `export` reports one step each time that this is released."""
    steps = threading.Semaphore(0)

    @fleet.tool(effect="read")
    def export(ctx: Context, rows: int):
        """Export."""
        for row in range(1, rows + 1):
            ctx.progress(row, rows, f"Row {row}")
            assert steps.acquire(timeout=30)
        return rows

    return steps


def test_events_come_as_they_happen_without_asking_again(start, steps, monkeypatch):
    monkeypatch.setattr(event_stream, "_PAUSE", 3600)
    handle, seen = submit(start(patience_seconds=3600), call("export", rows=3)), []
    for event in handle.events(timeout=20):
        seen.append(event)
        if event.progress:
            steps.release()
    assert told(seen) == [(0, each) for each in ("requested", "running", 1, 2, 3, "succeeded", "result")]
    assert (seen[2].progress.total, seen[2].progress.message, seen[-1].result.output) == (3, "Row 1", 3)


async def test_a_reader_goes_on_from_any_event(fleet, database_url):
    tokens = []

    @fleet.tool(approval=True)
    async def ship(ctx: Context):
        """Ship."""
        tokens.append(ctx.completion_token)
        raise Deferred

    fleet.tool(name="after", description="After.")(lambda: None)
    async with fleet.testing(database_url=database_url) as client:
        handle, seen = await client.submit([call("ship"), call("after")], **(named := where())), []
        async for event in handle.events(timeout=20):
            seen.append(event)
            if event.result and (event.position, event.result.status) == (0, "pending_approval"):
                await client.approve(event.ref, approver=BOSS)
            elif event.result and (event.position, event.result.status) == (0, "pending"):
                await client.complete(tokens[0], "T1")
        results = [[event.result.status for event in seen if event.result and event.position == n] for n in (0, 1)]
        assert results == [["pending_approval", "pending", "succeeded"]] * 2

        again = await client.attach(actor=USER, conversation="c", turn=named["turn"])
        replayed = [event async for event in again.events()]
        assert [event for event in replayed if not event.result] == [event for event in seen if not event.result]
        for index, event in enumerate(replayed, 1):
            assert [each async for each in again.events(after=event.id)] == replayed[index:]


def test_a_tight_loop_of_progress_costs_a_few_writes(start, fleet):
    @fleet.tool(effect="read")
    def count(ctx: Context):
        """Count."""
        ctx.progress(float("nan"))
        for number in range(200_000):
            ctx.progress(number + 1, 200_000)

    handle = submit(start(), call("count"))
    turn = handle.result(30)
    assert turn.revision < 10 + turn.results[0].duration * 4
    assert [event.progress.done for event in handle.events() if event.progress] == [200_000]


def test_a_bulk_calls_counts_are_its_progress(start, fleet, steps):
    @fleet.bulk(fleet.tools["export"])
    def export_all():
        """Export all."""
        yield [{"rows": 0}, {"rows": 1}]

    counts = []
    for event in submit(start(), call("export_all")).events(timeout=20):
        if event.progress:
            counts.append((event.progress.done, event.progress.total))
            if counts[-1] == (1, 2):
                steps.release()
    assert (1, 2) in counts and counts == sorted(set(counts))


def test_events_are_only_for_the_turns_actor_and_a_wait_can_end(start, steps):
    handle = submit(start(), call("export", rows=1))
    with pytest.raises(InvalidRequest, match="id of an event"):
        next(handle.events(after="yesterday"))
    with pytest.raises(ResultTimeout):
        list(handle.events(timeout=0.5))
    steps.release()
    handle.aio._actor = COLLEAGUE
    with pytest.raises(NotFound):
        next(handle.events())


def test_many_large_results_come_in_pages(start, fleet):
    fleet.tool(name="get", description="Get.", effect="read")(lambda: "x" * 60_000)
    events = submit(start(), *[call("get")] * 100).events(timeout=20)
    assert sorted(event.position for event in events if event.result) == list(range(100))
