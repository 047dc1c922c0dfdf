import threading

import pytest

from tests.support.servers import wait_until
from tests.support.turns import BOSS, COLLEAGUE, USER, call, one, run, submit
from toolfleet_contracts import NotAllowed, NotFound
from toolfleet_workers import Limit, ToolError


class Crm:
    def __init__(self, fleet, size=600, child=None, **options):
        self.contacts, self.locked, self.crashing, self.tagged = list(range(size)), set(), set(), []
        self.child = fleet.tool(**child or {})(self.tag)
        self.parent = fleet.bulk(self.child, **options)(self.tag_all)

    async def tag(self, contact: int):
        """Tag one."""
        if contact in self.locked:
            raise ToolError("LOCKED", "Locked.")
        self.tagged.append(contact)
        if contact in self.crashing:
            raise RuntimeError

    async def tag_all(self):
        """Tag all."""
        for start in range(0, len(self.contacts), 70):
            yield [{"contact": contact} for contact in self.contacts[start : start + 75]]  # pages overlap


def test_one_call_becomes_many_and_the_model_gets_one_exact_summary(start, fleet):
    crm = Crm(fleet)
    crm.locked, crm.crashing = {3, 300, 599}, {7}
    crm.contacts.append("bad")
    crm.child.authorize(lambda ctx, args: args.contact != 9)
    client = start()
    turn = run(client, call("tag_all"))
    (result,) = turn.results
    assert (result.status, turn.outcome) == ("succeeded", "partial")
    counts = {"total": 601, "succeeded": 595, "failed": 5, "cancelled": 0, "unknown": 1}
    assert result.output.items() >= counts.items()
    causes = {code: cause["count"] for code, cause in result.output["failures"].items()}
    assert causes == {"LOCKED": 3, "FORBIDDEN": 1, "INVALID_ARGUMENTS": 1, "OUTCOME_UNKNOWN": 1}
    assert sorted(crm.tagged) == sorted(set(range(600)) - crm.locked - {9})

    assert client.progress(result.ref, actor=USER).model_dump().items() >= (counts | {"remaining": 0}).items()
    assert [item.index for item in client.items(result.ref, actor=USER, status="failed")] == [3, 9, 300, 599, 600]
    assert [item.call.arguments for item in client.items(result.ref, actor=USER, start=249, limit=2)] == [
        {"contact": 249},
        {"contact": 250},
    ]
    for ask in (client.progress, client.items, client.retry_failed):
        with pytest.raises(NotFound):
            ask(result.ref, actor=COLLEAGUE)

    crm.locked.clear()
    for _ in range(2):
        summary = client.retry_failed(result.ref, actor=USER).result(30).results[0].output
        assert (summary["total"], summary["succeeded"]) == (5, 3)
    assert sorted(crm.tagged) == sorted(set(range(600)) - {9})


def test_the_list_is_frozen_before_approval_and_one_approval_covers_it(start, fleet):
    crm = Crm(fleet, 5, child={"destructive": True, "approvers": {"finance"}})
    client = start()
    handle = submit(client, call("tag_all"))
    assert handle.result(30).results[0].status == "pending_approval"
    crm.contacts.append(99)
    (waiting,) = client.approvals(BOSS)
    assert waiting.preview.startswith('5 calls to tag, starting with: {"contact":0}')
    assert (client.approvals(COLLEAGUE), crm.tagged) == ([], [])
    with pytest.raises(NotAllowed, match="not ended"):
        client.retry_failed(waiting.ref, actor=USER)
    client.approve(waiting.ref, approver=BOSS)
    assert handle.result(30, until="decided").outcome == "complete"
    assert sorted(crm.tagged) == list(range(5))


def test_a_bulk_tool_is_hidden_from_whoever_may_not_use_its_child(start, fleet):
    Crm(fleet, child={"roles": {"finance"}})
    assert one(start(), call("tag_all")).code == "TOOL_NOT_AVAILABLE"


@pytest.mark.parametrize(
    ("size", "status", "code"),
    [(0, "succeeded", None), (10, "failed", "ALL_ITEMS_FAILED"), (11, "failed", "TOO_MANY_ITEMS")],
)
def test_an_empty_list_a_failed_one_and_one_too_long(start, fleet, size, status, code):
    crm = Crm(fleet, size)
    crm.locked = set(range(10))
    result = one(start(max_bulk_items=10), call("tag_all"))
    assert (result.status, result.code, crm.tagged) == (status, code, [])


def test_fail_fast_stops_the_rest(start, fleet):
    crm = Crm(fleet, 5000, child={"limits": [Limit("one", concurrency=1)]}, merge="fail_fast")
    crm.locked = {2}
    summary = one(start(), call("tag_all")).output
    assert (summary["succeeded"], summary["failed"]) == (len(crm.tagged), 1)
    assert summary["cancelled"] == 4999 - len(crm.tagged) > 4000


def test_cancelling_stops_the_items_that_have_not_started(start, fleet):
    crm = Crm(fleet, child={"limits": [Limit("slow", rate="1/h", burst=4)]})
    client = start()
    handle = submit(client, call("tag_all"))
    wait_until(lambda: client.progress(handle.refs[0], actor=USER).succeeded == 4)
    assert client.progress(handle.refs[0], actor=USER).remaining == 596
    handle.cancel()
    summary = handle.result(30).results[0].output
    assert (summary["succeeded"], summary["cancelled"], len(crm.tagged)) == (4, 596, 4)


def test_an_expansion_that_breaks_half_way_starts_again_and_runs_nothing_twice(start, fleet):
    crm, broke = Crm(fleet), threading.Event()

    @fleet.bulk(crm.child)
    def flaky():
        """Tag all."""
        yield [{"contact": contact} for contact in range(300)]
        if not broke.is_set():
            broke.set()
            raise ConnectionError
        yield [{"contact": 300}]

    assert one(start(), call("flaky")).output["succeeded"] == 301
    assert sorted(crm.tagged) == list(range(301))


def test_a_dry_run_counts_the_items_and_runs_none(start, fleet):
    crm = Crm(fleet)
    result = one(start(), call("tag_all"), dry_run=True)
    assert (result.code, result.output[:16], crm.tagged) == ("DRY_RUN", "600 calls to tag", [])


def test_the_deadline_stops_the_items_that_have_not_started(start, fleet):
    Crm(fleet, 10, child={"limits": [Limit("slow", rate="1/h", burst=4)]})
    summary = one(start(), call("tag_all"), deadline=2).output
    assert (summary["succeeded"], summary["failures"]["DEADLINE_PASSED"]["count"]) == (4, 6)


def test_a_check_that_breaks_after_the_list_is_frozen_ends_the_call(start, fleet):
    crm, answers = Crm(fleet, 10, retries=1), [True]
    crm.parent.check(lambda ctx, args: answers.pop())
    client = start()
    result = one(client, call("tag_all"))
    assert (result.status, result.code, crm.tagged) == ("failed", "CHECK_UNAVAILABLE", [])
    with pytest.raises(NotAllowed, match="never ran"):
        client.retry_failed(result.ref, actor=USER)
