"""Who may do what. The routes come from the application, so a new one is tested as soon as it exists."""

import logging
import re

import pytest
from sqlalchemy import select

from tests.server.site import ACTOR, call, submission
from tests.support.servers import wait_until
from toolfleet_contracts import NotAllowed
from toolfleet_workers.ledger import schema, tokens
from toolfleet_workers.server.api import calls, events, operating, privacy, turns
from toolfleet_workers.server.console import signing_in
from toolfleet_workers.server.console.routes import BEHIND_SIGN_IN
from toolfleet_workers.service.queries import Queries


def routes(*routers, prefix=""):
    return [(method, prefix + route.path) for router in routers for route in router.routes for method in route.methods]


API = routes(turns.router, calls.router, prefix="/v1")
#: An allowed request to one of these stays open, so only the tests of refusals use them.
STREAMS = routes(events.router, prefix="/v1")
OPERATING = routes(operating.router, prefix="/v1")
PRIVACY = routes(privacy.router, prefix="/v1")
CONSOLE = routes(*(module.router for module in BEHIND_SIGN_IN))
FORM = {"reason": "r", "note": "n", "outcome": "failed", "sure": "true"}


@pytest.fixture(scope="module")
def acme(shared_site):
    """A pending, an unknown and a bulk call, in a conversation whose name shows wherever they do."""
    made = [call("refund", amount=1), call("wire", to="x"), call("mail_all", count=2)]
    return [shared_site.ref(each, conversation="acme-private") for each in made]


def ask(client, method, template, ref):
    """A request that would be in order for a token of acme's with the right purpose."""
    path = template.format(ref=ref, id=ref[:32], action="pause", name="api")
    if not path.startswith("/v1"):
        return client.request(method, path, data=FORM | {"csrf": getattr(client, "csrf", "")})
    bodies = {"/v1/turns": submission(call("echo")), "/v1/calls/{ref}/resolve": {"succeeded": False}}
    bodies["/v1/calls/{ref}/confirm"] = {"actor": ACTOR, "confirmed": False}
    bodies |= {each: {} for method, each in OPERATING if method == "POST"}
    query = {"tenant": "acme", "actor": "u-1"} if path == "/v1/tools" else None
    return client.request(method, path, params=query, json=bodies.get(template))


def unchanged(site, acme):
    return [site.state(ref) for ref in acme] == ["pending_approval", "unknown", "succeeded"] and not site.bank.echoed


def test_nothing_is_open_but_health_completions_and_the_sign_in(site, acme):
    documented = site.viewer.get("/v1/openapi.json").json()["paths"]
    assert set(documented) == {path for _, path in API + STREAMS + OPERATING + PRIVACY} | {
        "/healthz",
        "/v1/completions/{token}",
    }
    assert {path for _, path in routes(signing_in.router)} == {"/login"}
    revoked = site.issue("gone", "view")
    site.revoke(revoked)
    for client in (site.http(), site.api("tf_wrong"), site.api(revoked)):
        for method, template in [*API, *STREAMS, *OPERATING, *PRIVACY, ("GET", "/v1/openapi.json")]:
            assert ask(client, method, template, acme[0]).status_code == 401, template
        for method, template in CONSOLE:
            assert ask(client, method, template, acme[0]).headers["location"].startswith("/login"), template
    assert [site.http().get(path).status_code for path in ("/healthz", "/docs", "/openapi.json")] == [200, 404, 404]
    assert unchanged(site, acme)


@pytest.mark.parametrize("purpose", ["submit", "approve", "view"])
def test_another_tenants_token_sees_and_changes_nothing_on_any_route(site, acme, purpose):
    secret = site.issue(f"rival-{purpose}", purpose, ["other"], roles=["finance"])
    api, console = site.api(secret), site.http() if purpose == "submit" else site.console(secret)
    for method, template in API + [route for route in CONSOLE if route[1] != "/logout"]:
        client = api if template.startswith("/v1") else console
        for ref in acme if "{" in template else acme[:1]:
            response = ask(client, method, template, ref)
            assert "acme-private" not in response.text, template
            if "{" in template:
                absent = "f" * 32
                nothing = ask(client, method, template, f"{absent}-0")
                assert response.status_code == nothing.status_code >= 300, template
                assert response.text.replace(ref[:32], absent) == nothing.text, template
    assert [ask(api, *route, acme[0]).status_code for route in API[:2]] == [403, 403]
    if purpose != "submit":
        assert api.get("/v1/calls?tenant=acme").json()["calls"] == []
        assert api.get("/v1/calls", params={"after": acme[0]}).status_code == 404
    assert unchanged(site, acme)


def test_a_token_does_only_what_it_is_for(site, acme):
    submitting = {"/v1/tools", "/v1/turns", "/v1/turns/{id}/cancel", "/v1/calls/{ref}/confirm"}
    deciding = {f"/v1/calls/{{ref}}/{verb}" for verb in ("approve", "deny", "resolve")}
    refused = [
        (site.submitter, deciding | {"/v1/calls", "/v1/approvals"}),
        (site.approver, submitting),
        (site.viewer, submitting | deciding),
    ]
    for client, templates in refused:
        for method, template in (route for route in API if route[1] in templates):
            assert ask(client, method, template, acme["resolve" in template]).status_code == 403, template
        assert {ask(client, *route, acme[0]).status_code for route in OPERATING} == {403}
    console = site.console(site.viewer.secret)
    assert "acme-private" in console.get("/").text and "/approve" not in console.get("/").text
    assert ask(console, "POST", "/calls/{ref}/approve", acme[0]).status_code == 403
    assert site.http().post("/login", data={"token": site.submitter.secret}).status_code == 403
    assert unchanged(site, acme)


@pytest.mark.parametrize(
    ("holder", "roles", "told"), [("u-1", ["finance"], "own call"), ("clerk", ["sales"], "finance")]
)
def test_the_actor_and_those_without_the_role_can_neither_approve_nor_resolve(site, acme, holder, roles, told):
    api = site.api(site.issue(holder, "approve", roles=roles))
    assert api.get("/v1/approvals").json()["calls"] == []
    for verb, ref in (("approve", acme[0]), ("deny", acme[0]), ("resolve", acme[1])):
        response = ask(api, "POST", f"/v1/calls/{{ref}}/{verb}", ref)
        assert response.status_code == 403 and told in response.json()["detail"]
    assert api.post(f"/v1/calls/{acme[0]}/approve", json={"approver": "boss", "roles": ["finance"]}).status_code == 422
    assert unchanged(site, acme)


def test_nobody_holds_tokens_both_to_submit_and_to_approve_for_a_tenant(site):
    for holder, purpose, tenants in (("boss", "submit", None), ("orchestrator", "approve", ["b", "acme"])):
        with pytest.raises(NotAllowed, match="their own calls"):
            site.issue(holder, purpose, tenants)
    assert site.issue("boss", "submit", ["elsewhere"])


@pytest.mark.parametrize("tenants", [None, ["a", "b"]])
def test_a_token_may_cover_several_tenants(site, tenants):
    api = site.api(site.issue("wide", "submit", tenants))
    bodies = [submission(call("echo"), actor=ACTOR | {"tenant": tenant}) for tenant in "abc"]
    assert [api.post("/v1/turns", json=body).status_code for body in bodies] == [200, 200, 403 if tenants else 200]


def test_a_token_expires_and_is_for_one_fleet(site):
    brief = site.api(site.issue("brief", "view", seconds=0.1))
    wait_until(lambda: brief.get("/v1/approvals").status_code == 401)
    with site.database.transaction() as tx:
        _, foreign = tokens.issue(tx, "another-fleet", "x", tokens.Purpose.VIEW, None, by="admin")
    assert site.api(foreign).get("/v1/approvals").status_code == 401


def test_the_ledger_holds_no_secret(site):
    (session,) = site.console(site.approver.secret).cookies.values()
    with site.database.direct() as tx:
        stored = str([tx.run(select(table)).all() for table in (schema.tokens, schema.sessions)])
    assert "boss" in stored and site.approver.secret[-32:] not in stored and session not in stored


def test_logs_hold_nothing_that_a_caller_sent_even_when_the_server_fails(new_site, caplog, monkeypatch):
    def broken(self, turn, call):
        raise RuntimeError(sent)

    sent = "hunter2"
    monkeypatch.setattr(Queries, "with_whole_output", broken)
    monkeypatch.setattr(new_site.backend.settings, "log_exception_text", False)
    caplog.set_level(logging.INFO, "uvicorn")
    caplog.set_level(logging.DEBUG, "toolfleet")
    ref = new_site.ref(call("echo", password=sent))
    new_site.viewer.get(f"/v1/calls?conversation={sent}")
    new_site.http().get(f"/{sent}?token={new_site.viewer.secret}")
    (session,) = new_site.console(new_site.viewer.secret).cookies.values()
    response = new_site.viewer.get(f"/v1/calls/{ref}")
    assert (response.status_code, response.json()["code"]) == (500, "INTERNAL_ERROR")
    assert "RuntimeError" in caplog.text
    assert re.search(rf"search_calls 200 \d+ ms token={new_site.viewer.secret.split('_')[1]}", caplog.text)
    for secret in (sent, session, new_site.viewer.secret[-32:], new_site.submitter.secret[-32:]):
        assert secret not in caplog.text + response.text
