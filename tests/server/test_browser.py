from decimal import Decimal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.site import call, program
from toolfleet_workers.server.console.pages import CARDS

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>"\'{{7*7}}'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def page(browser, new_site):
    """A page signed in as the approver. It may not load from elsewhere or break the content security policy."""
    with browser.new_context(base_url=new_site.url) as context:
        page, complaints, requested = context.new_page(), [], []
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("request", lambda request: requested.append(request.url))
        page.goto("/")
        page.get_by_label("Token").fill(new_site.approver.secret)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("Nothing awaits you")).to_be_visible()
        yield page
    assert complaints == []
    assert all(url.startswith(new_site.url) for url in requested)


def test_a_refund_is_paid_once_though_approve_was_pressed_twice(page, new_site):
    first, second = (new_site.ref(call("refund", amount=amount)) for amount in (420, 999))
    pages = [page, page.context.new_page()]
    for each in pages:
        each.goto("/")
        expect(each.get_by_text("Pay back 420.")).to_be_visible()
    for each in pages:
        each.get_by_label("I have read this").first.check()
        each.get_by_role("button", name="Approve").first.dblclick()
        expect(each.get_by_role("status")).to_contain_text("Approved by boss")
        expect(each.get_by_role("button", name="Approve")).to_have_count(0)
    expect(page.locator(".title .badge")).to_have_text("succeeded")
    assert new_site.bank.paid == [Decimal(420)]
    assert (new_site.state(first), new_site.state(second)) == ("succeeded", "pending_approval")
    page.get_by_role("link", name="turn").click()
    expect(page.locator("rect.approval")).to_have_count(1)
    expect(page.locator("rect.running")).to_have_count(1)


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize("size", [(390, 664), (375, 667), (1280, 720)], ids=str)
def test_taps_at_one_place_decide_nothing_wherever_they_land(browser, new_site, size):
    """A stray tap lands on a page that has just loaded, so this taps every control of each such page, repeatedly."""
    pending = [new_site.ref(call("refund", amount=amount)) for amount in range(1, CARDS + 2)]
    unknown = new_site.ref(call("wire", to="x"))
    phone = size[0] < 500
    viewport = {"width": size[0], "height": size[1]}
    with browser.new_context(base_url=new_site.url, viewport=viewport, has_touch=phone, is_mobile=phone) as context:
        page, posted = context.new_page(), []
        page.on("request", lambda request: request.method == "POST" and posted.append(request.url))
        tap = page.touchscreen.tap if phone else page.mouse.click

        def tap_each_control():
            expect(page.locator("main form").first).to_be_visible()
            controls = page.locator(".card:has(form)").first.locator("button, label, input:not([type=hidden])")
            assert controls.count() >= 4
            for control in controls.all():
                page.reload()
                control.scroll_into_view_if_needed()
                place = centre(control)
                for _ in range(3):
                    tap(*place)
            page.reload()

        page.goto("/")
        page.get_by_label("Token").fill(new_site.issue("boss", "approve", roles=["finance", "approver"]))
        page.get_by_role("button", name="Sign in").click()
        tap_each_control()
        for link in ("Newer calls", "refund", "Unknown outcomes", "wire", "Approvals"):
            with page.expect_navigation():
                page.get_by_role("link", name=link).first.click()
            tap_each_control()

        # The checkbox is cleared when its page is left, and a finger that slips between two taps cannot reach the
        # button.
        box, approve = page.get_by_label("I have read this").first, page.get_by_role("button", name="Approve").first
        box.check()
        page.get_by_role("link", name="Bulk").click()
        expect(page.get_by_text("No bulk calls")).to_be_visible()
        page.go_back()
        expect(box).not_to_be_checked()
        label = page.locator(".approve label").first.bounding_box()
        assert approve.bounding_box()["x"] - (label["x"] + label["width"]) >= 48
        assert posted == [f"{new_site.url}/login"]
        assert {new_site.state(ref) for ref in pending} | {new_site.state(unknown)} == {"pending_approval", "unknown"}

        for control in (box, approve):
            control.tap() if phone else control.click()
        expect(page.get_by_role("status")).to_contain_text("Approved by boss")
    new_site.wait_for(pending[0], "succeeded")
    assert new_site.bank.paid == [Decimal(1)]


def test_enter_in_the_reason_denies_and_an_unknown_call_is_resolved(page, new_site):
    pending, unknown = new_site.ref(call("refund", amount=1)), new_site.ref(call("wire", to="x"))
    page.reload()
    page.get_by_label("Reason for denying").fill("No receipt.")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Their reason: No receipt.")).to_be_visible()
    page.get_by_role("link", name="Unknown outcomes").click()
    page.get_by_label("It took effect").check()
    page.get_by_label("How you know").fill("It is on the statement.")
    page.get_by_role("button", name="Resolve").click()
    expect(page.get_by_role("status")).to_contain_text("Resolved by boss")
    assert (new_site.state(pending), new_site.state(unknown)) == ("rejected", "succeeded")


def test_markup_stays_text_and_every_page_fits_a_phone(page, new_site):
    actor = {"tenant": "acme", "id": MARKUP, "roles": ["verified"]}
    made = [call("refund", amount=1, memo=f"{MARKUP}\u202e"), call("wire", to=MARKUP), call("echo", **{MARKUP: MARKUP})]
    made += [call(MARKUP), call("mail_all", count=5)]
    refs = [new_site.ref(each, actor=actor, conversation=MARKUP) for each in made]
    page.set_viewport_size({"width": 340, "height": 700})
    for path in ["/unknown", "/bulk", *(f"/calls/{ref}" for ref in refs), f"/turns/{refs[3][:32]}", "/calls", "/"]:
        page.goto(path)
        assert MARKUP in page.locator("main").inner_text(), path
        assert page.locator("img, script").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, path
    assert page.locator("dd").last.inner_text() == f"{MARKUP}U+202E"
    page.goto("/calls")
    page.get_by_label("Conversation").fill(MARKUP)
    page.get_by_label("Tool").fill("wire")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_label("Conversation")).to_have_value(MARKUP)
