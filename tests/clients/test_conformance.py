"""Every method of the client, with the same expectations over the broker, over HTTP and embedded."""

import asyncio
import contextlib
import multiprocessing
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest

from tests.apps.conformance import build
from tests.clients.front import Front
from tests.support.processes import Deployment
from tests.support.turns import BOSS, COLLEAGUE, USER, call, codes, one, run, statuses, submit, where
from toolfleet_contracts import (
    Actor,
    Call,
    FleetError,
    InvalidRequest,
    NotAllowed,
    NotFound,
    ResultTimeout,
    TurnConflict,
    TurnTooLarge,
)
from toolfleet_producers import AsyncClient
from toolfleet_producers.adapters.link import AdapterClient
from toolfleet_producers.broker import Broker
from toolfleet_producers.encryption import new_key
from toolfleet_workers import Fleet
from toolfleet_workers.ledger import encryption
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.server.access import Backend

KEY = new_key()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, redis_server, postgresql_url):
    """It is encrypted, and only a client over HTTP has no keys."""
    folder = tmp_path_factory.mktemp("deployed")
    with Deployment(
        folder, "tests.apps.conformance:fleet", redis_server.url, postgresql_url, TOOLFLEET_ENCRYPTION_KEYS=KEY
    ) as deployment:
        deployment.worker()
        yield deployment


@pytest.fixture(scope="module", params=["broker", "http", "embedded"])
def way(request, tmp_path_factory):
    """An orchestrator's client and an approver's, a function that makes another of the first, and the tools' folder."""
    if request.param == "embedded":
        folder = tmp_path_factory.mktemp("embedded")
        with build("shop", folder).testing() as client:
            yield SimpleNamespace(client=client, boss=client, another=None, folder=folder)
        return
    deployment = request.getfixturevalue("deployment")
    if request.param == "broker":
        another = partial(deployment.client, encryption_keys=KEY)
        client = another()
        yield SimpleNamespace(client=client, boss=client, another=another, folder=deployment.folder)
        return
    fleet = Fleet(deployment.name)  # as for `toolfleet serve --fleet`, which has none of the tools' code
    settings = fleet.settings(encryption_keys=KEY)
    to_workers = AsyncClient.on(Broker.shared(fleet.name, deployment.broker_url, settings.keyring), settings)
    with (
        contextlib.closing(Database(deployment.database_url)) as database,
        Front(Backend(fleet.registry, settings, database, to_workers)) as front,
    ):
        encryption.use_keys(database, fleet.name, settings.keyring)
        token, boss = front.issue("app", "submit"), front.client(front.issue(BOSS.id, "approve", roles=BOSS.roles))
        yield SimpleNamespace(
            client=front.client(token), boss=boss, another=lambda: front.client(token), folder=deployment.folder
        )
    to_workers.close_now()


@pytest.fixture
def client(way):
    return way.client


def unique():
    return secrets.token_hex(4)


def test_tools_are_those_of_the_actor(client):
    admin = Actor(tenant="acme", id="root", roles={"admin"})
    assert "wipe" not in {spec.name for spec in client.specs(USER)}
    assert [tool["name"] for tool in client.tools(admin, "anthropic", only=["wipe"])] == ["wipe"]


def test_each_call_gets_a_result_and_text_arrives_unchanged(client):
    text = 'a\u2028b\x85c\r\n\ndata: {"id": "x"}\n\n😀' * 500
    turn = run(client, call("echo", text=text), call("wipe"), Call("echo", "{"), call("nothing"))
    assert turn.results[0].output == text
    assert codes(turn) == [None, "TOOL_NOT_AVAILABLE", "INVALID_JSON", "TOOL_NOT_AVAILABLE"]


def test_a_turn_is_replayed_attached_to_and_never_changed(client):
    name = unique()
    first, again = (run(client, call("echo", text="a"), turn=name) for _ in range(2))
    assert (first.replayed, again.replayed, again.results) == (False, True, first.results)
    assert client.attach(actor=USER, conversation="c", turn=name).result(60).results == first.results
    with pytest.raises(TurnConflict) as conflict:
        run(client, call("echo", text="b"), turn=name)
    assert ([each.name for each in conflict.value.calls], conflict.value.results) == (["echo"], first.results)


def test_bad_requests_raise(client):
    ref = one(client, call("echo"), turn=(name := unique())).ref
    with pytest.raises(NotFound):
        client.attach(actor=COLLEAGUE, conversation="c", turn=name)
    with pytest.raises(NotFound):
        client.call(ref, actor=COLLEAGUE)
    with pytest.raises(NotAllowed, match="not a bulk call"):
        client.progress(ref, actor=USER)
    with pytest.raises(InvalidRequest):
        run(client, call("echo"), conversation="")
    with pytest.raises(TurnTooLarge):
        run(client, *[call("echo")] * 1001)


def test_a_timeout_cancels_nothing(way, client):
    handle = submit(client, call("held", gate=(gate := unique())))
    assert handle.peek() is None
    with pytest.raises(ResultTimeout):
        handle.result(0.05)
    (way.folder / gate).touch()
    assert client.call(handle.refs[0], actor=USER, until="ready", timeout=60).result.output == gate
    assert handle.result(60).results == handle.peek().results


def test_cancel(client):
    handle = submit(client, call("held", gate="never"))
    handle.cancel()
    assert statuses(handle.result(60)) == ["cancelled"]


def test_events_come_as_they_happen_and_can_be_resumed(way, client):
    handle, seen = submit(client, call("held", gate=(gate := unique()))), []
    for event in handle.events(timeout=60):
        seen.append(event)
        (way.folder / gate).touch()
    assert (seen[-1].kind, seen[-1].result.output) == ("result", gate)
    assert list(handle.events(after=seen[0].id, timeout=60)) == seen[1:]


def test_approve_edit_and_deny(way, client):
    handles = [submit(client, call("refund", amount=amount), conversation=unique()) for amount in (1, 2, 3)]
    assert [statuses(handle.result(60)) for handle in handles] == [["pending_approval"]] * 3
    refs = [handle.refs[0] for handle in handles]
    assert [view.ref for view in way.boss.approvals(BOSS)] == refs
    with pytest.raises(NotAllowed, match="finance"):
        way.boss.approve(refs[0], approver=Actor(tenant="acme", id=BOSS.id))
    assert way.boss.approve(refs[0], approver=BOSS).approver == BOSS.id
    way.boss.approve(refs[1], approver=BOSS, arguments={"amount": 20})
    way.boss.deny(refs[2], approver=BOSS, reason="Too late.")
    results = [handle.result(60, "decided").results[0] for handle in handles]
    assert [(result.output, result.code) for result in results] == [(1, None), (20, None), (None, "APPROVAL_DENIED")]


def test_the_orchestrator_passes_on_its_actors_answer(client):
    yes, no = (submit(client, call("close_account", name=unique())) for _ in range(2))
    with pytest.raises(NotFound):
        client.confirm(yes.refs[0], actor=COLLEAGUE)
    client.confirm(yes.refs[0], actor=USER)
    client.decline(no.refs[0], actor=USER, reason="No.")
    assert [statuses(handle.result(60, "decided")) for handle in (yes, no)] == [["succeeded"], ["rejected"]]


def test_resolve(way, client):
    handle = submit(client, call("wire", to=unique()), conversation=unique())
    assert statuses(handle.result(60)) == ["unknown"]
    way.boss.resolve(handle.refs[0], approver=BOSS, succeeded=True, output={"sent": True}, note="Seen.")
    assert handle.result(60, "known").results[0].output == {"sent": True}


def test_complete_and_fail(way, client):
    parcels = [unique(), unique()]
    handles = [submit(client, call("ship", parcel=parcel), conversation=parcel) for parcel in parcels]
    assert [statuses(handle.result(60)) for handle in handles] == [["pending"]] * 2
    done, lost = ((way.folder / parcel).read_text() for parcel in parcels)
    assert client.complete(done, {"at": "door"}).result.output == {"at": "door"}
    assert client.fail(lost, "LOST", "It fell off the van.").result.code == "LOST"
    with pytest.raises(NotFound):
        client.complete(f"{done}0")


def test_progress_items_and_retry_failed(way, client):
    (way.folder / "addresses").unlink(missing_ok=True)
    ref = one(client, call("mail_all", count=5), conversation=unique()).ref
    progress = client.progress(ref, actor=USER)
    assert (progress.succeeded, progress.failed) == (4, 1)
    assert [item.index for item in client.items(ref, actor=USER, status="failed")] == [3]
    (way.folder / "addresses").touch()
    (retried,) = client.retry_failed(ref, actor=USER).result(60).results
    assert client.progress(retried.ref, actor=USER).succeeded == 1


def test_a_reply_queue_delivers_each_result(client):
    submit(client, call("echo", text="a"), call("echo", text="b"), reply_queue=(queue := unique()))
    with contextlib.closing(client.results(queue)) as results:
        assert sorted(view.result.output for view in islice(results, 2)) == ["a", "b"]


def test_threads_and_loops_share_a_client(client):
    async def several(prefix):
        turns = [client.aio.run([call("echo", text=f"{prefix}{n}")], **where(turn=unique())) for n in range(10)]
        return [turn.results[0].output for turn in await asyncio.gather(*turns)]

    with ThreadPoolExecutor(6) as pool:
        on_loops = pool.map(lambda prefix: asyncio.run(several(prefix)), "ab")
        blocking = pool.map(lambda text: one(client, call("echo", text=text), turn=unique()).output, "cdef")
        assert list(on_loops) == [[f"{prefix}{n}" for n in range(10)] for prefix in "ab"]
        assert "".join(blocking) == "cdef"


async def test_an_adapter_runs_its_turns(client):
    link = AdapterClient(client, "wait")
    assert "echo" in await link.specs(USER) and await link.find(USER, "c", "never sent") is None
    assert (await link.run([call("echo", text="hi")], None, USER, "c", unique())).results[0].output == "hi"


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_uses_its_parents_client(way, client):
    handle = submit(client, call("echo", text="parent"))

    def child():
        if way.another:
            assert handle.result(30).results[0].output == "parent"
        else:
            with pytest.raises(FleetError, match="before the process forked"):
                handle.result(30)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0 and one(client, call("echo", text="still")).output == "still"


@pytest.mark.parametrize("way", ["broker", "http"], indirect=True)  # an embedded fleet has only one client
async def test_closing_ends_every_wait(way):
    client = way.another().aio
    handle = await client.submit([call("held", gate="never")], **where())
    waiting = asyncio.ensure_future(handle.result())
    await handle.peek()
    await client.close()
    for late in (waiting, handle.peek()):
        with pytest.raises(FleetError, match="closed"):
            await late
