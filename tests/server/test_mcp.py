"""MCP over HTTP, with the actor fixed by the token."""

import asyncio
import hashlib
import logging
import socket
import sys

import mcp
import pytest
from mcp.client.oauth import BearerAuth
from sqlalchemy import select

from tests.mcp.hosts import ask, ended, start, task_host
from tests.server.site import Site
from tests.server.test_access import API, STREAMS
from tests.server.test_access import ask as ask_api
from tests.support.processes import toolfleet
from tests.support.servers import wait_until
from tests.support.turns import USER, call, one, where
from toolfleet_contracts import InvalidRequest
from toolfleet_workers import Context, Fleet
from toolfleet_workers.ledger import schema

ACCEPT = {"Accept": "application/json, text/event-stream"}
VERSION = "2026-07-28"


def token(site, holder="u-1", roles=("verified",), tenant="acme"):
    return site.issue(holder, "mcp", [tenant], roles=roles)


def post(client, method="tools/list", modern=True, **params):
    headers = dict(ACCEPT)
    if modern:
        headers |= {"MCP-Protocol-Version": VERSION, "Mcp-Method": method, "Mcp-Name": str(params.get("name"))}
        envelope = {"protocolVersion": VERSION, "clientCapabilities": {}}
        params["_meta"] = {f"io.modelcontextprotocol/{k}": v for k, v in envelope.items()} | params.get("_meta", {})
    return client.post("/mcp", headers=headers, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_token_alone_says_who_acts(site, mode):
    meta = {"actor": {"tenant": "other", "id": "boss", "roles": ["verified"]}, "toolfleet/turn": mode}
    async with mcp.Client(f"{site.url}/mcp", auth=BearerAuth(token(site, "guest", ())), mode=mode) as host:
        assert "refund" not in [tool.name for tool in (await host.list_tools()).tools]
        with pytest.raises(mcp.MCPError, match="no tool named 'refund'"):
            await host.call_tool("refund", {"amount": 1}, meta=meta)
    async with mcp.Client(f"{site.url}/mcp", auth=BearerAuth(token(site)), mode=mode) as host:
        result = await host.call_tool("echo", {"n": 1}, meta=meta)
    assert result.structured_content == {"n": 1}
    stored = site.viewer.get(f"/v1/calls/{result.meta['toolfleet/ref']}").json()
    assert stored["actor"] == {"tenant": "acme", "id": "u-1", "roles": ["verified"]}


async def test_a_task_works_on_any_replica_and_only_for_its_actor(site):
    async with task_host(f"{site.url}/mcp", auth=BearerAuth(token(site))) as host:
        task = await start(host, "refund", amount=7)
    assert task["ttlMs"] is None
    replica, ref = f"{site.replica()}/mcp", task["taskId"]
    for secret in (token(site, "u-2"), token(site, tenant="other")):
        async with task_host(replica, auth=BearerAuth(secret)) as host:
            for verb in ("get", "cancel"):
                with pytest.raises(mcp.MCPError, match="no such task"):
                    await ask(host, verb, ref)
    site.approver.post(f"/v1/calls/{ref}/approve").raise_for_status()
    async with task_host(replica, auth=BearerAuth(token(site))) as host:
        assert (await ended(host, ref))["result"]["structuredContent"]["paid"] == "7"


def test_a_fleet_that_mounts_this_one_learns_how_an_approval_ended(site):
    secret, outer = token(site), Fleet("outer")
    outer.mount(lambda: mcp.Client(f"{site.url}/mcp", auth=BearerAuth(secret)), only=["refund"], trust_errors=True)
    with outer.testing() as client:
        for amount, decision, status in [(1, "approve", "succeeded"), (2, "deny", "failed")]:
            started = one(client, call("refund", amount=amount))
            assert started.status == "pending" and "approval" in started.message
            site.approver.post(f"/v1/calls/{client.call(started.ref, actor=USER).job}/{decision}").raise_for_status()
            assert client.call(started.ref, actor=USER, until="decided", timeout=60).state == status
    assert site.bank.paid == [1]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_progress_is_streamed_to_a_host_and_to_a_fleet_that_mounts_this_one(fleet, tmp_path, mode):
    @fleet.tool()
    def work(ctx: Context):
        """Work until the host has heard of it."""
        ctx.progress(1, 2)
        return {"heard": site.bank.open.wait(60)}

    async def hear(done, total, message):
        site.bank.open.set()

    with Site(fleet, f"sqlite:///{tmp_path}/ledger.db") as site:
        async with mcp.Client(f"{site.url}/mcp", auth=BearerAuth(token(site)), mode=mode) as host:
            assert (await host.call_tool("work", progress_callback=hear)).structured_content == {"heard": True}
        site.bank.open.clear()
        secret, outer = token(site), Fleet("outer")
        outer.mount(lambda: mcp.Client(f"{site.url}/mcp", auth=BearerAuth(secret), mode=mode), only=["work"])
        async with outer.testing() as client:
            async for event in (await client.submit([call("work")], **where())).events(timeout=60):
                if event.progress:
                    site.bank.open.set()
        assert event.result.output == {"heard": True}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_host_that_goes_away_cancels_its_call(new_site, mode):
    def states():
        return [found["state"] for found in new_site.viewer.get("/v1/calls").json()["calls"]]

    async with mcp.Client(f"{new_site.url}/mcp", auth=BearerAuth(token(new_site)), mode=mode) as host:
        asking = asyncio.create_task(host.call_tool("slow"))
        await asyncio.to_thread(wait_until, lambda: states() == ["running"])
        asking.cancel()
    wait_until(lambda: states() != ["running"])
    assert states() == ["cancelled"]


def test_only_a_live_mcp_token_opens_it_and_that_opens_nothing_else(site):
    host = site.api(token(site))
    ref = post(host, "tools/call", name="refund", arguments={"amount": 1}).json()["result"]["_meta"]["toolfleet/ref"]
    for method, template in [*API, *STREAMS, ("GET", "/v1/openapi.json")]:
        assert ask_api(host, method, template, ref).status_code == 403, template
    assert site.http().post("/login", data={"token": host.secret}).status_code == 403
    assert [post(other).status_code for other in (site.submitter, site.approver, site.viewer)] == [403] * 3
    assert [host.request(method, "/mcp").status_code for method in ("GET", "DELETE")] == [405] * 2
    site.revoke(host.secret)
    for client in (host, site.http(), site.api("tf_wrong")):
        refused = post(client)
        assert (refused.status_code, refused.json()["code"]) == (401, "UNAUTHENTICATED")
    assert site.state(ref) == "pending_approval"


def test_no_web_page_can_use_it_even_with_a_token(site):
    host = site.api(token(site))
    assert post(host).status_code == 200
    for origin in ("https://shop.example", "null", site.url):
        host.headers["Origin"] = origin
        refused = post(host)
        assert (refused.status_code, "Origin" in refused.json()["detail"]) == (403, True)


def test_an_older_server_cannot_find_a_token_for_mcp(site):
    plain = [hashlib.sha256(secret.encode()).hexdigest() for secret in (site.viewer.secret, token(site))]
    with site.database.direct() as tx:
        found = tx.run(select(schema.tokens.c.purpose).where(schema.tokens.c.digest.in_(plain))).all()
    assert [purpose for (purpose,) in found] == ["view"]


def test_the_token_is_checked_before_the_body_and_the_body_is_bounded(site):
    def status_without_sending_the_body(secret, length):
        with socket.create_connection(("127.0.0.1", int(site.url.rpartition(":")[2])), timeout=60) as connection:
            head = (
                f"POST /mcp HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {secret}\r\nContent-Length: {length}\r\n\r\n"
            )
            connection.sendall(head.encode())
            return int(connection.recv(100).split()[1])

    secret = token(site)
    cases = [("tf_wrong", 10), (site.viewer.secret, 10), (secret, 300_001)]
    assert [status_without_sending_the_body(*case) for case in cases] == [401, 403, 413]
    chunks = iter([b" " * 100_000] * 4)
    assert site.api(secret).post("/mcp", content=chunks, headers=ACCEPT).status_code == 413


@pytest.mark.parametrize("modern", [True, False])
def test_the_log_holds_no_payload(fleet, tmp_path, request, caplog, monkeypatch, modern):
    private = "4111-1111"
    new_site = Site(fleet, f"sqlite:///{tmp_path}/ledger.db", log_exception_text=False).__enter__()
    request.addfinalizer(new_site.__exit__)

    async def broken(actor, **narrowing):
        raise RuntimeError(private)

    caplog.set_level(logging.DEBUG, "toolfleet")
    host = new_site.api(token(new_site))
    assert private in post(host, "tools/call", modern, name="echo", arguments={"a": private}).text
    for params in ({"name": private}, {"name": "echo", "arguments": private}, {"name": [private]}):
        assert '"error"' in post(host, "tools/call", modern, **params).text
    assert '"error"' in post(host, private, modern).text
    headers = ACCEPT | {"Content-Type": "application/json"} | ({"MCP-Protocol-Version": VERSION} if modern else {})
    for body in (private, f'["{private}"]', "[" * 100_000, ""):
        assert host.post("/mcp", content=body, headers=headers).status_code == 400
    monkeypatch.setattr(new_site.backend.client, "specs", broken)
    assert "see its log" in post(host, "tools/list", modern).text
    assert "mcp 200" in caplog.text and "RuntimeError" in caplog.text
    assert private not in caplog.text and host.secret not in caplog.text


def test_without_the_extra_the_server_starts_and_says_what_to_install(new_site, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("toolfleet_workers.mcp")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mcp", None)
    refused = post(new_site.api(token(new_site), new_site.replica()))
    assert refused.status_code == 501 and 'pip install ".[mcp]"' in refused.json()["detail"]


def test_a_token_for_mcp_has_exactly_one_tenant(new_site, tmp_path):
    for tenants in (None, ["a", "b"]):
        with pytest.raises(InvalidRequest, match="exactly one tenant"):
            new_site.issue("u-1", "mcp", tenants)
    (tmp_path / "named.py").write_text(f"from toolfleet_workers import Fleet\nfleet = Fleet({new_site.fleet.name!r})")
    create = ["tokens", "create", "u-9", "--purpose", "mcp", "--app", "named:fleet", "--ledger", "ledger.db"]
    refused = toolfleet(*create, "--all-tenants", cwd=tmp_path)
    assert refused.returncode == 2 and "exactly one --tenant" in refused.stderr
    secret = toolfleet(*create, "--tenant", "acme", "--role", "verified", cwd=tmp_path).stdout.strip()
    assert "refund" in [tool["name"] for tool in post(new_site.api(secret)).json()["result"]["tools"]]
