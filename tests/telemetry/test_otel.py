"""The spans of an embedded worker, as a collector receives them."""

import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from pydantic import BaseModel
from sqlalchemy import event

from tests.support.processes import environment
from tests.support.turns import BOSS, USER, call, one, run, statuses, submit
from toolfleet_producers.traceparent import TraceParent
from toolfleet_workers import Batch, BatchItem, Context, Deferred, Retry, ToolError
from toolfleet_workers.ledger import state_changes

SECRET = "planted-" + "4111"
TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Item(BaseModel):
    n: int


def giving(**headers):
    return [SimpleNamespace(headers=lambda: headers)]


@pytest.fixture
def ping(fleet):
    fleet.tool(name="ping", description="Ping.", effect="read")(lambda: "pong")
    return call("ping")


def test_each_attempt_is_a_child_of_the_callers_span_and_the_pause_between_is_one_too(
    fleet, database_url, tracing, collector
):
    @fleet.tool(effect="read")
    def flaky(ctx: Context):
        """Work at the second try."""
        if ctx.attempt == 1:
            raise Retry(after=0.05)

    with tracing() as tracer, fleet.testing(database_url=database_url) as client, tracer.start_as_current_span("agent"):
        result = one(client, call("flaky"))

    agent, *spans = collector.spans()
    first, pause, second = [span for span in spans if not span.name.startswith("wait_in_queue")]
    assert [first.name, pause.name, second.name] == ["execute_tool flaky", "wait_to_retry flaky", "execute_tool flaky"]
    assert {(span.trace, span.parent) for span in spans} == {(result.trace_id, agent.id)}
    assert (first.failed, first.attributes["error.type"], second.failed) == (True, "RETRY", False)
    assert pause.ended - pause.began >= 0.049
    assert second.attributes == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "flaky",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": result.call_id,
        "gen_ai.conversation.id": "c",
        "toolfleet.fleet": fleet.name,
        "toolfleet.tenant": "acme",
        "toolfleet.call": result.ref,
        "toolfleet.attempt": 2,
        "toolfleet.outcome": "succeeded",
    }


def test_no_argument_result_or_message_is_exported(fleet, tracing, collector):
    @fleet.tool(effect="read")
    def echo(text: str, how: str):
        """Quote the text."""
        if how == "raise":
            raise ValueError(text) from KeyError(text)
        if how == "refuse":
            raise ToolError("NO_WAY", text)
        return text

    calls = [call("echo", text=SECRET, how=how) for how in ("return", "raise", "refuse")]
    with tracing(), fleet.testing() as client:
        turn = run(client, *calls, call(SECRET), call("echo", **{SECRET: 1}), metadata={"note": SECRET})

    assert SECRET not in collector.text()
    spans = {span.attributes.get("toolfleet.call"): span for span in collector.spans() if "wait" not in span.name}
    spans = [spans[result.ref] for result in turn.results]
    assert [span.attributes.get("error.type") for span in spans] == [result.code for result in turn.results]
    assert [span.name for span in spans[3:]] == ["reject (unregistered)", "reject echo"]
    (raised,) = spans[1].events
    assert raised["exception.type"] == "ValueError" and "in echo" in raised["exception.stacktrace"]
    assert {span.parent for span in spans} == {collector.one("submit turn").id}


def test_a_middleware_can_add_to_the_span(fleet, ping, tracing, collector):
    @fleet.middleware
    async def with_result(call, proceed):
        trace.get_current_span().set_attribute("gen_ai.tool.call.result", output := await proceed())
        return output

    with tracing(), fleet.testing() as client:
        one(client, ping)
    assert collector.one("execute_tool ping").attributes["gen_ai.tool.call.result"] == "pong"


def test_every_kind_of_wait_is_a_span(fleet, database_url, tracing, collector):
    tokens = []

    @fleet.tool(approval=True, key="{n}")
    def ship(ctx: Context, n: int):
        """Start work that ends later."""
        tokens.append(ctx.completion_token)
        raise Deferred

    @fleet.tool
    def wire(n: int):
        """Lose the answer."""
        raise ConnectionError

    with tracing(), fleet.testing(database_url=database_url) as client:
        denied, shipped = (submit(client, call("ship", n=n)) for n in (1, 2))
        client.deny(denied.refs[0], approver=BOSS, reason=SECRET)
        repeat = submit(client, call("ship", n=2))
        client.approve(shipped.refs[0], approver=BOSS)
        while shipped.result().results[0].status != "pending":
            time.sleep(0.01)
        client.complete(tokens[0], SECRET)
        assert statuses(repeat.result(until="decided")) == ["succeeded"]
        wired = submit(client, call("wire", n=1))
        wired.result()
        client.resolve(wired.refs[0], approver=BOSS, succeeded=True)

    def story(handle):
        spans = [span for span in collector.spans() if span.attributes.get("toolfleet.call") == handle.refs[0]]
        return [(span.name, span.attributes.get("error.type")) for span in spans if "queue" not in span.name]

    assert story(denied) == [("wait_for_approval ship", "APPROVAL_DENIED")]
    assert story(shipped) == [
        (f"{name} ship", None) for name in ("wait_for_approval", "execute_tool", "wait_for_completion")
    ]
    assert set(story(repeat)) == {("wait_for_original ship", None)}
    assert story(wired) == [("execute_tool wire", "TOOL_FAILED"), ("wait_for_outcome wire", None)]
    assert SECRET not in collector.text()


def test_a_plain_wait_costs_no_query_and_a_large_turns_trail_is_read_once(fleet, ping, tracing, collector, monkeypatch):
    read, after = [], state_changes.after
    monkeypatch.setattr(state_changes, "after", lambda *args: read.append(found := after(*args)) or found)

    @fleet.tool(effect="read")
    async def flaky(ctx: Context, n: int):
        """Work at the second try."""
        if ctx.attempt == 1:
            raise Retry(after=0.01)

    with tracing(), fleet.testing(concurrency=1) as client:
        run(client, ping, ping, ping)
    assert len(collector.spans("wait_in_queue ping")) >= 2 and read == []

    with tracing(), fleet.testing(concurrency=10) as client:
        run(client, *(call("flaky", n=n) for n in range(100)))
    assert len(collector.spans("wait_to_retry")) == 100
    assert sum(map(len, read)) <= 100 * 5


def test_a_batch_runs_under_one_recorded_span_that_is_linked_with_the_others(fleet, tracing, collector):
    @fleet.tool(batch=Batch(size=3, wait=30))
    def tag(ctx: Context, items: list[BatchItem[Item]]):
        """Tag."""
        with trace.get_tracer("application").start_as_current_span("upstream"):
            for item in items:
                item.fail("LOCKED", "No.") if item.args.n == 2 else item.succeed()

    parents = [TraceParent(f"{n + 1:032x}", SPAN, flags=int(n > 0)) for n in range(3)]
    each_turn = SimpleNamespace(headers=iter(parent.headers() for parent in parents).__next__)
    with tracing(), fleet.testing(trace_propagators=[each_turn]) as client:
        for handle in [submit(client, call("tag", n=n)) for n in range(3)]:
            handle.result()

    lead, other = collector.spans("execute_tool")
    assert [lead.trace, other.trace] == [parent.trace_id for parent in parents[1:]]
    assert (lead.links, other.links, collector.one("upstream").parent) == ([other.id], [lead.id], lead.id)
    assert (lead.failed, other.attributes["error.type"], lead.attributes["toolfleet.batch_size"]) == (
        False,
        "LOCKED",
        3,
    )


def test_a_bulk_calls_items_are_in_its_trace(fleet, tracing, collector):
    @fleet.tool(effect="idempotent")
    def mail(n: int):
        """Mail one."""

    @fleet.bulk(mail)
    def mail_all():
        """Mail all."""
        yield [{"n": n} for n in range(5)]

    with tracing(), fleet.testing(concurrency=2) as client:
        result = one(client, call("mail_all"))
    names = [span.name for span in collector.spans() if span.name != "wait_in_queue mail_all"]
    assert names == ["submit turn", "execute_tool mail_all", *["execute_tool mail"] * 5]
    assert {span.trace for span in collector.spans()} == {result.trace_id}


def test_an_unsampled_parent_gets_no_span_from_the_worker_or_the_handler(fleet, tracing, collector):
    @fleet.tool(effect="read", approval=True)
    def look():
        """Say which trace this is."""
        with trace.get_tracer("application").start_as_current_span("inside") as span:
            return f"{span.get_span_context().trace_id:032x}"

    with tracing(), fleet.testing(trace_propagators=giving(traceparent=f"00-{TRACE}-{SPAN}-00")) as client:
        handle = submit(client, call("look"))
        client.approve(handle.refs[0], approver=BOSS)
        assert handle.result(until="decided").results[0].output == TRACE
    assert collector.spans() == []


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense"}])
def test_turns_without_a_parent_are_sampled_whole_in_the_traces_that_their_results_name(
    fleet, ping, tracing, collector, headers
):
    with tracing(sampler=ParentBasedTraceIdRatio(0.5)), fleet.testing(trace_propagators=giving(**headers)) as client:
        ids = [run(client, ping, ping).results[0].trace_id for _ in range(20)]
    sampled = [each for each in ids if int(each[16:], 16) < 2**63]
    assert sorted(span.trace for span in collector.spans("execute_tool")) == sorted(sampled * 2)


def test_instrumentations_are_off_for_the_ledger_and_on_for_tools(fleet, tracing, tmp_path):
    def is_off():
        return bool(context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY))

    fleet.tool(name="ask", description="Ask.", effect="read")(is_off).authorize(lambda ctx, args: not is_off())
    seen, embedded = [], fleet.embedded(tmp_path / "ledger.db")
    with tracing(), embedded as client:
        event.listen(embedded.worker.database._writer, "checkout", lambda *_: seen.append(is_off()))
        assert one(client, call("ask")).output is False
        assert set(seen) == {True} and not is_off()


def test_embedded_takes_propagators(fleet, ping, tmp_path):
    with fleet.embedded(tmp_path / "ledger.db", trace_propagators=giving(trace_id=TRACE)) as client:
        assert client.run([ping], actor=USER, conversation="c", turn=1).results[0].trace_id == TRACE


UNUSED = """
import sys, threading
{}
from tests.support.turns import call, one
from toolfleet_workers import Fleet
fleet = Fleet("plain")
fleet.tool(name="ping", description="Ping.")(lambda: 1)
with (embedded := fleet.testing()) as client:
    assert one(client, call("ping")).ok
    assert [type(each).__name__ for each in embedded.worker.observers._all] == ["LogObserver"]
    assert "toolfleet-observer" not in [thread.name for thread in threading.enumerate()]
print("toolfleet_workers.telemetry.otel.spans" in sys.modules)
"""


@pytest.mark.parametrize("installed", [False, True])
def test_without_a_provider_nothing_is_imported_or_observed(installed):
    first = "import opentelemetry.trace" if installed else "sys.modules['opentelemetry'] = None"
    variables = environment(OTEL_PYTHON_TRACER_PROVIDER="misspelt")
    done = subprocess.run([sys.executable, "-c", UNUSED.format(first)], env=variables, capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr
    assert done.stderr.count("OTEL_PYTHON_TRACER_PROVIDER names") == installed
