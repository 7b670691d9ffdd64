"""One `serve` for every channel, and what it knows of robots that move or share a name."""

import shutil
import threading
from contextlib import ExitStack, closing
from functools import partial
from random import Random

import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.keys.enrolment import enroll_device, enroll_trainer, init_fleet
from edge_pulse.keys.folders import load_device
from edge_pulse.protocol.messages import Status
from edge_pulse.protocol.publisher.reports import take_report
from edge_pulse.protocol.reports import Report, ReportBody
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire
from edge_pulse.publishing import all_channels
from edge_pulse.publishing.delivery import DeliveryWait
from edge_pulse.publishing.lease import is_served
from edge_pulse_cloud.status.view import FleetView
from support.commands import Command
from support.events import events_in
from support.fleet_status import reported
from support.models import model
from support.reporting import enroll_quickly, report, reports_of
from support.waiting import wait_until


@pytest.fixture
def serve(fleet, broker, tmp_path):
    def started(*options):
        words = ["serve", "--fleet", fleet, "--broker", broker.url, "--no-dashboard", *options]
        process = stack.enter_context(Command(words, tmp_path))
        process.wait(lambda: "stop with Ctrl-C" in process.stderr)
        return process

    with ExitStack() as stack:
        yield started


def test_plain_serve_takes_channels_that_come_while_it_runs(
    fleet, broker, enroll, publish, serve, tmp_path
):
    publish(1, 2, 3, channel="before", history=50)
    serve("--history", 1)
    enroll_trainer(fleet, "gpu", tmp_path / "gpu")
    publish(4, channel="après/#")
    with (
        Subscriber(enroll("a"), broker.url, channel="before") as before,
        Subscriber(enroll("b"), broker.url, channel="après/#") as after,
        Subscriber(enroll("c"), broker.url, channel="empty"),
        Publisher(tmp_path / "gpu", broker.url, "trained") as trainer,
    ):
        assert (before.wait(timeout=60).version, after.wait(timeout=60).version) == (3, 1)
        assert trainer.version_of(trainer.publish(model(10)), 60) == 1
        wait_until(lambda: reported(fleet, "empty")["c"]["presence"] == "online", 60)
    with Catalogue.open(fleet) as catalogue:
        kept = [Channel(catalogue, c).releases.retention().releases for c in ("before", "default")]
    assert kept == [50, 1]


def test_serve_with_a_channel_leaves_the_others(fleet, publish, serve):
    publish(1, channel="legs")
    serve("--channel", "arms")
    assert [is_served(fleet, name) for name in ("arms", "legs", "default")] == [True, False, False]


def test_only_members_open_channels_and_only_so_many(
    fleet, no_broker, enroll, tmp_path, monkeypatch, caplog
):
    init_fleet(tmp_path / "other")
    stranger = enroll_device(tmp_path / "other", "x", tmp_path / "x")
    monkeypatch.setattr(all_channels, "MAX_EMPTY_CHANNELS", 2)
    opening = partial(Publisher, fleet, no_broker)
    member = load_device(enroll("arm"))
    with closing(all_channels.AllChannels(fleet, no_broker, {}, opening)) as channels:
        for name, device in (("a", stranger), ("b", member), ("c", member), ("d", member)):
            wire = Wire(device.fleet, name, device.signing_key, Random(0))
            topic = Topics(member.fleet.id, name).from_device(device.name)
            channels.receive(0, topic, wire.seal(Status(device.certificate, b"", b"", b"", True)))
        channels.turn(0)
        assert [name for name in "abcd" if is_served(fleet, name)] == ["b", "c"]
    assert len(events_in(caplog, "channel_left_out")) == 1 and "channel 'd'" in caplog.text


def test_a_channel_beyond_the_limit_is_named_unless_another_serves_it(
    fleet, no_broker, publish, served, monkeypatch, caplog
):
    monkeypatch.setattr(all_channels, "MAX_CHANNELS", 1)
    for name in ("first", "second", "third"):
        publish(1, channel=name)
    served("second")
    opening = partial(Publisher, fleet, no_broker)
    with closing(all_channels.AllChannels(fleet, no_broker, {}, opening)) as channels:
        channels.turn(0)
    assert "--channel for each of third\n" in caplog.text


def test_channels_wait_for_a_hung_broker_together(fleet, no_broker):
    all_closing = threading.Barrier(3, timeout=30)

    class Waiting(Publisher):
        def close(self, timeout=0):
            super().close(timeout)
            all_closing.wait()

    served = {name: Waiting(fleet, no_broker, name) for name in "abc"}
    all_channels.AllChannels(fleet, no_broker, served, Waiting).close()
    assert not any(is_served(fleet, name) for name in served)


def test_a_robot_that_moved_raises_no_alarm_but_one_on_two_channels_does(
    fleet, enroll, publish, served, command
):
    enroll_quickly(fleet, enroll, ["moved", "both"])
    [release] = publish(1)
    with reports_of(fleet, "legs", age_s=30) as reports:
        report(reports, "both", release)
    with reports_of(fleet, age_s=20) as reports:
        for name in ("moved", "both"):
            report(reports, name, release)
            reports.record_loss(name)
    with reports_of(fleet, "legs") as reports:
        for name in ("moved", "both"):
            report(reports, name, release)
    served(), served("legs")
    devices = reported(fleet)
    assert (devices["moved"]["channel"], devices["moved"]["problems"]) == ("legs", [])
    assert devices["both"]["problems"] == ["offline"]
    assert "default (1 in need of attention)" in command("status", "--channel=legs")
    summaries = FleetView(fleet).status().channels
    assert [(each.devices, each.online) for each in summaries] == [(1, 0), (2, 2)]


def test_a_robot_that_moved_does_not_fail_require_all(fleet, broker, enroll):
    folder = enroll("arm")
    with Publisher(fleet, broker.url) as old, Publisher(fleet, broker.url, "legs"):
        for channel in ("default", "legs"):
            with Subscriber(folder, broker.url, channel=channel):
                wait_until(lambda c=channel: reported(fleet, c)["arm"]["presence"] == "online")
        assert old.wait(old.publish(model(10))).states == {}


def test_a_robot_on_two_channels_is_waited_for_on_both(fleet, enroll, publish, no_broker):
    enroll("arm")
    [release] = publish(1)
    with reports_of(fleet, age_s=20) as reports:
        reports.record_link("", is_connected=True)
    for channel, age_s in (("default", 10), ("legs", 0)):
        with reports_of(fleet, channel, age_s) as reports:
            report(reports, "arm", release)
    with Catalogue.open(fleet) as catalogue:
        newer = release.version + 1, bytes(32)
        wait = DeliveryWait(fleet, Channel(catalogue, "default"), Random(0), newer, None)
        wait.poll(0, 10)
    assert list(wait.call.delivery.states) == ["arm"]


def test_idle_robots_are_asked_to_report_whatever_was_missed(fleet, broker, enroll, monkeypatch):
    monkeypatch.setattr("edge_pulse.protocol.device.reporter._IDLE_S", 3600)
    monkeypatch.setattr("edge_pulse.publishing.service._CALL_AFTER_S", 0.1)

    def is_online():
        return reported(fleet)["arm"]["presence"] == "online"

    with ExitStack() as stack:
        with Publisher(fleet, broker.url):
            stack.enter_context(Subscriber(enroll("arm"), broker.url, stale_after_s=10**5))
            wait_until(is_online)
        assert reported(fleet)["arm"]["presence"] == "unknown"
        with Publisher(fleet, broker.url):
            wait_until(is_online)
        with reports_of(fleet) as reports:  # as if it had come back while nobody served
            reports.record_loss("arm")
        with Publisher(fleet, broker.url):
            wait_until(is_online)
            (fleet / "reports.sqlite").unlink()
            wait_until(is_online)
        (fleet / "reports.sqlite").write_bytes(b"not a database" * 100)
        with Publisher(fleet, broker.url):
            wait_until(is_online)


def test_a_clone_is_found_at_once_and_told_of_once(fleet, broker, enroll, tmp_path, caplog):
    shutil.copytree(enroll("arm"), tmp_path / "clone")
    with Publisher(fleet, broker.url), Subscriber(tmp_path / "arm", broker.url):
        wait_until(lambda: reported(fleet)["arm"]["presence"] == "online")
        with Subscriber(tmp_path / "clone", broker.url):
            wait_until(lambda: reported(fleet)["arm"]["problems"] == ["duplicate"])
    assert len(events_in(caplog, "shared_identity")) == 1


def test_a_restart_after_a_crash_and_its_replays_are_no_duplicate(fleet, enroll, served):
    enroll("arm")
    earlier = [Report(b"", b"first", 0, n, 1, 1, True, False, b"") for n in (1, 2)]
    later = Report(b"", b"second", 1, 2, 1, 1, True, False, b"")
    with reports_of(fleet) as reports:
        for each in (*earlier, later, *earlier):
            assert take_report(reports, "arm", each, ReportBody(), 0)[1] == []
    served()
    assert reported(fleet)["arm"]["problems"] == []


def test_wills_just_before_the_broker_went_blame_nobody(fleet, enroll, publish, served):
    enroll_quickly(fleet, enroll, ["dead", "well", "stopped"])
    [release] = publish(1)
    with reports_of(fleet, age_s=60) as reports:
        report(reports, "dead", release)
        report(reports, "well", release)
        reports.record_loss("dead")
    with reports_of(fleet) as reports:
        reports.record_loss("well")
        report(reports, "stopped", release)
        reports.record_loss("stopped")
        report(reports, "stopped", release, run=1, is_last=True)
        reports.record_link("", is_connected=False, problem="it went")
    served()
    status = FleetView(fleet).status()
    assert "well" not in [event.device for event in status.events if event.kind == "offline"]
    assert [device.presence for device in status.devices] == ["offline", "stopped", "online"]
    assert [device.name for device in status.devices if device.problems] == ["dead"]
