"""Observations on their way from devices into the fleet folder."""

import json
import shutil
from collections import Counter
from random import Random

import numpy as np
import pytest

from edge_pulse import Publisher, Subscriber, Uploads
from edge_pulse.catalogue import observations
from edge_pulse.catalogue.observations import RunWriter, fleet_observations
from edge_pulse.errors import StoreError
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse.keys.folders import load_device, load_publisher
from edge_pulse.keys.rotation import revoke_device
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.messages import NO_BASE, RunPiece, Transfer
from edge_pulse.protocol.runs import MAX_RUN_BYTES, encode_run
from edge_pulse.protocol.wire import Wire
from edge_pulse.publishing.collector import Collector
from edge_pulse.subscribing import sampler
from support.models import model
from support.paths import GOLDEN_FILES
from support.waiting import wait_until

WAIT_S = 60


def stored(fleet):
    return fleet_observations(fleet, "default")


def share(robot, value, size=48):
    for step in range(32):
        robot.share_observation(np.full(size, value), first=not step)


def run_of(value, size=2):
    return encode_run(np.full((3, size), value, np.float32))


def certificate_of(fleet, folder):
    return load_publisher(fleet).certified(load_device(folder).certificate)


def piece(device, data, upload_id=bytes(12)):
    transfer = Transfer(upload_id, b"", NO_BASE, len(data), 32 * 1024)
    wire = Wire(device.fleet, "default", device.signing_key, Random(0))
    return wire.seal(RunPiece(device.certificate, transfer, 1, 0, data))


def collect(fleet, *messages):
    """Return what a newly started publisher has to say of them."""
    collector = Collector(fleet, "default", load_publisher(fleet), Random(0))
    for message in messages:
        collector.receive(0.0, "", message)
    return [action.message for action in collector.poll(0.0, 8) if isinstance(action, Notice)]


@pytest.fixture(autouse=True)
def without_gaps(monkeypatch):
    monkeypatch.setattr(sampler, "EARLY_GAP_S", 0)


def test_observations_go_to_the_publisher_and_experience_to_the_learner(tmp_path, broker, caplog):
    fleet = tmp_path / "secret"
    init_fleet(fleet, encrypt=True)
    enroll_device(fleet, "é/r", tmp_path / "r")
    with (
        Publisher(fleet, broker.url) as publisher,
        Uploads(fleet, broker.url) as uploads,
        Subscriber(tmp_path / "r", broker.url) as robot,
    ):
        publisher.publish(model())
        release = robot.wait(timeout=WAIT_S)
        share(robot, 0.1, size=128)
        robot.upload(release, b"experience")
        [run] = wait_until(lambda: stored(fleet))
        assert run.dtype == np.float32 and np.array_equal(run, np.full((32, 128), np.float32(0.1)))
        assert uploads.get(WAIT_S).data == b"experience" and uploads.get(0) is None
    assert "dropped" not in caplog.text
    assert (fleet / "observations").stat().st_mode & 0o077 == 0
    assert not fleet_observations(fleet, "other")


def test_short_lived_publishers_collect_what_has_waited(fleet, enroll, broker):
    with Subscriber(enroll("r"), broker.url) as robot:
        for value in range(12):
            share(robot, value)
        wait_until(lambda: robot.stats.connected)

        def publish_once():
            with Publisher(fleet, broker.url) as publisher:
                publisher.publish(model())
            return len(stored(fleet)) == 12

        wait_until(publish_once, WAIT_S)
    assert sorted(run[0, 0] for run in stored(fleet)) == list(range(12))


def test_a_broken_store_does_not_stop_publishing(fleet, enroll, broker, caplog):
    (fleet / "observations").write_text("in the way")
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("r"), broker.url) as robot:
        share(robot, 1)
        wait_until(lambda: "cannot keep devices' observations" in caplog.text)
        assert robot.wait(publisher.publish(model()).version - 1, WAIT_S)
    with pytest.raises(StoreError, match="it must be a folder"):
        stored(fleet)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (run_of(np.nan), "not finite"),
        (run_of(1)[:-1], "length does not match"),
        (b"EPOB\x01\x00\x02\x00", "no run has"),
        (b"EPOB\x02" + run_of(1)[5:], "upgrade edge-pulse"),
        (b"experience", "not a run"),
        (bytes(MAX_RUN_BYTES + 1), "more than the limit"),
    ],
    ids=range(6),
)
def test_a_malformed_run_is_left_out(fleet, enroll, data, cause):
    [message] = collect(fleet, piece(load_device(enroll("liar")), data))
    assert "liar" in message and cause in message
    assert not (fleet / "observations").exists()


def test_a_replay_adds_nothing_and_a_revoked_devices_runs_go(fleet, enroll):
    good, bad = (piece(load_device(enroll(name)), run_of(n)) for n, name in enumerate("ab"))
    collect(fleet, good, bad)
    collect(fleet, good, bad)
    assert len(stored(fleet)) == 2
    revoke_device(fleet, "b")
    assert [run[0, 0] for run in stored(fleet)] == [0]
    assert "revoked" in collect(fleet, bad)[0]
    assert len(list(fleet.rglob("*.run"))) == 1


def test_one_robot_cannot_crowd_out_the_others(fleet, enroll, monkeypatch):
    monkeypatch.setattr(observations, "MAX_RUNS", 9)
    monkeypatch.setattr(observations, "MAX_RUNS_PER_DEVICE", 5)
    writer, devices = RunWriter(fleet, "default"), [certificate_of(fleet, enroll(n)) for n in "abc"]

    def add(device, count):
        for number in range(count):
            writer.add(devices[device], Random(number).randbytes(12), run_of(100 * device + number))

    add(0, 8)
    assert [run[0, 0] for run in stored(fleet)] == [3, 4, 5, 6, 7]
    add(1, 2)
    add(2, 50)
    assert Counter(run[0, 0] // 100 for run in stored(fleet)) == {0: 3, 1: 2, 2: 4}


def test_a_flood_from_one_robot_leaves_the_others_a_turn(fleet, enroll):
    loud, quiet = load_device(enroll("loud")), load_device(enroll("quiet"))
    flood = [piece(loud, run_of(0), bytes([number])) for number in range(100)]
    collect(fleet, *flood, piece(quiet, run_of(1)))
    assert len(stored(fleet)) < 40 and stored(fleet)[-1][0, 0] == 1


def test_damaged_files_and_other_sizes_are_passed_over(fleet, enroll):
    writer, device = RunWriter(fleet, "default"), certificate_of(fleet, enroll("r"))
    for number, size in enumerate([2, 5, 2, 2, 2, 2]):
        writer.add(device, bytes([number]), run_of(number, size))
    for serial, damage in ((4, b"r\nEPOB"), (5, b"\xff" * 50), (6, bytes(50))):
        next(fleet.rglob(f"{serial}-*.run")).write_bytes(damage)
    assert [run[0, 0] for run in stored(fleet)] == [0, 2]
    assert [run[0, 0] for run in fleet_observations(fleet, "default", size=5)] == [1]


def test_format_1_is_read_and_written_alike(tmp_path):
    golden = json.loads((GOLDEN_FILES / "observations-v1.json").read_text())
    fleet = shutil.copytree(GOLDEN_FILES / "folders-v1/fleet", tmp_path / "copy")
    assert not collect(fleet, bytes.fromhex(golden["message"]))
    assert (fleet / "observations/default" / golden["file_name"]).read_bytes().hex() == golden[
        "file"
    ]
    [run] = stored(fleet)
    assert run.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert golden["file"].endswith(encode_run(run).hex())
