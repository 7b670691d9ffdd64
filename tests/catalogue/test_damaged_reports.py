"""Reports can be rebuilt, so no trouble with their file stops a release."""

import sqlite3
from contextlib import ExitStack, closing

import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.catalogue.report_writer import ReportWriter, SetAside
from support.events import events_in
from support.fleet_status import reported
from support.models import model
from support.staged_fleet import StagedFleet
from support.waiting import wait_until

ROT = b"rot" * 10_000


def is_heard(fleet, name, version, channel="default"):
    held = reported(fleet, channel)[name]["held"]
    return held and held["version"] == version


def test_a_damaged_file_is_set_aside_on_opening(fleet, enroll, broker, caplog):
    (fleet / "reports.sqlite").write_bytes(ROT)
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("arm"), broker.url) as robot:
        publisher.publish(model(100))
        assert robot.wait(timeout=60).version == 1
        wait_until(lambda: is_heard(fleet, "arm", 1))
    assert (fleet / "reports.sqlite.damaged").read_bytes() == ROT
    [said] = events_in(caplog, "reports_damaged")
    assert "reports.sqlite.damaged" in said.getMessage()


def test_a_channel_that_is_being_served_follows_to_the_new_file(fleet, enroll, broker, caplog):
    with ExitStack() as stack:
        publisher = stack.enter_context(Publisher(fleet, broker.url))
        robot = stack.enter_context(Subscriber(enroll("arm"), broker.url, report_every_s=0.5))
        publisher.publish(model(100))
        wait_until(lambda: is_heard(fleet, "arm", 1))
        with closing(sqlite3.connect(fleet / "reports.sqlite")) as sql, sql:
            wrong_types = ", x'00'" * 25
            sql.execute(f"INSERT INTO devices VALUES ('other'{wrong_types})")
        stack.enter_context(Publisher(fleet, broker.url, "other"))
        wait_until(lambda: events_in(caplog, "reports_damaged"))
        publisher.publish(model(100, seed=1))
        assert robot.wait(1, 60).version == 2
        wait_until(lambda: is_heard(fleet, "arm", 2))


def test_a_file_that_cannot_be_opened_is_named_and_left(fleet, enroll, broker, caplog):
    (fleet / "reports.sqlite").mkdir()
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("arm"), broker.url) as robot:
        publisher.publish(model(100))
        assert robot.wait(timeout=60).version == 1
    assert "reports.sqlite" in events_in(caplog, "store_error")[0].getMessage()
    assert (fleet / "reports.sqlite").is_dir()


@pytest.mark.parametrize("early_canaries", [0, 1, 2])
def test_a_rollout_waits_until_the_fleet_has_reported_again(tmp_path, early_canaries):
    staged = StagedFleet(robots=50, canary_share=0.04)
    staged.reports = ReportWriter(tmp_path, "default", lambda: staged.now)
    staged.restart()
    staged.tick(30)
    staged.publish(101)
    canaries = staged.canaries()
    staged.reports.close()
    (tmp_path / "reports.sqlite").write_bytes(ROT)
    with pytest.raises(SetAside):
        staged.reports.save()
    staged.episodes_per_tick, staged.silent = 30, set(staged.names) - set(canaries[:early_canaries])
    staged.tick(2)
    assert staged.rollout.is_open and staged.rollout.canaries == canaries
    staged.silent = set()
    assert staged.finish().state == "promoted" and staged.rollout.stage == 2
