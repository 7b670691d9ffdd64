"""Power cuts, bad disks, restores and copies, with the production stores on a simulated disk."""

from itertools import count
from math import inf

import pytest

from edge_pulse.codec import patch
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.workload import Training
from edge_pulse_sims.simulator.world import World

WIFI = PROFILES["wifi"]


def deliver(world, training, releases):
    for _ in range(releases):
        entry = world.publisher.publish(training.update())
        world.converge()
    return entry


@pytest.mark.parametrize("changed_share", [0.01, 1], ids=["patch", "new snapshot"])
def test_power_fails_at_each_write_and_the_device_boots_old_or_new(changed_share):
    booted = set()
    for writes in count():
        for seed in range(8):
            with World(seed) as world:
                device, training = world.add_device(WIFI), Training(0, 300, changed_share)
                deliver(world, training, 4)
                device.disk.writes_until_cut = writes
                world.publisher.publish(training.update())
                world.clock.run(1)
                if device.is_running:
                    assert booted == {4, 5}
                    return
                device.lose_power()
                device.start()  # the referee compares its weights with those published
                booted.add(device.current.version)
                world.converge()


def test_a_killed_agent_resumes_its_snapshot(world):
    snapshot_bytes = world.publisher.publish(Training(0, 300_000, 1).update()).patch_bytes
    world.clock.run(1)
    device = world.add_device(PROFILES["satellite"])
    for share in (0.3, 0.6):
        world.clock.run(
            60, until=lambda share=share: device.link.bytes_down > share * snapshot_bytes
        )
        device.kill()
        device.start()
    world.converge()
    assert device.link.bytes_down < 1.1 * snapshot_bytes
    assert "download" not in device.disk.names()


@pytest.mark.parametrize(("changed_share", "kind"), [(0.01, ".patch"), (1, ".snapshot")])
def test_rot_falls_back_to_the_previous_release_and_one_transfer_repairs_it(
    world, changed_share, kind
):
    device = world.add_device(WIFI)
    deliver(world, Training(0, 2000, changed_share), 5)
    newest = max(device.disk.names())
    assert newest.endswith(kind)
    world.referee.rotten.add(device.name)
    device.kill()
    device.disk.rot(newest)
    device.start()
    assert device.current.version == 4
    world.converge()
    assert device.core.sync.patches + device.core.sync.snapshots == 1
    device.lose_power()
    device.start()
    assert device.current.version == 5
    assert [notice.fields["file"] for notice in world.notices("store_damaged")] == [newest]


@pytest.mark.parametrize("rotten", [".snapshot", ".spare"])
def test_rot_of_the_first_snapshot_still_leaves_a_release(world, rotten):
    device = world.add_device(WIFI)
    deliver(world, Training(0, 2000, 0.01), 3)
    world.referee.rotten.add(device.name)
    device.kill()
    device.disk.rot(next(name for name in device.disk.names() if name.endswith(rotten)))
    device.start()
    assert device.current.version == (1 if rotten == ".snapshot" else 3)
    world.converge()
    assert device.core.sync.patches + device.core.sync.snapshots <= 1


def test_a_rotten_device_still_shows_a_restored_publisher_its_head(world):
    device, training = world.add_device(WIFI), Training(0, 2000, 0.5)
    deliver(world, training, 1)
    backup = world.folder.backup()
    deliver(world, training, 3)
    world.referee.rotten.add(device.name)
    device.kill()
    device.disk.truncate(max(device.disk.names()), 500)
    world.broker.retained.clear()
    world.restore(backup)
    device.start()
    world.converge()
    assert device.current.version == 5


def test_a_full_device_disk_is_reported_and_costs_no_second_download(world):
    device, training = world.add_device(WIFI), Training(0, 20_000, 1)
    deliver(world, training, 1)
    device.disk.capacity_bytes, before = device.disk.used_bytes + 100, device.link.bytes_down
    patch_bytes = world.publisher.publish(training.update()).patch_bytes
    world.clock.run(200)
    assert device.current.version == 1
    assert ["No space left" in notice.message for notice in world.notices("store_error")] == [
        True
    ] * 3
    device.disk.capacity_bytes = inf
    assert world.converge() < 31
    assert device.link.bytes_down - before < 1.2 * patch_bytes


def test_a_full_publisher_disk_refuses_the_release_and_still_serves(world):
    training = Training(0, 20_000, 1)
    deliver(world, training, 1)
    world.folder.is_full = True
    assert world.publisher.publish(training.update()) is None
    assert "free some room" in world.notices("store_error")[0].message
    device = world.add_device(WIFI)
    world.converge()
    world.folder.is_full = False
    assert deliver(world, training, 1).version == device.current.version == 2


def test_small_patches_do_not_rewrite_a_large_model(world):
    device, training = world.add_device(WIFI), Training(0, 200_000, 0.0002)
    snapshot_bytes = deliver(world, training, 1).patch_bytes
    before = device.disk.bytes_written
    deliver(world, training, 100)
    assert device.disk.bytes_written - before < snapshot_bytes / 10


def test_a_learner_restarted_from_an_older_checkpoint_is_followed(world):
    device = world.add_device(WIFI)
    first = deliver(world, Training(0, 2000, 1), 1)
    deliver(world, Training(1, 2000, 1), 3)
    world.publisher.kill()
    world.publisher.start()
    again = deliver(world, Training(0, 2000, 1), 1)
    assert (again.version, again.digest) == (5, first.digest)
    assert device.current.version == 5


@pytest.mark.parametrize("published_after", [0, 3], ids=["behind", "same version"])
@pytest.mark.parametrize("broker_forgets", [False, True])
def test_a_restored_fleet_folder_continues_above_the_later_head(
    world, broker_forgets, published_after
):
    device, training = world.add_device(WIFI), Training(0, 2000, 0.1)
    restored = deliver(world, training, 2)
    backup = world.folder.backup()
    deliver(world, training, 3)
    if broker_forgets:
        world.broker.crash()
        world.broker.is_up = True
    world.restore(backup)
    for _ in range(published_after):
        restored = world.publisher.publish(training.update())
    world.converge(within_s=60)
    assert (device.current.version, device.current.digest) == (6, restored.digest.hex())
    assert deliver(world, training, 1).version == 7


def test_two_agents_with_one_identity_are_reported_by_name(world):
    device = world.add_device(WIFI)
    deliver(world, Training(0, 2000, 0.1), 1)
    for _ in range(3):
        device.kill()
        device.start()
        world.clock.run(100)
    assert not world.notices("shared_identity")
    duplicate = world.add_device(WIFI, identity=device.identity)
    deliver(world, Training(1, 2000, 0.1), 1)
    world.clock.run(600)
    assert [notice.fields for notice in world.notices("shared_identity")] == [{"device": "robot-1"}]
    assert duplicate.link.bytes_up < 20_000  # about a status and two reports a minute


def test_two_copies_of_a_fleet_folder_are_reported_and_do_not_spin(world):
    devices = [world.add_device(WIFI) for _ in range(3)]
    copy = world.add_publisher(world.copy_folder())
    world.clock.run(1)
    world.publisher.publish(Training(0, 2000, 1).update())
    copy.publish(Training(1, 2000, 1).update())
    world.clock.run(3600)  # the referee sees to it that no version gets two contents
    assert "two copies" in world.notices("foreign_head")[0].message
    assert {notice.fields["channel"] for notice in world.notices("foreign_head")} == {"default"}
    assert all(len(device.activations) < 40 for device in devices)
    copy.kill()
    world.converge()


def test_room_for_three_snapshots_is_enough(world):
    device, training = world.add_device(WIFI), Training(0, 5000, 0.05)
    device.disk.capacity_bytes = 3.5 * deliver(world, training, 1).patch_bytes
    deliver(world, training, 80)
    assert world.notices("store_error")


def test_a_passing_lack_of_memory_only_delays_a_release(world, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    device = world.add_device(WIFI)
    world.publisher.publish(Training(0, 2000, 1).update())
    monkeypatch.setattr(patch, "_read_records", no_memory)
    world.clock.run(20)
    assert device.current is None
    assert "no memory" in world.notices("store_error")[0].message
    monkeypatch.undo()
    assert world.converge() < 31


@pytest.mark.parametrize("writes", range(1, 4))
def test_a_power_cut_while_pruning_leaves_no_patch_without_its_base(writes):
    for seed in range(8):
        with World(seed) as world:
            device, training = world.add_device(WIFI), Training(0, 300, 1)
            device.rejects = lambda version: version > 1  # so that booting reads every chain
            deliver(world, training, 6)
            device.disk.writes_until_cut = writes
            world.publisher.publish(training.update())
            world.clock.run(1)
            device.lose_power()
            device.start()
            assert device.current.version == 1
            assert not world.notices("store_damaged")
