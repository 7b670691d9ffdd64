"""What a bad disk does to uploads."""

import errno
from random import Random

import pytest

from edge_pulse.protocol.messages import Package
from edge_pulse.subscribing.outbox import Outbox
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.disk import SimulatedDisk
from edge_pulse_sims.simulator.workload import Training
from edge_pulse_sims.simulator.world import World


def add(outbox, numbers):
    for number in numbers:
        outbox.add(Package(number.to_bytes(12, "big"), 1, bytes(1000)))
    return outbox.write()


def drained(outbox):
    numbers = []
    while package := outbox.newest():
        outbox.done(package.id)
        numbers.append(int.from_bytes(package.id, "big"))
    return numbers


def failing(code):
    def fail(*_):
        raise OSError(code, "it failed")

    return fail


@pytest.mark.parametrize("code", [errno.EIO, errno.EROFS, errno.EMFILE, errno.ENOSPC])
def test_a_failed_write_loses_nothing(code):
    disk = SimulatedDisk(Random(0))
    outbox = Outbox(disk, 50_000)
    assert add(outbox, range(3)) is None
    disk.append = failing(code)
    assert add(outbox, range(3, 5)).errno == code
    assert len(disk.names()) == 3
    assert (drained(outbox), outbox.lost) == ([4, 3, 2, 1, 0], 0)


def test_what_waits_in_memory_keeps_the_bound():
    disk = SimulatedDisk(Random(0))
    outbox, disk.append = Outbox(disk, 3500), failing(errno.EIO)
    for number in range(10):
        add(outbox, [number])
    assert (drained(outbox), outbox.lost) == ([9, 8, 7], 7)


def test_what_waits_in_memory_is_written_once_the_disk_works():
    disk = SimulatedDisk(Random(0))
    outbox, disk.append = Outbox(disk, 50_000), failing(errno.EIO)
    add(outbox, range(3))
    del disk.append
    add(outbox, [3])
    assert drained(Outbox(disk, 50_000)) == [3, 2, 1, 0]


def test_a_failed_read_loses_nothing():
    disk = SimulatedDisk(Random(0))
    outbox = Outbox(disk, 50_000)
    add(outbox, range(3))
    disk.read = failing(errno.EMFILE)
    assert outbox.newest() is None
    del disk.read
    assert drained(outbox) == [2, 1, 0]


def test_on_a_full_disk_only_as_many_uploads_make_way_as_a_release_needs():
    with World(seed=0) as world:
        device, training = world.add_device(PROFILES["wifi"]), Training(0, 1000, 1)
        world.publisher.publish(training.update())
        world.converge()
        add(device.core.outbox, range(20))
        device.disk.capacity_bytes = device.disk.used_bytes
        world.publisher.publish(training.update())
        world.converge()
        assert 0 < device.core.outbox.lost <= 5
        assert sum(name.startswith("upload-") for name in device.disk.names()) >= 15
