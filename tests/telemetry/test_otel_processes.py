"""Traces across a broker, HTTP and several workers. Their exporters send only when they are flushed."""

import subprocess
import sys
import threading
import time

import httpx
from opentelemetry.sdk.trace import TracerProvider

from tests.server.site import Process, Site, submission
from tests.support.processes import environment
from tests.support.servers import wait_until
from tests.support.turns import BOSS, call, run, statuses, submit
from toolfleet_producers import otel

APP = "tests.telemetry.traced:fleet"
TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PARENT = {"traceparent": f"00-{TRACE}-{SPAN}-01", "tracestate": "vendor=x"}
HANDLERS = ["on_the_loop", "in_a_thread", "apart"]


def test_handlers_spans_are_children_of_their_attempts_beside_sentry(deploy, tracing, collector, sentry):
    with_sentry = {"SENTRY_DSN": sentry.dsn, "TOOLFLEET_SENTRY_TRACES_SAMPLE_RATE": 1}
    fleet = deploy(APP, COLLECTOR=collector.endpoint, PROVIDER_IN="lifespan", **with_sentry)
    worker = fleet.worker()
    with tracing() as tracer, tracer.start_as_current_span("agent"):
        turn = run(fleet.client(), *map(call, HANDLERS))
    assert statuses(turn) == ["succeeded"] * 3, worker.output()
    assert worker.terminate() == 0

    agent = collector.one("agent")
    for name in HANDLERS:
        attempt, inside = collector.one(f"execute_tool {name}"), collector.one(f"inside {name}")
        assert (attempt.parent, inside.parent, inside.trace) == (agent.id, attempt.id, agent.trace)
    in_sentry = {span["name"] for span in sentry.spans() if span["trace_id"] == agent.trace}
    assert in_sentry >= {f"execute_tool {name}" for name in HANDLERS}
    assert "WARNING" not in worker.output() and "ERROR" not in worker.output()


def test_waits_and_a_lost_attempt_get_their_spans_from_a_later_worker(deploy, tracing, collector):
    fleet = deploy(APP, COLLECTOR=collector.endpoint, TOOLFLEET_LEASE_SECONDS=1)
    first, client = fleet.worker(), fleet.client()
    with tracing() as tracer, tracer.start_as_current_span("agent"):
        shipping = submit(client, call("ship"))
        asked_by = time.time()
        dying = threading.Thread(target=run, args=(client, call("die")), kwargs={"turn": "dying"})
        dying.start()
        wait_until(lambda: not first.alive)
    approved = fleet.cli("approvals", "approve", shipping.refs[0], "--as", BOSS.id, "--role", "approver")
    assert approved.returncode == 0, approved.stderr
    second = fleet.worker(SHIPPED=1, PROVIDER_IN="lifespan")
    assert statuses(shipping.result(60, until="decided")) == ["succeeded"]
    dying.join()
    assert second.terminate() == 0

    agent = collector.one("agent")
    spans = [span for span in collector.spans() if span.parent == agent.id]
    names = ["wait_for_approval", "wait_in_queue", "execute_tool", "wait_for_completion", "poll"]
    assert [span.name for span in spans] == [f"{name} ship" for name in names]
    assert agent.began <= spans[0].began <= asked_by < spans[0].ended == spans[1].began
    assert collector.one("execute_tool die").attributes["error.type"] == "WORKER_LOST"


def test_serve_continues_a_requests_trace(deploy, collector):
    fleet = deploy(APP, COLLECTOR=collector.endpoint)
    worker = fleet.worker(wait=False)
    token = fleet.cli("tokens", "create", "agent", "--purpose", "submit", "--all-tenants").stdout.strip()
    with Process(fleet.folder, "serve", **fleet.variables) as server:
        worker.wait_ready()
        with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http:
            for tool, headers in (("on_the_loop", PARENT), ("in_a_thread", {"traceparent": "00-planted"})):
                body = submission({"name": tool, "arguments": {}})
                assert http.post("/v1/turns", json=body, headers=headers, timeout=60).status_code == 200
            assert http.post("/v1/completions/planted", json={"output": 1}).status_code == 404
        assert (server.stop(), worker.terminate()) == (0, 0)

    continued, fresh = collector.spans("POST /v1/turns")
    assert (continued.trace, continued.parent, fresh.parent) == (TRACE, SPAN, "")
    attempt = collector.one("execute_tool on_the_loop")
    assert (attempt.trace, attempt.parent, attempt.state) == (TRACE, continued.id, "vendor=x")
    assert collector.one("execute_tool in_a_thread").parent == fresh.id
    assert collector.one("POST /v1/completions/{token}").attributes["http.response.status_code"] == 404
    assert "planted" not in collector.text() and not collector.spans("GET")


def test_a_server_without_a_provider_passes_the_trace_on(fleet, tmp_path):
    with Site(fleet, f"sqlite:///{tmp_path}/ledger.db") as site:

        def trace_id(headers):
            answer = site.submitter.post(
                "/v1/turns", json=submission({"name": "echo", "arguments": {}}), headers=headers
            )
            return answer.json()["results"][0]["trace_id"]

        assert trace_id(PARENT) == TRACE
        for headers in ({}, [("traceparent", PARENT["traceparent"])] * 2, {"traceparent": b"\xff"}):
            assert trace_id(headers) != TRACE


def test_a_flush_does_not_wait_for_a_collector_that_hangs(monkeypatch):
    provider, entered, answered = TracerProvider(shutdown_on_exit=False), [], threading.Event()
    provider.force_flush = lambda: entered.append(threading.current_thread()) or answered.wait(30)
    monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", provider)
    for _ in range(3):
        otel.flush(0.05)
    (thread,) = wait_until(lambda: entered)
    assert thread.is_alive()
    answered.set()
    thread.join()


WITH_BOTH = """
import os, sentry_sdk
from tests.support.turns import call, one
from tests.telemetry.traced import fleet, tracer
sentry_sdk.init(dsn=os.environ["OWN_DSN"], traces_sample_rate=1.0, default_integrations=False)
with fleet.embedded() as client, sentry_sdk.start_span(name="agent"), tracer.start_as_current_span("agent"):
    print(one(client, call("in_a_thread")).trace_id)
"""


def test_an_orchestrator_with_both_libraries_gets_a_whole_trace_in_each(collector, sentry, tmp_path):
    variables = environment(FLEET="both", COLLECTOR=collector.endpoint, OWN_DSN=sentry.dsn)
    done = subprocess.run(
        [sys.executable, "-c", WITH_BOTH], env=variables, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr == ""
    attempt, in_sentry = collector.one("execute_tool in_a_thread"), {span["name"]: span for span in sentry.spans()}
    assert attempt.parent == collector.one("agent").id
    assert in_sentry["execute_tool in_a_thread"]["parent_span_id"] == in_sentry["agent"]["span_id"]
    assert attempt.attributes["toolfleet.trace_id"] == in_sentry["agent"]["trace_id"] == done.stdout.strip()


def test_a_call_at_mcp_continues_the_requests_trace(fleet, tmp_path, tracing, collector):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo", "arguments": {}}}
    with tracing(), Site(fleet, f"sqlite:///{tmp_path}/ledger.db") as site:
        headers = PARENT | {"Accept": "application/json, text/event-stream"}
        site.api(site.issue("u-1", "mcp")).post("/mcp", json=request, headers=headers).raise_for_status()
    served = collector.one("POST /mcp")
    assert (served.parent, collector.one("execute_tool echo").parent) == (SPAN, served.id)
