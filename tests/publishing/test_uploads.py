"""Uploads from devices to the cloud, over real brokers."""

import math
import random
import threading
from contextlib import closing

import paho.mqtt.client as mqtt
import pytest

from edge_pulse import EdgePulseError, Publisher, Subscriber, Uploads
from edge_pulse.disk import FolderDisk
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse.keys.rotation import revoke_device
from edge_pulse.protocol.messages import Package
from edge_pulse.subscribing.outbox import Outbox
from support.models import model
from support.waiting import wait_until

WAIT_S = 60


class Tap:
    """Records what devices upload, and can send it all again."""

    def __init__(self, broker):
        self.seen, self._is_ready = [], False
        self._client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        client.on_connect = lambda *_: client.subscribe("ep/+/+/up/+")
        client.on_subscribe = lambda *_: setattr(self, "_is_ready", True)
        client.on_message = lambda _c, _u, m: self.seen.append((m.topic, m.payload))
        client.connect("127.0.0.1", broker.port)
        client.loop_start()
        wait_until(lambda: self._is_ready)

    def replay(self):
        for topic, payload in list(self.seen):
            self._client.publish(topic, payload, qos=1).wait_for_publish(WAIT_S)

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


def robot_with_a_release(fleet, broker, folder, name="r"):
    enroll_device(fleet, name, folder / name)
    with Publisher(fleet, broker.url) as publisher, Subscriber(folder / name, broker.url) as robot:
        version = publisher.publish(model()).version
        robot.wait(version - 1, WAIT_S)
    return folder / name


def test_an_upload_is_hidden_from_the_broker_and_counted_once(tmp_path, broker):
    fleet = tmp_path / "secret"
    init_fleet(fleet, encrypt=True)
    data = b"experience" + random.Random(0).randbytes(200_000)
    with (
        closing(Tap(broker)) as tap,
        Uploads(fleet, broker.url) as uploads,
        Subscriber(robot_with_a_release(fleet, broker, tmp_path), broker.url) as robot,
    ):
        robot.upload(robot.current, data)
        upload = uploads.get(WAIT_S)
        assert (upload.device, upload.version, upload.data) == ("r", 1, data)
        wait_until(lambda: sum(len(payload) for _, payload in tap.seen) > len(data))
        assert not any(b"experience" in payload for _, payload in tap.seen)
        tap.replay()
        robot.upload(robot.current, b"next")
        assert uploads.get(WAIT_S).data == b"next"


def test_offline_uploads_are_kept_within_a_bound_across_restarts(
    fleet, tmp_path, broker, no_broker
):
    folder = robot_with_a_release(fleet, broker, tmp_path)
    for number in range(6):
        with Subscriber(folder, no_broker, max_outbox_bytes=35_000) as robot:
            robot.upload(robot.current, bytes([number]) * 10_000)
    assert sum(file.stat().st_size for file in folder.rglob("upload-*")) <= 35_000
    next(folder.rglob("upload-5-*")).write_bytes(b"torn")
    with Uploads(fleet, broker.url) as uploads, Subscriber(folder, broker.url) as robot:
        assert [uploads.get(WAIT_S).data[0] for _ in range(2)] == [5, 3]
        wait_until(lambda: not list(folder.rglob("upload-*")))
        assert robot.stats.uploads_lost == 1


def test_a_burst_is_lost_only_beyond_the_outboxs_size(tmp_path):
    outbox = Outbox(FolderDisk(tmp_path), 50_000)

    def burst(numbers, size):
        for number in numbers:
            outbox.add(Package(number.to_bytes(12, "big"), 1, bytes(size)))

    burst(range(100), 100)
    outbox.write()
    assert (len(list(tmp_path.iterdir())), outbox.lost) == (100, 0)
    burst(range(100, 105), 20_000)
    assert outbox.lost == 3
    outbox.write()
    assert outbox.newest().id == (104).to_bytes(12, "big")


def test_closing_ends_an_endless_wait(fleet, no_broker):
    uploads = Uploads(fleet, no_broker)
    closer = threading.Timer(0.1, uploads.close)
    closer.start()
    assert uploads.get(math.inf) is None
    closer.join()


def test_an_upload_that_is_too_old_is_declined_unfetched(fleet, tmp_path, broker):
    folder = robot_with_a_release(fleet, broker, tmp_path)
    with Uploads(fleet, broker.url) as uploads, Subscriber(folder, broker.url) as robot:
        uploads.oldest_version = 2
        robot.upload(robot.current, bytes(100_000))
        wait_until(lambda: robot.stats.uploads == 1)
        assert robot.stats.bytes_sent < 5000
        assert uploads.get(0) is None
        with pytest.raises(EdgePulseError, match="split it"):
            robot.upload(robot.current, bytes(17 * 2**20))


def test_a_revoked_device_is_not_heard(fleet, tmp_path, broker, caplog):
    folder = robot_with_a_release(fleet, broker, tmp_path)
    with Uploads(fleet, broker.url) as uploads, Subscriber(folder, broker.url) as robot:
        robot.upload(robot.current, b"before")
        assert uploads.get(WAIT_S).data == b"before"
        revoke_device(fleet, "r")
        robot.upload(robot.current, b"after")
        wait_until(lambda: "'r' is revoked" in caplog.text)
        assert uploads.get(0) is None
