"""What devices tell a publisher that waits, on slow links and in simulated time."""

from dataclasses import replace

import pytest

from edge_pulse.cli.main import main
from edge_pulse.protocol.device.reporter import Reporter
from edge_pulse.protocol.download import Download
from edge_pulse.subscribing.applying import apply_all
from edge_pulse.subscribing.selection import MAX_UNHEARD
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.workload import Training
from edge_pulse_sims.simulator.world import World
from support.fleet_status import reported

WIFI, NARROW = PROFILES["wifi"], PROFILES["narrowband"]


def closed(world, **options):
    """Close the publisher, and return what it had learned."""
    world.publisher.close(**options)
    assert world.clock.run(700, until=lambda: not world.publisher.is_running)
    return world.publisher.core.deliveries_at_close[-1]


def rejected_versions(world):
    return [notice.fields["version"] for notice in world.notices("device_rejected")]


@pytest.fixture(params=["new", "released"])
def any_device(request, monkeypatch):
    if request.param == "released":  # it ignores calls
        answered = Reporter.answered
        monkeypatch.setattr(Reporter, "answered", lambda s, t, a: a.sequence and answered(s, t, a))


@pytest.mark.usefixtures("any_device")
@pytest.mark.parametrize("bits_per_s", [64e3, 128e3, 256e3])
@pytest.mark.parametrize("open_for_s", [0, 5, 10, 100])
def test_close_stays_until_a_slow_robot_runs_the_release(world, bits_per_s, open_for_s):
    device = world.add_device(replace(NARROW, down_bits_per_s=bits_per_s))
    training = Training(0, 50_000, 1)
    for version in (1, 2):
        world.clock.run(600)
        world.publisher.kill()
        world.clock.run(600)
        world.publisher.start()
        world.clock.run(open_for_s)
        world.publisher.publish(training.update())
        assert closed(world).states == {"robot-1": "running"}
        assert device.current.version == version


@pytest.mark.usefixtures("any_device")
def test_close_outlasts_a_cut_but_not_a_robot_that_is_gone(world):
    flaky, gone = world.add_device(NARROW), world.add_device(NARROW)
    world.clock.run(5)
    world.publisher.publish(Training(0, 50_000, 1).update())
    world.clock.after(8, lambda: flaky.link.cut(10))
    world.clock.after(8, gone.kill)
    world.clock.after(53, lambda: world.broker.publish(gone.core.reporter.will()))
    assert closed(world).states == {"robot-1": "running", "robot-2": "offline"}
    assert world.clock.now < 90


def test_close_gives_up_on_a_robot_that_asks_and_gets_no_further(world):
    world.add_device(WIFI).link.drop = lambda topic, _: "/chunk/" in topic
    world.publisher.publish(Training(0, 50_000, 1).update())
    assert closed(world).states == {"robot-1": "pending"}
    assert world.clock.now < 130


def test_close_keeps_its_bound(world):
    world.add_device(WIFI, max_bytes_per_s=1000)
    world.publisher.publish(Training(0, 50_000, 1).update())
    assert closed(world, timeout_s=30).states == {"robot-1": "pending"}
    assert world.clock.now < 31


def test_a_robot_answers_within_a_second_however_often_it_is_asked(world, monkeypatch):
    monkeypatch.setattr("edge_pulse_sims.simulator.parties._MOST_UPTIME_S", 0)  # one machine
    device, training = world.add_device(WIFI), Training(0, 1000, 1)
    for _ in range(10):
        world.publisher.start()
        world.publisher.publish(training.update())
        assert closed(world).is_complete
        assert world.clock.now - device.activations[-1][0] < 1


def test_a_serving_publisher_notices_that_its_heads_vanish(world):
    world.publisher.publish(Training(0, 100, 1).update())
    world.clock.run(120)
    assert not world.notices("no_echo")
    world.publisher.link.drop = lambda *_: True
    world.clock.run(60)
    assert world.notices("no_echo")


@pytest.mark.parametrize("restarts", [False, True])
def test_the_cloud_hears_of_every_rejection(world, restarts):
    device, training = world.add_device(WIFI), Training(0, 100, 1)
    device.rejects = lambda _: True
    world.clock.run(5)
    if restarts:
        world.publisher.link.drop = lambda *_: True
    for _ in range(3):
        world.publisher.publish(training.update())
        world.clock.run(0.1)
    if restarts:
        world.clock.run(5)
        device.lose_power()
        world.publisher.link.drop = lambda *_: False
        device.start()
    world.clock.run(30)
    assert rejected_versions(world) == [1, 2, 3]
    assert not device.core.selection.decisions.unheard


def test_unheard_rejections_keep_their_bound_and_do_not_hide_the_last(world):
    device, training = world.add_device(WIFI), Training(0, 100, 1)
    device.rejects, world.publisher.link.drop = lambda _: True, lambda *_: True
    for _ in range(30):
        world.clock.run(1)
        world.publisher.publish(training.update())
    world.clock.run(1)
    world.publisher.link.drop = lambda *_: False
    assert closed(world).reasons == {"robot-1": "rejected on purpose"}
    assert rejected_versions(world) == list(range(30 - MAX_UNHEARD, 31))


def test_a_robot_with_a_full_disk_says_so(world, capsys):
    device, training = world.add_device(WIFI), Training(0, 1000, 1)
    device.disk.capacity_bytes = 0
    world.publisher.publish(training.update())
    assert "cannot store version 1" in closed(world).reasons["robot-1"]
    assert "rejected" in reported(world.folder.path)["robot-1"]["problems"]
    assert main(["status", f"--fleet={world.folder.path}"]) == 0
    assert "cannot store version 1" in capsys.readouterr().out
    device.disk.capacity_bytes = 10**6
    world.publisher.start()
    world.converge()
    world.clock.run(15)
    assert "rejected" not in reported(world.folder.path)["robot-1"]["problems"]


def halfway_through_a_revocation(world):
    size = world.publisher.publish(Training(0, 200_000, 1).update()).patch_bytes
    world.clock.run(1)
    device, other = world.add_device(NARROW), world.add_device(WIFI)
    world.clock.run(300, until=lambda: device.link.bytes_down > 0.8 * size)
    world.revoke(other)
    return device, size


@pytest.mark.parametrize("encrypt", [False, True])
def test_a_revocation_does_not_restart_a_download(encrypt):
    with World(0, encrypt=encrypt) as world:
        device, size = halfway_through_a_revocation(world)
        world.converge()
        print(f"bytes over the release's: {device.link.bytes_down / size:.2f}")
        assert device.link.bytes_down <= 1.25 * size
        assert device.core.store.held_head.epoch == 2


def test_chunks_from_before_a_revocation_are_checked_against_the_new_head(world, monkeypatch):
    def poisoned(download, earlier):
        earlier.held[1] = bytes(len(earlier.held[1]))
        inherit(download, earlier)

    inherit, failures = Download.inherit, []
    monkeypatch.setattr(Download, "inherit", poisoned)
    monkeypatch.setattr(world.referee, "noticed", lambda _, notice: failures.append(notice.event))
    device, _ = halfway_through_a_revocation(world)
    world.converge()  # the referee compares the weights
    assert failures.count("apply_failed") == 1 and device.current.version == 1


@pytest.mark.usefixtures("any_device")
def test_a_robot_that_is_connected_and_silent_is_not_called_offline(world):
    world.add_device(WIFI)
    slow = world.add_device(NARROW)
    world.clock.run(5)
    world.publisher.publish(Training(0, 50_000, 1).update())
    poll = slow.core.poll
    world.clock.after(8, lambda: setattr(slow.core, "poll", lambda now: poll(now)[:0]))
    assert closed(world).states == {"robot-1": "running", "robot-2": "pending"}


@pytest.mark.parametrize("failing", ["patches", "everything", "storing"])
def test_an_unexpected_failure_reaches_the_log_and_the_cloud(world, monkeypatch, failing):
    def broken(base, *rest, **_):
        if failing == "patches" and not base.nbytes:
            return apply_all(base, *rest)
        raise AttributeError("numpy has no such thing")

    device, training, log = world.add_device(WIFI), Training(0, 1000, 0.1), []
    world.publisher.publish(training.update())
    world.converge()
    monkeypatch.setattr(world.referee, "noticed", lambda who, n: log.append((who, n.message)))
    if failing == "storing":
        device.core.store.save = broken
    else:
        monkeypatch.setattr("edge_pulse.subscribing.sync.apply_all", broken)
    world.publisher.publish(training.update())
    assert closed(world).states == {"robot-1": "running" if failing == "patches" else "rejected"}
    told = {who for who, message in log if "AttributeError('numpy has no such thing')" in message}
    assert told == {"robot-1", "publisher-1"}
