"""Links stay busy, and the publisher stays responsive, while transfers take long to make."""

from dataclasses import replace

import pytest

from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.workload import Training

LTE, WIFI = PROFILES["lte"], PROFILES["wifi"]


def test_the_next_patch_is_ready_when_a_slow_device_asks(world):
    training, world.publisher.encoding_s = Training(0, 20_000, 1), 4
    world.publisher.publish(training.update())
    # A cap makes it fetch, as a large release would. Each patch takes it about 15 s.
    device = world.add_device(LTE, max_bytes_per_s=4000)
    for _ in range(40):
        world.publisher.publish(training.update())
        world.clock.run(3)
    assert device.link.bytes_down > 0.9 * 4000 * (120 - 4)
    world.converge()


def test_releases_that_come_faster_than_they_are_encoded_still_arrive(world):
    training, world.publisher.encoding_s = Training(0, 2000, 1), 12
    device = world.add_device(WIFI, max_bytes_per_s=1e6)
    for _ in range(60):
        world.publisher.publish(training.update())
        world.clock.run(1)
    assert len(device.activations) >= 3


def test_devices_are_served_in_the_order_in_which_they_first_asked(world):
    training, devices = Training(0, 2000, 0.1), []
    for _ in range(8):  # each is left with a base of its own
        world.publisher.publish(training.update())
        devices.append(world.add_device(WIFI))
        world.clock.run(10)
        devices[-1].kill()
    for _ in range(2):
        version = world.publisher.publish(training.update()).version
        world.clock.run(5)
    world.publisher.encoding_s = 20
    for device in devices:
        device.start()
        world.clock.run(1)
    world.clock.run(200)
    arrivals = [next(at for at, held in d.activations if held == version) for d in devices]
    assert arrivals == sorted(arrivals)


def test_a_long_encoding_holds_up_no_push(world):
    training = Training(0, 2000, 0.1)
    world.publisher.publish(training.update())
    device = world.add_device(WIFI)
    world.converge()
    world.publisher.publish(training.update())
    world.publisher.encoding_s = 60
    world.add_device(WIFI)
    world.clock.run(5)
    version = world.publisher.publish(training.update()).version
    world.clock.run(0.2)
    assert device.current.version == version


def test_a_release_that_is_rolled_back_while_it_is_encoded_is_not_offered(world):
    training = Training(0, 2000, 1)
    for _ in range(3):
        world.publisher.publish(training.update())
        world.clock.run(5)
    world.publisher.encoding_s = 10
    device = world.add_device(WIFI)
    world.clock.run(2)
    world.folder.command(lambda channel: channel.assign("channel", [""], channel.content(2)))
    world.converge()
    assert 3 not in [version for _, version in device.activations]


@pytest.mark.parametrize("bits_per_s", [64e3, 300e3])
def test_one_long_push_is_no_backlog(world, bits_per_s):
    training = Training(0, 80_000, 1)
    world.publisher.publish(training.update())
    device = world.add_device(WIFI)
    world.converge()
    world.clock.run(10)
    device.link.profile = replace(LTE, down_bits_per_s=bits_per_s)
    before, size = device.link.bytes_down, world.publisher.publish(training.update()).patch_bytes
    assert world.converge() > 4
    world.clock.run(10)
    assert len(device.link.connected_at) == 1 and device.core.receiver.streaming
    assert device.link.bytes_down - before < 1.05 * size
