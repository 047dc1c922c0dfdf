"""Middleware can refuse a call or change its output, and never what is known of its effect."""

import asyncio
import contextlib
import contextvars
import threading

import pytest
from pydantic import BaseModel

from tests.support.turns import call, one, run, statuses
from toolfleet_workers import Batch, BatchItem, Context, Deferred, Retry, ToolError, Toolset


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


def test_middleware_wraps_each_attempt_from_the_outside_in(start, fleet):
    billing, log, locale = Toolset("billing"), [], contextvars.ContextVar("locale")

    @billing.tool
    def pay(ctx: Context, items: list[int]):
        """Pay."""
        if ctx.attempt == 1:
            raise Retry
        return [locale.get(), items]

    def logging_as(name):
        async def middleware(call, proceed):
            log.append((name, call.tool, call.ctx.attempt, list(call.arguments["items"])))
            call.arguments["items"].clear()
            locale.set(name)
            return [name, await proceed()]

        return middleware

    billing.middleware(logging_as("inner"))
    fleet.include(billing, prefix="b_")
    fleet.middleware(logging_as("outer"))
    assert one(start(backoff_seconds=0.01), call("b_pay", items=[1])).output == ["outer", ["inner", ["inner", [1]]]]
    assert [entry[:3] for entry in log] == [(name, "b_pay", n) for n in (1, 2) for name in ("outer", "inner")]
    with pytest.raises(ValueError, match="async function"):
        fleet.middleware(lambda call, proceed: proceed())


def raising(error):
    async def middleware(call, proceed):
        with contextlib.suppress(Exception):
            await proceed()
        raise error

    return middleware


async def twice(call, proceed):
    with contextlib.suppress(Exception):
        await proceed()
    return await proceed()


async def at_once(call, proceed):
    return (await asyncio.gather(proceed(), proceed(), return_exceptions=True))[0]


async def swallowing(call, proceed):
    with contextlib.suppress(Exception):
        return await proceed()
    return "fallback"


async def answering(call, proceed):
    return "cached"


async def refusing(call, proceed):
    raise ToolError("CLOSED", "Closed.")


async def crashing(call, proceed):
    raise SystemExit


@pytest.mark.parametrize(
    ("middleware", "handler", "as_write", "as_read"),
    [
        (twice, None, ("succeeded", 1), ("succeeded", 2)),
        (twice, KeyError, ("unknown", 1), ("failed", 2)),
        (at_once, None, ("succeeded", 1), ("succeeded", 1)),
        (raising(ToolError("NO", "Nothing changed.")), None, ("succeeded", 1), ("failed", 1)),
        (raising(Retry()), None, ("succeeded", 1), ("failed", 2)),
        (raising(ToolError("NO", "Nothing changed.")), KeyError, ("unknown", 1), ("failed", 1)),
        (raising(Retry()), KeyError, ("unknown", 1), ("failed", 2)),
        (raising(KeyError()), ToolError("NO", "No."), ("failed", 1), ("failed", 1)),
        (swallowing, KeyError, ("unknown", 1), ("succeeded", 1)),
        (swallowing, ToolError("NO", "No."), ("failed", 1), ("succeeded", 1)),
        (swallowing, Deferred(), ("pending", 1), ("succeeded", 1)),
        (answering, None, ("failed", 0), ("succeeded", 0)),
        (refusing, None, ("failed", 0), ("failed", 0)),
        (crashing, None, ("failed", 0), ("failed", 0)),
    ],
)
def test_no_middleware_breaks_a_promise(start, fleet, middleware, handler, as_write, as_read):
    entered = []

    def act(ctx, args):
        entered.append(args["as"])
        if handler:
            raise handler
        return "raw output"

    for effect in ("write", "read"):
        fleet.add_tool(name=effect, description="Act.", schema={}, handler=act, effect=effect, retries=1)
    fleet.middleware(middleware)
    client = start(backoff_seconds=0.01)
    results = [one(client, call(effect, **{"as": effect})) for effect in ("write", "read")]
    assert [(result.status, entered.count(result.tool)) for result in results] == [as_write, as_read]
    if middleware not in (twice, at_once):
        assert "raw output" not in results[0].text()


@pytest.mark.parametrize(("effect", "status"), [("write", "succeeded"), ("read", "failed")])
def test_a_middleware_that_gives_up_waiting_stops_only_a_read(start, fleet, effect, status):
    gave_up = threading.Event()

    @fleet.tool(effect=effect, retries=0)
    async def slow():
        """Act slowly."""
        while not gave_up.is_set() or effect == "read":
            await asyncio.sleep(0.01)

    @fleet.middleware
    async def impatient(call, proceed):
        try:
            return await asyncio.wait_for(proceed(), 0.1)
        finally:
            gave_up.set()

    result = one(start(), call("slow"))
    assert (result.status, result.duration < 20) == (status, True)


class Item(BaseModel):
    n: int


def test_each_item_of_a_batch_has_its_own_middleware(start, fleet):
    batches = []

    @fleet.tool(batch=Batch(4, 5), resource="{n}")
    def tag(ctx: Context, items: list[BatchItem[Item]]):
        """Tag."""
        batches.append([item.args.n for item in items])
        for item in items[:-1]:
            item.succeed(item.args.n)

    @fleet.middleware
    async def picky(call, proceed):
        if call.arguments["n"] == 1:
            raise ToolError("NOT_ONE", "Not one.")
        return -await proceed()

    turn = run(start(), *(call("tag", n=n) for n in (1, 2, 3, 4)))
    assert (statuses(turn), batches) == (["failed", "succeeded", "succeeded", "unknown"], [[2, 3, 4]])
    assert [result.output for result in turn.results[1:3]] == [-2, -3]


@pytest.mark.parametrize("change", ["in place", "long", "raises"])
@pytest.mark.parametrize("batch", [None, Batch(2, 0)])
def test_undo_gets_the_handlers_own_output(start, fleet, change, batch):
    class Nothing(BaseModel):
        pass

    def book_all(ctx: Context, items: list[BatchItem[Nothing]]):
        items[0].succeed({"id": 7})

    undone = []
    book = fleet.tool(name="book", description="Book.", batch=batch)(book_all if batch else lambda: {"id": 7})
    book.undo(lambda ctx, args, output: undone.append(output))

    @fleet.tool(effect="read")
    def fail():
        """Fail."""
        raise ToolError("NO", "No.")

    @fleet.middleware
    async def redact(call, proceed):
        output = await proceed()
        del output["absent" if change == "raises" else "id"]
        return "x" * 1000 if change == "long" else output

    turn = run(start(max_shown_bytes=256), call("book"), call("fail"), after={1: [0]}, merge="all_or_nothing")
    assert (undone, turn.results[0].output == {"id": 7}) == ([{"id": 7}], False)
