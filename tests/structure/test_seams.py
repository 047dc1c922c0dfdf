"""The places where a capability can be added: the registry, limit checks and the payload codec."""

import base64
from functools import partial
from itertools import pairwise

import pytest

from tests.support.ledger import dump
from tests.support.turns import BOSS, USER, call, one, run, submit
from toolfleet_contracts import ConfigurationError, Image
from toolfleet_workers import Fleet, Limit, ToolError, worker
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.scheduling.limits.base import LimitCheck
from toolfleet_workers.scheduling.limits.chain import Limits

PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==")


def test_tools_and_listeners_cannot_be_added_while_a_worker_runs(fleet):
    add = partial(fleet.tool(name="late", description="Late."), lambda: "here")
    embedded = fleet.testing()
    fleet.tool(name="early", description="Added before the start.")(lambda: "here")
    with embedded as client:
        for addition in (add, partial(fleet.on_settled, print)):
            with pytest.raises(ConfigurationError, match="has already started"):
                addition()
        assert one(client, call("early")).ok
    add()
    with fleet.testing() as client:
        assert one(client, call("late")).ok


def test_a_tool_added_by_the_lifespan_stops_the_start():
    def lifespan():
        yield fleet.tool(name="late", description="Late.")(lambda: None)

    fleet = Fleet("f", lifespan=lifespan)
    with pytest.raises(ConfigurationError, match="not in its lifespan"), fleet.testing():
        pass


def test_a_new_kind_of_limit_is_one_more_check(fleet, monkeypatch):
    limit, asked = Limit("one", concurrency=1), []

    class ThirdTime(LimitCheck):
        def __init__(self, waiting):
            self.waiting = waiting

        def admit(self, transaction, candidates):
            asked.append(transaction.now)
            if len(asked) >= 3:
                return candidates
            for candidate in candidates:
                self.waiting.until(transaction, candidate, "budget", "budget:acme", transaction.now + 0.1)
            return []

    default = worker.default_limits

    def with_one_more(waiting, rates):
        return Limits([*default(waiting, rates).checks, ThirdTime(waiting)], waiting)

    monkeypatch.setattr(worker, "default_limits", with_one_more)
    fleet.tool(name="pay", description="Pay.", limits=[limit])(lambda: "paid")
    with fleet.testing() as client:
        result = one(client, call("pay"))
    # The only slot was given back each time that the new check said no.
    assert (result.output, result.attempts, len(asked)) == ("paid", 1, 3)
    assert all(later >= earlier + 0.1 for earlier, later in pairwise(asked))


class Hex:
    def encode(self, text):
        return text.encode().hex()

    def decode(self, stored):
        return bytes.fromhex(stored).decode()


def test_every_payload_passes_through_the_codec(fleet, start, database_url, monkeypatch):
    monkeypatch.setattr(worker, "Database", partial(Database, codec=Hex()))
    mark, undone, image = f"mark-{fleet.name}", [], Image.from_bytes(PNG + fleet.name.encode(), "image/png")

    @fleet.tool(description="Write.", secret=["pin"])
    def write(text: str, pin: str = ""):
        if text.endswith("!"):
            raise ToolError("NO", f"Not {text}")
        return [text * 100, pin, image]

    write.undo(lambda ctx, args, output: undone.append(output[0]))
    write.read_back(lambda ctx, args: {"found": args.text})

    @fleet.bulk(write, description="Write many.", approval=True)
    def write_all(text: str):
        yield [{"text": f"{text}?"}, {"text": f"{text}!"}]

    client = start(max_shown_bytes=512)
    result = one(client, call("write", text=mark, pin="123456"))
    assert list(result.images) == [image]
    assert client.call(result.ref, actor=USER).result.output[0] == mark * 100
    run(client, call("write", text=f"{mark}."), call("write", text=f"{mark}.!"), merge="all_or_nothing")
    assert undone == [f"{mark}." * 100]
    handle = submit(client, call("write_all", text=mark))
    (waiting,) = handle.result().results
    assert mark in client.approvals(approver=BOSS)[0].preview
    assert mark not in dump(database_url)
    client.approve(waiting.ref, approver=BOSS)
    assert handle.result(until="decided").results[0].output["failures"]["NO"]["example"] == f"Not {mark}!"
    stored = dump(database_url)
    assert mark not in stored and image.base64 not in stored and mark.encode().hex() in stored
