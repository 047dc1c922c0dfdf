"""What a timeout or an exception means, by the tool's effect."""

import asyncio
import sys
import threading

import pytest

from tests.support.servers import wait_until
from tests.support.turns import BOSS, USER, call, codes, one, run, statuses, submit
from toolfleet_contracts import follow_up
from toolfleet_workers import Context, Fleet, Retry, ToolError

HANG = "hang"


def scripted(fleet, *script, **options):
    """Register a tool that does the script's next step at each attempt. Return it, and the attempts' contexts."""
    entries = []

    @fleet.tool(**{"retries": 2, "timeout": 0.3 if HANG in script else 30} | options)
    async def act(ctx: Context):
        """Act."""
        entries.append(ctx)
        ctx.request_id = f"req-{ctx.attempt}"
        step = script[min(len(entries), len(script)) - 1]
        if step == HANG:
            await asyncio.sleep(60)
        if isinstance(step, BaseException):
            raise step
        return step

    return act, entries


@pytest.mark.parametrize(
    ("effect", "script", "status", "code", "attempts"),
    [
        ("read", [ConnectionError(), "ok"], "succeeded", None, 2),
        ("read", [ConnectionError()], "failed", "TOOL_FAILED", 3),
        ("read", [KeyError()], "failed", "TOOL_FAILED", 1),
        ("read", [HANG], "failed", "TIMEOUT", 3),
        ("idempotent", [KeyError(), HANG, "ok"], "succeeded", None, 3),
        ("idempotent", [KeyError()], "unknown", "OUTCOME_UNKNOWN", 3),
        ("idempotent", [KeyError(), ToolError("NO", "No.")], "unknown", "OUTCOME_UNKNOWN", 2),
        ("idempotent", [KeyError(), Retry()], "unknown", "OUTCOME_UNKNOWN", 3),
        ("write", [ConnectionError()], "unknown", "OUTCOME_UNKNOWN", 1),
        ("write", [HANG], "unknown", "OUTCOME_UNKNOWN", 1),
        ("write", [SystemExit()], "unknown", "OUTCOME_UNKNOWN", 1),
        ("write", [asyncio.CancelledError()], "unknown", "OUTCOME_UNKNOWN", 1),
        ("write", [ToolError("NO", "No.")], "failed", "NO", 1),
        ("write", [Retry(), Retry(after=0.01), "ok"], "succeeded", None, 3),
        ("write", [Retry()], "failed", "RETRIES_EXHAUSTED", 3),
    ],
)
def test_a_result_claims_no_more_than_is_known(start, fleet, effect, script, status, code, attempts):
    _, entries = scripted(fleet, *script, effect=effect)
    result = one(start(), call("act"))
    assert (result.status, result.code, result.attempts) == (status, code, attempts)
    assert [ctx.attempt for ctx in entries] == list(range(1, attempts + 1))
    assert {ctx.idempotency_key for ctx in entries} == {result.ref}
    assert result.request_id == f"req-{attempts}"


@pytest.mark.parametrize(
    ("error", "status", "attempts"), [(KeyError(), "failed", 1), (IndexError(), "failed", 3), (OSError(), "unknown", 1)]
)
def test_the_nearest_of_fail_on_and_retry_on_decides(start, fleet, error, status, attempts):
    scripted(fleet, error, fail_on=KeyError, retry_on=[LookupError])
    result = one(start(), call("act"))
    assert (result.status, result.attempts) == (status, attempts)


@pytest.mark.parametrize("escape", [sys.exit, lambda: next(iter(()))])
def test_a_sync_handler_cannot_take_the_worker_with_it(start, fleet, escape):
    fleet.add_tool(name="leave", description="Leave.", schema={}, handler=lambda ctx, args: escape())
    assert one(start(), call("leave")).status == "unknown"


def test_exception_text_reaches_tests_and_never_a_model_or_the_log(fleet, tmp_path, caplog):
    secret = "-".join(["hunter", "2"])
    scripted(fleet, RuntimeError(secret))
    with fleet.embedded(tmp_path / "ledger.db") as client:
        result = one(client, call("act"))
    assert "Do not repeat it" in result.text()
    assert "RuntimeError" in caplog.text
    assert secret not in result.model_dump_json() + caplog.text
    with fleet.testing() as client:
        assert f"RuntimeError: {secret}" in one(client, call("act")).message


@pytest.mark.parametrize(("late_error", "status"), [(None, "succeeded"), (ToolError("DECLINED", "No."), "failed")])
def test_a_late_result_settles_an_unknown_call_and_only_then_frees_its_resource(start, fleet, late_error, status):
    release, entered = threading.Event(), []

    @fleet.tool(timeout=0.2, resource="account")
    def pay(slow: bool):
        """Pay."""
        entered.append(slow)
        if slow and release.wait(60) and late_error:
            raise late_error
        return "paid"

    client = start()
    slow = submit(client, call("pay", slow=True))
    assert statuses(slow.result(30)) == ["unknown"]
    behind = submit(client, call("pay", slow=False))
    assert (behind.peek(), entered) == (None, [True])
    release.set()
    (result,) = slow.result(30, until="known").results
    assert (result.status, statuses(behind.result(30))) == (status, ["succeeded"])
    message = follow_up(result, "anthropic")
    assert message["role"] == "user"
    assert result.call_id in str(message["content"])
    assert status in str(message["content"])


def test_read_back_proves_success_before_the_model_hears_of_any_doubt(start, fleet):
    act, entries = scripted(fleet, HANG, "second", repeatable=True)
    act.read_back(lambda ctx, args: {"found": ctx.idempotency_key})
    turn = run(start(), call("act"), call("act"))
    assert [result.output for result in turn.results] == [{"found": turn.results[0].ref}, "second"]
    assert len(entries) == 2


@pytest.mark.parametrize("nothing", [None, False, []])
def test_finding_nothing_leaves_a_call_unknown_until_something_is_found(start, fleet, nothing):
    act, entries = scripted(fleet, ConnectionError())
    answer = [nothing]
    act.read_back(lambda ctx, args: answer[0])
    handle = submit(start(), call("act"))
    assert statuses(handle.result(30)) == ["unknown"]
    answer[0] = "there"
    assert (handle.result(30, until="known").results[0].output, len(entries)) == ("there", 1)


def test_finding_nothing_after_lands_within_is_a_failure(start, fleet):
    act, _ = scripted(fleet, ConnectionError(), lands_within=0.3)
    act.read_back(lambda ctx, args: None)
    (result,) = submit(start(), call("act")).result(30, until="known").results
    assert (result.status, result.code) == ("failed", "NOT_APPLIED")
    assert result.duration >= 0.3


def test_lands_within_does_not_start_while_the_handler_still_runs(start, fleet):
    release, looks = threading.Event(), []
    tool = fleet.add_tool(
        name="pay",
        description="Pay.",
        schema={},
        handler=lambda ctx, args: release.wait(60),
        timeout=0.1,
        lands_within=0,
    )
    tool.read_back(lambda ctx, args: looks.append(1))
    handle = submit(start(), call("pay"))
    wait_until(lambda: len(looks) >= 4)
    assert statuses(handle.peek()) == ["unknown"]
    release.set()
    assert statuses(handle.result(30, until="known")) == ["succeeded"]


@pytest.mark.parametrize(("hook", "evidence"), [(lambda ctx, args: "seen", '"seen"'), (lambda ctx, args: 1 / 0, None)])
def test_read_back_after_a_success_adds_evidence_and_takes_nothing_away(start, fleet, hook, evidence):
    scripted(fleet, "paid")[0].read_back(hook)
    client = start()
    result = one(client, call("act"))
    assert (result.output, client.call(result.ref, actor=USER).evidence_json) == ("paid", evidence)


def test_a_check_that_has_passed_is_not_failed_by_the_calls_own_effect(start, fleet):
    act, entries = scripted(fleet, ConnectionError(), "ok", effect="idempotent")
    act.check(lambda ctx, args: not entries)
    assert codes(run(start(), call("act"))) == [None]


def test_a_tool_redeployed_as_a_write_runs_as_one(fleet, database_url):
    scripted(fleet, KeyError(), effect="idempotent", approval=True)
    with fleet.testing(database_url=database_url) as client:
        ref = one(client, call("act")).ref
    corrected = Fleet(fleet.name)
    _, entries = scripted(corrected, KeyError(), effect="write", approval=True)
    with corrected.testing(database_url=database_url) as client:
        client.approve(ref, approver=BOSS)
        assert (client.call(ref, actor=USER, until="decided", timeout=30).state, len(entries)) == ("unknown", 1)


def test_a_success_that_comes_while_the_retry_runs_is_not_lost(start, fleet):
    retrying = threading.Event()

    @fleet.tool(effect="idempotent", timeout=1.5)
    def upsert(ctx: Context):
        """Upsert."""
        if ctx.attempt == 1:
            return retrying.wait(60) and "done"
        retrying.set()
        wait_until(lambda: len(start.embedded.worker.lanes.claims) == 1)
        raise ToolError("CONFLICT", "This key is in use.")

    assert one(start(), call("upsert")).output == "done"
