import os
from pathlib import Path

import pytest

from tests.apps.isolated import fleet
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, submit
from toolfleet_workers import Fleet


@pytest.fixture(scope="module")
def client():
    with pytest.MonkeyPatch.context() as patch, fleet.testing() as client:
        patch.setenv("ALLOWED", "1")
        patch.setenv("PAYMENT_KEY", "secret")
        yield client


def gone(pid):
    status = Path(f"/proc/{pid}/status")
    return not status.exists() or "zombie" in status.read_text()


def test_a_pooled_child_runs_the_call_with_only_the_variables_that_it_names(client):
    first, second = one(client, call("act")), one(client, call("act"))
    assert first.output["pid"] == second.output["pid"] != os.getpid()
    assert set(first.output["variables"]) - {"LC_CTYPE"} == {"ALLOWED"}  # Python sets that one itself
    assert (first.output["actor"], first.output["key"], first.request_id) == ("u-1", first.ref, "req-1")
    assert one(client, call("echo", a=["é"])).output == {"a": ["é"]}


@pytest.mark.parametrize(
    ("how", "status", "told"),
    [("refuse", "failed", "No."), ("lookup", "failed", "changed nothing"), ("retry", "succeeded", "pid"),
     ("hog", "unknown", "MemoryError"), ("die", "unknown", "exit status 3")],
)  # fmt: skip
def test_attempt_results_cross_the_process_boundary(client, how, status, told):
    result = one(client, call("act", how=how))
    assert result.status == status
    assert (told in result.text(), result.request_id) == (True, "req-1")
    assert one(client, call("act")).ok


def test_a_child_reports_progress_and_defers_its_call(client):
    handle = submit(client, call("act", how="defer"))
    (result,) = handle.result(30).results
    assert (result.status, result.ref in result.message) == ("pending", True)
    assert client.complete(client.call(result.ref, actor=USER).job[::-1]).state == "succeeded"
    assert [event.progress.done for event in handle.events() if event.progress] == [10_000]


@pytest.mark.parametrize("how", ["spin", "abandon"])
def test_what_a_child_started_outlives_neither_its_timeout_nor_its_crash(client, tmp_path, how):
    assert one(client, call("act", how=how, folder=str(tmp_path))).status == "unknown"
    wait_until(lambda: all(map(gone, (tmp_path / "pids").read_text().split())))


def test_a_handler_that_a_child_could_not_import_is_refused():
    with pytest.raises(ValueError, match="top-level function"):
        Fleet("f").add_tool(name="x", description="X.", schema={}, handler=lambda ctx, args: 1, isolation="process")
