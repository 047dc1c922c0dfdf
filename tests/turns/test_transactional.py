"""Tools that change the application's own database, exactly once."""

import asyncio
import threading

import psycopg
import pytest
from pydantic import SecretStr
from sqlalchemy import Connection, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from sqlalchemy.pool import NullPool

from tests.chaos.proxy import Proxy
from tests.support.processes import ROOT
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, run, statuses, submit, where
from toolfleet_workers import Batch, Context, Deferred, Retry, ToolError
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.operations import Settle
from toolfleet_workers.transactional import receipts

INSERT = text("INSERT INTO transfers (amount) VALUES (:amount)")


class Base(DeclarativeBase):
    pass


class Transfer(Base):
    __tablename__ = "transfers"
    id: Mapped[int] = mapped_column(primary_key=True)
    amount: Mapped[int]


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def engine(request, tmp_path):
    """The application's database."""
    url = make_url(f"sqlite:///{tmp_path}/shop.db")
    if request.param == "postgresql":
        url = make_url(request.getfixturevalue("postgresql_server").new_database()).set(drivername="postgresql+psycopg")
    engine = create_engine(url, poolclass=NullPool)
    Base.metadata.create_all(engine)
    return engine


def rows(engine, query="SELECT amount FROM transfers ORDER BY amount"):
    with engine.connect() as connection:
        return list(connection.execute(text(query)).scalars())


def register(fleet, engine, kind, act, **options):
    """Registers `transfer`, whose handler calls `act(ctx, db, amount)` with the sync twin of its `db`."""

    def transfer(ctx: Context, db: kind, amount: int):
        return act(ctx, db, amount)

    async def transfer_async(ctx: Context, db: kind, amount: int):
        return await db.run_sync(lambda twin: act(ctx, twin, amount))

    if is_async := kind in (AsyncSession, AsyncConnection):
        driver = "sqlite+aiosqlite" if engine.name == "sqlite" else engine.url.drivername
        engine = create_async_engine(engine.url.set(drivername=driver), poolclass=NullPool)
    described = {"name": "transfer", "description": "Transfer.", "database": engine, "resource": "{amount}"}
    return fleet.tool(**described | options)(transfer_async if is_async else transfer)


def insert(ctx, db, amount):
    db.execute(INSERT, {"amount": amount})
    return f"Moved {amount}."


@pytest.mark.parametrize("kind", [Session, Connection, AsyncSession, AsyncConnection])
def test_all_of_a_handlers_work_commits_or_none_whatever_it_commits_itself(start, fleet, engine, kind):
    def act(ctx, db, amount):
        insert(ctx, db, amount)
        db.commit()
        insert(ctx, db, -1)
        db.rollback()
        with db.begin():
            insert(ctx, db, amount + 100)
        if isinstance(db, Session):
            db.add(Transfer(amount=amount + 200))
        else:
            insert(ctx, db, amount + 200)
        if error := {2: ToolError("NO_FUNDS", "No funds."), 3: KeyError(), 4: ctx.attempt == 1 and Retry()}.get(amount):
            raise error
        return amount

    tool = register(fleet, engine, kind, act)
    turn = run(start(backoff_seconds=0.01), *(call("transfer", amount=n) for n in (1, 2, 3, 4)))
    assert [result.output or result.code for result in turn.results] == [1, "NO_FUNDS", "TOOL_FAILED", 4]
    assert statuses(turn) == ["succeeded", "failed", "failed", "succeeded"]
    assert rows(engine) == [1, 4, 101, 104, 201, 204]
    assert list(tool.spec().parameters["properties"]) == ["amount"]


def test_an_engine_that_commits_each_statement_still_gets_one_transaction(start, fleet, engine):
    def act(ctx, db, amount):
        insert(ctx, db, amount)
        raise ToolError("NO", "No.")

    register(fleet, create_engine(engine.url, isolation_level="AUTOCOMMIT", poolclass=NullPool), Session, act)
    assert (one(start(), call("transfer", amount=1)).code, rows(engine)) == ("NO", [])


@pytest.mark.parametrize("committed", [True, False])
def test_after_a_lost_commit_the_receipt_says_what_happened(start, fleet, engine, monkeypatch, committed):
    entered, commit = [], engine.dialect.do_commit

    def lose_the_first(connection):
        if len(entered) == 1 and entered[0].pop("lost", None):
            commit(connection) if committed else connection.rollback()
            raise ConnectionError
        commit(connection)

    monkeypatch.setattr(engine.dialect, "do_commit", lose_the_first)
    register(fleet, engine, Session, lambda *args: entered.append({"lost": True}) or insert(*args))
    assert one(start(backoff_seconds=0.01), call("transfer", amount=1)).output == "Moved 1."
    assert (rows(engine), len(entered)) == ([1], 1 if committed else 2)


@pytest.mark.parametrize("retries", [0, 5])
def test_a_result_that_never_reached_the_ledger_comes_from_the_receipt(start, fleet, engine, monkeypatch, retries):
    entered, apply = [], Settle.apply

    def lose_the_first(settle, transaction):
        if (settle.claim.step, settle.claim.calls[0].attempt) == ("run", 1):
            settle.results = [(settle.claim.calls[0], AttemptResult(AttemptOutcome.LOST))]
        apply(settle, transaction)

    monkeypatch.setattr(Settle, "apply", lose_the_first)
    register(fleet, engine, Connection, lambda *args: entered.append(1) or insert(*args), retries=retries)
    assert one(start(), call("transfer", amount=1)).output == "Moved 1."
    assert (rows(engine), entered) == ([1], [1])


def test_an_attempt_that_wakes_after_its_call_has_failed_cannot_commit(start, fleet, engine, monkeypatch):
    paused, wake, add = [], threading.Event(), receipts.add

    def pause_the_first(sql, *args):
        if not paused:
            paused.append(True)
            wake.wait(30)
        return add(sql, *args)

    monkeypatch.setattr(receipts, "add", pause_the_first)
    monkeypatch.setattr(receipts, "bound_waits", lambda *_: None)
    monkeypatch.setattr("toolfleet_workers.execution.attempt.Attempt.may_go_on", lambda _: True)
    register(fleet, engine, Session, insert, timeout=0.5, retries=0)
    result = one(start(), call("transfer", amount=1))
    wake.set()
    wait_until(lambda: not start.embedded.worker.lanes.claims)
    assert (result.status, result.code, rows(engine)) == ("failed", "NOT_APPLIED", [])


def test_an_async_handler_that_times_out_is_rolled_back_and_run_again(start, fleet, engine):
    driver = "sqlite+aiosqlite" if engine.name == "sqlite" else engine.url.drivername

    @fleet.tool(database=create_async_engine(engine.url.set(drivername=driver), poolclass=NullPool), timeout=2)
    async def transfer(ctx: Context, db: AsyncSession):
        """Transfer."""
        await db.execute(INSERT, {"amount": ctx.attempt})
        await db.commit()
        await asyncio.sleep(60 if ctx.attempt == 1 else 0)

    assert (one(start(backoff_seconds=0.01), call("transfer")).ok, rows(engine)) == (True, [2])


def test_a_handler_that_sends_its_own_commit_and_then_fails_is_unknown(start, fleet, engine):
    def act(ctx, db, amount):
        insert(ctx, db, amount)
        db.connection.driver_connection.commit()
        raise ToolError("NO", "No.")

    register(fleet, engine, Connection, act)
    assert (one(start(), call("transfer", amount=1)).status, rows(engine)) == ("unknown", [1])


def test_many_calls_at_once_each_commit_once(start, fleet, engine):
    register(fleet, engine, Session, insert)
    assert run(start(concurrency=20), *(call("transfer", amount=n) for n in range(60))).outcome == "complete"
    assert rows(engine) == list(range(60))


async def test_calls_take_turns_on_a_database_in_memory(fleet):
    engine = create_async_engine("sqlite+aiosqlite://")

    @fleet.tool(database=engine, resource="{amount}")
    async def transfer(db: AsyncSession, amount: int):
        """Transfer."""
        await db.run_sync(lambda twin: Base.metadata.create_all(twin.connection()))
        await db.execute(INSERT, {"amount": amount})
        if amount % 2:
            raise ToolError("ODD", "Odd.")

    async with fleet.testing() as client:
        turn = await client.run([call("transfer", amount=n) for n in range(20)], **where())
    async with engine.connect() as connection:
        stored = sorted(await connection.scalars(text("SELECT amount FROM transfers")))
    await engine.dispose()
    assert (statuses(turn), stored) == (["succeeded", "failed"] * 10, list(range(0, 20, 2)))


def test_a_deferring_handler_commits_and_a_read_does_not(start, fleet, engine):
    def act(ctx, db, amount):
        insert(ctx, db, amount)
        raise Deferred(job=amount, poll_after=0)

    register(fleet, engine, Session, act).poll(lambda ctx, args, job: job)
    register(
        fleet,
        engine,
        Session,
        lambda ctx, db, amount: (insert(ctx, db, amount), db.commit())[0],
        name="peek",
        effect="read",
    )
    turn = submit(start(), call("transfer", amount=1), call("peek", amount=2)).result(30, until="decided")
    assert ([result.output for result in turn.results], rows(engine)) == ([1, "Moved 2."], [1])


def test_receipts_hold_no_secret_and_are_pruned_once_their_turn_has_ended(start, fleet, engine):
    @fleet.tool(database=engine, repeatable=True)
    def pay(db: Session, pin: SecretStr, later: bool):
        """Pay."""
        if later:
            raise Deferred(job=f"job-{pin.get_secret_value()}")
        return {"said": pin.get_secret_value(), "pin": "hush-other"}

    client = start(retention_days=3 / 86400)
    _, pending = (one(client, call("pay", pin="hush-1234", later=later)) for later in (False, True))
    assert "hush-" not in str(rows(engine, "SELECT body FROM toolfleet_receipts"))
    wait_until(lambda: rows(engine, "SELECT substr(ref, 1, 34) FROM toolfleet_receipts") == [pending.ref])
    assert client.call(pending.ref, actor=USER).state == "pending"


def test_a_receipt_loses_its_output_once_its_turn_has_ended(start, fleet, engine):
    @fleet.tool(database=engine, repeatable=True)
    def pay(db: Session, later: bool):
        """Pay."""
        if later:
            raise Deferred(job="job")
        return "personal"

    client = start(retention_days=8 / 86400)
    _, pending = (one(client, call("pay", later=later)) for later in (False, True))
    with_body = "SELECT substr(ref, 1, 34) FROM toolfleet_receipts WHERE body IS NOT NULL"
    wait_until(lambda: rows(engine, with_body) == [pending.ref])
    assert len(rows(engine, "SELECT ref FROM toolfleet_receipts")) == 2


def test_a_user_who_may_not_create_tables_needs_only_the_manuals_ddl(start, fleet, postgresql_server):
    url = make_url(postgresql_server.new_database()).set(drivername="postgresql+psycopg")
    manual = (ROOT / "docs/transactional.md").read_text()
    with create_engine(url, poolclass=NullPool).begin() as owner:
        owner.exec_driver_sql(f"CREATE USER {fleet.name}")
        register(
            fleet, create_engine(url.set(username=fleet.name), poolclass=NullPool), Session, lambda *_: 1, retries=0
        )
    client = start()
    assert "permission denied" in one(client, call("transfer", amount=1)).message
    with create_engine(url, poolclass=NullPool).begin() as owner:
        owner.exec_driver_sql(manual.split("```sql")[1].split("```")[0].replace("shop_user", fleet.name))
    assert one(client, call("transfer", amount=2)).ok
    assert all(statement in manual for statement in receipts.DDL)


def test_a_tool_that_cannot_be_transactional_is_refused_at_registration(fleet):
    engine = create_engine("sqlite://")

    def no_parameter(amount: int):
        """Act."""

    def sound(db: Session):
        """Act."""

    async def awaiting(db: Session):
        """Act."""

    for handler, options, told in [
        (no_parameter, {"database": engine}, "exactly one parameter"),
        (sound, {}, "pass database=engine"),
        (sound, {"database": "sqlite://"}, "not a URL"),
        (sound, {"database": object()}, "takes a SQLAlchemy engine"),
        (awaiting, {"database": engine}, "a sync engine a plain def"),
        (awaiting, {"database": "default"}, "no async transactions"),
        (sound, {"database": engine, "batch": Batch(2)}, "neither batch"),
    ]:
        with pytest.raises(ValueError, match=told):
            fleet.tool(**options)(handler)
    with pytest.raises(ValueError, match="receipts say what happened"):
        fleet.tool(database=engine)(sound).read_back(lambda ctx, args: None)


def test_a_connection_that_goes_silent_does_not_keep_the_calls_resource(start, fleet, postgresql_server):
    with Proxy(postgresql_server.port) as proxy:
        url = make_url(proxy.url(postgresql_server.new_database())).set(drivername="postgresql+psycopg")
        Base.metadata.create_all(engine := create_engine(url, poolclass=NullPool))

        def act(ctx, db, amount):
            if ctx.attempt == 1:
                proxy.go_silent()
            db.execute(INSERT, {"amount": amount})

        register(fleet, engine, Connection, act, resource="{amount}", timeout=0.5)
        assert (one(start(), call("transfer", amount=5)).ok, rows(engine)) == (True, [5])


def test_an_engines_first_connection_going_silent_holds_up_no_later_one(start, fleet, postgresql_server):
    url = make_url(postgresql_server.new_database()).set(drivername="postgresql+psycopg")
    Base.metadata.create_all(create_engine(url, poolclass=NullPool))
    with Proxy(postgresql_server.port) as proxy:
        silences = [proxy.go_silent]

        def connect():
            connection = psycopg.connect(proxy.url(url.set(drivername="postgresql").render_as_string(False)))
            while silences:
                silences.pop()()
            return connection

        engine = create_engine("postgresql+psycopg://", creator=connect, poolclass=NullPool)
        register(
            fleet,
            engine,
            Connection,
            lambda ctx, db, amount: db.execute(INSERT, {"amount": amount}) and None,
            timeout=0.5,
            retries=50,
        )
        assert (one(start(), call("transfer", amount=5)).ok, rows(engine)) == (True, [5])
