"""Whatever the application's code raises or swallows, its caller is answered and the worker holds on to nothing."""

import asyncio
import gc
import itertools
from typing import Annotated

import pytest
from pydantic import AfterValidator

from tests.support.servers import wait_until
from tests.support.turns import call, one, run, submit
from toolfleet_workers.execution.attempt import Attempt
from toolfleet_workers.hooks.timeouts import Timeout
from toolfleet_workers.lifecycle.records import TurnRecord


class Fatal(BaseException):
    pass


ESCAPES = [
    Fatal,
    GeneratorExit,
    SystemExit,
    KeyboardInterrupt,
    asyncio.CancelledError,
    StopIteration,
    lambda: BaseExceptionGroup("several", [Fatal(), SystemExit()]),
]


def raise_escape(n):
    if n >= 0:
        raise ESCAPES[n]()
    return n


def holds_nothing(worker):
    status = worker.status()
    return not status.attempts and not status.message_held_for and worker.outbox.idle


@pytest.fixture(params=["sync", "async"])
def styled(request):
    def styled(function):
        async def awaiting(*args):
            await asyncio.sleep(0)
            return function(*args)

        return function if request.param == "sync" else awaiting

    return styled


def test_any_exception_from_a_hook_ends_its_call(start, fleet, styled):
    def add(name, handler=lambda ctx, args: "done", **options):
        schema = {"properties": {"n": {"type": "integer"}}}
        return fleet.add_tool(name=name, description="Act.", schema=schema, handler=handler, retries=0, **options)

    escape = styled(lambda ctx, args, *_: raise_escape(args["n"]))
    add("authorize").authorize(escape)
    add("check").check(escape)
    add("approval", approval=styled(lambda args: raise_escape(args["n"])))
    add("preview", approval=True).preview(escape)
    add("read_back").read_back(escape)
    add("handler", escape, effect="read")
    add("undo").undo(escape)
    add("refuse", effect="read").check(lambda ctx, args: False)
    client = start()
    expected = dict.fromkeys(["authorize", "check", "approval", "preview"], "CHECK_UNAVAILABLE")
    for tool, code in (expected | {"read_back": None, "handler": "TOOL_FAILED"}).items():
        turn = run(client, *(call(tool, n=n) for n in range(len(ESCAPES))))
        assert [result.code for result in turn.results] == [code] * len(ESCAPES), tool
    for n in range(len(ESCAPES)):
        turn = run(client, call("undo", n=n), call("refuse"), merge="all_or_nothing", after={1: [0]})
        assert turn.outcome != "complete"
    assert sum(place.part == "undo" for _, place in start.errors) == len(ESCAPES)
    wait_until(lambda: holds_nothing(start.worker))


def test_any_exception_from_a_validator_or_a_template_refuses_its_call(start, fleet):
    @fleet.tool(description="Act.")
    def validated(n: Annotated[int, AfterValidator(raise_escape)]): ...

    @fleet.tool(description="Act.", key=lambda args: raise_escape(args.n))
    def keyed(n: int): ...

    @fleet.tool(description="Act.", resource=lambda args: raise_escape(args.n))
    def held(n: int): ...

    client = start()
    calls = [call(tool, n=n) for tool in ("validated", "keyed", "held") for n in range(len(ESCAPES))]
    for _ in range(20):  # first on a thread, and then in the router
        assert {result.code for result in run(client, *calls).results} == {"CHECK_UNAVAILABLE"}
    assert one(client, call("validated", n=-1)).ok
    wait_until(lambda: holds_nothing(start.worker))


def test_the_outbox_outlives_any_exception_from_a_listener(start, fleet, styled):
    fleet.add_tool(name="act", description="Act.", schema={}, handler=lambda ctx, args: args["n"], effect="read")
    heard = []
    fleet.on_settled(styled(lambda view: heard.append(raise_escape(view.result.output))))
    client = start()
    run(client, *(call("act", n=n) for n in range(len(ESCAPES))))
    wait_until(lambda: len(start.errors) == len(ESCAPES))
    submit(client, call("act", n=-1))
    wait_until(lambda: heard == [-1] and holds_nothing(start.worker))


@pytest.mark.parametrize("hook", ["authorize", "check"])
def test_a_hook_that_swallows_its_cancellation_is_left_behind(start, fleet, gate, hook):
    entered, ended = [], itertools.count()

    async def deaf(ctx, args):
        while not gate.is_set():
            try:  # noqa: SIM105
                await asyncio.sleep(0.01)
            except BaseException:
                pass
        return bool(next(ended) + 1)

    tool = fleet.add_tool(name="act", description="Act.", schema={}, handler=lambda *_: entered.append(1), retries=0)
    getattr(tool, hook)(deaf)
    assert one(start(hook_timeout_seconds=0.05), call("act")).code == "CHECK_UNAVAILABLE"
    wait_until(lambda: holds_nothing(start.worker))
    assert (entered, next(ended)) == ([], 0)


def test_a_call_that_has_ended_leaves_nothing_behind_even_without_the_garbage_collector(start, fleet, styled):
    tool = fleet.add_tool(
        name="act", description="Act.", schema={}, handler=styled(lambda ctx, args: 1), resource="{n}"
    )
    tool.authorize(styled(lambda ctx, args: True))
    tool.check(styled(lambda ctx, args: None))
    client = start()

    def alive():
        kinds = (Attempt, Timeout, TurnRecord, asyncio.Task)
        return sum(type(each) in kinds for each in gc.get_objects())

    gc.collect()
    before = alive()
    gc.disable()
    try:
        for _ in range(50):
            assert run(client, call("act", n=1), call("act", n=2)).outcome == "complete"
        wait_until(lambda: alive() < before + 25, 5)
    finally:
        gc.enable()
