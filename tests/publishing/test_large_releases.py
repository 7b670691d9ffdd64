"""The ways of large releases, with the sizes at which they begin scaled down."""

import errno
import os
import shutil
import threading
import tracemalloc

import numpy as np
import pytest

from edge_pulse import EdgePulseError, Publisher, Subscriber, codec
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.cli.main import main
from edge_pulse.codec.wire import Stretch
from edge_pulse.errors import NoMemoryError
from edge_pulse.protocol.messages import join_patches, split_patches, transfer_frames
from edge_pulse.publishing.lease import is_served
from support.models import model, same_bits, trained
from support.waiting import wait_until


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch):
    monkeypatch.setattr("edge_pulse.catalogue.cache.MAX_BYTES", 100)
    monkeypatch.setattr("edge_pulse.catalogue.blobs.MAX_HELD_BYTES", 100)
    monkeypatch.setattr("edge_pulse.catalogue.blobs._PART_BYTES", 1000)
    monkeypatch.setattr(Stretch, "BLOCK_BYTES", 300)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def stored(fleet):
    with Catalogue.open(fleet) as catalogue:
        content = Channel(catalogue, "default").releases.newest_content()[1]
    return {name.removeprefix("w/"): array for name, array in content.items()}


@pytest.mark.parametrize("free_bytes", [2**40, 0])
def test_they_arrive_and_do_not_follow_the_trainers_arrays(
    fleet, enroll, broker, monkeypatch, free_bytes
):
    usage = shutil.disk_usage(fleet)._replace(free=free_bytes)
    monkeypatch.setattr("edge_pulse.catalogue.blobs.shutil.disk_usage", lambda _: usage)
    weights = model(20_000) | {"frozen": np.ones(50), "strided": np.ones((9, 9)).T[::2]}
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("a"), broker.url) as robot:
        for version in (1, 2, 3):
            expected = {name: array.copy() for name, array in weights.items()}
            publisher.publish(weights)
            weights["layer.weight"] *= np.float32(1.001)
            weights["strided"] += 1
            assert same_bits(robot.wait(version - 1, 60).weights, expected)
            assert same_bits(publisher.latest.weights, expected)
        assert robot.stats.snapshots == 1


def test_weights_that_are_swapped_out_and_back_during_the_call_do_no_harm(
    fleet, no_broker, monkeypatch
):
    encode_into, weights = codec.encode_into, model()

    def disturbed(*arguments):
        weights["layer.weight"] *= 2
        file = encode_into(*arguments)
        weights["layer.weight"] /= 2
        return file

    with Publisher(fleet, no_broker) as publisher:
        publisher.publish(model(seed=1))
        monkeypatch.setattr(codec, "encode_into", disturbed)
        publisher.publish(weights)
        assert same_bits(publisher.latest.weights, model()) and same_bits(stored(fleet), model())


def test_no_patch_is_ever_whole_in_memory(fleet, no_broker, monkeypatch):
    monkeypatch.setattr("edge_pulse.catalogue.blobs._PART_BYTES", 2**15)
    monkeypatch.setattr("edge_pulse.catalogue.releases._PART_BYTES", 2**15)
    rng, size = np.random.default_rng(0), 200 * 2**15
    steps = [
        {str(n): rng.integers(2**32, size=2**13, dtype="u4") for n in range(200)} for _ in "abc"
    ]
    with Publisher(fleet, no_broker) as publisher:
        first = publisher.publish(steps[0])
        publisher.publish(steps[1])
        tracemalloc.start()
        try:
            publisher.publish(steps[2])
            assert tracemalloc.get_traced_memory()[1] < 1.3 * size
            tracemalloc.reset_peak()
            with Catalogue.open(fleet) as catalogue:
                Channel(catalogue, "default").releases.route(bytes.fromhex(first.digest), 3)
            assert tracemalloc.get_traced_memory()[1] < (1 + 2.4) * size
        finally:
            tracemalloc.stop()


def test_a_history_in_which_tensors_trade_names_is_replayed(fleet, no_broker):
    a, b = (model(seed=seed)["layer.weight"] for seed in (1, 2))
    with Publisher(fleet, no_broker) as publisher:
        publisher.publish({"a": a, "b": b})
        publisher.publish({"a": a + 1, "b": a})
    assert same_bits(stored(fleet), {"a": a + 1, "b": a})


def test_a_robot_one_release_behind_gets_a_patch_though_the_history_holds_one_snapshot(
    fleet, enroll, broker
):
    weights = model()
    with (
        Publisher(fleet, broker.url, history_bytes=5000) as publisher,
        Subscriber(enroll("a"), broker.url) as robot,
    ):
        for version in range(1, 6):
            publisher.publish(weights := trained(weights, share=1))
            assert same_bits(robot.wait(version - 1, 60).weights, weights)
        assert robot.stats.snapshots == 1


def test_a_containers_limit_is_told_before_linux_would_kill(fleet, no_broker, monkeypatch):
    monkeypatch.setattr("edge_pulse.bundle.memory.free_bytes", lambda: 2**20)
    with Publisher(fleet, no_broker) as publisher:
        with pytest.raises(EdgePulseError, match="not enough memory"):
            publisher.publish({"w": np.zeros(2**22)})
        assert publisher.latest is None


def test_a_disk_that_fills_under_a_patch_leaves_it_to_memory(fleet, no_broker, monkeypatch):
    monkeypatch.setattr(codec, "encode_into", failing(OSError(errno.ENOSPC, "full")))
    with Publisher(fleet, no_broker) as publisher:
        publisher.publish(model())
    assert same_bits(stored(fleet), model())


def test_closing_does_not_wait_for_a_transfer_to_be_made(fleet, enroll, broker, monkeypatch):
    began, was_cut_short = threading.Event(), threading.Event()

    def endless(open_file, *_):
        began.set()
        try:
            wait_until(lambda: not open_file(0).write(b"."))
        except EdgePulseError:
            was_cut_short.set()
            raise

    with Publisher(fleet, broker.url) as publisher:
        publisher.publish(model())
        publisher.close(timeout=0)
    monkeypatch.setattr(codec, "encode_into", endless)
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("a"), broker.url):
        assert began.wait(60)
        publisher.close(timeout=0)
    assert was_cut_short.is_set()


@pytest.mark.parametrize("error", [MemoryError(), ZeroDivisionError()])
def test_a_transfer_that_fails_is_reported_and_made_later(
    fleet, enroll, broker, monkeypatch, caplog, error
):
    monkeypatch.setattr("edge_pulse.protocol.publisher.dispatch._RETRY_S", 0)
    with Publisher(fleet, broker.url) as publisher:
        publisher.publish(model())
        publisher.close(timeout=0)
    encode_into = codec.encode_into
    monkeypatch.setattr(codec, "encode_into", failing(error))
    with Publisher(fleet, broker.url), Subscriber(enroll("a"), broker.url) as robot:
        wait_until(lambda: "not enough memory" in caplog.text or "ZeroDivision" in caplog.text)
        monkeypatch.setattr(codec, "encode_into", encode_into)
        assert robot.wait(0, 60)
    assert ("Traceback" in caplog.text) != isinstance(error, MemoryError)


@pytest.mark.parametrize("name", ["encoder", "publisher", "mqtt"])
def test_no_room_for_a_thread_is_one_line(fleet, no_broker, monkeypatch, caplog, name):
    start = threading.Thread.start

    def refusing(thread):
        if thread.name == f"edge-pulse {name}":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refusing)
    if name == "mqtt":
        with Publisher(fleet, no_broker):
            wait_until(lambda: "free some memory" in caplog.text)
    else:
        with pytest.raises(EdgePulseError, match="free some memory") as _keeps_its_frames:
            Publisher(fleet, no_broker)
    assert not is_served(fleet, "default") and "Traceback" not in caplog.text


def test_a_program_can_still_catch_a_memory_error(fleet, no_broker, monkeypatch):
    monkeypatch.setattr(codec, "encode_into", failing(NoMemoryError()))
    with Publisher(fleet, no_broker) as publisher, pytest.raises(MemoryError) as raised:
        publisher.publish(model())
    assert isinstance(raised.value, EdgePulseError)


@pytest.mark.parametrize(
    ("step", "error"),
    [("encode_into", MemoryError()), ("encode_into", NoMemoryError()), ("decode", NoMemoryError())],
)
def test_a_lack_of_memory_is_one_line_and_loses_nothing(
    fleet, no_broker, tmp_path, monkeypatch, capsys, step, error
):
    def publish(weights):
        np.savez(tmp_path / "w.npz", **weights)
        where = f"--fleet={fleet}", f"--broker={no_broker}"
        return main(["publish", str(tmp_path / "w.npz"), *where, "--wait=0"])

    assert publish(model()) == 0
    with monkeypatch.context() as patched:
        patched.setattr(codec, step, failing(error))
        assert publish(model(seed=1)) == 1
    assert "edge-pulse: there is not enough memory" in capsys.readouterr().err
    assert same_bits(stored(fleet), model())
    assert publish(model(seed=1)) == 0


def test_without_memory_for_a_direct_patch_the_stored_ones_serve(fleet, no_broker, monkeypatch):
    with Publisher(fleet, no_broker) as publisher:
        first = publisher.publish(weights := model())
        for _ in range(3):
            publisher.publish(weights := trained(weights))
    monkeypatch.setattr(codec, "decode", failing(NoMemoryError("no memory")))
    files = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with Catalogue.open(fleet) as catalogue:
        route = Channel(catalogue, "default").releases.route(bytes.fromhex(first.digest), 4)
    assert len(split_patches(route.data[:])) == 3
    del route
    assert len(os.listdir("/dev/fd")) <= files  # noqa: PTH208


def test_limits_are_told_before_anything_is_stored(fleet, no_broker, monkeypatch):
    monkeypatch.setattr("edge_pulse.catalogue.releases.MAX_PATCH_BYTES", 1000)
    with Publisher(fleet, no_broker) as publisher:
        with pytest.raises(EdgePulseError, match="70000 tensors are too many"):
            publisher.publish(dict.fromkeys(map(str, range(70_000)), "never looked at"))
        with pytest.raises(EdgePulseError, match="can fetch at most 1000"):
            publisher.publish(model())
        assert publisher.latest is None


@pytest.mark.parametrize("sizes", [[], [0, 255, 256, 65_535, 65_536], [1] * 15, [1] * 16])
def test_frames_make_the_bytes_of_a_transfer(sizes):
    opening, *frames = transfer_frames(sizes)
    whole = opening + b"".join(f + bytes(size) for f, size in zip(frames, sizes, strict=True))
    assert whole == join_patches([bytes(size) for size in sizes])
