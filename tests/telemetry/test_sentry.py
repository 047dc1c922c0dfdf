"""The real SDK, against a local receiver. It patches its process for good, so it runs only in children."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import environment
from tests.support.turns import call, one, run
from tests.telemetry.support import APP, sightings

SECRET = "planted-4111111111111111"

PRODUCER = """
import asyncio, json, os, sentry_sdk
from tests.support.turns import call, where
from tests.telemetry.watched import init_sentry
from toolfleet_producers import AsyncClient, Client

init_sentry()
calls = [call("echo", secret=os.environ["SECRET"], seconds=0.05), call("crash", secret=os.environ["SECRET"])]

def sent(span, turn):
    print(json.dumps([span.trace_id, span.span_id, [[r.ref, r.trace_id] for r in turn.results]]))

async def ask(client):
    with sentry_sdk.isolation_scope():
        sentry_sdk.traces.new_trace()
        with sentry_sdk.start_span(name="agent") as span:
            sent(span, await client.run(calls, **where()))

async def main():
    async with AsyncClient(os.environ["FLEET"]) as client:
        await asyncio.gather(*(ask(client) for _ in range(12)))

asyncio.run(main())
with Client(os.environ["FLEET"]) as client, sentry_sdk.start_span(name="agent") as span:
    sent(span, client.run(calls, **where()))
"""

IN_PROCESS = """
import os, sys
from tests.support.turns import call, one
from tests.telemetry.watched import fleet

with getattr(fleet, sys.argv[1])() as client:
    assert one(client, call("crash", secret=os.environ["SECRET"])).status == "failed"
print("sentry_sdk" in sys.modules)
"""

BATCH = """
import asyncio, json, os, sentry_sdk
from pydantic import BaseModel
from tests.support.turns import call, where
from tests.telemetry.watched import init_sentry
from toolfleet_workers import Batch, BatchItem, Context, Fleet

init_sentry()
fleet = Fleet("batches")

class Order(BaseModel):
    n: int

@fleet.tool(effect="read", description="Look up.", batch=Batch(size=3, wait=30))
async def lookup(ctx: Context, items: list[BatchItem[Order]]):
    for item in items:
        item.succeed(len(items))

async def ask(client, n):
    with sentry_sdk.isolation_scope():
        sentry_sdk.traces.new_trace()
        (result,) = (await client.run([call("lookup", n=n)], **where())).results
        assert result.output == 3
        return result.ref, result.trace_id

async def main():
    async with fleet.embedded() as client:
        print(json.dumps(dict(await asyncio.gather(*(ask(client, n) for n in range(3))))))

asyncio.run(main())
"""


def python(script, *arguments, cwd, **variables):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=environment(SECRET=SECRET, **variables), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("init", ["dsn", "import", "lifespan"])
def test_exceptions_and_unknown_outcomes_are_reported_and_refusals_are_not(deploy, sentry, init):
    fleet = deploy(APP, **({"SENTRY_DSN": sentry.dsn} if init == "dsn" else {"OWN_INIT": init, "OWN_DSN": sentry.dsn}))
    worker, client = fleet.worker(), fleet.client()
    results = [one(client, call(tool, secret=SECRET)) for tool in ("crash", "crash", "crash_apart", "charge")]
    run(client, call("decline", secret=SECRET), call("made_up"), call("echo", wrong=SECRET))
    assert worker.terminate() == 0

    events = sentry.events()
    assert [event["fingerprint"][1:] for event in events] == [
        ["crash", "handler", "ValueError"],
        ["crash", "handler", "ValueError"],
        ["crash_apart", "handler", "ZeroDivisionError"],
        ["charge", "handler", "ExceptionGroup"],
        ["charge", "unknown", "TOOL_FAILED"],
    ]
    for event, result in zip(events, [*results, results[-1]], strict=True):
        assert event["tags"].items() >= {"tool": result.tool, "call": result.ref, "tenant": "acme"}.items()
        assert event["contexts"]["trace"]["trace_id"] == result.trace_id
        assert (event.get("release") == "the-application") == (init != "dsn")
    assert events[0]["exception"]["values"][-1]["stacktrace"]["frames"][-1]["function"] == "crash"
    assert not sightings(SECRET, sentry.text())


def test_each_turn_keeps_its_own_trace_from_the_producer_to_its_tools(deploy, sentry):
    fleet = deploy(APP, TOOLFLEET_SENTRY_DSN=sentry.dsn)
    worker = fleet.worker()
    printed = python(PRODUCER, cwd=fleet.folder, OWN_DSN=sentry.dsn, **fleet.variables)
    assert worker.terminate() == 0

    turns, spans = list(map(json.loads, printed.splitlines())), sentry.spans()
    assert len({trace for trace, _, _ in turns}) == 13
    for trace, parent, results in turns:
        assert [trace_id for _, trace_id in results] == [trace, trace]
        children = {span["name"]: span for span in spans if span["trace_id"] == trace and span["span_id"] != parent}
        assert children.keys() == {"admit turn", "execute_tool echo", "execute_tool crash"}
        assert {span["parent_span_id"] for span in children.values()} == {parent}
        echo, crash = children["execute_tool echo"], children["execute_tool crash"]
        assert [echo["toolfleet.call"], crash["toolfleet.call"]] == [ref for ref, _ in results]
        assert (echo["sentry.op"], echo["status"], crash["status"]) == ("gen_ai.execute_tool", "ok", "error")
        (event,) = [event for event in sentry.events() if event["contexts"]["trace"]["trace_id"] == trace]
        assert event["contexts"]["trace"]["span_id"] == crash["span_id"]
    assert not sightings(SECRET, sentry.text())


def test_the_workers_rate_samples_whole_turns_that_come_without_a_decision(deploy, sentry):
    fleet = deploy(APP, SENTRY_DSN=sentry.dsn, TOOLFLEET_SENTRY_TRACES_SAMPLE_RATE=0.5)
    worker, client = fleet.worker(), fleet.client()
    traces = {one(client, call("report")).trace_id for _ in range(40)}
    assert worker.terminate() == 0
    admitted, executed = (
        {span["trace_id"] for span in sentry.spans() if span["name"] == name}
        for name in ("admit turn", "execute_tool report")
    )
    assert set() < admitted == executed < traces


def test_each_call_of_a_batch_has_a_span_in_its_own_trace(tmp_path, sentry):
    traces = json.loads(python(BATCH, cwd=tmp_path, OWN_DSN=sentry.dsn))
    spans = [span for span in sentry.spans() if span["name"] == "execute_tool lookup"]
    assert {span["toolfleet.call"]: span["trace_id"] for span in spans} == traces
    assert len(set(traces.values())) == 3


def test_an_embedded_worker_reports_and_a_testing_one_does_not(tmp_path, sentry):
    python(IN_PROCESS, "testing", cwd=tmp_path, SENTRY_DSN=sentry.dsn, OWN_INIT="import", OWN_DSN=sentry.dsn)
    assert (sentry.events(), sentry.spans()) == ([], [])
    python(IN_PROCESS, "embedded", cwd=tmp_path, SENTRY_DSN=sentry.dsn, TOOLFLEET_SENTRY_EXCEPTION_TEXT="true")
    (event,) = sentry.events()
    assert event["exception"]["values"][-1]["value"] == SECRET + "!"


def test_without_a_dsn_the_sdk_is_not_imported(tmp_path):
    assert python(IN_PROCESS, "embedded", cwd=tmp_path) == "False\n"


def test_a_bad_dsn_is_refused_without_being_shown(deploy):
    refused = deploy(APP).cli("worker", SENTRY_DSN=SECRET)
    assert (refused.returncode, "DSN is not valid" in refused.stderr, SECRET in refused.stderr) == (2, True, False)
