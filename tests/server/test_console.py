from dataclasses import replace

import pytest

from tests.server.site import call
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.server.console import sessions
from toolfleet_workers.server.console.showing import visible
from toolfleet_workers.server.console.spreadsheet import as_text, chunks


def sign_in(site, headers=None, **form):
    return site.http().post("/login", data={"token": site.approver.secret, **form}, headers=headers)


def test_on_loopback_the_cookie_works_without_tls(site):
    cookie = sign_in(site, {"Origin": site.url}).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and "Secure" not in cookie
    assert site.approver.secret not in cookie


@pytest.mark.parametrize("host", ["fleet.example", "127.0.0.1:8000"], ids=["host kept", "host rewritten"])
def test_behind_tls_the_cookie_is_secure_and_bound_to_its_host(site, host):
    headers = {"Origin": "https://fleet.example", "Sec-Fetch-Site": "same-origin", "Host": host}
    cookie = sign_in(site, headers).headers["set-cookie"]
    assert cookie.startswith("__Host-") and "Secure" in cookie and "Path=/" in cookie and "Domain" not in cookie
    pair = cookie.partition(";")[0]
    assert site.http().get("/", headers={"Host": host, "Cookie": pair}).status_code == 200
    planted = {"Host": "fleet.example", "Cookie": pair.removeprefix("__Host-")}
    assert site.http().get("/", headers=planted).status_code == 303


def test_plain_http_beyond_loopback_opens_no_session(site):
    response = sign_in(site, {"Origin": "http://fleet.example", "Host": "fleet.example"})
    assert response.status_code == 403 and "needs HTTPS" in response.text and "set-cookie" not in response.headers


@pytest.mark.parametrize(
    "headers", [{"Sec-Fetch-Site": "same-site"}, {"Origin": "https://a.example"}, {"Origin": "null"}]
)
def test_a_form_from_another_site_does_nothing(site, headers):
    console, ref = site.console(site.approver.secret), site.ref(call("refund", amount=1))
    assert console.post(f"/calls/{ref}/approve", data={"csrf": console.csrf}, headers=headers).status_code == 403
    assert sign_in(site, headers).status_code == 403
    assert site.state(ref) == "pending_approval"


def test_a_form_needs_its_own_sessions_csrf_value_and_the_api_takes_no_cookie(site):
    console, ref = site.console(site.approver.secret), site.ref(call("refund", amount=2))
    for form in ({}, {"csrf": "é"}, {"csrf": site.console(site.approver.secret).csrf}):
        assert console.post(f"/calls/{ref}/approve", data=form).status_code == 403
    assert console.post(f"/v1/calls/{ref}/approve").status_code == 401
    assert site.state(ref) == "pending_approval"


def test_a_session_works_on_every_replica_until_its_token_is_revoked(site):
    secret, ref = site.issue("leaver", "approve", roles=["finance"]), site.ref(call("refund", amount=3))
    console, other = site.console(secret), site.replica()
    assert console.csrf in console.get(f"{other}/").text
    site.revoke(secret)
    assert [console.get(f"{url}/").status_code for url in (site.url, other)] == [303, 303]
    response = console.post(f"/calls/{ref}/approve", data={"csrf": console.csrf}, follow_redirects=True)
    assert "nothing was decided" in response.text and site.state(ref) == "pending_approval"


def test_a_session_ends_at_sign_out_and_with_time(site, monkeypatch):
    console = site.console(site.approver.secret)
    kept = dict(console.cookies)
    console.post("/logout", data={"csrf": console.csrf})
    assert not console.cookies and site.http(cookies=kept).get("/").status_code == 303
    monkeypatch.setattr(sessions, "SESSION_SECONDS", -1)
    cookie = sign_in(site).headers["set-cookie"].partition(";")[0]
    assert site.http().get("/", headers={"Cookie": cookie}).status_code == 303


def test_signing_in_leads_only_to_this_site(site):
    assert sign_in(site, next="/calls?tool=a").headers["location"] == "/calls?tool=a"
    for elsewhere in ("//a.example", "/\\a.example", "https://a.example", "/a\r\nX: y", "/\t/a.example"):
        assert sign_in(site, next=elsewhere).headers["location"] == "/"


def test_every_kind_of_response_has_the_policy(site):
    for path in ("/", "/login", "/nowhere", "/static/console.css", "/v1/calls"):
        headers = site.http().get(path).headers
        assert "default-src 'none'" in headers["content-security-policy"] and headers["cache-control"] == "no-store"
        assert "frame-ancestors 'none'" in headers["content-security-policy"]


def test_long_arguments_are_decided_only_where_they_are_shown_whole(site):
    memo = "x" * 100_000 + "and the house"
    console, ref = site.console(site.approver.secret), site.ref(call("refund", amount=4, memo=memo, pin="s3cret"))
    inbox, page = console.get("/").text, console.get(f"/calls/{ref}").text
    assert f"/calls/{ref}" in inbox and f"{ref}/approve" not in inbox
    assert memo in page and f"{ref}/approve" in page and "s3cret" not in page


def test_no_decision_is_made_by_its_button_alone(site):
    console, pending = site.console(site.approver.secret), site.ref(call("refund", amount=5))
    unknown = site.ref(call("wire", to="blank"))
    form = {"csrf": console.csrf, "reason": " ", "outcome": "failed"}
    assert console.post(f"/calls/{pending}/approve", data=form).status_code == 422
    assert console.post(f"/calls/{pending}/deny", data=form).status_code == 422
    assert console.post(f"/calls/{unknown}/resolve", data=form).status_code == 422
    assert (site.state(pending), site.state(unknown)) == ("pending_approval", "unknown")


def test_a_decision_that_comes_second_says_who_was_first(site):
    ref = site.ref(call("refund", amount=6))
    site.approver.post(f"/v1/calls/{ref}/deny")
    console = site.console(site.issue("deputy", "approve", roles=["finance"]))
    response = console.post(f"/calls/{ref}/approve", data={"csrf": console.csrf, "read": "true"})
    assert response.status_code == 409 and "it was denied by boss" in response.text


def test_every_kind_of_call_has_a_page_and_a_timeline(site):
    console = site.console(site.approver.secret)
    broken = {"name": "echo", "arguments": '{"a":'}
    turns = [
        site.post(call("echo"), call(""), broken, call("mail_all", count=0), call("wire", to="y"), call("echo", a=1)),
        site.post(call("refund", amount=7), call("echo", held=True)),
        site.post(call("refund", amount=7)),
        site.post(call("refund", amount=8), dry_run=True),
        site.post(call("slow"), wait=0),
    ]
    for turn in turns:
        timeline = console.get(f"/turns/{turn['id']}").text
        for ref in turn["refs"]:
            assert ref in timeline and console.get(f"/calls/{ref}").status_code == 200
    site.bank.open.set()


@pytest.mark.parametrize("query", ["tool=%00", "state=odd", "since=0001-01-01x", "after=%ff"])
def test_a_bad_search_is_an_error_page(site, query):
    response = site.console(site.viewer.secret).get(f"/calls?{query}")
    assert response.status_code in (404, 422) and 'role="alert"' in response.text


def test_without_its_ledger_the_server_is_alive_and_says_so(new_site, tmp_path):
    url = new_site.replica(replace(new_site.backend, database=Database(f"sqlite:///{tmp_path}/gone/ledger.db")))
    page = new_site.console(new_site.viewer.secret).get(f"{url}/")
    assert page.status_code == 503 and "out of reach" in page.text and str(tmp_path) not in page.text
    assert new_site.viewer.get(f"{url}/v1/calls").json()["code"] == "UNAVAILABLE"
    assert new_site.http(url).get("/healthz").status_code == 200


@pytest.mark.parametrize("code", [0, 9, 0xD, 0x7F, 0xA0, 0xAD, 0x61C, 0x200B, 0x202E, 0x2066, 0x3164, 0xFE0F, 0xE0041])
def test_an_invisible_character_is_shown_as_its_code(code):
    assert visible(f"é{chr(code)}<") == f"é<mark>U+{code:04X}</mark>&lt;"


def test_right_to_left_words_do_not_reorder_their_neighbours():
    assert visible("שלם לי 100 200") == "<bdi>שלם לי</bdi> 100 200"


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        *((cell, f"'{cell}") for cell in ("=1+1", "+1", "-1", "@A1", " =1", "007", "1e5", "TRUE", "Mar-1", "\uff1d1")),
        ("a;=1+1", "a;'=1+1"),
        *((cell, cell) for cell in ("", "Marked down", '{"a":"=1"}')),
    ],
)
def test_a_cell_stays_text_in_a_spreadsheet(cell, written):
    assert as_text(cell) == written


def test_a_download_is_written_as_its_rows_are_read():
    rows = iter([(number, "x" * 100) for number in range(5000)])
    next(chunks(["item", "text"], rows))
    assert len(list(rows)) > 4000
