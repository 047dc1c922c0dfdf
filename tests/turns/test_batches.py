import pytest
from pydantic import BaseModel

from tests.support.servers import wait_until
from tests.support.turns import COLLEAGUE, STRANGER, USER, call, codes, run, statuses, submit
from toolfleet_workers import Batch, BatchItem, Context, Limit, Retry, ToolError
from toolfleet_workers.ledger import status, turns


class Tag(BaseModel):
    contact: str


def batched(fleet, answer=lambda ctx, item: item.succeed(item.args.contact), size=3, wait=0.05, **options):
    """Register a batch tool. Return it, and a list of each invocation's key, tenant and contacts."""
    invocations = []

    @fleet.tool(batch=Batch(size, wait), resource="{contact}", **options)
    def tag(ctx: Context, items: list[BatchItem[Tag]]):
        """Tag."""
        invocations.append((ctx.idempotency_key, ctx.actor.tenant, sorted(item.args.contact for item in items)))
        items.reverse()
        for item in items:
            answer(ctx, item)

    return tag, invocations


def tags(contacts):
    return [call("tag", contact=contact) for contact in contacts]


def test_a_batch_fills_across_turns_and_actors_and_never_across_tenants(start, fleet):
    _, invocations = batched(fleet, lambda ctx, item: item.succeed([item.args.contact, item.actor.id]), wait=3600)
    client = start()
    senders = [(USER, "a"), (STRANGER, "xy"), (COLLEAGUE, "bc"), (STRANGER, "z")]
    handles = [submit(client, *tags(contacts), actor=actor) for actor, contacts in senders]
    for (actor, contacts), handle in zip(senders, handles, strict=True):
        assert [result.output for result in handle.result(30).results] == [[c, actor.id] for c in contacts]
    assert sorted(invocation[1:] for invocation in invocations) == [("acme", list("abc")), ("other", list("xyz"))]


def test_a_batch_that_does_not_fill_goes_after_its_wait_and_costs_one_entry(start, fleet):
    _, invocations = batched(fleet, limits=[Limit("api", rate="1/h", burst=3, concurrency=1)])
    assert run(start(), *tags("abcdefg")).outcome == "complete"
    assert [contacts for _, _, contacts in invocations] == [list("abc"), list("def"), ["g"]]


def test_each_call_keeps_its_own_checks_and_its_own_result(start, fleet):
    def answer(ctx, item):
        match item.args.contact:
            case "f":
                item.fail("LOCKED", "Locked.")
            case "r" if len(invocations) == 1:
                item.retry()
            case "u":
                pass
            case _:
                item.succeed()

    tag, invocations = batched(fleet, answer, size=10, key="{contact}")
    tag.authorize(lambda ctx, args: args.contact != "x")
    tag.check(lambda ctx, args: args.contact != "y")
    turn = run(start(), *tags("afruxya"), call("tag"))
    assert codes(turn) == [
        None,
        "LOCKED",
        None,
        "OUTCOME_UNKNOWN",
        "FORBIDDEN",
        "CHECK_FAILED",
        None,
        "INVALID_ARGUMENTS",
    ]
    assert turn.results[6].duplicate
    assert [contacts for _, _, contacts in invocations] == [list("afru"), ["r"]]


@pytest.mark.parametrize(("error", "rest"), [(RuntimeError(), "unknown"), (ToolError("DOWN", "Down."), "failed")])
def test_answers_given_before_a_write_batch_fails_stand(start, fleet, error, rest):
    def answer(ctx, item):
        if item.args.contact != "c":
            raise error
        item.succeed()

    _, invocations = batched(fleet, answer)
    assert (statuses(run(start(), *tags("abc"))), len(invocations)) == ([rest, rest, "succeeded"], 1)


def test_a_batch_in_doubt_is_retried_with_the_same_calls_and_key(start, fleet):
    errors = [RuntimeError(), Retry(after=0.2)]

    def answer(ctx, item):
        if item.args.contact == "a" and errors:
            raise errors.pop(0)
        item.succeed()

    _, invocations = batched(fleet, answer, size=5, effect="idempotent")
    client = start()
    first = submit(client, *tags("ab"))
    wait_until(lambda: invocations)
    first.cancel()
    assert run(client, *tags("xyz")).outcome == first.result(30).outcome == "complete"
    assert [invocation for invocation in invocations if "a" in invocation[2]] == [invocations[0]] * 3
    assert len({key for key, _, _ in invocations}) == 2


def test_a_resource_is_in_a_batch_only_once(start, fleet):
    _, invocations = batched(fleet, wait=0.3)
    client = start()
    handles = [submit(client, *tags("a"), conversation=name) for name in "xy"]
    assert [handle.result(30).outcome for handle in handles] == ["complete"] * 2
    assert [contacts for _, _, contacts in invocations] == [["a"], ["a"]]


@pytest.mark.parametrize("limits", [[], [Limit("api", concurrency=5)]])
@pytest.mark.parametrize("pauses", [(600, 0.01), (0.01, 600)])
def test_the_longest_pause_that_a_batchs_items_ask_for_holds(start, fleet, limits, pauses):
    waits = dict(zip("ab", pauses, strict=True))
    _, invocations = batched(fleet, lambda ctx, item: item.retry(waits[item.args.contact]), size=2, limits=limits)
    client = start()
    handle = submit(client, *tags("ab"))

    def stored():
        with start.embedded.worker.database.direct() as tx:
            turn, _ = turns.load_call(tx, fleet.name, handle.refs[0])
            calls = [turns.load_call(tx, fleet.name, ref)[1] for ref in handle.refs]
            return turn, calls, status.limit_use(tx, fleet.name, "api").paused_for

    wait_until(lambda: all(each.retries for each in stored()[1]))
    turn, calls, paused_for = stored()
    assert all(each.due_at >= turn.created_at + 600 for each in calls)
    assert (len(invocations), paused_for > 300) == (1, bool(limits))
