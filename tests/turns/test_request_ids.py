"""The upstream's request id is in the ledger while its handler still runs."""

import asyncio
import threading

import pytest

from tests.support.servers import wait_until
from tests.support.turns import call, one, submit
from toolfleet_workers import Context
from toolfleet_workers.execution import request_ids
from toolfleet_workers.ledger.audit import Filter
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries


def queries_of(fleet, start):
    return Queries(start.embedded.worker.database, fleet.registry, Caller.operator())


@pytest.mark.parametrize("tool", ["in_thread", "on_loop"])
def test_a_running_call_can_be_found_by_its_request_id(fleet, start, tool):
    go = threading.Event()

    @fleet.tool()
    def in_thread(ctx: Context):
        """Pay."""
        ctx.request_id = "Req-7"
        go.wait(30)

    @fleet.tool()
    async def on_loop(ctx: Context):
        """Pay."""
        ctx.request_id = "Req-7"
        await asyncio.to_thread(go.wait, 30)

    handle, queries = submit(start(), call(tool)), queries_of(fleet, start)
    (match,) = wait_until(lambda: queries.find(Filter(), " req-7", None, 9).matches)
    assert (match.found[0].ref(match.found[1]), match.found[1].state) == (handle.refs[0], "running")
    go.set()
    assert handle.result(30).results[0].request_id == "Req-7"


def test_a_call_that_ends_soon_causes_no_write_for_it(fleet, start, monkeypatch):
    monkeypatch.setattr(request_ids, "AFTER", 30)

    @fleet.tool()
    async def pay(ctx: Context, id: str | None):
        """Pay."""
        ctx.request_id = id

    client = start()
    turns = [queries_of(fleet, start).call(one(client, call("pay", id=id)).ref)[0] for id in ("req-8", None)]
    assert turns[0].revision == turns[1].revision
