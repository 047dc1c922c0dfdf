"""Deferred and transactional calls where they meet other features."""

import sys
from typing import Annotated

import pytest
from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, submit
from tests.turns.test_transactional import Base, Transfer, insert, register, rows
from toolfleet_workers import Context, Deferred, Depends, Retry
from toolfleet_workers.execution.attempt import Attempt
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.steps import Step


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
def engine(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db", poolclass=NullPool)
    Base.metadata.create_all(engine)
    return engine


def test_a_receipt_answers_only_for_the_ledger_that_made_it(fleet, engine):
    register(fleet, engine, Session, insert)
    for amount in (1, 2):
        with fleet.testing() as client:
            assert one(client, call("transfer", amount=amount), turn=1).output == f"Moved {amount}."
    assert rows(engine) == [1, 2]


def test_a_failed_flush_that_the_handler_hides_fails_the_call(start, fleet, engine):
    def act(ctx, db, amount):
        insert(ctx, db, amount)
        try:
            db.add(Transfer(amount=None))
            db.flush()
        except IntegrityError:
            pass
        return "Moved."

    register(fleet, engine, Session, act)
    assert (one(start(), call("transfer", amount=1)).status, rows(engine)) == ("failed", [])


@pytest.mark.parametrize("when", ["running", "waiting", "cancelled", "no retry left"])
def test_a_completion_does_not_stand_in_for_a_transaction_that_was_rolled_back(start, fleet, engine, when):
    tokens = []

    def act(ctx, db, amount):
        insert(ctx, db, amount)
        tokens.append(ctx.completion_token)
        if ctx.attempt > 1:
            raise Deferred
        if when in ("running", "no retry left"):
            client.complete(tokens[0], "Paid.")
        raise Retry(after=0 if when == "running" else 0.5)

    register(fleet, engine, Connection, act, retries=int(when != "no retry left"))
    client = start()
    handle = submit(client, call("transfer", amount=1))
    if when in ("waiting", "cancelled"):
        wait_until(lambda: tokens and client.call(handle.refs[0], actor=USER).state != "running")
        client.complete(tokens[0], "Paid.")
    if when == "cancelled":
        handle.cancel()
    (result,) = handle.result(10, until="decided").results
    assert (result.status, result.output) == ("succeeded", "Paid.")
    assert (rows(engine), result.contradicted) == (([], True) if when == "no retry left" else ([1], False))


@pytest.mark.parametrize("committed", [False, True])
def test_with_no_retry_left_the_receipt_says_whether_a_completion_is_the_whole_truth(
    start, fleet, engine, monkeypatch, committed
):
    def act(ctx, db, amount):
        insert(ctx, db, amount)
        client.complete(ctx.completion_token, "Paid.")
        raise Deferred if committed else Retry

    def lose_the_result(attempt, results):
        lost = attempt.for_all(AttemptResult(AttemptOutcome.LOST))
        end(attempt, lost if attempt.claim.step is Step.RUN else results)

    end = Attempt.end
    monkeypatch.setattr(Attempt, "end", lose_the_result)
    register(fleet, engine, Connection, act, retries=0)
    client = start()
    (result,) = submit(client, call("transfer", amount=1)).result(10, until="known").results
    assert (result.status, result.output, result.contradicted) == ("succeeded", "Paid.", not committed)
    assert rows(engine) == [1] * committed


@pytest.mark.parametrize("transactional", [False, True])
def test_middleware_sees_a_deferral_and_a_dependency_commits(start, fleet, engine, transactional):
    seen = []

    def unit_of_work():
        try:
            yield
        except Exception:
            seen.append("rolled back")
            raise
        seen.append("committed")

    def book(work: Annotated[None, Depends(unit_of_work)]):
        raise Deferred("job")

    def book_in(db: Session, work: Annotated[None, Depends(unit_of_work)]):
        raise Deferred("job")

    @fleet.middleware
    async def watch(call, proceed):
        try:
            return await proceed()
        except Exception as error:
            seen.append((type(error), getattr(error, "job", None)))
            raise

    options = {"database": engine} if transactional else {}
    fleet.tool(name="book", description="Book.", **options)(book_in if transactional else book)
    assert one(start(), call("book")).status == "pending"
    assert seen == ["committed", (Deferred, "job")]


def test_those_who_may_only_look_at_a_call_never_see_its_completion_token(start, fleet):
    tokens = []

    @fleet.tool
    def ship(ctx: Context):
        """Ship."""
        tokens.append(ctx.completion_token)
        ctx.request_id = ctx.completion_token
        raise Deferred({"id": 7, "callback": f"https://shop.example/hooks/{ctx.completion_token}"})

    polled = []
    ship.poll(lambda ctx, args, job: polled.append(job))
    client = start()
    view = client.call(one(client, call("ship")).ref, actor=USER)
    assert view.job["id"] == 7 and tokens[0] not in view.model_dump_json()
    assert wait_until(lambda: polled)[0]["callback"].endswith(tokens[0])


def test_a_call_with_a_huge_job_and_no_end_can_still_be_shown(start, fleet):
    @fleet.tool
    def wait():
        """Wait."""
        raise Deferred("x" * 100_000, within=sys.maxsize)

    client = start()
    view = client.call(one(client, call("wait")).ref, actor=USER)
    assert view.pending_until.year > 2100 and view.job and len(view.job_json) < 20_000


def test_a_failure_that_is_contradicted_takes_its_key_back(start, fleet):
    tokens = []

    @fleet.tool(key="{order}")
    def book(ctx: Context, order: str):
        """Book."""
        tokens.append(ctx.completion_token)
        raise Deferred(within=60)

    client = start()
    one(client, call("book", order="a"))
    client.fail(tokens[0], "DECLINED", "No.")
    client.complete(tokens[0], "booked")
    again = one(client, call("book", order="a"))
    assert (again.duplicate, again.contradicted, len(tokens)) == (True, True, 1)
