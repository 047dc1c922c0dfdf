"""A bulk call has no outcome of its own: it follows its items."""

import pytest

from tests.support.ledger import resolve
from tests.support.servers import wait_until
from tests.support.turns import USER, call, codes, one, run, submit
from toolfleet_contracts import NotAllowed
from toolfleet_workers import Context


class Archive:
    def __init__(self, fleet):
        self.sent, self.silent, self.visible = [], set(), set()
        self.child = fleet.tool(self.archive)
        fleet.bulk(self.child)(self.archive_all)
        fleet.add_tool(name="close", description="Close.", schema={}, handler=lambda *_: self.sent.append("close"))

    def archive(self, ctx: Context, n: int):
        """Archive one."""
        self.sent.append(n)
        if n in self.silent:
            raise ConnectionError

    def archive_all(self):
        """Archive all."""
        yield [{"n": n} for n in range(3)]


@pytest.fixture
def archive(fleet):
    return Archive(fleet)


def unknown_items(client, ref):
    return [item.call.ref for item in client.items(ref, actor=USER, status="unknown")]


@pytest.mark.parametrize("silent", [{1}, {0, 1, 2}])
def test_nothing_runs_behind_an_unknown_item_or_behind_a_repeat_of_its_call(start, archive, silent):
    archive.silent, client = silent, start()
    for _ in range(2):
        assert codes(run(client, call("archive_all"), call("close")))[1] == "BEHIND_UNKNOWN"
    assert sorted(archive.sent) == [0, 1, 2]


def test_an_unknown_bulk_call_is_settled_when_read_back_has_proved_its_items(start, fleet, archive):
    archive.silent, heard = {0, 1, 2}, []
    archive.child.read_back(lambda ctx, args: args.n in archive.visible)
    fleet.on_settled(lambda view: heard.append(view.result.status))
    handle = submit(start(backoff_seconds=0.05), call("archive_all"))
    assert handle.result(30).results[0].status == "unknown"
    wait_until(lambda: heard)
    archive.visible = {0, 1, 2}
    turn = handle.result(60, until="known")
    (result,) = turn.results
    assert (turn.outcome, result.status, result.output["succeeded"]) == ("complete", "succeeded", 3)
    wait_until(lambda: heard[-1] == "succeeded")


@pytest.mark.parametrize(
    ("silent", "happened", "status", "outcome"),
    [
        ({0, 1, 2}, False, "failed", "failed"),
        ({1}, True, "succeeded", "complete"),
        ({1}, False, "succeeded", "partial"),
    ],
)
def test_only_items_are_resolved_and_their_call_follows(
    start, fleet, database_url, archive, silent, happened, status, outcome
):
    archive.silent, client = silent, start()
    first, repeat = submit(client, call("archive_all")), submit(client, call("archive_all"))
    assert first.result(30).results[0].output["unknown"] == len(silent)
    with pytest.raises(NotAllowed, match="its unknown items"):
        resolve(database_url, fleet, first.refs[0], False)
    for ref in unknown_items(client, first.refs[0]):
        resolve(database_url, fleet, ref, happened)
    for handle in (first, repeat):
        wait_until(lambda handle=handle: (handle.result(30).results[0].output or {}).get("unknown") == 0)
        assert (handle.result(30).outcome, handle.result(30).results[0].status) == (outcome, status)
    assert sorted(archive.sent) == [0, 1, 2]


def test_an_item_does_not_wait_for_a_call_that_waits_for_its_bulk_call(start, archive):
    client = start()
    bulk, single = run(client, call("archive_all"), call("archive", n=1)).results
    assert (bulk.output["succeeded"], list(bulk.output["failures"]), single.ok) == (2, ["ORIGINAL_WAITING"], True)
    assert sorted(archive.sent) == [0, 1, 2]
    assert one(client, call("close")).ok
