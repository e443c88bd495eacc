"""The dashboard in Chromium: `make test-web`."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from coverage_engine import waive
from tests.helpers.api_client import NORDIC_SCOPE_ID, TOKEN, replay_nordic, run_server, write_fleet_events
from tests.helpers.audit import READINGS_CONTRACT
from tests.helpers.workspace import CONFIG, format_time_offset, make_event

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def open_dashboard(browser, workspace, query_string="", width=1280, **environment):
    """Yield a browser page. On exit, assert that it had no script error, native dialog or request to another host."""
    with (
        run_server(workspace, **environment) as url,
        browser.new_page(viewport={"width": width, "height": 900}) as page,
    ):
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog.message))
        page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
        page.goto(f"{url}/{query_string}")
        yield page
        assert errors == []


def locate_health_badges(page):
    return page.locator(".question .badge")


def test_dashboard_shows_nordic_revisions_as_of_each_time(browser, workspace):
    with open_dashboard(browser, replay_nordic(workspace)) as page:
        expect(locate_health_badges(page)).to_contain_text(["yes", "yes", "unknown", "yes", "yes", "none"])
        page.get_by_label("As known at").fill("2026-03-11T09:09")
        expect(page.locator(".card", has_text="Still open")).to_contain_text("137 of 142")
        expect(locate_health_badges(page)).to_contain_text(["yes", "yes", "unknown", "unknown", "unknown", "none"])
        page.get_by_role("link", name="batch-0311").click()
        expect(page.locator(".statement")).to_have_text("Open, so far: 137 of 142 accepted, 5 unknown.")
        page.reload()  # the URL holds all of the page's state
        missing_subjects = page.locator("td[data-label=Subject]")
        expect(missing_subjects).to_have_text([f"doc-{number}" for number in range(138, 143)])
        page.get_by_label("As known at").fill("2026-03-11T09:25")
        expect(page.locator("del")).to_have_text(["Preliminary: 137 of 142 accepted, 5 unknown."])
        expect(missing_subjects).to_have_text(["doc-140", "doc-141", "doc-142"])
        page.get_by_role("button", name="Back to now").click()
        expect(page.locator(".statement")).to_have_text("Corrected after stable: 141 of 142 accepted, 1 rejected.")
        expect(page.locator("del")).to_have_count(4)
        expect(page.locator(".timeline .guide-label")).to_contain_text(["Deadline 09:10", "Stable 09:30"])
        page.keyboard.press("/")
        page.keyboard.type("138")
        expect(page.get_by_role("listbox")).to_contain_text("doc-138")
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr").first).to_contain_text("09:07:02")
        expect(page.locator("tbody tr").first).to_contain_text("nordic://log/rcpt-138")


def test_scope_page_updates_live_and_grants_and_revokes_waiver(browser, workspace):
    replay_nordic(workspace, until=format_time_offset(15 * 60))
    with open_dashboard(browser, workspace, f"?page=scope&scope={NORDIC_SCOPE_ID}", COVERAGE_TOKEN=TOKEN) as page:
        statement = page.locator(".statement")
        expect(statement).to_contain_text("137 of 142")
        workspace.run_replay(CONFIG / "nordic" / "events.jsonl", until=format_time_offset(32 * 60))
        expect(statement).to_contain_text("141 of 142")
        page.get_by_role("button", name="Waive doc-142").click()
        for label, text in {"Reason": "Sent by post", "Author": "Ada", "Token": TOKEN}.items():
            page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Close").click()
        expect(statement).to_contain_text('granted by Ada ("Sent by post")')
        page.get_by_role("button", name="Revoke waiver 1").click()
        page.get_by_label("Reason").fill("It was not")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Close").click()
        expect(statement).to_contain_text("revocation of a waiver")


def test_scope_page_omits_waivers_of_other_subjects(browser, workspace):
    workspace.write_policy(READINGS_CONTRACT).run_replay(
        [make_event("1", "a", 1), make_event("2", "ab", 1)], final=True
    )
    for subject in ("a", "ab"):
        waive(workspace.ledger, subjects=[subject], reason=f"{subject} is down", author="ops")
    scope = next(
        assessment_id
        for assessment_id, group in workspace.get_assessment_fields("id", "group", current=True)
        if group == "ab"
    )
    with open_dashboard(browser, workspace, f"?page=scope&scope={scope}") as page:
        expect(page.locator(".card", has_text="may bear on it").locator("tbody tr")).to_have_text([re.compile("ab is")])


def test_heatmap_supports_keyboard_navigation_and_zoom(browser, workspace):
    workspace.run_replay(write_fleet_events(workspace), until=format_time_offset(290))
    with open_dashboard(browser, workspace) as page:
        page.get_by_role("application").focus()
        for key in ["ArrowLeft", *["ArrowDown"] * 11]:
            page.keyboard.press(key)
        expect(page.locator(".readout")).to_contain_text("d044 … (4 subjects), 2026-03-11 08:02: 12 of 12 missing")
        page.keyboard.press("Enter")
        expect(page.locator(".heat-names span")).to_have_text(["d044", "d045", "d046", "d047"])
        page.locator(".heat-cells .has-silent").first.click()
        expect(page.locator(".statement")).to_contain_text("0 of 3 slots filled")


@pytest.mark.parametrize("width", [1280, 360])
def test_pages_fit_viewport_and_escape_names(browser, workspace, width):
    name = "<script>alert(1)</script><img src=x onerror=alert(2)>"
    workspace.write_policy('kind = "cadence"\nwindow = "1m"\nevery = "30s"\nallowed_lateness = "0s"')
    workspace.run_replay([make_event("1", name, 1), make_event("2", name, 2, 70)], final=True)
    with open_dashboard(browser, workspace, width=width) as page:

        def open_link_and_check_page(link, title):
            link.first.click()
            expect(page.locator("main[aria-busy=false] h1")).to_have_text(title)
            expect(page.locator("main .error, main script, main img")).to_have_count(0)
            assert page.locator("html").evaluate("root => root.scrollWidth") <= width

        for title in ("Freshness", "Waivers", "Alerts", "Findings"):
            open_link_and_check_page(page.locator("nav").get_by_text(title), title)
        open_link_and_check_page(page.locator("td a"), "Finding: after stable")
        open_link_and_check_page(page.locator("td a"), name)
        open_link_and_check_page(page.locator("nav").get_by_text("Scopes"), "Scopes")
        open_link_and_check_page(page.locator("td a"), name)
        open_link_and_check_page(page.locator(".heading a"), "c")
        open_link_and_check_page(page.locator("nav").get_by_text("Overview"), "test v1")
