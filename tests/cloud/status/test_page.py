"""How the page handles: search, links, focus, small screens and colours."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from edge_pulse import Publisher, Subscriber
from edge_pulse_cloud.dashboard.address import Address
from edge_pulse_cloud.dashboard.server import Dashboard
from edge_pulse_cloud.status.view import FleetView
from support.reporting import enroll_quickly, report, reports_of, totals_of
from support.waiting import wait_until

NAME = "<b id=x>r&amp;\"'#1"
REASON = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"

pytest_plugins = ["support.browser"]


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

        source = {"file": REASON, NAME: REASON}
        publisher.publish({"w": np.zeros(100, np.float32)}, label=NAME, provenance=source)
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
        expect(page.locator("#side dl")).to_contain_text(f"Checkpoint{REASON}")
        expect(page.locator("#side dl")).to_contain_text(f"Metadata{NAME}={REASON}")
        expect(page.locator("#timeline")).to_contain_text(f"Published v1 ({NAME}){REASON}")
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
    page, fleet, enroll, publish, served, dashboard
):
    names = [f"robot-{number}" for number in range(1, 1001)]
    enroll_quickly(fleet, enroll, names)
    [release] = publish(1)
    served()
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

    page.locator("#filters [data-filter='Need attention']").click()
    expect(listed).to_have_text(["robot-951", "robot-777"])
    page.locator("#search").fill("ROBOT-77")
    expect(listed).to_have_count(11)
    assert listed.all_inner_texts()[:3] == ["robot-77", "robot-779", "robot-778"]

    # The focus follows its robot to another page.
    page.locator("[data-filter=All]").click()
    page.locator("[data-sort=State]").click()
    page.locator("#pages").get_by_text("Next").click()
    page.locator("#robots").get_by_role("button", name="robot-30").focus()
    with reports_of(fleet) as reports:
        reports.record_loss("robot-30")
    expect(listed.first).to_have_text("robot-30")
    expect(listed.first).to_be_focused()
    expect(page.locator("#map .bad")).to_have_count(3)


LONG = "warehouse-north-aisle-seventeen-picker-unit-"
OWN, NIGHT = ["arm", "arm-2", "farm", f"{LONG}0041", f"{LONG}0042"], ["owl", "owl-2"]


@pytest.fixture
def shown(page, fleet, enroll, publish, served, dashboard):
    """A page on stored reports of two channels, each with a robot that is offline."""
    enroll_quickly(fleet, enroll, [*OWN, *NIGHT])
    for channel, names in (("default", OWN), ("night", NIGHT)):
        [release] = publish(1, channel=channel)
        served(channel)
        with reports_of(fleet, channel) as reports:
            for name in names:
                report(reports, name, release)
            reports.record_loss(names[1])
    page.goto(dashboard.url)
    expect(page.locator("#robots .name")).to_have_count(len(OWN))
    return release


def lose(fleet, name):
    with reports_of(fleet) as reports:
        reports.record_loss(name)


def test_connecting_is_not_live_and_other_channels_say_so(page, fleet, shown):
    with reports_of(fleet, "night") as reports:
        reports.record_link("1 mqtt://broker", is_connected=False)
    night = page.locator("#channels a", has_text="night")
    expect(night.locator(".pill")).to_have_text("Connecting")
    expect(page.locator(".attention .note")).to_contain_text("night: connecting")
    expect(page.locator("#link")).to_have_text("Live")
    night.click()
    expect(page.locator("#link")).to_have_text("Connecting")
    expect(page.get_by_role("alert")).to_contain_text("Connecting to the broker since")
    expect(page.locator("#robots .pill")).to_have_text(["Unknown", "Unknown"])


def test_channels_are_in_the_url_and_the_history(page, shown, dashboard):
    listed, current = (
        page.locator("#robots .name"),
        page.locator("#channels [aria-current=true] h2"),
    )
    expect(page.locator(".attention .figure")).to_have_text("2 on all channels")
    page.locator(".attention").get_by_role("link", name="night: 1 offline").click()
    expect(listed).to_have_text(["owl-2"])
    page.reload()
    expect(current).to_have_text("night")
    page.go_back()
    expect(current).to_have_text("default")
    expect(listed).to_have_count(len(OWN))
    page.go_forward()
    expect(listed).to_have_text(["owl-2"])

    page.goto(f"{dashboard.url}#channel=nihgt&filter=constructor")
    expect(page.get_by_role("alert")).to_contain_text("no channel named nihgt. This is default.")
    expect(listed).to_have_count(len(OWN))


def test_search_ignores_filter_and_channel_and_survives_a_reload(page, shown):
    listed, search = page.locator("#robots .name"), page.locator("#search")
    page.locator("#filters [data-filter='Need attention']").click()
    expect(listed).to_have_text(["arm-2"])
    search.fill("Arm")
    expect(listed).to_have_text(["arm", "arm-2", "farm"])
    page.reload()
    expect(search).to_have_value("Arm")
    expect(listed).to_have_text(["arm", "arm-2", "farm"])

    search.fill("owl-2")
    listed.click()
    expect(page.locator("#side .pill")).to_have_text("Offline")
    page.keyboard.press("Escape")
    expect(page.locator("#side h3")).to_have_count(0)
    expect(search).to_have_value("owl-2")
    page.go_back()
    expect(page.locator("#robots .pill")).to_have_text("On night")


def test_a_robots_link_works_in_an_open_tab(page, shown, dashboard):
    page.evaluate("window.isSameTab = true")
    for name, words in (("farm", "Online"), ("owl-2", "Offline"), ("nobody", "No robot of this")):
        page.goto(f"{dashboard.url}#robot={name}")
        expect(page.locator("#side h3")).to_have_text(name)
        expect(page.locator("#side")).to_contain_text(words)
    page.go_back()
    expect(page.locator(".events")).to_contain_text("lost its connection")
    assert page.url.endswith("#channel=night&robot=owl-2")
    assert page.evaluate("window.isSameTab")


def test_focus_and_selected_text_stay_when_rows_move(page, fleet, shown):
    listed, farm = page.locator("#robots .name"), page.locator("#robots .name[data-device=farm]")
    farm.focus()
    lose(fleet, "farm")
    expect(listed.nth(1)).to_have_text("farm")
    expect(farm).to_be_focused()

    page.keyboard.press("Enter")
    page.locator("#side .mono").select_text()
    lose(fleet, f"{LONG}0041")
    expect(listed.last).to_have_text(f"{LONG}0042")
    expect(listed.nth(3)).to_have_text("arm")
    assert page.evaluate("String(getSelection())") == shown.digest[:16]

    page.get_by_role("button", name="Close").focus()
    page.keyboard.press("Escape")
    expect(page.locator("#side h3")).to_have_count(0)
    expect(farm).to_be_focused()
    assert "robot=" not in page.url


def test_the_keyboard_opens_a_robot_and_never_loses_its_place(page, shown):
    press, title = page.keyboard.press, page.locator("#side h3")
    page.locator("#side .name[data-device=farm]").first.press("Enter")
    expect(title).to_have_text("farm")
    expect(page.get_by_role("button", name="Close")).to_be_focused()
    press("Escape")
    expect(page.locator("#robots .name[data-device=farm]")).to_be_focused()

    page.locator("#search").fill("owl")
    press("Enter")
    expect(title).to_have_text("owl")
    expect(page.locator("#side .pill")).to_have_text("Online")
    press("Tab")
    press("Enter")
    expect(title).to_have_text("owl-2")


def test_a_phone_shows_search_attention_and_the_ends_of_names(page, shown):
    page.set_viewport_size({"width": 360, "height": 640})
    for near_the_top in ("#search", ".attention"):
        expect(page.locator(near_the_top)).to_be_in_viewport(ratio=1)
    page.locator("#search").fill("picker")
    ends = page.locator("#robots .name .end")
    expect(ends).to_have_text([re.compile("0041$"), re.compile("0042$")])
    expect(ends.last).to_be_in_viewport(ratio=1)
    expect(page.locator("#robots .pill").last).to_be_in_viewport(ratio=1)
    ends.last.click()
    expect(page.locator("#side h3")).to_have_text(f"{LONG}0042")
    expect(page.locator("#side h3")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


# For each piece of text: WCAG's contrast against all that is painted behind it, and its case.
LOOKS = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (colour) => {
        pen.fillStyle = colour;
        pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
            .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (element) => {
        if (element.parentElement) behind(element.parentElement);
        return luminance(getComputedStyle(element).backgroundColor);
    };
    for (const tone of ["good", "bad", "warn", "info", "canary", "idle"]) {
        const pill = Object.assign(document.createElement("span"), {className: `pill ${tone}`});
        pill.append(tone);
        document.querySelector("#robots [aria-current=true] td").append(pill);
    }
    const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim());
    return [...document.querySelectorAll("body *:not(noscript)")].filter(hasText).map((element) => {
        const style = getComputedStyle(element);
        const [back, front] = [behind(element), luminance(style.color)];
        let cases = style.textTransform;
        for (let outer = element; outer; outer = outer.parentElement) {
            cases += " " + getComputedStyle(outer, "::first-letter").textTransform;
        }
        const contrast = Math.max(back / front, front / back);
        return [element.textContent, contrast, /uppercase|capitalize/.test(cases)];
    });
}"""


def test_text_has_contrast_and_names_keep_their_case(page, fleet, enroll, broker, command):
    with (
        Publisher(fleet, broker.url) as publisher,
        Subscriber(enroll("iRobot"), broker.url, report_every_s=0.5) as robot,
        Dashboard(FleetView(fleet), Address("127.0.0.1", 0)) as dashboard,
    ):
        page.goto(f"{dashboard.url}#robot=iRobot")
        publisher.publish({"w": np.zeros(100, np.float32)})
        robot.confirm(wait_until(robot.take))
        command("rollout", "enable", "--soak=1h", "--min-devices=1")
        publisher.publish({"w": np.ones(100, np.float32)})
        robot.reject(wait_until(robot.take), "too hot")
        expect(page.locator("#rollout")).to_contain_text("iRobot rejected")
        publisher.close()
        expect(page.get_by_role("alert")).to_contain_text("Nobody serves this channel")
        expect(page.locator("#link")).to_have_text("Not served")
        expect(page.locator("#robots .pill")).to_have_text("Unknown")
        expect(page.locator(".attention .note")).to_have_text("Cannot tell: not served")
        light = page.evaluate(LOOKS)
        page.emulate_media(color_scheme="dark")
        looks = light + (dark := page.evaluate(LOOKS))

    assert light[0][1] != dark[0][1]
    assert {"canary", "Unknown", "iRobot"} <= {text for text, _, _ in looks}
    assert [(text, contrast) for text, contrast, _ in looks if contrast < 4.5] == []
    assert [text for text, _, is_raised in looks if is_raised and "iRobot" in text] == []
