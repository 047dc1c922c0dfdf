"""Values that are made for each call, and cleaned up after it."""

import contextlib
import threading
from typing import Annotated

import fastapi
import pytest
from pydantic import BaseModel

from tests.support.servers import wait_until
from tests.support.turns import call, one, run, statuses, where
from toolfleet_workers import Batch, BatchItem, Context, Deferred, Depends, ToolError


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
def log():
    return []


@pytest.fixture(params=["sync", "async", "context manager"])
def session(request, log):
    """A dependency like a transaction. It fails to open if the metadata says so, and to commit "spoilt"."""

    def session(ctx: Context):
        if ctx.metadata.get("closed"):
            raise KeyError
        try:
            yield (written := [])
        except Exception as error:
            log.append(type(error).__name__)
            return  # which must not hide the handler's exception
        if "spoilt" in written:
            raise ToolError("NOT_COMMITTED", "Nothing changed.")
        log.append(written)

    async def awaiting(ctx: Context):
        with contextlib.contextmanager(session)(ctx) as written:
            yield written

    return {"sync": session, "async": awaiting, "context manager": contextlib.contextmanager(session)}[request.param]


@pytest.mark.parametrize("marker", [Depends, fastapi.Depends])
def test_a_dependency_sees_how_its_handler_ended_and_cannot_change_that(start, fleet, session, log, marker):
    @fleet.tool
    def save(what: str, db: Annotated[list, marker(session)]):
        """Save."""
        db.append(what)
        if error := {"refuse": ToolError("NO", "No."), "crash": KeyError(), "defer": Deferred()}.get(what):
            raise error

    client = start()
    assert list(save.spec().parameters["properties"]) == ["what"]
    results = [one(client, call("save", what=what)) for what in ("a", "refuse", "crash", "defer", "spoilt")]
    assert [result.status for result in results] == ["succeeded", "failed", "unknown", "pending", "unknown"]
    assert one(client, call("save", what="b"), metadata={"closed": True}).status == "failed"
    assert log == [["a"], "ToolError", "KeyError", ["defer"]]


def test_dependencies_nest_are_made_once_share_a_thread_and_can_be_overridden(fleet, log):
    def connection(ctx: Context[str]):
        log.append(("open", threading.get_ident()))
        yield ctx.deps
        log.append(("close", threading.get_ident()))

    class Repository:
        def __init__(self, connection: Annotated[str, Depends(connection)], table: str = "orders"):
            self.name = f"{connection}.{table}"

    @fleet.tool(effect="read")
    def get(repository: Annotated[Repository, Depends()], same: str = Depends(connection)):
        """Get."""
        log.append(("use", threading.get_ident()))
        return [repository.name, same]

    with fleet.testing(deps="real") as client:
        assert one(client, call("get")).output == ["real.orders", "real"]
        assert one(client, call("get", same="mine")).code == "INVALID_ARGUMENTS"
    assert ([what for what, _ in log], len({thread for _, thread in log})) == (["open", "use", "close"], 1)
    with fleet.testing(overrides={connection: lambda: "fake"}) as client:
        assert one(client, call("get")).output == ["fake.orders", "fake"]


class Item(BaseModel):
    n: int


def test_hooks_listeners_batches_and_bulk_tools_take_dependencies(start, fleet, session, log):
    Session = Annotated[list, Depends(session)]

    @fleet.tool(batch=Batch(2, 5), resource="{n}")
    def tag(ctx: Context, items: list[BatchItem[Item]], db: Session):
        """Tag."""
        db.append("batch")
        for item in items:
            item.succeed()

    @tag.authorize
    async def allowed(ctx, args, db: Session):
        return db.append("authorize") or True

    @fleet.bulk(tag)
    def tag_all(db: Session):
        """Tag all."""
        db.append("bulk")
        yield [{"n": 1}, {"n": 2}]

    @fleet.on_settled
    def heard(call, deps, db: Session):
        db.append(deps)

    assert one(start(deps="listener"), call("tag_all")).output["succeeded"] == 2
    wait_until(lambda: log == [["bulk"], ["authorize"], ["authorize"], ["batch"], ["listener"]])


def test_a_dependency_that_fails_says_nothing_about_deferred_work(start, fleet):
    tries = []

    def flaky():
        tries.append(1)
        if len(tries) == 1:
            raise ToolError("NO", "No.")

    @fleet.tool
    def ship():
        """Ship."""
        raise Deferred(poll_after=0)

    ship.poll(lambda ctx, args, job, _=Depends(flaky): "done")
    turn = start().submit([call("ship")], **where()).result(30, until="decided")
    assert (statuses(turn), len(tries)) == (["succeeded"], 2)


def test_a_dependency_that_hangs_has_changed_nothing(start, fleet):
    let_go, entered = threading.Event(), []
    fleet.tool(name="pay", description="Pay.", timeout=0.1, retries=0)(
        lambda _=Depends(lambda: let_go.wait()): entered.append(1)
    )
    turn = run(start(hook_timeout_seconds=0.1), call("pay"))
    let_go.set()
    assert (statuses(turn), entered) == (["failed"], [])


@pytest.mark.parametrize(
    ("provider", "told"),
    [
        (lambda user_id: None, "takes 'user_id', which nothing fills"),
        (lambda user=fastapi.Header(): None, "FastAPI to inject"),
        (lambda user=fastapi.Query("x"): None, "which nothing fills"),
        (lambda user=fastapi.Security(str, scopes=["admin"]): None, "OAuth scopes"),
    ],
)
def test_a_dependency_that_needs_a_request_is_refused_at_registration(fleet, provider, told):
    with pytest.raises(ValueError, match=told):
        fleet.tool(name="act", description="Act.")(lambda value=Depends(provider): None)


@pytest.mark.parametrize("place", ["handler", "authorize"])
def test_an_http_refusal_in_a_dependency_is_a_refusal_and_no_crash(start, fleet, caplog, place):
    def guard(ctx: Context):
        if status := ctx.metadata.get("status"):
            raise fastapi.HTTPException(status, {"plan": "free"} if status == 402 else "Not yours.")

    @fleet.tool
    def pay(_=Depends(guard if place == "handler" else lambda: None)):
        """Pay."""
        raise fastapi.HTTPException(403)  # by now it may have changed something

    pay.authorize(lambda ctx, args, _=Depends(guard if place == "authorize" else lambda: None): True)
    client = start(max_repeated_failures=10)
    results = [one(client, call("pay"), metadata={"status": status}) for status in (403, 402, 429)]
    assert [(result.code, result.message, result.next_step) for result in results] == [
        ("FORBIDDEN", "Not yours.", "do_not_retry"),
        ("CHECK_FAILED", '{"plan": "free"}', "ask_user"),
        ("CHECK_FAILED", "Not yours.", "retry_later"),
    ]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert "Not yours" not in one(client, call("pay"), metadata={"status": 500}).message.partition("\n")[0]
    assert one(client, call("pay")).status == "unknown"
