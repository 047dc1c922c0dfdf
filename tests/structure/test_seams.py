"""The places where a capability can be added: the registry and limit checks."""

import base64
from functools import partial
from itertools import pairwise

import pytest

from tests.support.turns import call, one
from toolfleet_contracts import ConfigurationError
from toolfleet_workers import Fleet, Limit, worker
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
