"""Signing in through a provider on loopback, behind nginx with TLS and two replicas."""

import re
from dataclasses import replace

import pytest
from joserfc.jwk import ECKey

from tests.conftest import running
from tests.server.provider import CLIENT, Provider
from tests.server.site import Site, call
from tests.support.nginx import Nginx
from tests.support.servers import wait_until
from toolfleet_contracts import ConfigurationError
from toolfleet_workers import Fleet
from toolfleet_workers.ledger import sessions
from toolfleet_workers.ledger.sessions import Person
from toolfleet_workers.ledger.subjects import Subject, erase_from_small_tables
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.server.console import oidc
from toolfleet_workers.server.console.claims import person_of
from toolfleet_workers.settings import Settings

CLERK = {"toolfleet_purposes": ["approve", "operate"], "toolfleet_tenants": "acme", "toolfleet_roles": ["finance"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    proxy, ledger = Nginx(), f"sqlite:///{tmp_path_factory.mktemp('ledger')}/ledger.db"
    with (
        Provider() as provider,
        Site(Fleet("bank"), ledger, oidc_issuer=provider.url, oidc_console_url=proxy.url, **CLIENT) as site,
    ):
        proxy.replicas += [site.url, site.replica()]
        with running(proxy):
            site.proxy, site.provider = proxy, provider
            yield site


def begin(browser, next="/"):
    """Returns the provider's page."""
    return browser.get("/login/oidc", params={"next": next}).headers["location"]


def answer(site, page, claims=CLERK):
    """Returns where the provider sends the browser back to."""
    site.provider.claims = claims and {"sub": "clerk"} | claims
    return site.http().get(page).headers["location"]


def csrf_of(page):
    return re.search(r'name="csrf" value="(\w+)"', page.text)[1]


def test_one_replica_begins_a_sign_in_and_the_other_ends_it(site):
    browser, ref = site.http(site.proxy.url), site.ref(call("refund", amount=1))
    assert "/login/oidc?next=%2Fcalls" in browser.get(f"/calls/{ref}", follow_redirects=True).text
    page = begin(browser, f"/calls/{ref}")
    response = browser.get(answer(site, page))
    assert response.headers["location"] == f"/calls/{ref}"
    assert list(browser.cookies) == ["__Host-toolfleet-bank"] and "Secure" in response.headers["set-cookie"]
    ended = wait_until(lambda: site.proxy.replicas_of(oidc.CALLBACK))
    assert site.proxy.replicas_of("/login/oidc")[-1] != ended[-1]

    form, origin = {"csrf": csrf_of(browser.get("/calls")), "read": "true"}, {"Origin": site.proxy.url}
    assert browser.post(f"/calls/{ref}/approve", data=form, headers=origin).status_code == 303
    assert site.viewer.get(f"/v1/calls/{ref}").json()["approver"] == "clerk"
    assert "Stop calls" in browser.get("/overview").text
    kept = dict(browser.cookies)
    browser.post("/logout", data=form, headers=origin)
    assert site.http(site.proxy.url, cookies=kept).get("/").status_code == 303


def test_two_tabs_both_sign_in_and_the_first_ones_forms_stay_valid(site):
    browser = site.http(site.proxy.url)
    first, second = (answer(site, begin(browser, next)) for next in ("/calls", "/overview"))
    csrf = csrf_of(browser.get(second, follow_redirects=True))
    page = browser.get(first, follow_redirects=True)
    assert (page.url.path, csrf_of(page)) == ("/calls", csrf)


def test_two_tabs_both_sign_in_with_a_token(site):
    browser, origin = site.http(site.proxy.url, follow_redirects=True), {"Origin": site.proxy.url}
    form = {"token": site.approver.secret}
    pages = [browser.post("/login", data=form | {"next": to}, headers=origin) for to in ("/calls", "/login?next=/")]
    assert [page.url.path for page in pages] == ["/calls", "/"] and csrf_of(pages[0]) == csrf_of(pages[1])
    assert browser.get("/login?next=/calls").url.path == "/calls"
    other = browser.post("/login", data={"token": site.viewer.secret}, headers=origin)
    assert "auditor" in other.text and csrf_of(other) != csrf_of(pages[0])


@pytest.mark.parametrize(
    ("claims", "told"),
    [
        ({"sub": "stranger"}, "toolfleet_purposes"),
        (CLERK | {"sub": "orchestrator"}, "approve your own calls"),
        (None, "did not sign you in (access_denied)"),
    ],
)
def test_someone_who_is_refused_is_told_why_and_gets_no_session(site, claims, told):
    browser = site.http(site.proxy.url)
    response = browser.get(answer(site, begin(browser), claims))
    assert response.status_code == 403 and told in response.text and not browser.cookies


@pytest.mark.parametrize("wrong", [{"nonce": "x"}, {"aud": "x"}, {"iss": "http://localhost"}, {"exp": 1}, {}], ids=str)
def test_an_id_token_that_is_not_for_this_sign_in_or_not_the_providers_is_refused(site, caplog, monkeypatch, wrong):
    if not wrong:
        monkeypatch.setattr(site.provider, "signing_key", ECKey.generate_key("P-256"))
    browser = site.http(site.proxy.url)
    assert browser.get(answer(site, begin(browser), CLERK | wrong)).status_code == 502
    assert "InvalidIDTokenError" in caplog.text and not browser.cookies


def test_an_answer_counts_only_in_the_browser_that_asked_and_after_a_change_of_key_too(site):
    browser, other = site.http(site.proxy.url), site.http(site.proxy.url)
    site.provider.change_key()
    back = answer(site, begin(browser))
    assert other.get(back).status_code == 400 and not other.cookies
    assert browser.get(back).status_code == 303
    assert browser.get(back, follow_redirects=True).url.path == "/"  # as after the back button


def test_abandoned_sign_ins_do_not_pile_up(site):
    browser = site.http(site.proxy.url)
    pages = [begin(browser, "/calls?q=" + "%" * 390) for _ in range(8)]
    assert len(browser.cookies) == 5
    assert browser.get(answer(site, pages[-1])).status_code == 303


def test_a_session_is_for_one_fleet_and_ends_when_its_person_is_erased(site):
    browser = site.http(site.proxy.url)
    browser.get(answer(site, begin(browser)))
    assert site.database.query(sessions.owner_of, "other", browser.cookies["__Host-toolfleet-bank"]) is None
    for subject, status in (
        (Subject("other", "clerk"), 200),
        (Subject("acme", "u-1"), 200),
        (Subject("acme", "clerk"), 303),
    ):
        with site.database.transaction() as tx:
            erase_from_small_tables(tx, "bank", subject)
        assert browser.get("/").status_code == status


def test_tokens_work_while_the_provider_is_down(site):
    with Provider() as stopped:
        settings = site.backend.settings.model_copy(update={"oidc_issuer": stopped.url})
    browser = site.http(site.replica(replace(site.backend, settings=settings)))
    response = browser.get("/login/oidc")
    assert response.status_code == 502 and "could not be reached" in response.text
    assert browser.post("/login", data={"token": site.viewer.secret}, follow_redirects=True).status_code == 200


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"oidc_client_id": None}, "TOOLFLEET_OIDC_CLIENT_ID"),
        ({"oidc_issuer": "http://id.example"}, "ISSUER must start with https"),
        ({"oidc_console_url": "https://fleet.example/console"}, "has no path"),
    ],
)
def test_bad_settings_are_named_at_the_start(change, told):
    good = {"oidc_issuer": "https://id.example", "oidc_client_id": "c", "oidc_console_url": "https://fleet.example"}
    with pytest.raises(ConfigurationError, match=told):
        oidc.client_for(Settings(**good | change))


def test_groups_give_only_what_their_maps_say():
    settings = Settings(
        oidc_purposes_claim="groups",
        oidc_purposes_map={"staff": ["view"], "on-call": ["operate"]},
        oidc_tenants_claim="groups",
        oidc_tenants_map={"staff": ["acme"], "on-call": ["*"]},
        oidc_roles_claim="realm.roles",
    )
    claims = {"sub": "ann", "groups": ["staff", "approve", "*", 7], "realm": {"roles": ["finance", "a\n"]}}
    assert person_of(claims, settings) == Person("ann", ["view"], ["acme"], ["finance"])
    assert person_of({"sub": 7, "groups": "on-call"}, settings) == Person("7", ["operate"], None, [])


def test_a_star_in_a_claim_is_no_more_than_a_tenants_name():
    assert person_of({"sub": "ann", **CLERK, "toolfleet_tenants": ["*"]}, Settings()).tenants == ["*"]


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"email": None}, "no id"),
        ({"email_verified": False}, "not verified"),
        ({"toolfleet_purposes": ["submit", "privacy"]}, "no right"),
        ({"toolfleet_tenants": []}, "no tenant"),
        ({"toolfleet_tenants": {"acme": True}}, "no tenant"),
    ],
)
def test_without_a_claim_there_is_no_access(change, told):
    with pytest.raises(Forbidden, match=told):
        person_of({"email": "a@example.com", "email_verified": True} | CLERK | change, Settings(oidc_id_claim="email"))
