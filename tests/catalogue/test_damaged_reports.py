"""Reports can be rebuilt, so no trouble with their file stops a release."""

import sqlite3
from contextlib import ExitStack, closing

from edge_pulse import Publisher, Subscriber
from support.events import events_in
from support.fleet_status import reported
from support.models import model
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
