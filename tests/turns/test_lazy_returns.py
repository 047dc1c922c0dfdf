"""Evaluating a lazy return value, such as a generator or a coroutine, counts as part of the handler or hook."""

import asyncio
import collections
import sqlite3
import threading

import pytest

from tests.support.servers import wait_until
from tests.support.turns import call, one, statuses, submit


def add(fleet, handler, **options):
    return fleet.add_tool(name="act", description="Act.", schema={}, handler=handler, **options)


async def paid():
    await asyncio.sleep(0)
    return "paid"


async def forgetful(ctx, args):
    return paid()


async def pages():
    yield 1
    yield 2


def rows():
    database = sqlite3.connect(":memory:")  # which only this thread may use
    try:
        yield from (number for (number,) in database.execute("SELECT 1 UNION SELECT 2"))
    finally:
        database.close()


def breaking():
    yield 1
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("handler", "output"),
    [
        (forgetful, "paid"),
        (lambda ctx, args: pages(), [1, 2]),
        (lambda ctx, args: rows(), [1, 2]),
        (lambda ctx, args: {"rows": rows()}, {"rows": [1, 2]}),
        (lambda ctx, args: [[breaking()]], [["[a generator that cannot be shown]"]]),
    ],
)
def test_a_lazy_value_is_evaluated_before_the_call_succeeds(fleet, handler, output):
    add(fleet, handler)
    with fleet.testing() as client:
        assert one(client, call("act")).output == output


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: {"done": it}, lambda it: [it]])
@pytest.mark.parametrize(("effect", "status"), [("read", "failed"), ("write", "unknown")])
def test_a_lazy_values_exception_is_the_handlers(fleet, wrap, effect, status):
    add(fleet, lambda ctx, args: wrap(breaking()), effect=effect)
    with fleet.testing() as client:
        assert one(client, call("act")).status == status


def test_a_lazy_value_runs_under_the_timeout_and_holds_up_no_other_call(fleet):
    release = threading.Event()
    add(fleet, lambda ctx, args: map(release.wait, [60]), effect="read", timeout=0.1, retries=0)
    with fleet.testing() as client:
        assert one(client, call("act")).code == "TIMEOUT"
        release.set()


async def nothing():
    return None


async def forgetful_look(ctx, args):
    return nothing()


@pytest.mark.parametrize(
    "look",
    [lambda ctx, args: filter(None, []), lambda ctx, args: collections.UserList(), forgetful_look],
)
def test_a_read_back_that_comes_to_nothing_has_found_nothing(fleet, look):
    add(fleet, lambda ctx, args: 1 / 0, lands_within=0).read_back(look)
    with fleet.testing() as client:
        assert submit(client, call("act")).result(30, until="known").results[0].code == "NOT_APPLIED"


def test_a_read_back_that_returns_an_opaque_object_proves_nothing_either_way(fleet, caplog):
    add(fleet, lambda ctx, args: 1 / 0, lands_within=0).read_back(lambda ctx, args: object())
    with fleet.testing() as client:
        assert statuses(submit(client, call("act")).result(30)) == ["unknown"]
        wait_until(lambda: "EvidenceIsNotJson" in caplog.text)
