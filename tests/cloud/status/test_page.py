import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from edge_pulse import Publisher, Subscriber
from edge_pulse_cloud.dashboard.address import Address
from edge_pulse_cloud.dashboard.server import Dashboard
from edge_pulse_cloud.status.view import FleetView
from support.reporting import enroll_quickly, report, reports_of, totals_of
from support.waiting import wait_until

NAME = "<b id=x>r&amp;\"'#1"
REASON = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        if os.environ.get("EDGE_PULSE_REQUIRE_TOOLS") == "1":
            pytest.fail("Chromium is required here, and is not on PATH")
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[only_loopback])


@pytest.fixture
def page(browser):
    """Fails if a script fails, the policy blocks something, or a request goes elsewhere."""
    page, errors, requests = browser.new_page(), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    origin = page.url.partition("#")[0]
    page.close()
    assert errors == []
    assert origin.startswith("http://127.0.0.1:")
    assert [url for url in requests if not url.startswith(origin)] == []


def test_a_real_rejection_arrives_live_and_its_markup_stays_text(
    page, fleet, enroll, broker, command
):
    enroll("0 never seen")
    identity = enroll(NAME)
    with (
        Publisher(fleet, broker.url) as publisher,
        Subscriber(identity, broker.url, report_every_s=0.5) as robot,
        Dashboard(FleetView(fleet), Address("127.0.0.1", 0)) as dashboard,
    ):
        page.goto(dashboard.url)
        expect(page.locator("#tiles")).to_contain_text("Nothing is published yet")
        page.locator("#robots").get_by_role("button", name=NAME).click()

        publisher.publish({"w": np.zeros(100, np.float32)})
        good = wait_until(robot.take)
        robot.confirm(good)
        for total_reward in (100, 300):
            robot.report_episode(good, total_reward)
        publisher.publish({"w": np.ones(100, np.float32)})
        robot.reject(wait_until(robot.take), REASON)
        assert wait_until(robot.take).digest == good.digest

        expect(page.locator(".rejection .reason")).to_have_text(REASON)
        expect(page.locator(".events .reason")).to_have_text(REASON)
        expect(page.locator("#side h3")).to_have_text(NAME)
        expect(page.locator("#robots tbody tr").first).to_contain_text("Rejected")
        expect(page.locator("#chart title")).to_have_text("v1: 200 ± 141 over 2 episodes, 0 falls")
        assert page.locator("main img, main script, #x").count() == 0
        assert page.title() == "(1) default · edge-pulse"

        command("rollback")
        command("rollout", "enable")
        publisher.publish({"w": np.full(100, 2, np.float32)})
        expect(page.locator("#rollout")).to_contain_text("against v1")
        assert "against v1" in command("status")

    expect(page.get_by_role("alert")).to_contain_text("Lost the server")
    expect(page.locator("#side h3")).to_have_text(NAME)


def test_a_thousand_robots_can_be_searched_sorted_and_paged(
    page, fleet, enroll, publish, dashboard
):
    names = [f"robot-{number}" for number in range(1, 1001)]
    enroll_quickly(fleet, enroll, names)
    [release] = publish(1)
    with reports_of(fleet) as reports:
        for number, name in enumerate(names, start=1):
            report(reports, name, release, episode_totals=(totals_of(release, [-number]),))
        reports.record_loss("robot-777")
    page.goto(dashboard.url)
    listed = page.locator("#robots .name")

    expect(listed).to_have_count(25)
    assert listed.all_inner_texts()[:3] == ["robot-777", "robot-1", "robot-2"]
    page.locator("[data-sort=Return]").click()
    page.locator("#pages").get_by_text("Next").click()
    expect(listed.first).to_have_text("robot-975")
    listed.last.click()
    expect(page.locator(".events")).to_contain_text("activated v1")
    scrolled = page.evaluate("scrollTo(0, 500), scrollY")

    with reports_of(fleet) as reports:
        reports.record_loss("robot-951")
    expect(page.locator(".events")).to_contain_text("lost its connection")
    assert page.evaluate("[scrollY, document.activeElement.textContent]") == [scrolled, "robot-951"]
    assert scrolled > 0

    page.locator("[data-filter='Need attention']").click()
    expect(listed).to_have_text(["robot-951", "robot-777"])
    page.locator("#search").fill("ROBOT-77")
    expect(listed).to_have_text(["robot-777"])

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
