"""What a device does with a large release, at a small scale: the thresholds are lowered."""

import gc
import tracemalloc
import weakref
from math import inf
from random import Random

import numpy as np
import pytest
from safetensors.numpy import save

from edge_pulse import codec
from edge_pulse.bundle import memory
from edge_pulse.bundle.large_content import LargeContent
from edge_pulse.bundle.release import pack, unpack
from edge_pulse.bundle.spending import SpentError
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.codec.wire import Reader, Stretch
from edge_pulse.disk import FolderDisk
from edge_pulse.errors import MessageError, NoMemoryError, PatchError
from edge_pulse.protocol import download
from edge_pulse.protocol.messages import NO_BASE, Head, SignedHead, Transfer, join_patches
from edge_pulse.protocol.patch_lists import read_transfer
from edge_pulse.subscribing import applying, selection, spool
from edge_pulse.subscribing.release_store import ReleaseStore, Stored
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator import chaos
from edge_pulse_sims.simulator.disk import SimulatedDisk
from edge_pulse_sims.simulator.workload import Training
from edge_pulse_sims.simulator.world import World
from support.paths import GOLDEN_FILES

WIFI, SLOW = PROFILES["wifi"], PROFILES["satellite"]


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(download, "MAX_HELD_BYTES", 100_000)
    monkeypatch.setattr(spool, "_BATCH_BYTES", 20_000)
    monkeypatch.setattr(Stretch, "BLOCK_BYTES", 30_000)
    for module in (applying, selection):
        monkeypatch.setattr(module, "LARGE_BYTES", 10_000)


@pytest.fixture(params=[False, True], ids=["plain", "encrypted"])
def world(request):
    with World(0, encrypt=request.param) as world:
        yield world


def midway(world, share=0.5):
    """A device that has this share of a snapshot that it cannot hold in memory."""
    training = Training(0, 300_000, 1)
    size = world.publisher.publish(training.update()).patch_bytes
    world.clock.run(1)
    device = world.add_device(SLOW)
    world.clock.run(60, until=lambda: device.link.bytes_down > share * size)
    return device, size


def test_a_download_stays_on_disk_and_outlives_a_kill(world):
    device, size = midway(world)
    (begun,) = device.core.receiver.downloads
    assert begun.held_bytes < 40_000 < 0.3 * size < device.disk.size("download")
    device.kill()
    device.start()
    world.converge()  # the referee compares the weights
    assert device.link.bytes_down < 1.25 * size
    assert "download" not in device.disk.names()


def test_a_download_of_version_0_1_0_is_resumed(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(download, "MAX_HELD_BYTES", inf)
        device, size = midway(world, 0.7)
        device.kill()
    device.start()
    world.converge()
    assert device.link.bytes_down < 1.25 * size


def test_a_download_outlives_a_revocation_and_then_a_kill(world):
    other = world.add_device(WIFI)
    device, size = midway(world, 0.3)
    world.revoke(other)
    world.clock.run(60, until=lambda: device.link.bytes_down > 0.8 * size)
    device.kill()
    device.start()
    world.converge()
    assert device.link.bytes_down < 1.4 * size


@pytest.mark.parametrize("harm", ["rot", "remove"])
def test_a_download_that_the_disk_damages_is_fetched_again(world, monkeypatch, harm):
    said = []
    monkeypatch.setattr(world.referee, "noticed", lambda who, n: said.append((who, n.message)))
    device, _ = midway(world)
    getattr(device.disk, harm)("download")
    world.converge()
    told = sorted(who for who, message in said if "fetching it again" in message)
    assert told == ["publisher-1", "robot-1"]


def test_a_download_pauses_on_a_full_disk_and_costs_no_more(world):
    device, size = midway(world, 0.1)
    device.disk.capacity_bytes = device.disk.used_bytes + 5000
    world.clock.run(100)
    (begun,) = device.core.receiver.downloads
    assert begun.missing_bytes and begun.held_bytes <= 2.2 * download.MAX_HELD_BYTES
    assert "No space left" in world.notices("store_error")[0].message
    assert len(world.notices("store_error")) == 2
    device.disk.capacity_bytes = inf
    world.converge()
    assert device.link.bytes_down < 1.6 * size


def test_a_download_that_paused_on_a_full_disk_outlives_a_change_of_keys(world):
    device, size = midway(world, 0.1)
    device.disk.capacity_bytes = device.disk.used_bytes + 5000
    world.clock.run(100)
    world.rotate_keys()
    world.clock.run(100)
    device.disk.capacity_bytes = inf
    world.converge()
    assert device.link.bytes_down < 1.6 * size


def test_without_memory_a_device_keeps_its_release_and_takes_a_smaller_one(world, monkeypatch):
    device, training, tries = world.add_device(WIFI), Training(0, 50_000, 1), set()
    world.publisher.publish(training.update())
    world.converge()
    world.publisher.publish(Training(1, 50_000, 1).update())
    monkeypatch.setattr(memory, "_LOOK_EVERY_BYTES", 100_000)
    monkeypatch.setattr(memory, "free_bytes", lambda: tries.add(world.clock.now) or 0)
    world.clock.run(10)
    before = device.link.bytes_down
    world.clock.run(1000)
    assert device.current.version == 1 and len(tries) < 13
    assert device.link.bytes_down - before < 20_000
    assert "no memory for version 2" in world.notices("store_error")[0].message
    assert "no memory for version 2" in world.notices("device_rejected")[0].message
    world.publisher.publish({"small": np.ones(1000)})
    assert world.converge() < 10


def test_a_fallback_that_does_not_fit_stops_no_later_release(world, monkeypatch):
    device, training = world.add_device(WIFI), Training(0, 50_000, 1)
    chosen = device.core.selection
    for version in (1, 2, 3):
        world.publisher.publish(training.update())
        world.converge()
        release = chosen.take()
        if version == 1:
            chosen.confirm(release)
    monkeypatch.setattr(memory, "_LOOK_EVERY_BYTES", 100_000)
    monkeypatch.setattr(memory, "free_bytes", lambda: 0)
    chosen.reject(release, "it fell")
    world.clock.run(100)
    assert chosen.current is None
    assert "no memory to load version 1" in world.notices("store_error")[0].message
    assert "it fell" in world.notices("device_rejected")[0].message
    world.publisher.publish({"small": np.ones(1000)})
    assert world.converge() < 10


def test_a_release_that_failed_its_check_makes_room_for_the_fallback(world, monkeypatch):
    device, training, seen = world.add_device(WIFI), Training(0, 50_000, 1), []
    chosen, store, device.rejects = device.core.selection, device.core.store, (3).__eq__
    for version in (1, 2, 3):
        world.publisher.publish(training.update())
        world.converge()
        chosen.take()
        if version == 1:
            chosen.confirm(chosen.current.release)
    third, load = weakref.ref(store.held.content["w/weight"]), store.load
    monkeypatch.setattr(store, "load", lambda head: seen.append(third()) or load(head))
    chosen.reject(chosen.current.release, "it fell")
    device.core.install(world.clock.now)
    assert chosen.take().version == 1 and seen == [None]
    world.publisher.publish(training.update())
    world.converge()
    assert device.core.sync.snapshots == 1


@pytest.mark.parametrize("seed", range(12))
def test_large_releases_keep_every_promise_under_faults(monkeypatch, seed):
    monkeypatch.setattr(download, "MAX_HELD_BYTES", 1000)
    monkeypatch.setattr(spool, "_BATCH_BYTES", 600)
    monkeypatch.setattr(Stretch, "BLOCK_BYTES", 300)
    for module in (applying, selection):
        monkeypatch.setattr(module, "LARGE_BYTES", 100)
    monkeypatch.setattr(chaos, "Training", lambda seed, _, share: Training(seed, 1200, share))
    assert chaos.run_seed(seed).violation is None


def test_only_two_large_releases_are_in_memory_and_the_fallback_comes_from_disk(world):
    device, training, seen = world.add_device(WIFI), Training(0, 20_000, 1), []
    chosen = device.core.selection
    for version in (1, 2, 3, 4):
        world.publisher.publish(training.update())
        world.converge()
        seen.append(weakref.ref(max(chosen.take().weights.values(), key=np.size)))
        if version == 1:
            chosen.confirm(chosen.current.release)
        gc.collect()
        assert sum(each() is not None for each in seen) <= 2
    chosen.reject(chosen.current.release, "it fell")
    device.core.install(world.clock.now)
    assert chosen.take().version == 1


def contents(count, tensors=40, values=25_000):
    rng = np.random.default_rng(0)
    arrays = {f"w/{n:02}": rng.standard_normal(values, np.float32) for n in range(tensors)}
    for _ in range(count):
        arrays = {name: array.copy() for name, array in arrays.items()}
        for array in arrays.values():
            array[rng.integers(0, values, 5)] += 1
        yield TensorSet(arrays)


def opened(disk):
    def open_head(message):
        return SignedHead(Head(1, message[0], message[1:]), message)

    return ReleaseStore(disk, open_head, 2**30), open_head


def stored(disk, sets):
    store, open_head = opened(disk)
    for version, (old, new) in enumerate(zip([EMPTY, *sets], sets, strict=False), 1):
        release = Stored(open_head(bytes([version]) + new.digest), new)
        store.save(release, [Stretch.of(codec.encode(old, new))], version > 1, keep=())
    return store, open_head


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_booting_a_chain_takes_one_copy_and_compacting_takes_none(tmp_path):
    sets = list(contents(4))
    stored(FolderDisk(tmp_path), sets)
    (store, open_head), peak = peak_of(lambda: opened(FolderDisk(tmp_path)))
    assert store.held.content == sets[-1] and peak < 1.3 * sets[0].nbytes
    again = Stored(open_head(bytes([5]) + sets[0].digest), sets[0])
    assert peak_of(lambda: store.save(again, None, False, ()))[1] < 0.3 * sets[0].nbytes
    assert opened(FolderDisk(tmp_path))[0].held.content == sets[0]


def test_a_chain_boots_although_a_patch_copies_a_tensor_that_it_also_changes(tmp_path):
    first, second = contents(2, tensors=3)
    lagging = TensorSet({**second, "w/02": first["w/00"]})
    stored(FolderDisk(tmp_path), [first, lagging])
    store, _ = opened(FolderDisk(tmp_path))
    assert store.held.content == lagging and not store.damage


def applied(base, new, **options):
    patch = Stretch.of(codec.encode(base, new))
    return applying.apply_all(base, [patch], Head(1, 1, new.digest), 2**30, **options)


def test_a_copy_of_a_spent_tensor_is_not_taken_for_damage():
    first, second = contents(2, tensors=3)
    base = LargeContent(first)
    assert base.checksum  # as after a patch that failed
    with pytest.raises(SpentError):
        applied(base, TensorSet({**second, "w/02": first["w/00"]}), spend_from=0)


def test_spending_leaves_the_tensors_that_a_program_holds():
    first, second = contents(2)
    base = applied(EMPTY, first)
    release = unpack(1, base)
    assert applied(base, second, spend_from=0) == second and not base
    assert TensorSet(pack(release.weights, {}, {})) == first
    assert not any(each.flags.writeable for each in release.weights.values())


def test_memory_is_asked_for_what_is_made_and_not_for_what_is_shared(monkeypatch):
    frozen = np.zeros(1_000_000)
    first, second = (TensorSet({**each, "w/frozen": frozen}) for each in contents(2, tensors=1))
    base, file = applied(EMPTY, first), {"model.safetensors": save({"frozen": frozen})}
    parts = applied(EMPTY, TensorSet(pack({}, file, {})))
    monkeypatch.setattr(memory, "_LOOK_EVERY_BYTES", 1)
    monkeypatch.setattr(memory, "free_bytes", lambda: memory._RESERVE_BYTES + 1_000_000)
    assert applied(base, second) == second
    with pytest.raises(NoMemoryError):
        applied(EMPTY, first)  # whose zeros take almost none of the patch
    with pytest.raises(NoMemoryError):
        applied(base, TensorSet({**second, "w/more": frozen + 1}), spend_from=0)
    with pytest.raises(MemoryError):
        unpack(1, parts)


def test_a_patch_that_fails_midway_leaves_the_release_before_it(tmp_path):
    first, second, third = contents(3, tensors=3)
    store, open_head = stored(FolderDisk(tmp_path), [first, second])
    cut = Stretch.of(codec.encode(second, third)[:-3])
    store.save(Stored(open_head(bytes([3]) + third.digest), third), [cut], True, keep=())
    store, _ = opened(FolderDisk(tmp_path))
    assert store.held.content == second and len(store.damage) == 1


def test_files_share_their_memory_with_their_parts():
    sets = contents(2)
    files = [
        {"model.safetensors": save(dict(each)), "a": bytes(range(256)), "b": b""} for each in sets
    ]
    content = EMPTY
    for wanted in files:
        new = TensorSet(pack({}, wanted, {}))
        patch = Stretch.of(codec.encode(content, new))
        content = applying.apply_all(content, [patch], Head(1, 1, new.digest), 2**30)
        release = unpack(1, content)
        assert release.files == wanted and TensorSet(dict(content)) == new
        file = np.frombuffer(release.files["model.safetensors"], np.uint8)
        large = [array for array in content.values() if array.nbytes > 50_000]
        assert all(np.shares_memory(file, each) and not each.flags.writeable for each in large)


def test_a_snapshot_in_parts_has_the_encoders_bytes():
    (some,) = contents(1, tensors=2, values=600_000)
    content = TensorSet({**some, "w/0": np.empty(0), "w/same": some["w/00"]})
    assert b"".join(codec.snapshot_parts(content)) == codec.encode(EMPTY, content)


def test_a_reader_gives_the_same_bytes_through_its_window():
    rng = Random(0)
    data = rng.randbytes(400_000)
    reader, at, taken = Reader(Stretch.of(data)), 0, []
    while not reader.at_end:
        size = min(rng.choice([0, 1, 100, 29_999, 70_000]), len(data) - at)
        assert reader.peek(2 * size) == data[at : at + 2 * size]
        taken.append(reader.take(size) if at % 2 else reader.skip(size).read(0, size))
        at += size
    assert b"".join(taken) == data
    with pytest.raises(PatchError, match="ends early"):
        reader.byte()


def test_lists_of_patches_are_read_within_their_bounds():
    patches = [bytes([n]) * size for n, size in enumerate([0, 255, 256, 2**16] * 5)]
    data = join_patches(patches)
    assert [each.read(0, 2**20) for each in read_transfer(Stretch.of(data))] == patches
    for bad in (
        b"",
        b"\x90",
        data[:-1],
        b"\x91\x91\xc6\xff\xff\xff\xff",
        join_patches([b""] * 257),
    ):
        with pytest.raises((MessageError, PatchError)):
            read_transfer(Stretch.of(bad))


def test_the_format_of_a_large_download_is_stable(monkeypatch):
    monkeypatch.setattr(download, "MAX_HELD_BYTES", 100)
    data, golden = bytes(range(150)), (GOLDEN_FILES / "download-large-v1").read_bytes()
    target = SignedHead(Head(1, 1, bytes(32)), b"head")
    written, restored = (
        download.Download(Transfer(b"id", b"head", NO_BASE, 150, 64), target) for _ in range(2)
    )
    kept = spool.Spool(disk := SimulatedDisk(Random(0)))
    for index in (2, 0, 1):
        written.add(index, data[64 * index :][:64])
        kept.keep(written, b"\x01 a signed chunk")
    kept.flush()
    assert disk.read("download") == golden
    kept = spool.Spool(disk)
    kept.restore(lambda _: restored)
    assert not restored.missing_bytes and kept.bytes_of(restored).read(0, 150) == data


@pytest.mark.parametrize("version", [1, 2])
def test_free_memory_is_the_least_that_the_system_and_the_control_groups_allow(tmp_path, version):
    assert memory.free_bytes(tmp_path) == inf
    mount, limit, used, prefix = memory._GROUP_FILES["memory" if version == 1 else ""]
    files = {
        "proc/meminfo": "MemAvailable: 900 kB\nSwapFree: 0 kB\n",
        "proc/self/cgroup": "4:memory:/a/b\n" if version == 1 else "0::/a/b\n",
        f"{mount}/a/b/{limit}": "max\n",
        f"{mount}/a/{limit}": "5000\n",
        f"{mount}/a/{used}": "4000\n",
        f"{mount}/a/memory.stat": f"{prefix}active_file 20\n{prefix}inactive_file 3\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        if name == "proc/meminfo":
            assert memory.free_bytes(tmp_path) == 900 * 1024
    assert memory.free_bytes(tmp_path) == 1023
