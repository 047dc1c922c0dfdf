"""A mounted server's tasks, against a server that speaks raw JSON-RPC over HTTP and shares no code with the fleet."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mcp
import pytest

from tests.mcp.hosts import TASKS, TakesTasks
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, submit
from toolfleet_workers import Fleet
from toolfleet_workers.mcp.task_claim import deferral_of
from toolfleet_workers.mcp.tasks import Task

TIMES = {"createdAt": "2020-01-01T00:00:00Z", "lastUpdatedAt": "2020-01-01T00:00:00Z"}
WORKING = {"taskId": "t-1", "status": "working", "ttlMs": None, "pollIntervalMs": 1, **TIMES}
CACHING = {"ttlMs": 0, "cacheScope": "private"}


class Upstream(ThreadingHTTPServer):
    """Its one tool starts the task `t-1`. A test says in `task` what `tasks/get` adds to a working one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.seed, self.task, self.after_cancel = {"statusMessage": "Exporting."}, {}, {}
        self.fault, self.hangs_up, self.asked = None, False, []

    def answer(self, method, params):
        if method == "server/discover":
            capabilities = {"tools": {}, "extensions": {TASKS: {}}}
            return {"supportedVersions": ["2026-07-28"], "capabilities": capabilities, **CACHING}
        if method == "tools/list":
            return {"tools": [{"name": "export", "description": "Export.", "inputSchema": {}}], **CACHING}
        assert TASKS in params["_meta"]["io.modelcontextprotocol/clientCapabilities"]["extensions"]
        if method == "tools/call":
            return WORKING | self.seed | {"resultType": "task"}
        if method == "tasks/cancel":
            self.task = self.after_cancel
            return {}
        return WORKING | self.task

    def wait_for_polls(self):
        before = self.asked.count("tasks/get")
        wait_until(lambda: self.asked.count("tasks/get") >= before + 2, 60, "two more polls")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request, server = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        method = request["method"]
        server.asked.append(method)
        answer = {"result": {"resultType": "complete"} | server.answer(method, request["params"])}
        if method.startswith("tasks/"):
            assert self.headers["mcp-name"] == request["params"]["taskId"] == "t-1"
            if server.hangs_up:
                return
            answer = {"error": {"code": server.fault, "message": "No."}} if server.fault else answer
        body = json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        """Keeps the tests' output clean."""


@pytest.fixture
def upstream():
    with Upstream() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def completed(*texts, **result):
    return {"status": "completed", "result": {"content": [{"type": "text", "text": t} for t in texts], **result}}


def end_of(client, ref):
    return client.call(ref, actor=USER, until="decided", timeout=60).result


def test_a_task_is_a_pending_call_that_outlives_its_worker_and_its_connection(upstream, tmp_path):
    def worker(server):
        fleet = Fleet("office")
        fleet.mount(server)
        return fleet.testing(database_url=f"sqlite:///{tmp_path}/ledger.db", backoff_seconds=0.02)

    with worker(upstream.url) as client:
        started = one(client, call("export"))
        assert started.status == "pending" and started.message.endswith("Exporting.")
        assert client.call(started.ref, actor=USER).job == "t-1"
    with worker(lambda: mcp.Client(upstream.url, extensions=[TakesTasks()])) as client:
        for upstream.hangs_up, upstream.fault in [(True, None), (False, -32603), (False, -32601), (False, None)]:
            upstream.wait_for_polls()
        upstream.task = {"statusMessage": "Half done."}
        wait_until(lambda: client.call(started.ref, actor=USER).result.message.endswith("Half done."), 60)
        upstream.task = completed("rows.csv")
        assert end_of(client, started.ref).output == "rows.csv"
    assert upstream.asked.count("tools/call") == 1


#: How a task ends, and the status of a write under `trust_errors`.
ENDS = [
    ({"task": completed("Disk full.", isError=True)}, "failed"),
    ({"task": {"status": "cancelled"}}, "failed"),
    ({"task": {"status": "failed", "error": {"code": -32602, "message": "Bad range."}}}, "failed"),
    ({"task": {"status": "failed", "error": {"code": -32603, "message": "Crashed."}}}, "unknown"),
    ({"task": {"status": "completed", "result": {"content": 7}}}, "unknown"),
    ({"task": {"status": "input_required", "inputRequests": {}}}, "unknown"),
    ({"fault": -32602}, "unknown"),
    ({"seed": {"ttlMs": 1}}, "unknown"),
]


@pytest.mark.parametrize(("end", "trusted"), ENDS)
def test_only_a_trusted_report_shows_that_a_task_changed_nothing(fleet, upstream, end, trusted):
    fleet.mount(upstream.url, prefix="read_", effect="read")
    fleet.mount(upstream.url, prefix="write_")
    fleet.mount(upstream.url, prefix="trusted_", trust_errors=True)
    vars(upstream).update(end)
    upstream.after_cancel = upstream.task
    with fleet.testing() as client:
        refs = [one(client, call(f"{kind}_export")).ref for kind in ("read", "write", "trusted")]
        assert [end_of(client, ref).status for ref in refs] == ["failed", "unknown", trusted]
    assert upstream.asked.count("tools/call") == 3
    assert ("tasks/cancel" in upstream.asked) == (upstream.task.get("status") == "input_required")


def test_a_task_without_output_has_still_succeeded(fleet, upstream):
    fleet.mount(upstream.url)
    upstream.task = completed()
    with fleet.testing() as client:
        assert end_of(client, one(client, call("export")).ref).ok


@pytest.mark.parametrize(
    ("options", "after_cancel", "status"),
    [
        ({"effect": "read"}, {}, "cancelled"),
        ({}, {"status": "cancelled"}, "unknown"),
        ({}, completed("rows.csv"), "succeeded"),
        ({"trust_errors": True}, {"status": "cancelled"}, "cancelled"),
        ({"trust_errors": True}, completed("rows.csv"), "succeeded"),
        ({"trust_errors": True}, {}, "pending"),
    ],
)
def test_a_cancel_is_passed_on_and_claims_only_what_it_proves(fleet, upstream, options, after_cancel, status):
    fleet.mount(upstream.url, **options)
    upstream.after_cancel = after_cancel
    with fleet.testing() as client:
        handle = submit(client, call("export"))
        assert handle.result(60).results[0].status == "pending"
        handle.cancel()
        assert handle.result(60, until="ready" if status == "pending" else "decided").results[0].status == status
    assert upstream.asked.count("tasks/cancel") == 1


@pytest.mark.parametrize(
    ("ttl", "interval", "within", "pause"),
    [
        (60_000, 5000, 60, 5),
        (60_000, 90_000, 60, 15),
        (None, None, 604_800, None),
        (-1, -1, 1, 0.1),
        (10**400, 10**400, 604_800, 600),
    ],
    ids=["plain", "slow polls", "absent", "negative", "huge"],
)
def test_a_tasks_times_are_kept_within_bounds(ttl, interval, within, pause):
    deferred = deferral_of(Task(task_id="t", status="working", ttl_ms=ttl, poll_interval_ms=interval))
    assert (deferred.within, deferred.poll_after) == (within, pause)
