"""No release falls between the holder of a lease and a standby, however they close."""

import fcntl
import time
from contextlib import closing

import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.disk import FileLock
from support.events import events_in
from support.models import model
from support.waiting import wait_until


@pytest.fixture
def standby_of(fleet, monkeypatch):
    def opened(url):
        """It does not look at the lease again before it closes."""
        with monkeypatch.context() as patched:
            patched.setattr("edge_pulse.publishing.publisher.POLL_S", 3600)
            standby = Publisher(fleet, url)
            time.sleep(0.3)  # until its thread waits
        return standby

    return opened


def test_a_standby_that_closes_just_after_the_holder_sends_its_release(
    fleet, enroll, broker, standby_of
):
    with Subscriber(enroll("arm"), broker.url) as robot:
        with Publisher(fleet, broker.url) as holder:
            holder.publish(model(100))
            robot.wait(timeout=60)
            standby = standby_of(broker.url)
        with standby:
            receipt = standby.publish(model(100, seed=1))
        assert robot.wait(1, timeout=20).digest == receipt.digest


def test_a_standby_that_cannot_send_says_so(fleet, no_broker, standby_of, caplog):
    with Publisher(fleet, no_broker):
        standby = standby_of(no_broker)
    with standby:
        standby.publish(model(100))
    assert [record.fields for record in events_in(caplog, "unsent")] == [{"version": 1}]


def test_a_holder_sends_what_a_standby_left_to_it_at_the_last_moment(
    fleet, enroll, broker, standby_of, monkeypatch
):
    def after_a_last_release(lock):
        monkeypatch.setattr(FileLock, "release", release)
        with standby:
            standby.publish(model(100, seed=1))
        release(lock)

    with Subscriber(enroll("arm"), broker.url) as robot:
        with Publisher(fleet, broker.url) as holder:
            holder.publish(model(100))
            wait_until(lambda: robot.current)
            standby, release = standby_of(broker.url), FileLock.release
            monkeypatch.setattr(FileLock, "release", after_a_last_release)
        assert robot.wait(1, timeout=20).version == 2


def test_a_look_at_the_lease_is_not_taken_for_a_holder(tmp_path, monkeypatch):
    with closing(FileLock(tmp_path / "lease")) as lease, (tmp_path / "lease").open() as look:
        fcntl.flock(look, fcntl.LOCK_SH)
        monkeypatch.setattr("edge_pulse.disk.time.sleep", lambda _: look.close())
        assert lease.acquire()
