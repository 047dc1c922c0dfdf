"""What a token lets a client do: its purpose, its tenants, the roles that it may claim, and its rate."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest

from tests.clients.conftest import served
from tests.clients.front import Front
from tests.support.processes import toolfleet
from tests.support.servers import wait_until
from tests.support.turns import BOSS, STRANGER, USER, call, one, submit, where
from toolfleet_contracts import Actor, FleetUnavailable, NotAllowed, NotFound, TurnForgotten
from toolfleet_contracts import messages as wire
from toolfleet_contracts.http_messages import Frame, TakeDeliveries
from toolfleet_workers.ledger import controls, migrations, status, token_rates
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.schema import notices

ADMIN = Actor(tenant="acme", id="root", roles={"verified", "admin"})


def http(front, token, method, path, **options):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.request(method, front.url + path, headers=headers, trust_env=False, verify=False, **options)


def post(front, token, *requests):
    """The last frame about each of these requests, which are models or text."""
    texts = [each if isinstance(each, str) else each.model_dump_json() for each in requests]
    body = {"fleet": front.fleet, "messages": [{"id": str(n), "request": text} for n, text in enumerate(texts)]}
    lines = http(front, token, "POST", "/v1/messages", json=body, timeout=60).raise_for_status().text.split("\n")
    frames = {frame.id: frame for frame in (Frame.model_validate_json(x[5:]) for x in lines if x.startswith("data:"))}
    return [frames[str(n)] for n in range(len(texts))]


def waiting_refund(client, **options):
    return one(client, call("refund", amount=5), **{"conversation": where()["turn"]} | options).ref


def decisions(client, ref, approver):
    return [
        lambda: client.approve(ref, approver=approver),
        lambda: client.approve(ref, approver=approver, arguments={"amount": 1}),
        lambda: client.deny(ref, approver=approver),
        lambda: client.resolve(ref, approver=approver, succeeded=True),
    ]


@pytest.mark.parametrize(
    ("holder", "purpose", "tenant", "roles", "complaint"),
    [
        ("app", "submit", "acme", (), "token to approve"),
        ("boss", "view", "acme", BOSS.roles, "token to approve"),
        ("boss", "mcp", "acme", BOSS.roles, "only for /mcp"),
        ("boss", "operate", "acme", (), "only for /v1/operate"),
        ("boss", "privacy", "acme", (), "only for /v1/privacy"),
        ("clerk", "approve", "acme", BOSS.roles, "only as 'clerk'"),
        ("boss", "approve", "acme", ["approver"], "role 'finance'"),
        ("boss", "approve", "other", BOSS.roles, "tenant 'acme'"),
    ],
)
def test_only_the_approvers_own_token_decides(front, holder, purpose, tenant, roles, complaint):
    ref, client = waiting_refund(front.direct), front.client(front.issue(holder, purpose, [tenant], roles=roles))
    for attempt in [*decisions(client, ref, BOSS), lambda: client.approvals(BOSS)]:
        with pytest.raises(NotAllowed, match=complaint):
            attempt()
    assert front.direct.call(ref, actor=USER).state == "pending_approval"


def test_an_approver_reads_but_does_not_act_for_an_actor(front):
    handle = submit(front.direct, call("close_account", name="mine"), conversation="confirming")
    boss, (ref,) = front.client(front.issue("boss", "approve", roles=BOSS.roles)), handle.refs
    attached = boss.attach(actor=USER, conversation=handle.conversation, turn=handle.turn)
    for attempt in (
        attached.cancel,
        lambda: one(boss, call("echo")),
        lambda: boss.confirm(ref, actor=USER),
        lambda: boss.retry_failed(ref, actor=USER),
        lambda: boss.complete("token"),
        lambda: next(boss.results("agents")),
    ):
        with pytest.raises(NotAllowed, match="token to submit"):
            attempt()
    assert boss.call(ref, actor=USER).state == "pending_approval"


def test_another_tenant_is_out_of_reach(front):
    ref = one(front.direct, call("ship", parcel="theirs"), actor=STRANGER).ref
    client = front.client(front.issue("app", "submit"))
    for attempt in (lambda: one(client, call("echo"), actor=STRANGER), lambda: client.call(ref, actor=STRANGER)):
        with pytest.raises(NotAllowed, match="tenant 'other'"):
            attempt()
    for attempt in (
        lambda: client.call(ref, actor=USER),
        lambda: client.complete((front.folder / "theirs").read_text()),
    ):
        with pytest.raises(NotFound):
            attempt()
    assert front.direct.call(ref, actor=STRANGER).state == "pending"


def test_tenants_that_share_a_reply_queues_name_get_and_acknowledge_only_their_own(front):
    def kept():
        with front.backend.database.direct() as tx:
            return {row.id for row in tx.run(notices.select().where(notices.c.tenant_digest.is_not(None)))}

    ours, theirs = (front.issue("app", "submit", [tenant]) for tenant in ("acme", "other"))
    one(front.client(theirs), call("echo", text="theirs"), actor=STRANGER, reply_queue="agents")
    (their_id,) = kept()
    one(front.client(ours), call("echo", text="ours"), reply_queue="agents")
    receipt = wire.Received(id="r", reply_queue="agents", deliveries=[their_id])
    _, taken = post(front, ours, receipt, TakeDeliveries(id="t", reply_queue="agents"))
    (delivery,) = taken.reply.deliveries
    assert (delivery.call.result.output, kept()) == ("ours", {their_id, delivery.id})

    front.direct.advance(20)  # it was not acknowledged, so it comes again
    with contextlib.closing(front.client(front.issue("app", "submit", None)).results("agents")) as results:
        assert [view.result.output for view in islice(results, 2)] == ["theirs", "ours"]
        wait_until(lambda: kept() == {delivery.id})
    assert front.backend.database.query(status.undelivered, front.fleet) == {"kept_result": 1}


def test_an_erased_persons_turn_is_refused_and_their_name_leaves_the_tokens_trail(front):
    person, client = Actor(tenant="acme", id="leaver"), front.client(front.issue("acme", "submit", None))
    front.issue(person.id, "mcp")
    one(client, call("echo"), actor=person, turn="erased")
    whose = {"tenant": "acme", "actor": person.id}
    http(front, front.issue("dpo", "privacy"), "POST", "/v1/privacy/erase", json=whose).raise_for_status()
    with pytest.raises(TurnForgotten):
        one(client, call("echo"), actor=person, turn="erased")
    trail = str(front.backend.database.query(controls.history, front.fleet, 100, True))
    assert "dpo" in trail and person.id not in trail


def test_a_malformed_request_fails_alone(front):
    good = wire.ListTools(id="a", actor=USER)
    frames = post(front, front.issue("app", "submit"), "{", '{"kind": "new", "id": "b"}', good, good)
    assert [frame.reply.failure.error for frame in frames[:2]] == ["InvalidRequest"] * 2
    assert frames[2].reply.tools == frames[3].reply.tools != []


@pytest.mark.parametrize(("bound", "allowed"), [(None, [USER, ADMIN]), (["verified"], [USER]), ([], [])])
def test_a_token_claims_only_its_roles_on_every_route(front, bound, allowed):
    token = front.issue("app", "submit", actor_roles=bound)
    client = front.client(token)
    assert client.specs(Actor(tenant="acme", id="guest"))
    for actor in (USER, ADMIN):
        named = actor.model_dump(mode="json")
        turn = {"actor": named, "conversation": "c", "turn": where()["turn"], "calls": [{"name": "echo"}]}
        answers = [
            http(front, token, "GET", "/v1/tools", params={"tenant": "acme", "actor": "a", "role": named["roles"]}),
            http(front, token, "POST", "/v1/turns", json=turn),
        ]
        assert [answer.status_code for answer in answers] == [200 if actor in allowed else 403] * 2
        with contextlib.nullcontext() if actor in allowed else pytest.raises(NotAllowed, match="may not claim"):
            one(client, call("echo"), actor=actor)


def test_a_token_confirms_no_call_of_a_role_that_it_may_not_claim(front):
    token, bare = front.issue("widget", "submit", actor_roles=["verified"]), Actor(tenant="acme", id=ADMIN.id)
    theirs, ours = (one(front.direct, call("close_account", name=who.id), actor=who).ref for who in (ADMIN, USER))
    with pytest.raises(NotAllowed, match="role 'admin'"):
        front.client(token).confirm(theirs, actor=bare)
    answer = {"actor": bare.model_dump(mode="json"), "confirmed": True}
    assert http(front, token, "POST", f"/v1/calls/{theirs}/confirm", json=answer).status_code == 403
    assert front.direct.call(theirs, actor=ADMIN).state == "pending_approval"
    assert front.client(token).confirm(ours, actor=USER).state != "pending_approval"


def test_a_rate_holds_across_replicas_and_on_every_route(front):
    token = front.issue("auditor", "view", rate="3/h")
    with Front(front.backend) as replica:
        answers = [http(each, token, "GET", "/v1/calls") for each in (front, replica, front, replica)]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 429]
    assert answers[3].json()["code"] == "RATE_LIMITED" and 1100 < int(answers[3].headers["Retry-After"]) <= 1200
    with httpx.Client(base_url=front.url, trust_env=False, verify=False) as browser:
        browser.post("/login", data={"token": token})
        assert browser.get("/").status_code == 429
    host = front.issue("u-1", "mcp", rate="1/h")
    assert [http(front, host, "POST", "/mcp?limit=x").status_code for _ in range(2)] == [422, 429]


def test_each_request_of_a_post_counts(front):
    token = front.issue("app", "submit", rate="2/h")
    frames = post(front, token, *(wire.ListTools(id=name, actor=USER) for name in "abc"))
    assert [(bool(frame.reply), bool(frame.retry_after)) for frame in frames] == [(True, False)] * 2 + [(False, True)]
    with pytest.raises(FleetUnavailable, match="over its rate of 2/h"):
        front.client(token, patience_seconds=0.5).specs(USER)
    assert len(front.paths) == 2


async def test_the_client_waits_for_its_rate(front):
    client = front.client(front.issue("app", "submit", rate="10/s")).aio
    began = asyncio.get_running_loop().time()
    turns = await asyncio.gather(*(client.run([call("echo")], **where()) for _ in range(20)))
    assert {turn.outcome for turn in turns} == {"complete"} and asyncio.get_running_loop().time() - began > 0.9


def test_servers_that_count_at_once_grant_no_more_than_the_rate(fleet, database_url):
    def spend(_):
        with database.transaction(durable=False) as tx:
            return token_rates.spend(tx, fleet.name, "25/d", 2).granted

    with contextlib.closing(Database(database_url)) as database, ThreadPoolExecutor(4) as pool:
        migrations.migrate(database)
        assert sum(pool.map(spend, range(20))) == 25


def test_workers_can_refuse_approvals_over_the_broker_and_take_the_servers(tmp_path):
    with served(tmp_path, refuse_broker_approvals=True) as front:
        direct, token = front.direct, front.issue("boss", "approve", roles=BOSS.roles)
        refs = [waiting_refund(direct) for _ in range(4)]
        for attempt in decisions(direct, refs[0], BOSS):
            with pytest.raises(NotAllowed, match="no approvals over the broker"):
                attempt()
        boss = front.client(token)
        boss.approve(refs[0], approver=BOSS)
        boss.approve(refs[1], approver=BOSS, arguments={"amount": 1})
        http(front, token, "POST", f"/v1/calls/{refs[2]}/approve", json={"arguments": {"amount": 2}})
        http(front, token, "POST", f"/v1/calls/{refs[3]}/approve")
        assert [direct.call(ref, actor=USER, until="decided", timeout=30).result.output for ref in refs] == [5, 1, 2, 5]
        assert boss.resolve(one(direct, call("wire", to="x")).ref, approver=BOSS, succeeded=False).state == "failed"
        direct.confirm(one(direct, call("close_account", name="a"), conversation="own").ref, actor=USER)


def test_a_signature_is_for_one_request_and_a_short_time(front):
    signatures, request = front.backend.approval_signatures, wire.Decide(id="a", actor=BOSS, ref="r", approve=False)
    signatures.sign(request, 1000)
    assert signatures.is_signed(wire.REQUEST.validate_json(request.model_dump_json(exclude_none=True)), 1200)
    assert not signatures.is_signed(request, 1400)
    for change in ({"approve": True}, {"ref": "s"}, {"actor": STRANGER}, {"version": 0}, {"signature": "1000.é"}):
        assert not signatures.is_signed(request.model_copy(update=change), 1000)


def test_giving_and_revoking_are_audited_and_leave_the_controls_alone(tmp_path):
    def tokens(*arguments):
        return toolfleet("tokens", *arguments, "--fleet", "shop", TOOLFLEET_DATABASE_URL=url)

    with contextlib.closing(Database(url := f"sqlite:///{tmp_path}/ledger.db")) as database:
        migrations.migrate(database)
        create = ("create", "app", "--purpose", "submit", "--tenant", "acme")
        assert tokens(*create, "--rate", "fast").returncode == 2
        id = tokens(*create, "--actor-role", "verified", "--rate", "5/s", "--as", "ana").stdout.split("_")[1]
        assert [tokens("revoke", id, "--as", person).returncode for person in ("ben", "cy")] == [0, 0]
        trail = list(map(json.loads, tokens("history", "--json").stdout.splitlines()))
        assert [(each["by"], each["action"]) for each in trail] == [("ben", "revoke_token"), ("ana", "create_token")]
        given = {"token": id, "holder": "app", "tenants": ["acme"], "actor_roles": ["verified"], "rate": "5/s"}
        assert given.items() <= trail[1].items()
        with database.direct() as tx:
            assert tx.run(controls.VERSION, of_fleet="shop").scalar() is None
