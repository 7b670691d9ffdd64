"""Devices of version 0.1.0 beside newer ones. The referee fails on a patch that one cannot read."""

import ml_dtypes
import numpy as np
import pytest

from edge_pulse import codec
from edge_pulse.protocol.messages import Chunk, Format3Chunk
from edge_pulse.protocol.wire import kind_of
from edge_pulse_cloud.status.view import FleetView
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.workload import Training

WIFI = PROFILES["wifi"]


@pytest.fixture
def training():
    return Training(0, 4000, 0.5)


@pytest.fixture
def encodings(monkeypatch):
    """The format of each patch that is encoded from an earlier release."""
    encode, formats = codec.encode, []

    def spied(old, new, **options):
        patch = encode(old, new, **options)
        formats.extend([codec.format_of(patch)] * bool(old))
        return patch

    monkeypatch.setattr(codec, "encode", spied)
    return formats


def started(world, training, *are_old):
    world.publisher.publish(training.update())
    devices = [world.add_device(WIFI, is_old=is_old) for is_old in are_old]
    world.converge()
    world.clock.run(10)
    return devices


def train(world, training, releases=3):
    for _ in range(releases):
        world.publisher.publish(training.update())
        world.clock.run(5)


def chunks_to(device):
    """Its chunks from now on: each one's kind, and whether it was pushed."""
    seen = set()

    def note(topic, payload):
        if issubclass(kind := kind_of(payload), Chunk):
            seen.add((kind, topic.endswith("/step")))

    device.link.drop = note
    return seen


def took_no_snapshot(*devices, since_boot=1):
    return all(device.core.sync.snapshots == since_boot for device in devices)


@pytest.mark.parametrize(("has_old", "kind"), [(False, Format3Chunk), (True, Chunk)])
def test_a_release_is_encoded_and_pushed_once(world, training, encodings, has_old, kind):
    devices = started(world, training, False, has_old)
    seen = [chunks_to(device) for device in devices]
    train(world, training)
    assert encodings == [2 if has_old else 3] * 3
    assert seen == [{(kind, True)}] * 2
    assert all(map(world.has_newest, devices)) and took_no_snapshot(*devices)


def test_an_old_device_that_no_publisher_knows_gets_a_patch_from_a_brief_one(world, training):
    new, old = started(world, training, False, True)
    world.publisher.kill()
    world.folder.damage_reports()
    world.clock.run(100)
    world.publisher.start()
    world.publisher.publish(training.update())
    world.publisher.close()
    assert world.clock.run(30, until=lambda: not world.publisher.is_running)
    assert world.has_newest(new) and world.has_newest(old) and took_no_snapshot(new, old)


@pytest.mark.parametrize("missed", [1, 3])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_downgraded_device_catches_up_by_a_patch(world, training, missed, is_pinned):
    [device] = started(world, training, False)
    device.kill()
    train(world, training, missed + is_pinned)
    if is_pinned:
        world.folder.command(lambda c: c.assign("device", [device.name], c.content(missed + 1)))
    device.is_old = True
    device.start()
    world.converge()
    assert took_no_snapshot(device, since_boot=0)


def test_an_upgraded_fleet_moves_on_to_format_3(world, training, encodings):
    [device] = started(world, training, True)
    train(world, training, 1)
    device.kill()
    device.is_old = False
    device.start()
    world.clock.run(5)
    train(world, training, 1)
    assert encodings == [2, 3]


def test_a_mixed_crowd_boots(world, training):
    train(world, training, 2)
    for number in range(40):
        world.add_device(WIFI, is_old=number % 2 == 0)
    assert world.converge() < 5


def test_a_release_that_an_old_device_cannot_read_costs_it_nothing(world, training):
    new, old = started(world, training, False, True)
    seen, before = chunks_to(old), old.link.bytes_down
    small = {"small": np.ones(100, ml_dtypes.float8_e4m3fn)}
    world.publisher.publish(training.update() | small)
    world.clock.run(300)
    assert (new.current.version, old.current.version, seen) == (2, 1, set())
    assert old.link.bytes_down - before < 5000
    assert [notice.fields["device"] for notice in world.notices("needs_upgrade")] == [old.name]
    shown = FleetView(world.folder.path, wall_clock=lambda: world.clock.now).status().devices
    assert [(d.software, "needs_upgrade" in d.problems) for d in shown] == [
        ("0.2.0", False),
        ("0.1.0", True),
    ]

    world.publisher.publish(training.update() | small)
    world.publisher.close()
    assert world.clock.run(10, until=lambda: not world.publisher.is_running)
    delivery = world.publisher.core.deliveries_at_close[-1]
    assert delivery.states == {new.name: "running", old.name: "rejected"}
    assert "upgrade it" in delivery.reasons[old.name]

    world.publisher.start()
    train(world, training, 1)
    world.converge()
    assert took_no_snapshot(new, old)
