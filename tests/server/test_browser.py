"""The console in Chromium, at the sizes of a desktop and a phone."""

import contextlib
import re
from decimal import Decimal

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.server.office import Office
from tests.server.site import Site, call, program
from toolfleet_contracts import Actor

MARKUP = '</title><img src=x onerror="document.title=1"><script>document.title=1</script>"\'{{7*7}}'
PHONE = {"viewport": {"width": 340, "height": 667}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1280, "height": 720}}
#: Finds what is too small to tap. A link within a sentence is as high as its line, as WCAG allows.
SMALL_TARGETS = """[...document.querySelectorAll("a, button, summary, select, input:not([type=hidden])")]
    .filter(each => each.checkVisibility() && getComputedStyle(each).display !== "inline")
    .filter(each => { const box = (each.closest("label") ?? each).getBoundingClientRect();
                      return Math.min(box.width, box.height) < 43.9 })
    .map(each => each.outerHTML)"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def site(fleet, tmp_path):
    office = Office(fleet)
    with Site(fleet, f"sqlite:///{tmp_path}/ledger.db") as site:
        site.office = office
        yield site


@contextlib.contextmanager
def signed_in(browser, site, **options):
    """A page signed in as the approver. It may not load from elsewhere or break the content security policy."""
    with browser.new_context(base_url=site.url, **options) as context:
        page, complaints, requested = context.new_page(), [], []
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requested.append(request.url))
        page.goto("/")
        page.get_by_label("Token").fill(site.issue("boss", "approve", roles=["finance", "approver"]))
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("heading", name="Approvals")).to_be_visible()
        yield page
    assert complaints == []
    assert all(url.startswith(site.url) for url in requested)


def test_without_script_a_refund_is_paid_once_though_approve_was_pressed_twice(browser, site):
    refs = [site.ref(call("refund", amount=amount)) for amount in (420, 999, 5)]
    with signed_in(browser, site, java_script_enabled=False, **DESKTOP) as page:
        other = page.context.new_page()
        other.goto("/")
        for each in (page, other):
            each.get_by_label("I have read this").first.check()
            each.get_by_role("button", name="Approve").first.dblclick()
            expect(each.locator(f"#call-{refs[0]}")).to_contain_text("Approved by boss")
        site.wait_for(refs[0], "succeeded")
        assert site.bank.paid == [Decimal(420)] and site.state(refs[1]) == "pending_approval"
        for box in page.get_by_label("Select", exact=True).all():
            box.check()
        page.get_by_role("button", name="Review the selected calls").click()
        expect(page.locator(".preview")).to_have_text(["Pay back 999.", "Pay back 5."])
        page.get_by_label("Reason for denying").fill("No receipt.")
        page.get_by_role("button", name="Deny 2").click()
        expect(page.get_by_text("Denied by boss")).to_have_count(2)


def test_on_a_phone_taps_at_one_place_decide_nothing_and_a_decision_keeps_the_place(browser, site):
    """A stray tap lands on a page that has just loaded, so this taps every control of each such page, repeatedly."""
    pending = [site.ref(call("refund", amount=amount)) for amount in range(1, 6)]
    unknown = site.ref(call("wire", to="x"))
    with signed_in(browser, site, **PHONE) as page:
        posted = []
        page.on("request", lambda request: request.method == "POST" and posted.append(request.url))
        for path in ("/unknown", f"/review?ref={pending[0]}", "/"):
            page.goto(path)
            controls = page.locator(".card:has(form[method=post])").first.locator("button, .choice")
            assert controls.count() >= 3
            for control in controls.all():
                control.evaluate("each => each.scrollIntoView({block: 'center'})")
                box = control.bounding_box()
                for _ in range(3):
                    page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
                page.reload()
        assert posted == [] and site.state(unknown) == "unknown"

        card = page.locator(f"#call-{pending[3]}")
        box, approve = card.get_by_label("I have read this"), card.get_by_role("button", name="Approve")
        label = card.locator(".approve label").bounding_box()
        assert approve.bounding_box()["x"] - (label["x"] + label["width"]) >= 48  # more than a finger slips
        box.tap()
        approve.tap()
        expect(card.get_by_role("status")).to_contain_text("Approved by boss")
        expect(card).to_be_in_viewport()
    site.wait_for(pending[3], "succeeded")
    assert site.bank.paid == [Decimal(4)]


def test_a_page_follows_changes_and_keeps_what_is_being_typed(browser, site):
    taken, edited, typed = (site.ref(call("pay", amount=amount, needs=2)) for amount in (1, 2, 3))
    deputy = Actor(tenant="acme", id="deputy", roles={"finance"})
    with signed_in(browser, site, timezone_id="Asia/Tokyo", **DESKTOP) as page:
        page.clock.install()
        page.reload()
        for ref in (edited, typed):
            page.locator(f"#read-{ref}").check()
        page.locator(f"#reason-{typed}").press_sequentially("No rec")
        site.client.deny(taken, approver=deputy)
        site.client.approve(edited, approver=deputy, arguments={"amount": 20})
        site.ref(call("refund", amount=77))
        page.clock.fast_forward(5000)
        expect(page.locator(f"#call-{taken}")).to_contain_text("Denied by deputy")
        expect(page.get_by_text("Pay back 77.")).to_be_visible()
        expect(page.locator(f"#read-{edited}")).not_to_be_checked()
        expect(page.locator(f"#read-{typed}")).to_be_checked()
        page.keyboard.type("eipt.\n")
        expect(page.locator(f"#call-{typed}")).to_contain_text("Denied by boss")
        page.goto(f"/calls/{typed}")
        expect(page.get_by_text("Their reason: No receipt.")).to_be_visible()
        expect(page.locator(".lead time")).to_contain_text("JST")
        page.context.clear_cookies()
        page.clock.fast_forward(15000)
        expect(page.get_by_text("Your session has ended")).to_be_visible()


def test_an_unknown_call_is_resolved_by_keyboard_alone(browser, site):
    ref = site.ref(call("wire", to="x"))
    with signed_in(browser, site, **DESKTOP) as page:
        page.goto("/unknown")
        for key in ["Tab", "Enter", *["Tab"] * 7, "Space", "Tab"]:  # past the navigation, to the first answer
            page.keyboard.press(key)
        page.keyboard.type("It is on the statement.\n")
        expect(page.locator(f"#call-{ref}")).to_contain_text("Resolved by boss. It succeeded.")


def test_every_page_keeps_markup_as_text_fits_its_screen_and_passes_axe(browser, site):
    named = {"actor": {"tenant": "acme", "id": MARKUP, "roles": ["verified"]}, "conversation": MARKUP}
    made = [call("refund", amount=1, memo=f"{MARKUP}\u202e"), call("wire", to=MARKUP), call(MARKUP)]
    made += [call("mail_all", count=5), call("ship", parcel=MARKUP), call("ship", parcel="lost")]
    refs = [site.ref(each, **named) for each in made]
    site.client.complete(site.office.tokens["lost"])
    site.client.fail(site.office.tokens["lost"], "LOST", MARKUP)
    with signed_in(browser, site, **PHONE) as page:
        conversation = page.locator(".asked a").get_attribute("href")
        paths = ["/", "/unknown", "/unknown?show=contradicted", "/pending", "/bulk", "/calls", conversation]
        paths += [f"/review?ref={refs[0]}", f"/turns/{refs[0][:32]}", f"/calls/{refs[2]}", f"/calls/{refs[3]}"]
        paths.append(f"/calls/{site.ref(call('remit', amount=1, to=MARKUP, memo='', pin='1234'), **named)}/edit")
        titles = set()
        for path in paths:
            page.goto(path)
            titles.add(page.title())
            assert MARKUP in page.locator("main").inner_text(), path
            assert page.locator("img, script:not([src])").count() == 0, path
            assert page.evaluate("document.documentElement.scrollWidth") <= 340, path
            assert page.evaluate(SMALL_TARGETS) == [], path
            if re.match(r"/$|/unknown$|/conversations|/calls/", path):  # between them they have every colour and field
                page.emulate_media(color_scheme="dark" if len(titles) % 2 else "light")
                found = Axe().run(page).response["violations"]
                assert [(each["id"], each["nodes"][0]["html"]) for each in found] == [], path
        assert len(titles) == len(paths)
        page.goto("/")
        assert page.locator(f"#call-{refs[0]} dd").last.inner_text() == f"{MARKUP}U+202E"


def test_on_a_phone_an_operator_reads_the_overview_and_pauses_a_tool_by_keyboard(browser, site):
    site.post(call("echo"), call("wire", to="x"), call(MARKUP), call("mail_all", count=5))
    with browser.new_context(base_url=site.url, color_scheme="dark", **PHONE) as context:
        page = context.new_page()
        page.goto("/")
        page.get_by_label("Token").fill(site.issue("on-call", "operate", None))
        page.keyboard.press("Enter")
        page.locator("#stop-tool").select_option("mail")
        page.get_by_role("button", name="Review").press("Enter")
        page.get_by_label("I mean to do this").press("Space")
        page.get_by_role("button", name="Pause calls").press("Enter")
        expect(page.get_by_text("Paused: mail for every tenant")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        assert (page.evaluate(SMALL_TARGETS), Axe().run(page).response["violations"]) == ([], [])
