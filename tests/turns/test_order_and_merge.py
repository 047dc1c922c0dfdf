import asyncio
import threading
import time

import pytest

from tests.support.servers import wait_until
from tests.support.turns import BOSS, USER, call, codes, one, run, statuses, submit
from toolfleet_contracts import Call, InvalidRequest, quorum
from toolfleet_workers import Retry, ToolError


class Stage:
    """Tools whose calls log their names. The argument `do` makes a call wait until it is released, fail or crash."""

    def __init__(self, fleet):
        self.log, self.let_go, self.undone, self.interrupted = [], set(), [], []
        self.undo_errors = []
        for effect in ("read", "write"):
            fleet.tool(name=effect, effect=effect)(self.act)
            fleet.tool(name=f"{effect}_on", effect=effect, resource="{on}")(self.act)
        fleet.tool(name="book", key="{name}")(self.act).undo(self.undo)
        fleet.tool(name="book_big", approval=True)(self.act).undo(self.undo)

    async def act(self, name: str, on: str = "", do: str = ""):
        """Act."""
        self.log.append(name)
        try:
            while do == "wait" and name not in self.let_go:
                await asyncio.sleep(0.005)
        except asyncio.CancelledError:
            self.interrupted.append(name)
            raise
        if do == "fail":
            raise ToolError("NO", "No.")
        if do == "crash":
            raise RuntimeError
        return name.upper()

    def undo(self, ctx, args, output):
        self.undone.append((args.name, output))
        if self.undo_errors:
            raise self.undo_errors.pop(0)

    def started(self, *names):
        wait_until(lambda: set(names) <= set(self.log))
        assert sorted(self.log) == sorted(names)


@pytest.fixture
def stage(fleet):
    stage = Stage(fleet)
    yield stage
    stage.let_go |= set(stage.log)


def waits(tool, name, **arguments):
    return call(tool, name=name, do="wait", **arguments)


def test_reads_run_together_and_keep_their_place_around_a_write(start, stage):
    handle = submit(
        start(), waits("read", "a"), waits("read", "b"), waits("write", "c"), waits("read", "d"), waits("write", "e")
    )
    for started, let_go in [("ab", "ab"), ("abc", "c"), ("abcd", "d"), ("abcde", "e")]:
        stage.started(*started)
        stage.let_go |= set(let_go)
    assert [result.output for result in handle.result(30).results] == list("ABCDE")


def test_calls_on_different_resources_run_together(start, stage):
    calls = [
        waits("write_on", "a", on="x"),
        waits("write_on", "b", on="y"),
        waits("read_on", "c", on="x"),
        waits("read", "d"),
    ]
    handle = submit(start(), *calls)
    for started, let_go in [("ab", "a"), ("abc", "b"), ("abcd", "cd")]:
        stage.started(*started)
        stage.let_go |= set(let_go)
    assert handle.result(30).outcome == "complete"


def test_writes_to_a_resource_exclude_each_other_across_turns_and_take_their_turn(start, stage):
    client = start()
    handles = [submit(client, waits("write_on", name, on="x")) for name in "abc"]
    assert one(client, call("write_on", name="z", on="y")).ok
    for count, handle in enumerate(handles, 1):
        stage.started("z", *"abc"[:count])
        stage.let_go.add("abc"[count - 1])
        handle.result(30)


def test_calls_behind_an_unknown_write_are_cancelled(start, stage):
    calls = [
        call("write_on", name="a", on="x", do="crash"),
        call("read_on", name="b", on="x"),
        call("write_on", name="c", on="y"),
        call("read", name="d"),
    ]
    turn = run(start(), *calls)
    assert (codes(turn), turn.outcome) == (["OUTCOME_UNKNOWN", "BEHIND_UNKNOWN", None, "BEHIND_UNKNOWN"], "partial")


def test_dependencies_may_point_forwards_and_a_failure_cancels_down_the_chain(start, stage):
    client = start()
    run(client, call("write", name="a"), call("write", name="b"), after={0: [1]})
    assert stage.log == ["b", "a"]
    calls = [
        Call("read", {"name": "c", "do": "fail"}, id="first"),
        call("read", name="d"),
        call("read", name="e"),
        call("read", name="f"),
    ]
    turn = run(client, *calls, after={1: ["first"], 2: [1]})
    assert codes(turn) == ["NO", "DEPENDENCY_FAILED", "DEPENDENCY_FAILED", None]
    assert "call 1 of the turn (read), which is failed" in turn.results[1].message


@pytest.mark.parametrize(
    ("after", "complaint"),
    [({0: [1], 1: [0]}, "cycle"), ({0: [0]}, "cycle"), ({0: [2]}, "matches 0"), ({0: ["x"]}, "matches 0")],
)
def test_impossible_dependencies_are_refused(fleet, stage, after, complaint):
    with fleet.testing() as client, pytest.raises(InvalidRequest, match=complaint):
        run(client, call("read", name="a"), call("read", name="b"), after=after)
    assert stage.log == []


def test_collect_runs_everything(start, stage):
    client = start()
    turn = run(client, call("write", name="a", do="fail"), call("nothing"), call("write", name="b"))
    assert (statuses(turn), turn.outcome) == (["failed", "rejected", "succeeded"], "partial")
    assert run(client, call("nothing")).outcome == "failed"


def test_fail_fast_cancels_what_has_not_started_and_lets_the_rest_finish(start, stage):
    client = start()
    handle = submit(
        client, waits("read", "a"), call("read", name="b", do="fail"), call("write", name="c"), merge="fail_fast"
    )
    client.call(handle.refs[2], actor=USER, until="ready")
    stage.let_go.add("a")
    assert codes(handle.result(30)) == [None, "NO", "SIBLING_FAILED"]
    assert codes(run(client, call("write", name="d"), call("nothing"), merge="fail_fast")) == [
        "SIBLING_FAILED",
        "TOOL_NOT_AVAILABLE",
    ]
    stage.started("a", "b")


def test_all_or_nothing_undoes_newest_first_and_frees_the_keys(start, stage):
    client = start()
    calls = [call("book", name="a"), call("book", name="b"), call("book", name="c", do="fail"), call("book", name="d")]
    turn = run(client, *calls, merge="all_or_nothing")
    assert (statuses(turn), turn.outcome) == (["succeeded", "succeeded", "failed", "cancelled"], "failed")
    assert [result.undone for result in turn.results] == [True, True, False, False]
    assert "was then undone" in turn.results[0].text()
    assert stage.undone == [("b", "B"), ("a", "A")]
    again = run(client, *calls[:2], merge="all_or_nothing")
    assert (again.outcome, [result.duplicate for result in again.results]) == ("complete", [False, False])


@pytest.mark.parametrize(
    ("errors", "undo", "outcome"),
    [
        ([Retry()], "done", "failed"),
        ([ToolError("LATE", "Too late.")], "failed", "partial"),
        ([RuntimeError()], "unknown", "partial"),
    ],
)
def test_an_undo_that_does_not_work_makes_the_turn_partial(start, stage, errors, undo, outcome):
    stage.undo_errors = list(errors)
    turn = run(
        start(),
        call("book", name="a"),
        call("book", name="b"),
        call("read", name="c", do="fail"),
        merge="all_or_nothing",
    )
    assert ([result.undo for result in turn.results], turn.outcome) == (["done", undo, None], outcome)


def test_all_or_nothing_with_an_unknown_write_is_partial(start, stage):
    turn = run(start(), call("book", name="a"), call("book", name="b", do="crash"), merge="all_or_nothing")
    assert (statuses(turn), turn.outcome, stage.undone) == (["succeeded", "unknown"], "partial", [("a", "A")])


def test_all_or_nothing_never_undoes_what_an_earlier_turn_did(start, stage):
    client = start()
    one(client, call("book", name="a"))
    turn = run(client, call("book", name="a"), call("book", name="b", do="fail"), merge="all_or_nothing")
    assert (turn.results[0].duplicate, turn.results[0].undone, stage.undone) == (True, False, [])


def test_a_duplicate_hears_that_its_original_was_undone(start, stage):
    client = start()
    first = submit(
        client, call("book", name="a"), waits("book", "b"), call("book", name="c", do="fail"), merge="all_or_nothing"
    )
    stage.started("a", "b")
    second = submit(client, call("book", name="a"), call("book", name="d"), merge="all_or_nothing", after={1: [0]})
    stage.let_go.add("b")
    assert first.result(30).results[0].undone
    turn = second.result(30)
    assert (turn.outcome, statuses(turn), codes(turn)[0]) == ("failed", ["cancelled"] * 2, "ORIGINAL_UNDONE")
    assert (turn.results[0].undone, "succeeded" in turn.results[0].text()) == (True, False)


def test_all_or_nothing_starts_nothing_unless_all_can_be_undone_and_are_approved(start, stage):
    client = start()
    turn = run(client, call("book", name="a"), call("write", name="b"), merge="all_or_nothing")
    assert codes(turn) == ["SIBLING_FAILED", "NOT_ALLOWED_BY_MERGE"]
    for decide, outcome, log in [(client.deny, "failed", []), (client.approve, "complete", ["c", "d"])]:
        handle = submit(client, call("book", name="c"), call("book_big", name="d"), merge="all_or_nothing")
        assert statuses(handle.result(30)) == ["pending_approval"] * 2
        decide(handle.refs[1], approver=BOSS)
        assert (handle.result(30, until="decided").outcome, stage.log) == (outcome, log)


def test_a_quorum_ends_the_turn_and_interrupts_the_rest(start, stage):
    turn = run(
        start(),
        waits("read", "slow"),
        call("read", name="a"),
        call("read", name="b", do="fail"),
        call("read", name="c"),
        merge=quorum(2),
    )
    assert (turn.results[0].code, turn.outcome) == ("QUORUM_ENDED", "complete")
    wait_until(lambda: stage.interrupted == ["slow"])


def test_a_quorum_that_cannot_be_reached_fails_at_once_and_takes_no_write(start, stage):
    turn = run(
        start(), waits("read", "slow"), call("read", name="a", do="fail"), call("write", name="b"), merge=quorum(2)
    )
    assert (codes(turn), turn.outcome) == (["QUORUM_ENDED", "NO", "NOT_ALLOWED_BY_MERGE"], "failed")


def test_a_deadline_cancels_what_has_not_started_and_undo_runs_past_it(start, stage):
    client = start()
    handle = submit(client, waits("book", "a"), call("book", name="b"), deadline=0.3, merge="all_or_nothing")
    assert client.call(handle.refs[1], actor=USER, until="ready").result.code == "DEADLINE_PASSED"
    stage.let_go.add("a")
    assert (handle.result(30).results[0].undone, stage.log) == (True, ["a"])


def test_cancel_stops_what_has_not_started_interrupts_reads_and_keeps_the_rest(start, stage):
    calls = [
        call("read_on", name="a", on="w"),
        waits("read_on", "b", on="x"),
        waits("write_on", "c", on="y"),
        call("write", name="d"),
        call("book_big", name="e"),
    ]
    client = start()
    handle = submit(client, *calls)
    stage.started("a", "b", "c")
    client.call(handle.refs[0], actor=USER, until="ready")
    handle.cancel()
    wait_until(lambda: stage.interrupted == ["b"])
    stage.let_go.add("c")
    assert statuses(handle.result(30)) == ["succeeded", "cancelled", "succeeded", "cancelled", "cancelled"]
    assert client.approvals(BOSS) == []


def test_cancelling_a_finished_turn_changes_nothing(start, stage):
    handle = submit(start(), call("book", name="a"), merge="all_or_nothing")
    before = handle.result(30)
    handle.cancel()
    assert (handle.result(30).results, stage.undone) == (before.results, [])


def test_all_or_nothing_with_the_same_call_twice(start, fleet, stage):
    fleet.tool(name="guarded", key="{name}", approval=True)(stage.act).undo(stage.undo)
    client = start()
    handle = submit(client, *[call("guarded", name="a")] * 2, call("book", name="b", do="fail"), merge="all_or_nothing")
    assert statuses(handle.result(30)) == ["pending_approval"] * 3
    client.approve(handle.refs[0], approver=BOSS)
    assert [result.undone for result in handle.result(30, until="decided").results] == [True, True, False]
    assert stage.undone == [("a", "A")]


def test_all_or_nothing_waits_for_the_approval_of_a_call_that_it_repeats(start, stage):
    client = start()
    first = submit(client, call("book_big", name="a"))
    second = submit(client, call("book", name="b"), call("book_big", name="a"), merge="all_or_nothing")
    assert statuses(second.result(30)) == ["pending_approval"] * 2
    client.deny(first.refs[0], approver=BOSS)
    assert (second.result(30, until="decided").outcome, stage.log) == ("failed", [])


def test_nothing_starts_past_its_deadline_after_a_restart(fleet, database_url, stage):
    fleet.tool(name="held", resource="one")(stage.act)
    with fleet.testing(database_url=database_url) as client:
        handles = [submit(client, waits("held", "first"))]
        stage.started("first")
        handles += [submit(client, call("held", name=str(n)), deadline=6) for n in range(130)]
        sent = time.monotonic()
        threading.Timer(0.2, stage.let_go.add, ["first"]).start()
    wait_until(lambda: time.monotonic() > sent + 8)
    with fleet.testing(database_url=database_url) as client:
        ended = {client.call(handle.refs[0], actor=USER, until="ready").result.code for handle in handles[1:]}
    assert (ended, stage.log) == ({"DEADLINE_PASSED"}, ["first"])
