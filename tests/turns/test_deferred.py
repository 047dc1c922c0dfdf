"""Calls whose work outlives their handler."""

import threading
import time

import pytest
from pydantic import BaseModel, SecretStr

from tests.support.ledger import dump
from tests.support.servers import wait_until
from tests.support.turns import BOSS, COLLEAGUE, USER, call, codes, one, run, statuses, submit
from toolfleet_contracts import InvalidRequest, NotAllowed, NotFound
from toolfleet_workers import Batch, BatchItem, Context, Deferred, Limit, Retry, ToolError


class Carrier:
    """It books shipments. `then` is what the handler does after booking, before it defers."""

    def __init__(self, fleet):
        self.fleet, self.tokens, self.entered, self.then = fleet, {}, [], lambda ctx: None

    def tool(self, name="ship", **options):
        def ship(ctx: Context, order: str, within: float = 3600, n: int = 0):
            """Ship."""
            self.tokens[order] = ctx.completion_token
            self.entered.append(order)
            if (returned := self.then(ctx)) is not None:
                return returned
            raise Deferred(job={"id": order}, within=within, note="The carrier is booking it.", poll_after=0.05)

        return self.fleet.tool(name=name, **{"resource": "{order}"} | options)(ship)


@pytest.fixture
def carrier(fleet):
    carrier = Carrier(fleet)

    @fleet.tool(resource="{order}")
    def label(order: str):
        """Label."""
        carrier.entered.append(f"label {order}")

    label.undo(lambda ctx, args, output: carrier.entered.append(f"unlabel {args.order}"))
    return carrier


def decided(handle):
    return handle.result(30, until="decided")


def test_a_deferred_call_is_pending_until_it_is_completed(start, fleet, carrier):
    carrier.tool()
    heard = []
    fleet.on_settled(lambda view: heard.append(view.state))
    client = start()
    handle = submit(client, call("ship", order="a"))
    turn = handle.result(30)
    (result,) = turn.results
    assert (turn.outcome, result.status, result.code, result.is_error) == ("pending", "pending", "PENDING", False)
    assert "Do not send it again" in result.text() and "The carrier is booking it." in result.text()
    view = client.call(result.ref, actor=USER)
    assert (view.job, view.pending_until is not None) == ({"id": "a"}, True)
    wait_until(lambda: not start.embedded.worker.lanes.claims)

    assert client.complete(carrier.tokens["a"], {"tracking": "T1"}).state == "succeeded"
    turn = decided(handle)
    assert (turn.outcome, turn.results[0].output, turn.results[0].message) == ("complete", {"tracking": "T1"}, None)
    assert wait_until(lambda: heard) == ["succeeded"]


def test_it_keeps_its_key_and_its_resource_but_no_slot(start, carrier):
    carrier.tool(key="{order}", limits=[Limit("one", concurrency=1)])
    client = start(concurrency=1, duplicate_wait_seconds=0.05)
    first = submit(client, call("ship", order="a"), call("label", order="a"), call("label", order="b"))
    assert statuses(first.result(30)) == ["pending", "pending", "succeeded"]
    again, elsewhere = (
        submit(client, call("ship", order="a")),
        submit(client, call("label", order="a"), actor=COLLEAGUE),
    )
    assert one(client, call("ship", order="c")).status == "pending"
    assert [(r.status, r.duplicate) for r in again.result(30).results] == [("pending", True)]
    time.sleep(0.2)
    assert (statuses(again.peek()), elsewhere.peek(), "label a" in carrier.entered) == (["pending"], None, False)

    client.complete(carrier.tokens["a"], "T1")
    assert [decided(each).outcome for each in (first, again, elsewhere)] == ["complete"] * 3
    assert (decided(again).results[0].output, carrier.entered.count("a")) == ("T1", 1)


def test_it_survives_a_restart_with_its_resource(fleet, carrier, database_url):
    carrier.tool()
    with fleet.testing(database_url=database_url) as client:
        ref = one(client, call("ship", order="a")).ref
    with fleet.testing(database_url=database_url) as client:
        assert one(client, call("label", order="a"), deadline=0.5).code == "DEADLINE_PASSED"
        client.fail(carrier.tokens["a"], "NO_ROUTE", "There is no route.", "ask_user")
        result = client.call(ref, actor=USER).result
        assert (result.status, result.code, result.next_step) == ("failed", "NO_ROUTE", "ask_user")
        assert one(client, call("label", order="a")).ok


def test_a_token_ends_only_its_own_call(start, carrier):
    carrier.tool()
    client = start()
    turn = run(client, call("ship", order="a"), call("ship", order="b"))
    a, b = (result.ref for result in turn.results)
    for forged in (a, carrier.tokens["a"].replace(a, b), carrier.tokens["a"][:-1], "é"):
        with pytest.raises(NotFound):
            client.complete(forged, 1)
    with pytest.raises(InvalidRequest, match="JSON"):
        client.complete(carrier.tokens["a"], object())
    client.complete(carrier.tokens["a"], f"See {carrier.tokens['a']}")
    views = [client.call(ref, actor=USER) for ref in (a, b)]
    assert [view.state for view in views] == ["succeeded", "pending"]
    assert carrier.tokens["a"] not in views[0].result.output


def raising(error):
    def then(ctx):
        raise error

    return then


@pytest.mark.parametrize(
    ("completion", "handler", "expected"),
    [
        ("complete", lambda ctx: None, ("succeeded", "webhook", False)),
        ("complete", raising(ConnectionError), ("succeeded", "webhook", False)),
        ("complete", raising(Retry), ("succeeded", "webhook", False)),
        ("complete", raising(ToolError("NO", "No.")), ("succeeded", "webhook", True)),
        ("fail", lambda ctx: None, ("failed", None, False)),
        ("fail", raising(ConnectionError), ("failed", None, False)),
        ("fail", lambda ctx: "handler", ("succeeded", "handler", True)),
    ],
)
def test_a_completion_may_come_before_the_handler_has_ended(start, carrier, completion, handler, expected):
    def then(ctx):
        token = ctx.completion_token
        view = client.complete(token, "webhook") if completion == "complete" else client.fail(token, "LOST", "Lost.")
        assert view.state == "running"
        return handler(ctx)

    carrier.tool()
    client, carrier.then = start(), then
    result = one(client, call("ship", order="a"))
    assert (result.status, result.output, result.contradicted) == expected
    assert carrier.entered == ["a"]


def test_a_completion_settles_a_call_whose_handler_was_lost(start, carrier):
    carrier.tool()
    client, carrier.then = start(), raising(ConnectionError)
    handle = submit(client, call("ship", order="a"))
    assert statuses(handle.result(30)) == ["unknown"]
    client.complete(carrier.tokens["a"])
    assert handle.result(30, until="known").outcome == "complete"


@pytest.mark.parametrize("first", ["succeeded", "failed"])
def test_a_second_completion_changes_nothing_and_a_contradiction_is_shown(start, fleet, carrier, caplog, first):
    carrier.tool()
    heard = []
    fleet.on_settled(lambda view: heard.append(view.result.contradicted))
    client = start()
    one(client, call("ship", order="a"))
    report = {
        "succeeded": lambda n: client.complete(carrier.tokens["a"], n),
        "failed": lambda n: client.fail(carrier.tokens["a"], f"E{n}", "No."),
    }
    same, (opposite,) = report.pop(first), report.values()
    assert same(1).result == same(2).result
    result = opposite(3).result
    assert (result.status, result.contradicted, "contradicts this result" in result.text()) == (first, True, True)
    wait_until(lambda: True in heard and "needs attention: contradicted" in caplog.text)


def test_past_its_time_a_read_has_failed_and_a_write_is_unknown_and_read_back(start, carrier):
    carrier.tool("export", effect="read")
    carrier.tool(lands_within=0).read_back(lambda ctx, args: args.order == "found" and {"tracking": "T1"})
    client = start()
    orders = [("export", "e"), ("ship", "found"), ("ship", "lost"), ("label", "lost")]
    handle = submit(client, *(call(t, order=o, **({} if t == "label" else {"within": 0.2})) for t, o in orders))
    turn = decided(handle)
    assert codes(turn) == ["TIMEOUT", None, "OUTCOME_UNKNOWN", "BEHIND_UNKNOWN"]
    assert client.complete(carrier.tokens["lost"], "late").result.output == "late"
    late = client.complete(carrier.tokens["e"], "late").result
    assert (late.status, late.contradicted) == ("failed", False)


def test_polls_back_off_under_the_tools_limits_and_only_an_answer_ends_them(start, carrier):
    answers, polls = [Deferred(job="next"), KeyError(), Retry(), None, "T1"], []

    @carrier.tool(limits=[Limit("api", rate="10/s")], fail_on=KeyError, retries=0).poll
    async def booked(ctx, args, job):
        polls.append((time.monotonic(), job))
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    assert decided(submit(start(), call("ship", order="a"))).results[0].output == "T1"
    assert [job for _, job in polls] == [{"id": "a"}, *["next"] * 4]
    assert polls[-1][0] - polls[0][0] > 0.55


def test_a_poll_is_counted_against_a_rate(start, carrier):
    polls = []
    carrier.tool(limits=[Limit("api", rate="1/h", burst=3)]).poll(lambda *_: polls.append(1))
    one(start(), call("ship", order="a"))
    wait_until(lambda: len(polls) == 2)
    time.sleep(0.5)
    assert len(polls) == 2


def test_a_poll_may_fail_the_call_and_cannot_extend_its_time(start, carrier):
    @carrier.tool().poll
    def booked(ctx, args, job):
        raise ToolError("NO_ROUTE", "No route.") if args.order == "a" else Deferred(within=3600)

    turn = decided(submit(start(), call("ship", order="a"), call("ship", order="b", within=0.3)))
    assert codes(turn) == ["NO_ROUTE", "OUTCOME_UNKNOWN"]


def test_work_that_ended_while_no_worker_ran_is_found_by_a_last_poll(fleet, carrier, database_url):
    done = threading.Event()
    carrier.tool().poll(lambda ctx, args, job: "T1" if done.is_set() else None)
    with fleet.testing(database_url=database_url) as client:
        view = client.call(one(client, call("ship", order="a", within=2)).ref, actor=USER)
    done.set()
    wait_until(lambda: time.time() > view.pending_until.timestamp())
    with fleet.testing(database_url=database_url) as client:
        assert client.call(view.ref, actor=USER, until="decided", timeout=30).result.output == "T1"


def test_a_handler_that_defers_after_its_timeout_is_still_polled(start, carrier):
    carrier.tool(timeout=0.1).poll(lambda ctx, args, job: job)
    go_on = threading.Event()
    carrier.then = lambda ctx: go_on.wait() and None
    handle = submit(start(), call("ship", order="a"))
    assert statuses(handle.result(30)) == ["unknown"]
    go_on.set()
    assert handle.result(30, until="known").results[0].output == {"id": "a"}


@pytest.mark.parametrize(
    ("effect", "hook", "status"),
    [
        ("write", lambda *_: True, "cancelled"),
        ("write", lambda *_: None, "pending"),
        ("write", lambda *_: "maybe", "pending"),
        ("write", lambda *_: 1 / 0, "pending"),
        ("write", None, "pending"),
        ("read", lambda *_: False, "cancelled"),
        ("read", None, "cancelled"),
    ],
)
def test_a_cancel_claims_only_what_its_hook_proves(start, carrier, effect, hook, status):
    tool = carrier.tool(effect=effect)
    if hook:
        tool.cancel(hook)
    client = start(backoff_seconds=0.01)
    handle = submit(client, call("ship", order="a"), call("label", order="a"))
    handle.result(30)
    handle.cancel()
    assert statuses(handle.result(30)) == [status, "cancelled"]
    result = client.complete(carrier.tokens["a"], "T1").result
    assert (result.ok, result.contradicted) == (status == "pending", (effect, status) == ("write", "cancelled"))


@pytest.mark.parametrize("succeeds", [True, False])
def test_an_all_or_nothing_turn_shows_no_success_that_may_yet_be_undone(start, carrier, succeeds):
    carrier.tool().undo(lambda *_: None)
    client = start()
    handle = submit(client, call("label", order="b"), call("ship", order="a"), merge="all_or_nothing")
    turn = handle.result(30)
    assert (statuses(turn), "is undone unless" in turn.results[0].message) == (["pending", "pending"], True)
    client.complete(carrier.tokens["a"]) if succeeds else client.fail(carrier.tokens["a"], "NO", "No.")
    turn = decided(handle)
    assert (turn.outcome, turn.results[0].undone) == (("complete", False) if succeeds else ("failed", True))


class Order(BaseModel):
    order: str


def test_the_items_of_a_batch_are_deferred_and_completed_one_by_one(start, fleet):
    tokens = {}

    @fleet.tool(batch=Batch(3, 5), resource="{order}")
    def ship(ctx: Context, items: list[BatchItem[Order]]):
        """Ship."""
        tokens.update({item.args.order: item.completion_token for item in items})
        items[0].succeed("at once")
        items[1].defer(job="own")
        raise Deferred(job="shared")

    ship.poll(lambda ctx, args, job: job if job == "own" else None)
    client = start(backoff_seconds=0.05)
    handle = submit(client, *(call("ship", order=order) for order in "abc"))
    assert statuses(handle.result(30))[2] == "pending"
    client.complete(tokens["c"], "webhook")
    assert [result.output for result in decided(handle).results] == ["at once", "own", "webhook"]


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_bulk_call_is_pending_while_its_items_are(start, fleet, carrier, cancelled):
    (ship := carrier.tool()).cancel(lambda *_: True)

    @fleet.bulk(ship)
    def ship_all(count: int):
        """Ship all."""
        yield [{"order": str(n)} for n in range(count)]

    client = start()
    handle = submit(client, call("ship_all", count=3), call("label", order="x"))
    assert statuses(handle.result(30)) == ["pending", "pending"]
    client.complete(carrier.tokens["0"])
    assert client.progress(handle.refs[0], actor=USER).model_dump(exclude_defaults=True) == {
        "total": 3,
        "succeeded": 1,
        "remaining": 2,
    }
    if cancelled:
        handle.cancel()
    else:
        client.complete(carrier.tokens["1"])
        client.fail(carrier.tokens["2"], "NO", "No.")
    summary, after = decided(handle).results
    counts = [summary.output[name] for name in ("succeeded", "failed", "cancelled")]
    assert (counts, after.status) == (([1, 0, 2], "cancelled") if cancelled else ([2, 1, 0], "succeeded"))
    with pytest.raises(ValueError, match="Give its child the hook"):
        ship_all.poll(lambda ctx, args, job: None)


def test_no_secret_outlives_a_deferred_call(start, fleet, database_url):
    tokens = []

    @fleet.tool
    def pay(ctx: Context, pin: SecretStr):
        """Pay."""
        tokens.append(ctx.completion_token)
        ctx.progress(1, 2, f"Using {pin.get_secret_value()}")
        raise Deferred(job=f"job-{pin.get_secret_value()}", note=f"With {pin.get_secret_value()}, see {tokens[0]}")

    client = start()
    result = one(client, call("pay", pin="hush-1234"))
    shown = client.call(result.ref, actor=USER).model_dump_json()
    assert "hush-" not in shown and tokens[0] not in shown
    client.complete(tokens[0], "Paid with hush-1234")
    client.fail(tokens[0], "hush-1234", "Refused hush-1234")
    assert "hush-" not in dump(database_url)


def test_a_client_resolves_an_unknown_call(start, carrier):
    carrier.tool()
    client, carrier.then = start(), raising(ConnectionError)
    ref = one(client, call("ship", order="a")).ref
    with pytest.raises(NotAllowed, match="own call"):
        client.resolve(ref, approver=USER, succeeded=True)
    for _ in range(2):
        assert client.resolve(ref, approver=BOSS, succeeded=True, output={"n": 1}).result.output == {"n": 1}
    with pytest.raises(NotAllowed, match="boss has already resolved"):
        client.resolve(ref, approver=BOSS, succeeded=False)
