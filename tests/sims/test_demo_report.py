import io
import re
from html.parser import HTMLParser

import pytest
from rich.console import Console

from edge_pulse_sims.demo.console import RunView, summary
from edge_pulse_sims.demo.plan import MIN_STEPS, STEPS_PER_UPDATE, Plan
from edge_pulse_sims.demo.record import Cost, Outage, RobotRecord, RunRecord, Update
from edge_pulse_sims.demo.report import Clip, render_report
from edge_pulse_sims.link_profiles import PROFILES

MARKUP = '<script src="x">[bold]&'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += f"{data} "

    def with_class(self, name):
        return [attrs for _, attrs in self.tags if name in attrs.get("class", "").split()]


def finished_run(name="robot-1"):
    robot = RobotRecord(name, PROFILES["lte"], stored_digest="bb" * 32, running_version=9)
    for at_s, version, kind, total in [(1, 1, "snapshot", -3.2), (8, 9, "snapshot", 1234.4)]:
        robot.note_event({"event": "received", "version": version, "kind": kind}, at_s)
        robot.note_event({"event": "episode", "version": version, "return": total}, at_s + 1)
    for at_s, up in enumerate([True, True, False, False, False, True, True]):
        robot.note_link(up, at_s)
    record = RunRecord(Plan(MIN_STEPS, 0, "bf16", 10), "a broker", [robot], elapsed_s=10)
    record.updates = [Update(0, 1, "aa" * 32, 0, None, 9), Update(7, 9, "bb" * 32, 9, 50.0, 9)]
    record.costs = [Cost(1000, 3000, 4000, 5000, 10_000), Cost(3000, 7000, 4000, 5000, 10_000)]
    return record


def test_the_report_shows_returns_outages_snapshots_and_bytes_with_their_precision():
    record = finished_run()
    page = Page(render_report(record))
    text = re.sub(r"\s+", " ", page.text)

    assert "-3 version 1 1,234 version 9" in text
    assert "edge-pulse patch, bf16 2,000 1.0x" in text
    assert "PULSE paper's format, bf16 5,000 2.5x" in text
    assert "raw snapshot, float32 10,000 5.0x" in text
    assert record.robots[0].outages == [Outage(2, 5)]
    assert len(page.with_class("band")) == len(page.with_class("ring")) == 2
    assert not page.with_class("bad")


def test_the_report_loads_nothing_and_text_stays_text():
    record = finished_run(MARKUP)
    record.broker = MARKUP
    html = render_report(record, [Clip(MARKUP, b"clip")])
    page = Page(html)

    assert MARKUP in page.text
    assert "script" not in {tag for tag, _ in page.tags}
    sources = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    assert sources == ["data:video/mp4;base64,Y2xpcA=="]
    assert not re.search(r"url\(|@import", html)


def test_a_robot_that_never_ran_still_gets_a_report_that_names_it():
    record = finished_run()
    record.robots.append(RobotRecord("silent", PROFILES["wifi"]))
    record.costs.clear()

    for text in (Page(render_report(record)).text, summary(record)):
        assert "FAILED: the learner's last release, version 9, is not on silent." in text


@pytest.mark.parametrize("terminal", [True, False])
def test_the_view_is_a_table_on_a_terminal_and_plain_lines_elsewhere(terminal):
    output = io.StringIO()
    console = Console(file=output, force_terminal=terminal, force_interactive=terminal, width=100)
    with RunView(console) as view:
        view.show(finished_run("[bold]"))

    assert re.search(r"\[bold\].*lte.*9.*kB.*1,234", output.getvalue())
    assert ("snapshots" in output.getvalue()) == terminal
    assert terminal or "\x1b" not in output.getvalue()


def test_at_any_length_the_outage_outlasts_the_history_and_ends_within_the_run():
    for steps in range(MIN_STEPS, 300 * STEPS_PER_UPDATE, STEPS_PER_UPDATE):
        plan = Plan(steps, 0, "bf16", 10)
        assert plan.outage_releases > 2 * plan.history
        assert plan.outage_starts_at_step + plan.outage_releases * STEPS_PER_UPDATE <= steps
